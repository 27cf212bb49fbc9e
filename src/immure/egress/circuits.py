"""Each connection has a thread and its sockets, within limits, and can be cut from outside.

A thread blocked in `splice` or in OpenSSL holds no lock, so one busy connection never delays another.
"""

import contextlib
import select
import socket
import struct
import threading
import time
from collections.abc import Callable

from immure.egress import limits
from immure.errors import Denied
from immure.inside import linux

_RESET = struct.pack("ii", 1, 0)


def reset_on_close(line: socket.socket) -> None:
    """So that its peer sees a failure, and cannot take what it has for the whole."""
    with contextlib.suppress(OSError):
        line.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


class Circuit:
    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []
        self._lock = threading.Lock()
        self._at_close: list[Callable[[], None]] = []
        self.is_cut = False

    def at_close(self, callback: Callable[[], None]) -> None:
        self._at_close.append(callback)

    def is_abandoned(self, client: socket.socket) -> bool:
        """Whether it is cut, or its client has closed. A client that has only finished sending looks the same."""
        with self._lock:
            if self.is_cut or client.fileno() < 0:
                return True
            poll = select.poll()
            poll.register(client, select.POLLRDHUP)
            return bool(poll.poll(0))

    def own(self, line: socket.socket) -> socket.socket:
        with self._lock:
            if self.is_cut:
                line.close()
                raise ConnectionAbortedError("the connection was cut")
            self._sockets.append(line)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return line

    def drop(self, line: socket.socket) -> None:
        with self._lock:
            self._sockets.remove(line)
            line.close()

    def cut(self) -> None:
        """Wake whatever waits on it. Each peer gets a reset."""
        with self._lock:
            self.is_cut = True
            for line in self._sockets:
                reset_on_close(line)
                _disconnect(line)

    def close(self) -> None:
        with self._lock:
            while self._sockets:
                self._sockets.pop().close()
        while self._at_close:
            self._at_close.pop()()


def _disconnect(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        linux.disconnect(line.fileno())
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)


class Circuits:
    """One sandbox's connections."""

    _everywhere = 0
    _lock = threading.Lock()

    def __init__(self) -> None:
        self._open: dict[Circuit, threading.Thread] = {}
        self._closed = False

    def start(self, line: socket.socket, serve: Callable[[Circuit, socket.socket], None]) -> bool:
        """Serve a connection in a new thread. False, with the socket untouched, if there are too many."""
        circuit = Circuit()
        thread = threading.Thread(target=self._run, args=(circuit, line, serve), name="immure-net", daemon=True)
        with Circuits._lock:
            crowded = Circuits._everywhere >= limits.ALL_CONNECTIONS
            if self._closed or len(self._open) >= (limits.GUARANTEED_CONNECTIONS if crowded else limits.CONNECTIONS):
                return False
            try:
                thread.start()
            except RuntimeError:  # The host has no more threads for us.
                return False
            self._open[circuit] = thread
            Circuits._everywhere += 1
        return True

    def _run(self, circuit: Circuit, line: socket.socket, serve: Callable[[Circuit, socket.socket], None]) -> None:
        try:
            serve(circuit, circuit.own(line))
        except (OSError, Denied):  # One end has gone or broken its protocol, or the gate has said no.
            circuit.cut()
        except BaseException:
            circuit.cut()
            raise
        finally:
            circuit.close()
            with Circuits._lock:
                del self._open[circuit]
                Circuits._everywhere -= 1

    def cut(self) -> None:
        with Circuits._lock:
            self._closed, running = True, list(self._open)
        for circuit in running:
            circuit.cut()

    def close(self, patience: float) -> None:
        """Give what has been sent a moment to arrive, then cut everything."""
        with Circuits._lock:
            self._closed, running = True, dict(self._open)
        for cut_first, seconds in ((False, patience), (True, 0.25)):
            deadline = time.monotonic() + seconds
            for circuit in running if cut_first else ():
                circuit.cut()
            for thread in running.values():
                thread.join(max(deadline - time.monotonic(), 0))
