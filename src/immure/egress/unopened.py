"""A connection whose grant has no request rules: check the name that it asks for, and carry the rest unread."""

import socket
import time

from immure.egress import hello, limits, tunnel
from immure.egress.circuits import Circuit
from immure.egress.judge import Destination, Judge
from immure.errors import Denied
from immure.steps import Wait, ready_now

# Some protocols open with a few capitals and then wait for an answer. They are not HTTP.
_PATIENCE_FOR_TEXT = 1.0


def first_words(judge: Judge, to: Destination, client: socket.socket, data: bytes) -> tuple[hello.Opening, bytes]:
    """Read on from `data` until the protocol is known. Raises `Denied`."""
    is_tls = data.startswith(b"\x16")
    deadline = time.monotonic() + (limits.HANDSHAKE_SECONDS if is_tls or to.port == 80 else _PATIENCE_FOR_TEXT)
    try:
        while (opening := _recognise(judge, data)) is None:
            if not ready_now(Wait((client.fileno(),), until=deadline)) or time.monotonic() > deadline:
                if is_tls or to.port == 80:
                    reason = f"a handshake must finish within {limits.HANDSHAKE_SECONDS:g} s"
                    raise judge.over_limit("network.connect", str(to), reason)
                break
            if not (more := client.recv(limits.HEAD_BYTES)):
                if is_tls:
                    raise ConnectionAbortedError("the client left")
                break
            data += more
    except ValueError as error:
        raise judge.malformed(to, str(error)) from None
    if opening and opening.server_name is not None:
        judge.name_agrees(to, opening.server_name, "TLS server name")
    return opening or hello.Opening("other"), data


def _recognise(judge: Judge, data: bytes) -> hello.Opening | None:
    with judge.turns.to_parse(len(data)):
        return hello.recognise(data)


def serve(judge: Judge, to: Destination, circuit: Circuit, client: socket.socket, server: socket.socket) -> None:
    def spend(count: int) -> None:
        judge.upload(to, count)

    # In some protocols the server speaks first.
    if not ready_now(Wait((client.fileno(), server.fileno()), until=time.monotonic() + limits.HANDSHAKE_SECONDS)):
        reason = f"one side must say something within {limits.HANDSHAKE_SECONDS:g} s"
        judge.over_limit("network.connect", str(to), reason)
        raise ConnectionAbortedError(reason)
    with tunnel.flowing(circuit, server, client):
        protocol = "other"
        try:
            data = client.recv(limits.HEAD_BYTES)
            opening, data = first_words(judge, to, client, data) if data else (hello.Opening("other"), data)
            protocol = opening.protocol
            if protocol == "http":
                from immure.egress.plain import check_hosts

                data = check_hosts(judge, to, client, server, data)
            spend(len(data))
            server.sendall(data)
            tunnel.carry(client, server, spend if to.terms.budgeted else None)
        except Denied as denied:
            if protocol == "http":
                from immure.egress.plain import refuse

                refuse(client, denied)
            raise ConnectionAbortedError(denied.reason) from None
