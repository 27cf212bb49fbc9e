"""Buffer a whole request body before any of it is sent, so that it can be signed or shown to a person."""

import threading

from immure.network import limits
from immure.network.decisions import Destination
from immure.text import size


class BufferedBody:
    """A request body in memory, within limits for each body and for all together. Its owner must `drop` it."""

    _total_bytes = 0
    _lock = threading.Lock()

    def __init__(self, destination: Destination, purpose: str) -> None:
        self._destination, self._purpose = destination, purpose
        self.data = bytearray()

    def add(self, data: bytes) -> None:
        """Append a piece of the body. Raises `Denied` if there is no room."""
        with BufferedBody._lock:
            room = min(limits.HELD_BODY - len(self.data), limits.ALL_HELD_BODIES - BufferedBody._total_bytes)
            if len(data) <= room:
                BufferedBody._total_bytes += len(data)
                self.data += data
                return
        most = size(limits.HELD_BODY)
        reason = f"a body that must be held to be {self._purpose} has at most {most}, and less on a crowded host"
        raise self._destination.gate.over_limit("network.request", str(self._destination), reason)

    def drop(self) -> None:
        with BufferedBody._lock:
            BufferedBody._total_bytes -= len(self.data)
            self.data = bytearray()
