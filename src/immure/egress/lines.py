"""One side of an opened connection: a socket that never blocks, perhaps with TLS on it."""

import collections
import contextlib
import itertools
import math
import select
import socket
import ssl
import time
from collections.abc import Callable

from immure.egress import limits
from immure.egress.tunnel import finish

Filter = Callable[[bytes], bytes]

_RECORD = 16 << 10


class Line:
    def __init__(self, sock: socket.socket, already_read: bytes = b"") -> None:
        sock.setblocking(False)
        self.socket = sock
        self.tls: ssl.SSLObject | None = None
        #: The peer will send no more.
        self.has_ended = False
        #: The peer may answer and close without reading all that it is sent, so a failed write only stops the writing.
        self.may_stop_reading = False
        self.unsent = 0
        self._is_ending = self._was_reset = False
        self._early = already_read
        self._queue: collections.deque[memoryview] = collections.deque()

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """As the client if `server_name` is given, or else as the server."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._incoming, self._outgoing, server_name is None, server_name)
        deadline = time.monotonic() + limits.HANDSHAKE_SECONDS
        while True:
            self._incoming.write(self._receive())
            try:
                return self.tls.do_handshake()
            except ssl.SSLWantReadError:
                if self.has_ended:
                    raise ConnectionError("it closed during the TLS handshake") from None
            finally:
                self._enqueue(self._outgoing.read())
            wait([self], [self], deadline)

    def read(self) -> bytes:
        """What has arrived, which may be nothing."""
        data = self._receive()
        if self.tls is None:
            return data
        self._incoming.write(data)
        pieces = []
        try:
            while self._incoming.pending or self.tls.pending():
                if not (piece := self.tls.read(_RECORD)):
                    raise ssl.SSLZeroReturnError
                pieces.append(piece)
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.has_ended = True
        self._enqueue(self._outgoing.read())
        return b"".join(pieces)

    @property
    def has_more(self) -> bool:
        """Whether `read` may give something although the socket is not readable."""
        return bool(self._early or (self.tls and self._incoming.pending))

    def _receive(self) -> bytes:
        data, self._early = self._early, b""
        if not data and not self.has_ended:
            try:
                data = self.socket.recv(limits.WINDOW)
            except BlockingIOError:
                return b""
            if self._was_reset and not data:  # The kernel reports a reset once, and a write was told.
                raise ConnectionResetError("the connection was reset")
            self.has_ended = not data
        return data

    def write(self, data: bytes) -> None:
        if self.tls and data:
            self.tls.write(data)
            data = self._outgoing.read()
        self._enqueue(data)

    def _enqueue(self, data: bytes) -> None:
        if data:
            self._queue.append(memoryview(data))
            self.unsent += len(data)
            self.flush()

    def flush(self) -> None:
        try:
            count = self.socket.sendmsg(itertools.islice(self._queue, 64), (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return
        except ConnectionError as error:
            self._was_reset |= isinstance(error, ConnectionResetError)
            self._queue.clear()
            self.unsent = count = 0
            if not self.may_stop_reading:
                raise
        self.unsent -= count
        while self._queue and count >= len(self._queue[0]):
            count -= len(self._queue.popleft())
        if count:
            self._queue[0] = self._queue[0][count:]
        if self._is_ending and not self.unsent:
            finish(self.socket)

    @property
    def is_full(self) -> bool:
        return self.unsent >= limits.WINDOW

    def end(self) -> None:
        """Queue the end behind all that has been written."""
        if self._is_ending:
            return
        if self.tls:
            with contextlib.suppress(ssl.SSLError):  # It would like to wait for the peer's goodbye.
                self.tls.unwrap()
            self._queue.append(goodbye := memoryview(self._outgoing.read()))
            self.unsent += len(goodbye)
        self._is_ending = True
        with contextlib.suppress(ConnectionError):  # Its peer has closed already.
            self.flush()

    def finish(self) -> None:
        """Send all that is queued, and then the end."""
        self.end()
        while self.unsent:
            wait([], [self])

    def linger(self) -> None:
        """Finish, and let the peer stop sending first: closing on unread data would reset what it has yet to read."""
        self.finish()
        deadline = time.monotonic() + 2
        with contextlib.suppress(OSError):
            while not self.has_ended:
                wait([self], [], deadline)
                self._receive()


def wait(readers: list[Line], writers: list[Line], deadline: float = math.inf) -> list[Line]:
    """Flush `writers` as they drain, until something happens. Returns the readers that have something."""
    lines = {line.socket.fileno(): line for line in (*readers, *writers)}
    wanted = {
        descriptor: select.POLLIN * (line in readers) | select.POLLOUT * (line in writers and line.unsent > 0)
        for descriptor, line in lines.items()
    }
    poll = select.poll()
    for descriptor, events in wanted.items():
        if events or not lines[descriptor].has_ended:  # With no events it still reports a reset.
            poll.register(descriptor, events)
    while True:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        happened = dict(poll.poll(None if seconds == math.inf else seconds * 1000))
        for descriptor in [each for each in happened if not wanted[each]]:
            if happened.pop(descriptor) & select.POLLERR or not any(wanted.values()):
                raise ConnectionResetError("the connection was reset")
            poll.unregister(descriptor)  # It has closed with data still to be read, for which there is no room yet.
        if happened:
            break
    for descriptor, events in happened.items():
        if wanted[descriptor] & select.POLLOUT and events & ~select.POLLIN:
            lines[descriptor].flush()
    return [lines[each] for each, events in happened.items() if lines[each] in readers and events & ~select.POLLOUT]


def first_from(line: Line, *, unless: Line | None = None) -> bytes:
    """Wait for a line with nothing unsent to say something, and read once. Nothing, if `unless` speaks first."""
    poll, descriptor = select.poll(), line.socket.fileno()
    poll.register(descriptor, select.POLLIN)
    if unless:
        poll.register(unless.socket, select.POLLIN)
    return line.read() if descriptor in dict(poll.poll()) else b""


def pump(client: Line, server: Line, outward: Filter, inward: Filter) -> None:
    """Carry both ways until both have ended. Each filter gets every piece, and an empty one at the end."""
    open_ways = {client: (server, outward), server: (client, inward)}
    ready = [line for line in open_ways if line.has_more or line.has_ended]
    while open_ways:
        for line in ready:
            sink, convert = open_ways[line]
            if data := line.read():
                sink.write(convert(data))
            if line.has_ended:
                sink.write(convert(b""))
                sink.end()
                del open_ways[line]
        if open_ways:
            ready = wait([line for line, (sink, _) in open_ways.items() if not sink.is_full], [client, server])
    client.finish()
    server.finish()
