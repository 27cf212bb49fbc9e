"""Open a service's listening socket and load its TLS certificate, as its flags say."""

import argparse
import contextlib
import ipaddress
import socket
import ssl
from collections.abc import Iterator
from typing import NamedTuple

from immure.errors import ImmureError
from immure.policy import hosts


class Listening(NamedTuple):
    listener: socket.socket
    tls: ssl.SSLContext | None
    url: str


@contextlib.contextmanager
def listening(options: argparse.Namespace, name: str | None = None) -> Iterator[Listening]:
    """Listen where the flags say. `name` is the host name that the certificate is for."""
    if options.tls_key and not options.tls_cert:
        raise ImmureError("`--tls-key` needs `--tls-cert`")
    if not 0 <= options.port <= 65535:
        raise ImmureError("`--port` is from 0, for any free one, to 65535")
    tls = _tls_context(options.tls_cert, options.tls_key) if options.tls_cert else None
    with _listen(options.host, options.port) as listener:
        if not (is_loopback(listener) or tls or options.insecure_http):
            fix = "give `--tls-cert` and `--tls-key`; or behind a proxy that ends the TLS, `--insecure-http`"
            raise ImmureError(f"on {options.host}, requests would cross the network unencrypted", fix=fix)
        address, port = listener.getsockname()[:2]
        host = "localhost" if address in ("0.0.0.0", "::") else address
        if tls and name:
            host = name
        yield Listening(listener, tls, f"{'https' if tls else 'http'}://{hosts.with_port(host, port)}")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as undo:
            listener = undo.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen()
            undo.pop_all()
    except (OSError, UnicodeError) as error:
        problem = f"cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}"
        raise ImmureError(problem, fix="choose another with `--host` or `--port`") from None
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def _tls_context(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        is_malformed = isinstance(error, ssl.SSLError)
        reason = "they are not a certificate and its unencrypted key, in PEM" if is_malformed else error.strerror
        raise ImmureError(f"cannot use {certificate} and {key or 'the key in it'}: {reason}") from None
    return context
