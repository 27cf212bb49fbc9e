"""A lane: one descriptor on this side of the bridge, joined to its twin on the other.

Each side sends only as much as the other has room for, so a lane that nobody reads holds up no other.
"""

from __future__ import annotations

import fcntl
import os
import select
import socket
import struct
from collections import deque

from immure.inside import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from immure.inside.machine.trunk import Trunk

    class Bridge(Protocol):
        trunk: Trunk
        is_guest: bool
        held: set[Lane]

        def send_packet(self, lane: Lane, body: bytes, descriptors: list[int]) -> None: ...

        def forget(self, lane: Lane) -> None: ...


DATA, PACKET, CREDIT, END, CLOSE, DIAL, TERMINAL, NOTE, FINISH = range(9)

_WINDOW, _BLOCK, _LARGEST_PIPE = 256 << 10, 64 << 10, 1 << 20
_SET_PIPE_SIZE = 1031
_SOCKETS = ("packets", "stream", "tcp")


class Lane:
    def __init__(self, bridge: Bridge, number: int, descriptor: int, kind: str) -> None:
        os.set_blocking(descriptor, False)
        self.number, self.descriptor, self.kind = number, descriptor, kind
        #: Lanes whose data, if written before this one's, must also arrive before it: a command's output and its end.
        self.follows: list[Lane] = []
        self.is_open = True
        self._bridge, self._trunk = bridge, bridge.trunk
        self._socket = socket.socket(fileno=descriptor) if kind in _SOCKETS else None
        self._reads, self._writes = kind != "writer", kind != "reader"
        self._credit, self._owed = _WINDOW, 0
        self._queue: deque[tuple[bytes, list[int], list[tuple[Lane, int]]]] = deque()
        self._received = self._written = 0
        #: END or CLOSE, once the other side has said it.
        self._ending: int | None = None
        self._is_broken = False
        self._reset_on_close(True)
        self._settle()

    @property
    def is_delivering(self) -> bool:
        return self._writes

    def _reset_on_close(self, is_wanted: bool) -> None:
        """A cut, or the end of this process, must not pass for the end of the data."""
        if self._socket and self.kind == "tcp":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_wanted, 0))

    def grant(self, amount: int) -> None:
        self._credit += amount
        self._settle()

    def queue(self, body: bytes, descriptors: list[int]) -> None:
        if not self._writes:
            wire.close_all(descriptors)
            return
        self._received += len(body)
        self._queue.append((body, descriptors, [(lane, lane._received) for lane in self.follows if lane._queue]))
        self.flush()

    def end(self, how: int) -> None:
        """The other side sends no more. After CLOSE it takes no more either."""
        self._ending = how
        self._reads &= how == END
        self.flush()

    def _ready(self) -> None:
        if self._reads and self._credit > 0:
            self._read()
        self.flush()

    def _read(self) -> int:
        """Send on what is there, and return how much that was."""
        try:
            if self._socket and self.kind == "packets":
                body, descriptors = wire.read_body(self._socket)
            else:
                body, descriptors = os.read(self.descriptor, _BLOCK), []
        except BlockingIOError:
            return 0
        except OSError:  # A reset, or a terminal that nothing has open.
            body, self._is_broken = b"", True
        for lane in self.follows:
            lane._catch_up()
        if not body:
            self._reads = False
            self._is_broken |= self.kind in ("packets", "terminal")
            if not self._is_broken:
                self._trunk.send(END, self.number)
        elif self.kind == "packets":
            self._bridge.send_packet(self, body, descriptors)
        else:
            self._trunk.send(DATA, self.number, body)
        self._credit -= len(body)
        return len(body)

    def _catch_up(self) -> None:
        """In the guest, send on all that has been written, even without credit."""
        while self._reads and self._bridge.is_guest and self._credit >= -_LARGEST_PIPE and self._read():
            pass
        self._settle()

    def flush(self) -> None:
        try:
            while self._queue and not self._is_held():
                self._write_first()
        except BlockingIOError:
            pass
        except OSError:
            self._is_broken = True
            self._discard()
        if self._owed >= _WINDOW // 4:
            self._trunk.send(CREDIT, self.number, struct.pack("<I", self._owed))
            self._owed = 0
        self._settle()

    def _is_held(self) -> bool:
        behind = [lane for lane, mark in self._queue[0][2] if lane._writes and lane._written < mark]
        for lane in behind:
            lane._make_room()
        is_held = any(lane._queue for lane in behind)
        (self._bridge.held.add if is_held else self._bridge.held.discard)(self)
        return is_held

    def _make_room(self) -> None:
        """Its reader may be waiting for the very reply that is held."""
        if self.kind == "writer":
            try:
                fcntl.fcntl(self.descriptor, _SET_PIPE_SIZE, _LARGEST_PIPE)
            except OSError:
                return
            self.flush()

    def _write_first(self) -> None:
        body, descriptors, marks = self._queue[0]
        if self._socket and self.kind == "packets":
            wire.send_body(self._socket, body, descriptors)
            count = len(body)
        else:
            count = os.write(self.descriptor, body)
        self._queue.popleft()
        wire.close_all(descriptors)
        if count < len(body):
            self._queue.appendleft((body[count:], [], marks))
        self._written += count
        self._owed += count

    def _discard(self) -> None:
        self._writes = False
        self._bridge.held.discard(self)
        while self._queue:
            wire.close_all(self._queue.popleft()[1])

    def _settle(self) -> None:
        """Close what is finished, and wait for the rest."""
        if not self.is_open:
            return
        if self._ending and self._writes and not self._queue:
            self._writes = False
            self._reset_on_close(self._ending == CLOSE)
            if self._socket and self._reads:
                _shut(self._socket)
        if not self._reads and (self._is_broken or not self._writes):
            self._close()
            return
        events = select.EPOLLIN if self._reads and self._credit > 0 else 0
        events |= select.EPOLLOUT if self._queue and self not in self._bridge.held else 0
        self._trunk.watch(self.descriptor, events, self._ready)

    def _close(self) -> None:
        self.is_open = False
        self._discard()
        self._trunk.watch(self.descriptor, 0, self._ready)
        if self._is_broken:
            self._trunk.send(CLOSE, self.number)
        if self._socket:
            self._socket.close()
        else:
            os.close(self.descriptor)
        self._bridge.forget(self)


def _shut(sock: socket.socket) -> None:
    try:  # noqa: SIM105
        sock.shutdown(socket.SHUT_WR)
    except OSError:  # It has been reset, which reading will show.
        pass
