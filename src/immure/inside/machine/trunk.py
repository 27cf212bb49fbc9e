"""One byte stream between a guest and its host, cut into frames, and the loop that waits on it and on all else."""

from __future__ import annotations

import errno
import os
import select
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_HEAD = struct.Struct("<BQI")
#: The longest is an order with 2 MiB of arguments, all escaped.
_MOST_FRAME = 16 << 20


class Trunk:
    def __init__(self, stream: int, take: Callable[[int, int, bytes], None]) -> None:
        """`take` gets the kind, the lane's number and the body of each frame that arrives."""
        os.set_blocking(stream, False)
        self._stream, self._take = stream, take
        self._arrived, self._leaving = bytearray(), bytearray()
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], None]]] = {}

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        self._leaving += _HEAD.pack(kind, number, len(body))
        self._leaving += body

    def watch(self, descriptor: int, events: int, ready: Callable[[], None]) -> None:
        """With no events it is forgotten, which must come before it is closed."""
        before = self._watched.pop(descriptor, (0, ready))[0]
        if events:
            self._watched[descriptor] = events, ready
        if events != before:
            if not events:
                self._epoll.unregister(descriptor)
            else:
                (self._epoll.modify if before else self._epoll.register)(descriptor, events)

    def turn(self, patience: float) -> None:
        """Wait once, and serve whatever is ready. Raises EOFError when the other side has gone."""
        self._write()
        self.watch(self._stream, select.EPOLLIN | (select.EPOLLOUT if self._leaving else 0), self._read)
        for descriptor, _ in self._epoll.poll(patience):
            if watched := self._watched.get(descriptor):
                watched[1]()

    def _write(self) -> None:
        try:
            while self._leaving:
                del self._leaving[: os.write(self._stream, self._leaving)]
        except BlockingIOError:
            return

    def _read(self) -> None:
        try:
            for _ in range(32):  # A guest's port gives one page at a time.
                if not (data := os.read(self._stream, 1 << 16)):
                    raise EOFError
                self._arrived += data
        except BlockingIOError:
            pass
        while len(self._arrived) >= _HEAD.size:
            kind, number, length = _HEAD.unpack_from(self._arrived)
            if length > _MOST_FRAME:
                raise OSError(errno.EPROTO, "a frame is too long")
            if len(self._arrived) < _HEAD.size + length:
                return
            body = bytes(self._arrived[_HEAD.size : _HEAD.size + length])
            del self._arrived[: _HEAD.size + length]
            self._take(kind, number, body)
