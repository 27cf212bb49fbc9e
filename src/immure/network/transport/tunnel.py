"""Carry bytes both ways between two sockets, unread, with back-pressure and no time-out."""

import contextlib
import fcntl
import os
import socket
import threading
from collections.abc import Callable, Iterator

from immure.network.transport.connections import Connection

_SMALL, _LARGE = 1 << 16, 1 << 20
#: Seconds to pass on what a server said before it reset the connection, such as why it refuses an upload.
_DRAIN_SECONDS = 1.0
# The kernel shrinks all of a user's new pipes once they hold 64 MiB between them.
_large_pipes = threading.Semaphore(16)


@contextlib.contextmanager
def relaying(connection: Connection, source: socket.socket, sink: socket.socket) -> Iterator[None]:
    """Relay one direction in a second thread, while the `with` block relays the other. Leaving waits for both."""

    def run() -> None:
        try:
            relay(source, sink)
        except OSError:
            connection.cut()

    thread = threading.Thread(target=run, name="immure-net", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise OSError(str(error)) from None
    try:
        yield
    except BaseException:
        if not _is_connected(source):
            thread.join(_DRAIN_SECONDS)
        connection.cut()
        raise
    finally:
        thread.join()


def relay(source: socket.socket, sink: socket.socket, check: Callable[[int], None] | None = None) -> None:
    """Relay until the source ends. `check` is told each piece's length before it is sent, and may raise."""
    while data := source.recv(_SMALL):
        if check:
            check(len(data))
        sink.sendall(data)
        if len(data) == _SMALL:
            _splice(source.fileno(), sink.fileno(), check)
            break
    # The kernel reports a reset only once. If the thread that writes to `source` got it, the read above saw a clean
    # end. Do not pass that on as one: the other thread will pass on the reset.
    if _is_connected(source) or source.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        finish(sink)


def _is_connected(sock: socket.socket) -> bool:
    try:
        sock.getpeername()
    except OSError:
        return False
    return True


def finish(sink: socket.socket) -> None:
    with contextlib.suppress(OSError):  # The peer has closed already.
        sink.shutdown(socket.SHUT_WR)


def _splice(source: int, sink: int, check: Callable[[int], None] | None) -> None:
    """Relay bulk data through a pipe, so that the bytes stay in the kernel."""
    reader, writer = os.pipe()
    is_large = _large_pipes.acquire(blocking=False)
    try:
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, _LARGE if is_large else _SMALL)
        while count := os.splice(source, writer, _LARGE):
            if check:
                check(count)
            while count:
                count -= os.splice(reader, sink, count)
    finally:
        os.close(reader)
        os.close(writer)
        if is_large:
            _large_pipes.release()
