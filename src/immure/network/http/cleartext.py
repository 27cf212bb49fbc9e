"""Plain HTTP on a connection without request rules. Each request's Host is checked; the bytes pass as they are."""

import contextlib
import socket
import time

from immure.errors import Denied
from immure.network import limits
from immure.network.decisions import Destination
from immure.network.http import http1, messages
from immure.network.tls import client_hello
from immure.network.transport import tunnel
from immure.steps import Wait, ready_now

_BLOCK = 256 << 10


def check_hosts(destination: Destination, client: socket.socket, server: socket.socket, data: bytes) -> bytes:
    """Pass requests on until the client ends, or has switched to another protocol. Returns what is left unsent."""
    may_switch = False
    reader = messages.Reader()
    reader.feed(data)
    while reader.unread or _receive(client, reader):
        if may_switch and not _is_request(reader.unread):
            break
        try:
            if (request := _read_head(destination, client, reader)) is None:
                continue
            head = http1.head_of(request)
            if head.authority or b"host" in request.fields:
                destination.require_name(head.authority.decode("latin-1"), "Host")
            may_switch = request.method == b"CONNECT" or b"upgrade" in request.fields
            raw = request.raw if head.authority else _with_host(request.raw, destination)
            _pass_message(destination, client, server, reader, raw)
        except messages.Malformed as error:
            raise destination.malformed(str(error)) from None
    return reader.unread


def _with_host(request: bytes, destination: Destination) -> bytes:
    """Add a Host header. HTTP/1.0 may omit it, and a shared server would then pick a site that may not be granted."""
    first_line, _, rest = request.partition(b"\n")
    return b"%s\nHost: %s\r\n%s" % (first_line, str(destination).encode(), rest)


def _is_request(data: bytes) -> bool:
    try:
        return client_hello.recognise(data) in (None, client_hello.Opening("http"))
    except ValueError:
        return False


def _read_head(destination: Destination, client: socket.socket, reader: messages.Reader) -> messages.Request | None:
    """Read a request's head. Returns None if only blank lines had come."""
    deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
    while True:
        with destination.gate.parse_lock.to_parse(len(reader.unread)):
            request = reader.request()
        if request or not reader.unread:
            return request
        if not ready_now(Wait((client.fileno(),), until=deadline)) or time.monotonic() > deadline:
            raise destination.over_limit(f"a request's head must arrive within {limits.HANDSHAKE_SECONDS:g} s")
        if not _receive(client, reader):
            raise ConnectionAbortedError("the client left")


def _pass_message(
    destination: Destination, client: socket.socket, server: socket.socket, reader: messages.Reader, head: bytes
) -> None:
    """Send on a request's head, and then its body with the framing that it came in."""
    outgoing = head
    while True:
        arrived = reader.unread
        with destination.gate.parse_lock.to_parse(len(arrived)):
            reader.body()
        outgoing += arrived[: len(arrived) - len(reader.unread)]
        destination.upload(len(outgoing))
        server.sendall(outgoing)
        if not reader.is_in_body:
            return
        if not _receive(client, reader):
            raise ConnectionAbortedError("the client left")
        outgoing = b""


def _receive(client: socket.socket, reader: messages.Reader) -> bool:
    """Give the reader the client's next bytes. Returns whether there were any."""
    data = client.recv(_BLOCK)
    reader.feed(data)
    return bool(data)


def refuse(client: socket.socket, problem: Denied | OSError) -> None:
    """Send immure's own response, and give the client a moment to read it before the connection closes."""
    deadline = time.monotonic() + 2
    with contextlib.suppress(OSError):
        client.send(http1.final_response(problem), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        tunnel.finish(client)
        while time.monotonic() < deadline and ready_now(Wait((client.fileno(),), until=deadline)):
            if not client.recv(_BLOCK):
                break
