"""A buffered, non-blocking socket with optional TLS. The HTTP proxy has one to the client and one to the server."""

import collections
import contextlib
import itertools
import math
import select
import socket
import ssl
import time
from collections.abc import Callable

from immure.network import limits
from immure.network.transport.tunnel import finish

Filter = Callable[[bytes], bytes]

_RECORD = 16 << 10


class Stream:
    def __init__(self, sock: socket.socket, already_read: bytes = b"") -> None:
        sock.setblocking(False)
        self.socket = sock
        self.tls: ssl.SSLObject | None = None
        #: The peer will send no more.
        self.has_ended = False
        #: The peer has sent something within TLS.
        self.has_spoken = False
        #: The peer has ended its TLS with `close_notify`, without which what it sent may have been cut short.
        self.has_close_notify = False
        #: Whether `end` sends `close_notify`.
        self.sends_close_notify = True
        #: The peer may answer and close without reading all that it is sent, so a failed write only stops the writing.
        self.may_stop_reading = False
        self.unsent = 0
        self._is_ending = self._was_reset = False
        self._early = already_read
        self._queue: collections.deque[memoryview] = collections.deque()

    def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Make the TLS handshake: as the client if `server_name` is given, or else as the server."""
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
            except ssl.SSLError:
                self.may_stop_reading = True  # A failure to send the alert must not hide its cause.
                raise
            finally:
                self._enqueue(self._outgoing.read())
            wait([self], [self], deadline)

    def read(self) -> bytes:
        """Return the data that has arrived, which may be nothing."""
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
            self.has_ended = self.has_close_notify = True
        self.has_spoken |= bool(pieces)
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
            if self._was_reset and not data:  # The kernel reports a reset only once, and a write already got it.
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
        """Shut down the sending side once everything queued has been sent. This does not wait."""
        if self._is_ending:
            return
        if self.tls and self.sends_close_notify:
            with contextlib.suppress(ssl.SSLError):  # `unwrap` raises until the peer's `close_notify` arrives.
                self.tls.unwrap()
            self._queue.append(close_notify := memoryview(self._outgoing.read()))
            self.unsent += len(close_notify)
        self._is_ending = True
        with contextlib.suppress(ConnectionError):  # The peer has closed already.
            self.flush()

    def finish(self) -> None:
        """Wait until everything queued has been sent, and shut down the sending side."""
        self.end()
        while self.unsent:
            wait([], [self])

    def linger(self) -> None:
        """Finish, then discard input until the peer stops. Closing on unread data sends a reset, losing our reply."""
        self.finish()
        deadline = time.monotonic() + 2
        with contextlib.suppress(OSError):
            while not self.has_ended:
                wait([self], [], deadline)
                self._receive()


def wait(readers: list[Stream], writers: list[Stream], deadline: float = math.inf) -> list[Stream]:
    """Flush `writers` as they drain, until something happens. Returns the readers that have something."""
    wanted = dict.fromkeys(readers, select.POLLIN)
    for stream in writers:
        wanted[stream] = wanted.get(stream, 0) | (select.POLLOUT if stream.unsent else 0)
    poll = select.poll()
    by_descriptor = {stream.socket.fileno(): stream for stream in wanted}
    for descriptor, stream in by_descriptor.items():
        if wanted[stream] or not stream.has_ended:  # With no events wanted, `poll` still reports a reset.
            poll.register(descriptor, wanted[stream])
    happened: dict[Stream, int] = {}
    while not happened:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        for descriptor, events in poll.poll(None if seconds == math.inf else seconds * 1000):
            if wanted[by_descriptor[descriptor]]:
                happened[by_descriptor[descriptor]] = events
            elif events & select.POLLERR or not any(wanted.values()):
                raise ConnectionResetError("the connection was reset")
            else:  # The peer has closed with data still to be read, for which there is no room yet.
                poll.unregister(descriptor)
    for stream, events in happened.items():
        if wanted[stream] & select.POLLOUT and events & ~select.POLLIN:
            stream.flush()
    return [stream for stream, events in happened.items() if stream in readers and events & ~select.POLLOUT]


def pump(client: Stream, server: Stream, outward: Filter, inward: Filter) -> None:
    """Relay both ways until both have ended. Each filter gets every piece, and an empty one at the end."""
    directions = {client: (server, outward), server: (client, inward)}
    ready = [stream for stream in directions if stream.has_more or stream.has_ended]
    while directions:
        for stream in ready:
            sink, convert = directions[stream]
            if data := stream.read():
                sink.write(convert(data))
            if stream.has_ended:
                sink.write(convert(b""))
                sink.end()
                del directions[stream]
        if directions:
            ready = wait([stream for stream, (sink, _) in directions.items() if not sink.is_full], [client, server])
    client.finish()
    server.finish()
