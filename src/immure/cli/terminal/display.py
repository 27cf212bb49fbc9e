"""Relay a command's output to a terminal, filtering out the escape sequences that it may not send."""

import os
import re
import sys
import threading
import time
from collections.abc import Collection

from immure.cli.terminal.escapes import EscapeFilter
from immure.cli.terminal.relay import OutputRelay
from immure.cli.terminal.user_terminal import UserTerminal
from immure.steps import Wait, ready_now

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
        super().__init__(source, sink, terminal.follow_command if terminal and terminal.is_shared else None)

    def expect_echo(self, keys: bytes) -> None:
        """Leave out the echo of these keys, which the real terminal has already shown, or was set not to show."""
        shown = re.sub(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]", lambda key: b"^%c" % (key[0][0] + 64), keys)
        with self._echo_lock:
            self._echo += shown.replace(b"\r", b"\n").replace(b"\n", b"\r\n")

    def _prepare(self, data: bytes) -> bytes:
        data = self.filter.feed(self._without_echo(data) if self._echo else data)
        if self._terminal and self._terminal.adds_returns():  # The command's terminal has added them too.
            return data.replace(b"\r\n", b"\n")
        return data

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
