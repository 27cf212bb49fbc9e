"""Report the progress of a pull on standard error. Nothing is printed for an image that is already cached."""

import contextlib
import sys
import time
from collections.abc import Callable

from immure import text

_REDRAW = 0.2


class Progress:
    def __init__(self, name: str, tick: Callable[[], None]) -> None:
        """`tick` is called often during the pull, and can cancel it by raising an exception."""
        self._name, self.tick = name, tick
        self._drawn_at = 0.0
        self._has_waited = False

    def say(self, message: str) -> None:
        self._write(f"immure: {text.escape_controls(self._name)}: {message}\n")

    def waiting(self, activity: str = "pulling or pruning") -> None:
        """Say, once, that another command holds the lock."""
        self.tick()
        if not self._has_waited:
            self._has_waited = True
            self.say(f"waiting for another command that is {activity} it")

    def count(self, done: int, total: int) -> None:
        self.tick()
        if time.monotonic() > self._drawn_at + _REDRAW and sys.stderr and sys.stderr.isatty():
            self._drawn_at = time.monotonic()
            self._write(f"  {text.size(done)} of {text.size(total)}\r")

    def clear(self) -> None:
        self._write("")
        self._drawn_at = 0.0

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # Standard error is closed or missing.
            sys.stderr.write(f"\x1b[K{line}" if self._drawn_at else line)
            sys.stderr.flush()
