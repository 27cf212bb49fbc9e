"""Reach a granted destination: resolve its name once, have the addresses judged, and dial those very addresses."""

import errno
import itertools
import os
import socket
import time

from immure.network import limits
from immure.network.decisions import Destination
from immure.network.terms import is_fixed
from immure.network.transport.connections import Connection
from immure.network.transport.parent_proxy import ParentProxy
from immure.policy import hosts
from immure.policy.sections.network import addresses_inside
from immure.steps import Wait, ready_now

# How long one address has before the next is tried beside it (RFC 8305).
_HEAD_START = 0.25
_MAX_ADDRESSES = 8


class Route:
    """The checked addresses or proxy for one destination. Making one may raise `Denied`; `dial` also raises OSError."""

    def __init__(self, destination: Destination, proxy: ParentProxy | None, *, lazily: bool = False) -> None:
        """With `lazily`, the DNS look-up waits for the first `dial`, because the name itself could leak data."""
        self._destination = destination
        host, address = destination.host, destination.grant.address
        self._proxy = proxy if proxy and not address and proxy.carries(host, destination.port) else None
        self._failure: OSError | None = None
        self._addresses = None if lazily and not (address or is_fixed(host)) else self._look_up()

    def _look_up(self) -> list[str]:
        address = self._destination.grant.address
        try:
            found = [address] if address else _resolve(self._destination.host)
        except OSError as error:
            # Behind a proxy, often only the proxy can resolve public names.
            found, self._failure = [], None if self._proxy else error
        return self._destination.usable_addresses(found)

    @property
    def is_loopback(self) -> bool:
        return not self._proxy and self._addresses is not None and all(map(hosts.is_loopback, self._addresses))

    def dial(self, connection: Connection) -> socket.socket:
        try:
            return self._dial(connection)
        except OSError as error:
            self._destination.gate.note_failure(str(self._destination), error.strerror or str(error))
            raise

    def _dial(self, connection: Connection) -> socket.socket:
        if self._addresses is None:
            self._addresses = self._look_up()
        if self._failure:
            raise self._failure
        if self._proxy:
            sock = connect(connection, _resolve(self._proxy.host), self._proxy.port)
            try:
                self._proxy.tunnel(sock, self._destination.host, self._destination.port)
            except OSError:
                connection.drop(sock)
                raise
        else:
            sock = connect(connection, self._addresses, self._destination.port)
            address = sock.getpeername()[0]
            if address == sock.getsockname()[0] and not self._destination.trusts(address, "own"):
                connection.drop(sock)
                raise self._destination.not_public(address, "own")
        sock.setblocking(True)
        return sock


def _resolve(host: str) -> list[str]:
    if fixed := addresses_inside(host) or ((host,) if hosts.as_address(host) else ()):
        return list(fixed)
    try:
        answers = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise OSError(errno.EHOSTUNREACH, f"the name does not resolve: {error.strerror}") from None
    found = list(dict.fromkeys(str(answer[4][0]) for answer in answers))
    first = [address for address in found if (":" in address) == (":" in found[0])]
    pairs = itertools.zip_longest(first, [address for address in found if address not in first])
    return [address for pair in pairs for address in pair if address]


def connect(connection: Connection, addresses: list[str], port: int) -> socket.socket:
    """Connect to whichever address answers first, so that a broken address family costs only a moment."""
    waiting = addresses[:_MAX_ADDRESSES]
    racing = dict[int, socket.socket]()
    deadline = time.monotonic() + limits.DIAL_SECONDS
    code = errno.ETIMEDOUT
    try:
        while (waiting or racing) and time.monotonic() < deadline:
            if waiting:
                try:
                    sock = _start_connecting(connection, waiting.pop(0), port)
                    racing[sock.fileno()] = sock
                except OSError as error:
                    code = error.errno or errno.ECONNABORTED
            until = time.monotonic() + _HEAD_START if waiting else deadline
            for descriptor in ready_now(Wait((), racing, until)) if racing else ():
                sock = racing.pop(descriptor)
                if not (failure := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                    return sock
                code = failure
                connection.drop(sock)
        raise OSError(code, os.strerror(code))
    finally:
        for sock in racing.values():
            connection.drop(sock)


def _start_connecting(connection: Connection, address: str, port: int) -> socket.socket:
    sock = connection.own(socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET))
    sock.setblocking(False)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if (code := sock.connect_ex((address, port))) not in (0, errno.EINPROGRESS):
        connection.drop(sock)
        raise OSError(code, os.strerror(code))
    return sock
