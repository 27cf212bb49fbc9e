"""Bodies that must be whole before any of them is sent: to be signed, or to be shown to a person."""

import threading

from immure.egress import limits
from immure.egress.judge import Destination, Judge
from immure.text import size


class HeldBody:
    """Its owner must `drop` it."""

    _everywhere = 0
    _lock = threading.Lock()

    def __init__(self, judge: Judge, to: Destination, purpose: str) -> None:
        self._judge, self._to, self._purpose = judge, to, purpose
        self.data = bytearray()

    def add(self, data: bytes) -> None:
        """Raises `Denied` if there is no room."""
        with HeldBody._lock:
            room = min(limits.HELD_BODY - len(self.data), limits.ALL_HELD_BODIES - HeldBody._everywhere)
            if len(data) <= room:
                HeldBody._everywhere += len(data)
                self.data += data
                return
        most = size(limits.HELD_BODY)
        reason = f"a body that must be held to be {self._purpose} has at most {most}, and less on a crowded host"
        raise self._judge.over_limit("network.request", str(self._to), reason)

    def drop(self) -> None:
        with HeldBody._lock:
            HeldBody._everywhere -= len(self.data)
            self.data = bytearray()
