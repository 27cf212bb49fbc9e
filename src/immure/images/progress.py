"""Say on standard error how a pull is going. An image that is already in the cache says nothing."""

import contextlib
import sys
import time
from collections.abc import Callable

from immure import text

_REDRAW = 0.2


class Progress:
    def __init__(self, name: str, tick: Callable[[], None]) -> None:
        """`tick` is called often, and ends the pull by raising."""
        self._name, self.tick = name, tick
        self._drawn_at = 0.0
        self._has_waited = False

    def say(self, message: str) -> None:
        self._write(f"immure: {text.harmless(self._name)}: {message}\n")

    def waiting(self) -> None:
        self.tick()
        if not self._has_waited:
            self._has_waited = True
            self.say("waiting for another command that is pulling or pruning it")

    def count(self, done: int, total: int) -> None:
        self.tick()
        if time.monotonic() > self._drawn_at + _REDRAW and sys.stderr and sys.stderr.isatty():
            self._drawn_at = time.monotonic()
            self._write(f"  {text.size(done)} of {text.size(total)}\r")

    def clear(self) -> None:
        self._write("")
        self._drawn_at = 0.0

    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # Nobody is listening.
            sys.stderr.write("\x1b[K" * bool(self._drawn_at) + line)
            sys.stderr.flush()
