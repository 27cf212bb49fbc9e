"""Receive connections from a sandbox behind the process wall, which has no network namespace to listen in.

The sandbox's init passes each connection over a Unix socket, with the address that the workload dialled.
"""

import json
import socket

import msgspec

from immure.inside.core import wire


class _Dialled(msgspec.Struct, forbid_unknown_fields=True):
    address: str
    port: int


class HandedSocket(socket.socket):
    dialled: tuple[str, int]


class HandoffListener(socket.socket):
    """A socket on which init sends connections, with the `accept` of a listener."""

    def accept(self) -> tuple[socket.socket, object]:
        body, descriptors = wire.receive(self)
        if not body:
            raise OSError("init has ended")
        try:
            dialled = msgspec.convert(json.loads(body), _Dialled)
            socket.inet_aton(dialled.address)
            (descriptor,) = descriptors
            sock = HandedSocket(fileno=descriptor)
        except (ValueError, RecursionError, OSError):
            wire.close_all(descriptors)
            raise ConnectionAbortedError("init sent no connection") from None
        sock.dialled = dialled.address, dialled.port
        return sock, sock.dialled
