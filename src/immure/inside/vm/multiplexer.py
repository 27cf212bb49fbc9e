"""Send and receive frames on the one byte stream between a guest and its host, and run the event loop."""

from __future__ import annotations

import errno
import os
import select
import struct
from collections.abc import Callable

_HEADER = struct.Struct("<BQI")
#: The longest valid frame is a request with 2 MiB of arguments, all escaped.
_MAX_FRAME_BYTES = 16 << 20


class Multiplexer:
    def __init__(self, stream: int, on_frame: Callable[[int, int, bytes], None]) -> None:
        """`on_frame` gets the kind, the channel's number and the body of each frame that arrives."""
        os.set_blocking(stream, False)
        self._stream, self._on_frame = stream, on_frame
        self._incoming, self._outgoing = bytearray(), bytearray()
        self._epoll = select.epoll()
        self._watched: dict[int, tuple[int, Callable[[], None]]] = {}

    def send(self, kind: int, number: int, body: bytes = b"") -> None:
        self._outgoing += _HEADER.pack(kind, number, len(body))
        self._outgoing += body

    def watch(self, descriptor: int, events: int, ready: Callable[[], None]) -> None:
        """Call `ready` on these events. Before closing a descriptor, call this with `events` 0 to remove it."""
        before = self._watched.pop(descriptor, (0, ready))[0]
        if events:
            self._watched[descriptor] = events, ready
        if events != before:
            if not events:
                self._epoll.unregister(descriptor)
            else:
                (self._epoll.modify if before else self._epoll.register)(descriptor, events)

    def run_once(self, timeout: float) -> None:
        """Wait once, and serve whatever is ready. Raises EOFError when the other side has gone."""
        self._write()
        self.watch(self._stream, select.EPOLLIN | (select.EPOLLOUT if self._outgoing else 0), self._read)
        for descriptor, _ in self._epoll.poll(timeout):
            if watched := self._watched.get(descriptor):
                watched[1]()

    def _write(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: os.write(self._stream, self._outgoing)]
        except BlockingIOError:
            return

    def _read(self) -> None:
        try:
            for _ in range(32):  # A guest's port gives one page at a time.
                if not (data := os.read(self._stream, 1 << 16)):
                    raise EOFError
                self._incoming += data
        except BlockingIOError:
            pass
        while len(self._incoming) >= _HEADER.size:
            kind, number, length = _HEADER.unpack_from(self._incoming)
            if length > _MAX_FRAME_BYTES:
                raise OSError(errno.EPROTO, "a frame is too long")
            if len(self._incoming) < _HEADER.size + length:
                return
            body = bytes(self._incoming[_HEADER.size : _HEADER.size + length])
            del self._incoming[: _HEADER.size + length]
            self._on_frame(kind, number, body)
