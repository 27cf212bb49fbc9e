"""Report the local addresses that the workload connects to and binds, so that a missing grant can be explained."""

from __future__ import annotations

import contextlib
import os
import socket
import struct

from immure.inside.core import linux
from immure.inside.core.calls import CONTINUE, SystemCall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.files.resolver import PathResolver
    from immure.inside.files.supervisor import SupervisorConnection

_MAX_REPORTED = 1000
_MAX_ADDRESS_LENGTH = 128
_LOCAL_IPV6 = (bytes(16), bytes(15) + b"\x01", bytes(10) + b"\xff\xff\x7f\x00\x00\x01")


class SocketNames:
    def __init__(self, resolver: PathResolver, supervisor: SupervisorConnection) -> None:
        self._resolver, self._supervisor = resolver, supervisor
        self._reported: set[tuple[int | str, bool]] = set()

    def note(self, call: SystemCall) -> int:
        """Report the address of a `connect` or a `bind` once. Nothing is decided here."""
        with contextlib.suppress(OSError, struct.error):
            address = self._address(call)
            is_own = call.name == "bind"
            if address and (address, is_own) not in self._reported and len(self._reported) < _MAX_REPORTED:
                self._reported.add((address, is_own))
                self._supervisor.notify({"kind": "socket", "address": address, "is_own": is_own})
        return CONTINUE

    def _address(self, call: SystemCall) -> int | str | None:
        """Return a Unix socket's path, or a port on loopback."""
        data = call.read(call.arguments[1], max(min(call.integer(2), _MAX_ADDRESS_LENGTH), 0))
        (family,) = struct.unpack_from("H", data)
        if family == socket.AF_UNIX:
            path = os.fsdecode(data[2:].partition(b"\0")[0])
            return path and self._resolver.absolute(call, linux.AT_FDCWD, path)
        is_local = data[4:5] in (b"\x7f", b"\0") if family == socket.AF_INET else data[8:24] in _LOCAL_IPV6
        return int.from_bytes(data[2:4], "big") if is_local else None
