"""Where the process wall's connections arrive: init sends each one, with the address that was dialled."""

import json
import socket

import msgspec

from immure.inside import wire


class _Dialled(msgspec.Struct, forbid_unknown_fields=True):
    address: str
    port: int


class Passed(socket.socket):
    dialled: tuple[str, int]


class Passes(socket.socket):
    """It stands in for a listener."""

    def accept(self) -> tuple[socket.socket, object]:
        body, descriptors = wire.receive(self)
        if not body:
            raise OSError("init has ended")
        try:
            dialled = msgspec.convert(json.loads(body), _Dialled)
            socket.inet_aton(dialled.address)
            (descriptor,) = descriptors
            line = Passed(fileno=descriptor)
        except (ValueError, RecursionError, OSError):
            wire.close_all(descriptors)
            raise ConnectionAbortedError("init sent no connection") from None
        line.dialled = dialled.address, dialled.port
        return line, line.dialled
