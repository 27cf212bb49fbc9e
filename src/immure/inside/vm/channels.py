"""A channel copies data between a descriptor on this side of the bridge and its counterpart on the other side.

Each side sends only as many bytes as the other has given it credit for, so an unread channel holds up no other.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import struct
from collections import deque

from immure.inside.core import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    from immure.inside.vm.multiplexer import Multiplexer

    class Bridge(Protocol):
        multiplexer: Multiplexer
        is_guest: bool
        blocked: set[Channel]

        def send_packet(self, channel: Channel, body: bytes, descriptors: list[int]) -> None: ...

        def forget(self, channel: Channel) -> None: ...

        def send_terminal_states(self) -> None: ...


DATA, PACKET, CREDIT, END, CLOSE, DIAL, TERMINAL, NOTE, FINISH = range(9)

_WINDOW, _BLOCK, _MAX_PIPE_BYTES = 256 << 10, 64 << 10, 1 << 20
_SET_PIPE_SIZE = 1031
_SOCKETS = ("packets", "stream", "tcp")


class Channel:
    def __init__(self, bridge: Bridge, number: int, descriptor: int, kind: str) -> None:
        os.set_blocking(descriptor, False)
        self.number, self.descriptor, self.kind = number, descriptor, kind
        #: Channels whose earlier data must arrive before this one's, as a command's output must before its exit.
        self.ordered_after: list[Channel] = []
        self.is_open = True
        self._bridge, self._multiplexer = bridge, bridge.multiplexer
        self._socket = socket.socket(fileno=descriptor) if kind in _SOCKETS else None
        self._reads, self._writes = kind != "writer", kind != "reader"
        self._credit, self._credit_due = _WINDOW, 0
        self._queue: deque[tuple[bytes, list[int], list[tuple[Channel, int]]]] = deque()
        self._received = self._written = 0
        #: END or CLOSE, once the other side has said it.
        self._ending: int | None = None
        self._is_broken = False
        self._reset_on_close(True)
        self._update_watch()

    @property
    def is_delivering(self) -> bool:
        return self._writes

    def _reset_on_close(self, is_wanted: bool) -> None:
        """Choose whether closing resets a TCP connection, so that an abort is not mistaken for the end of the data."""
        if self._socket and self.kind == "tcp":
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_wanted, 0))

    def grant(self, amount: int) -> None:
        self._credit += amount
        self._update_watch()

    def queue(self, body: bytes, descriptors: list[int]) -> None:
        if not self._writes:
            wire.close_all(descriptors)
            return
        self._received += len(body)
        barriers = [(channel, channel._received) for channel in self.ordered_after if channel._queue]
        self._queue.append((body, descriptors, barriers))
        self.flush()

    def end(self, how: int) -> None:
        """Note that the other side sends no more. After CLOSE it receives no more either."""
        self._ending = how
        self._reads &= how == END
        self.flush()

    def _ready(self) -> None:
        if self._reads and self._credit > 0:
            self._read()
        self.flush()

    def _read(self) -> int:
        """Read what is available and send it to the other side. Returns the number of bytes."""
        try:
            if self._socket and self.kind == "packets":
                body, descriptors = wire.read_body(self._socket)
            else:
                body = os.read(self.descriptor, _BLOCK)
                descriptors = []
        except BlockingIOError:
            return 0
        except OSError:  # A reset, or a terminal that nothing has open.
            body, self._is_broken = b"", True
        for channel in self.ordered_after:
            channel._drain()
        if not body:
            self._reads = False
            self._is_broken |= self.kind in ("packets", "terminal")
            if not self._is_broken:
                self._multiplexer.send(END, self.number)
        elif self.kind == "packets":
            self._bridge.send_packet(self, body, descriptors)
        else:
            if self.kind == "terminal":  # The host must know that the echo is off before it shows a password prompt.
                self._bridge.send_terminal_states()
            self._multiplexer.send(DATA, self.number, body)
        self._credit -= len(body)
        return len(body)

    def _drain(self) -> None:
        """In the guest, forward all the data that is waiting, even beyond the credit. On the host, read nothing."""
        while self._reads and self._bridge.is_guest and self._credit >= -_MAX_PIPE_BYTES and self._read():
            pass
        self._update_watch()

    def flush(self) -> None:
        try:
            while self._queue and not self._is_blocked():
                self._write_first()
        except BlockingIOError:
            pass
        except OSError:
            self._is_broken = True
            self._discard()
        if self._credit_due >= _WINDOW // 4:
            self._multiplexer.send(CREDIT, self.number, struct.pack("<I", self._credit_due))
            self._credit_due = 0
        self._update_watch()

    def _is_blocked(self) -> bool:
        behind = [channel for channel, offset in self._queue[0][2] if channel._writes and channel._written < offset]
        for channel in behind:
            channel._enlarge_pipe()
        is_blocked = any(channel._queue for channel in behind)
        if is_blocked:
            self._bridge.blocked.add(self)
        else:
            self._bridge.blocked.discard(self)
        return is_blocked

    def _enlarge_pipe(self) -> None:
        """Make a pipe take all that is queued, since its reader may be waiting for the very reply that is blocked."""
        if self.kind == "writer":
            try:
                fcntl.fcntl(self.descriptor, _SET_PIPE_SIZE, _MAX_PIPE_BYTES)
            except OSError:
                return
            self.flush()

    def _write_first(self) -> None:
        body, descriptors, barriers = self._queue[0]
        if self._socket and self.kind == "packets":
            wire.send_body(self._socket, body, descriptors)
            count = len(body)
        else:
            count = os.write(self.descriptor, body)
        self._queue.popleft()
        wire.close_all(descriptors)
        if count < len(body):
            self._queue.appendleft((body[count:], [], barriers))
        self._written += count
        self._credit_due += count

    def _discard(self) -> None:
        self._writes = False
        self._bridge.blocked.discard(self)
        while self._queue:
            wire.close_all(self._queue.popleft()[1])

    def _update_watch(self) -> None:
        """Close the channel if it is finished, and otherwise update the events that it waits for."""
        if not self.is_open:
            return
        if self._ending and self._writes and not self._queue:
            self._writes = False
            self._reset_on_close(self._ending == CLOSE)
            if self._socket and self._reads:
                _shutdown_writing(self._socket)
        if not self._reads and (self._is_broken or not self._writes):
            self._close()
            return
        events = select.EPOLLIN if self._reads and self._credit > 0 else 0
        events |= select.EPOLLOUT if self._queue and self not in self._bridge.blocked else 0
        self._multiplexer.watch(self.descriptor, events, self._ready)

    def _close(self) -> None:
        self.is_open = False
        self._discard()
        self._multiplexer.watch(self.descriptor, 0, self._ready)
        if self._is_broken:
            self._multiplexer.send(CLOSE, self.number)
        if self._socket:
            self._socket.close()
        else:
            os.close(self.descriptor)
        self._bridge.forget(self)


def _shutdown_writing(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # It has been reset, which reading will show.
        sock.shutdown(socket.SHUT_WR)
