"""Run each proxied connection in its own thread, limit how many are open, and let any thread cut (reset) one.

A thread blocked in `splice` or in OpenSSL holds no lock, so one busy connection never delays another.
"""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterable

from immure.errors import Denied
from immure.inside.core import linux
from immure.network import limits

_RESET = struct.pack("ii", 1, 0)


def reset_on_close(sock: socket.socket) -> None:
    """Make closing send a TCP reset, so that the peer cannot mistake truncated data for a complete stream."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


class Connection:
    """The sockets of one proxied connection, which any thread can cut."""

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()
        self._at_close: list[Callable[[], None]] = []
        self.is_cut = False

    def at_close(self, callback: Callable[[], None]) -> None:
        self._at_close.append(callback)

    def is_abandoned(self, client: socket.socket) -> bool:
        """Return whether the connection is cut or its client has closed. A half-close looks the same."""
        with self._lock:
            if self.is_cut or client.fileno() < 0:
                return True
            poll = select.poll()
            poll.register(client, select.POLLRDHUP)
            return bool(poll.poll(0))

    def own(self, sock: socket.socket) -> socket.socket:
        """Make a socket part of this connection, to be cut and closed with it."""
        with self._lock:
            if self.is_cut:
                sock.close()
                raise ConnectionAbortedError("the connection was cut")
            self._sockets.append(sock)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def drop(self, sock: socket.socket) -> None:
        with self._lock:
            self._sockets.remove(sock)
            sock.close()

    def cut(self) -> None:
        """Reset every socket, which wakes the threads that wait on them."""
        with self._lock:
            self.is_cut = True
            for sock in self._sockets:
                reset_on_close(sock)
                _disconnect(sock)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()
        while self._at_close:
            self._at_close.pop()()


def _disconnect(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        linux.disconnect(sock.fileno())
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


class Connections:
    """One sandbox's connections."""

    _total_open = 0
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._open: dict[Connection, threading.Thread] = {}
        self._closed = False

    def start(self, sock: socket.socket, serve: Callable[[Connection, socket.socket], None]) -> bool:
        """Serve a connection in a new thread. False, with the socket untouched, if there are too many."""
        connection = Connection()
        thread = threading.Thread(target=self._run, args=(connection, sock, serve), name="immure-net", daemon=True)
        with Connections._lock:
            crowded = Connections._total_open >= limits.ALL_CONNECTIONS
            if self._closed or len(self._open) >= (limits.GUARANTEED_CONNECTIONS if crowded else limits.CONNECTIONS):
                return False
            try:
                thread.start()
            except RuntimeError:  # The host has no more threads for us.
                return False
            self._open[connection] = thread
            Connections._total_open += 1
        return True

    def _run(
        self, connection: Connection, sock: socket.socket, serve: Callable[[Connection, socket.socket], None]
    ) -> None:
        try:
            serve(connection, connection.own(sock))
        except (OSError, Denied):  # One end has gone or broken its protocol, or the gate has said no.
            connection.cut()
        except BaseException:
            connection.cut()
            raise
        finally:
            connection.close()
            with Connections._lock:
                del self._open[connection]
                Connections._total_open -= 1

    def cut(self) -> None:
        with Connections._lock:
            self._closed, running = True, list(self._open)
        for connection in running:
            connection.cut()

    def close(self, timeout: float) -> None:
        """Give what has been sent a moment to arrive, then cut everything."""
        with Connections._lock:
            self._closed, running = True, dict(self._open)
        _join_all(running.values(), timeout)
        self.cut()
        _join_all(running.values(), 0.25)


def _join_all(threads: Iterable[threading.Thread], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
