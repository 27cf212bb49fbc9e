"""Plain HTTP on a connection without request rules. Each request's Host is checked; the bytes pass as they are."""

import contextlib
import socket
import time

import h11

from immure.egress import hello, http1, limits, shortcuts, tunnel
from immure.egress.judge import Destination, Judge
from immure.errors import Denied
from immure.steps import Wait, ready_now

_BLOCK = 256 << 10


def check_hosts(judge: Judge, to: Destination, client: socket.socket, server: socket.socket, data: bytes) -> bytes:
    """Pass requests on until the client ends, or has switched to another protocol. Returns what is left unsent."""
    may_switch, habit = False, None
    while data := (data or client.recv(_BLOCK)):
        if habit and habit.repeated_in(data):
            judge.upload(to, len(data))
            server.sendall(data)
            data = b""
            continue
        if may_switch and not _is_request(data):
            break
        parser = http1.parser()
        try:
            request, data = _read_head(judge, to, client, parser, data.lstrip(b"\r\n"))
            if request is None:
                continue
            if (head := http1.head_of(request)).authority:
                judge.name_agrees(to, head.authority.decode("latin-1"), "Host")
            may_switch = request.method == b"CONNECT" or any(name == b"upgrade" for name, _ in request.headers)
            habit = shortcuts.habit_of(data, request, head)
            data = _pass_message(judge, to, client, server, parser, data)
        except (h11.RemoteProtocolError, ValueError) as error:
            raise judge.malformed(to, http1.why_malformed(error)) from None
    return data


def _is_request(data: bytes) -> bool:
    try:
        return hello.recognise(data) in (None, hello.Opening("http"))
    except ValueError:
        return False


def _read_head(
    judge: Judge, to: Destination, client: socket.socket, parser: h11.Connection, data: bytes
) -> tuple[h11.Request | None, bytes]:
    """The request, and all the bytes that the parser has been given."""
    if not data:
        return None, data
    deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
    parser.receive_data(data)
    while not isinstance(event := _past_any_body(judge, parser, data), h11.Request):
        if not ready_now(Wait((client.fileno(),), until=deadline)) or time.monotonic() > deadline:
            reason = f"a request's head must arrive within {limits.HANDSHAKE_SECONDS:g} s"
            raise judge.over_limit("network.connect", str(to), reason)
        data += _more(client, parser)
    return event, data


def _pass_message(
    judge: Judge, to: Destination, client: socket.socket, server: socket.socket, parser: h11.Connection, data: bytes
) -> bytes:
    """Send on `data` and what follows it, up to the end of this request. Returns the start of the next."""
    while True:
        event = _past_any_body(judge, parser, data)
        rest = parser.trailing_data[0]
        judge.upload(to, len(data) - len(rest))
        server.sendall(memoryview(data)[: len(data) - len(rest)])
        if isinstance(event, h11.EndOfMessage):
            return rest
        data = rest + _more(client, parser)


def _past_any_body(judge: Judge, parser: h11.Connection, data: bytes) -> object:
    """The next event that is not a piece of a body. `data` is what the parser has been given."""
    with judge.turns.to_parse(len(data)):
        while isinstance(event := parser.next_event(), h11.Data):
            pass
    return event


def _more(client: socket.socket, parser: h11.Connection) -> bytes:
    if not (data := client.recv(_BLOCK)):
        raise ConnectionAbortedError("the client left")
    parser.receive_data(data)
    return data


def refuse(client: socket.socket, problem: Denied | OSError) -> None:
    """Answer for immure, and give the client a moment to read that before the connection goes."""
    deadline = time.monotonic() + 2
    with contextlib.suppress(OSError):
        client.send(http1.final_response(problem), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        tunnel.finish(client)
        while (
            ready_now(Wait((client.fileno(),), until=deadline)) and client.recv(_BLOCK) and time.monotonic() < deadline
        ):
            pass
