"""Relay a command's output to a terminal, filtering out the escape sequences that it may not send."""

import contextlib
import os
import re
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from immure.cli.terminal.escapes import EscapeFilter
from immure.cli.terminal.relay import OutputRelay
from immure.cli.terminal.user_terminal import UserTerminal
from immure.runtime.approvals.screen import screen
from immure.steps import Wait, ready_now

if TYPE_CHECKING:
    from immure.cli.terminal.screen_state import ScreenState

_ECHO_TIMEOUT = 1.0
_MAX_HELD_FOR_ECHO = 1 << 20


class Display(OutputRelay):
    """The relay for any output that goes to a terminal."""

    def __init__(self, source: int, sink: int, granted: Collection[str], terminal: UserTerminal | None = None) -> None:
        """`terminal` is given if `source` is the master end of the command's own terminal."""
        self.filter = EscapeFilter(granted, sys.getfilesystemencoding())
        self._terminal = terminal
        self._echo = b""
        self._echo_lock = threading.Lock()
        #: Held while a piece is written, and by a question for as long as the screen is its own.
        self._drawing = threading.Lock()
        self._state: ScreenState | None = None
        self._last_plain = b""
        #: If every byte may pass, this picks out the whole, known sequences for `_state`.
        self._known = EscapeFilter((), sys.getfilesystemencoding()) if "all" in granted else None
        super().__init__(source, sink, terminal.follow_command if terminal and terminal.is_shared else None)

    def expect_echo(self, keys: bytes) -> None:
        """Leave out the echo of these keys, which the real terminal has already shown, or was set not to show."""
        shown = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", lambda key: b"^%c" % (key[0][0] + 64), keys)
        with self._echo_lock:
            self._echo += shown.replace(b"\r", b"\n").replace(b"\n", b"\r\n")

    def state(self) -> "ScreenState":
        """Return what the output so far has done to the terminal. It is not loaded for output that is plain text."""
        if self._state is None:
            from immure.cli.terminal.screen_state import ScreenState

            self._state = ScreenState()
            self._state.feed(self._last_plain)
        return self._state

    def resized(self) -> None:
        if self._state:
            self._state.resized()

    def unfinished(self) -> bytes:
        """Return the start of a character or sequence that the terminal was sent, if its end is yet to come."""
        return self._known.unfinished() if self._known else b""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Write nothing during the block, which begins once the piece that is being written is whole."""
        while not self._drawing.acquire(timeout=0.1):
            if screen.is_wanted_back:
                raise TimeoutError("the terminal accepts no output")
        try:
            yield
        finally:
            self._drawing.release()

    def _pass_on(self, data: bytes) -> None:
        with self._drawing:
            data = self.filter.feed(self._without_echo(data) if self._echo else data)
            if self._terminal and self._terminal.adds_returns():  # The command's terminal has added them too.
                data = data.replace(b"\r\n", b"\n")
            super()._pass_on(data)
            known = self._known.feed(data) if self._known else data
            if self._terminal and (self._state or b"\x1b" in known or b"\x0e" in known):
                self.state().feed(known)
            elif known:
                self._last_plain = known

    def _without_echo(self, data: bytes) -> bytes:
        """Remove the expected echo. It can arrive in pieces, so output is held until the whole of it is there."""
        with self._echo_lock:
            echo, self._echo = self._echo, b""
        deadline = time.monotonic() + _ECHO_TIMEOUT
        while echo not in data and len(data) < _MAX_HELD_FOR_ECHO and ready_now(Wait((self._source,), until=deadline)):
            try:
                data += os.read(self._source, 4096)
            except OSError:  # The command has ended.
                break
        return data.replace(echo, b"", 1)
