"""Tell a client that rejected the task's certificate from one that opened a spare connection and never used it.

A client that pins certificates sends no TLS alert. It finishes the handshake, and then disconnects without a request.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

_MAX_DESTINATIONS = 100
_DENIAL_TIMEOUT = 1.0


class Handshakes:
    """Tracks one sandbox's intercepted TLS connections, and when each destination last got a request."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._last_requests: dict[str, float] = {}
        self._open: list[Callable[[], bool]] = []

    def note_request(self, destination: str) -> None:
        with self._changed:
            self._last_requests.pop(destination, None)
            self._last_requests[destination] = time.monotonic()
            if len(self._last_requests) > _MAX_DESTINATIONS:
                del self._last_requests[next(iter(self._last_requests))]

    def has_requested(self, destination: str, *, since: float) -> bool:
        """Return whether any connection has carried a request to `destination` after the monotonic time `since`."""
        return self._last_requests.get(destination, 0) > since

    @contextlib.contextmanager
    def watching(self, has_left_silently: Callable[[], bool]) -> Iterator[None]:
        """Track a connection until it has ended and any denial of it has been recorded."""
        with self._changed:
            self._open.append(has_left_silently)
        try:
            yield
        finally:
            with self._changed:
                self._open.remove(has_left_silently)
                self._changed.notify_all()

    def await_denials(self) -> None:
        """Wait until clients that left have their denials recorded. A program can exit before the proxy notices."""
        with self._changed:
            self._changed.wait_for(lambda: not any(has_left() for has_left in self._open), _DENIAL_TIMEOUT)
