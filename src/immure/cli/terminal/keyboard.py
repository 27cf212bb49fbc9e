"""Pass keys to a command that shares the terminal, and leave the keys that are meant for other programs."""

import contextlib
import math
import os
import termios
import threading
import time
import tty
from collections.abc import Callable

from immure.cli.terminal import pty_state
from immure.cli.terminal.relay import in_foreground
from immure.cli.terminal.user_terminal import UserTerminal
from immure.runtime.approvals.screen import screen, takes_lines
from immure.steps import Wait, ready_now

# No event announces a change of a terminal's modes, so they are polled at this interval.
_POLL_INTERVAL = 0.025
# How long a program outside has to read a key before the command may have it.
_GRACE_PERIOD = 0.05
_MAX_LINE_LENGTH = 4096


class SharedKeyboard(threading.Thread):
    def __init__(self, terminal: UserTerminal, keyboard: int, inner: int, expect_echo: Callable[[bytes], None]) -> None:
        """The thread closes `inner`, the pty's master. `expect_echo` gets the input that the real terminal echoed."""
        super().__init__(daemon=True)
        self._terminal, self._keyboard, self._inner = terminal, keyboard, inner
        self._expect_echo = expect_echo
        self._stop_event = os.eventfd(0)
        self.last_input = -math.inf
        os.set_blocking(inner, False)
        self.start()

    def run(self) -> None:
        with contextlib.suppress(OSError, termios.error):  # One of the terminals has hung up.
            while self._stop_event not in (ready := self._wait(self._keyboard, _POLL_INTERVAL)):
                self._terminal.follow_command()
                if ready and not self._pass_keys():
                    self._wait(self._stop_event, _GRACE_PERIOD)
        os.close(self._inner)

    def _wait(self, descriptor: int, seconds: float) -> list[int]:
        return ready_now(Wait((descriptor, self._stop_event), until=time.monotonic() + seconds))

    def _may_read(self) -> bool:
        return in_foreground(self._keyboard) and screen.may_relay.is_set()

    def _pass_keys(self) -> bool:
        """Pass on what is waiting, if it is for the command. Returns whether it was."""
        if not self._terminal.is_taken:
            return self._pass_unclaimed()
        keys = self._read() if self._may_read() else None
        if keys:
            self._write(keys)
        return bool(keys)

    def _pass_unclaimed(self) -> bool:
        """Pass on keys that no program outside has read, while immure has not taken the keyboard."""
        if (
            self._wait(self._stop_event, _GRACE_PERIOD)
            or not self._may_read()
            or self._terminal.is_asked_for_password()
        ):
            return False
        is_line = bool(termios.tcgetattr(self._keyboard)[tty.LFLAG] & termios.ICANON)
        if (
            not (takes_lines(self._inner) and self._command_is_reading(for_line=is_line))
            or (keys := self._read()) is None
        ):
            return False
        self._expect_echo(keys)
        if is_line and not keys.endswith((b"\n", b"\r")):  # It was ended with Ctrl-D.
            keys += termios.tcgetattr(self._inner)[tty.CC][termios.VEOF]
        self._write(keys)
        return True

    def _command_is_reading(self, *, for_line: bool) -> bool:
        if pty_state.is_being_read(self._inner):
            return True
        return for_line and (0 in self._terminal.streams or pty_state.may_be_polled(self._inner))

    def _read(self) -> bytes | None:
        try:
            keys = os.read(self._keyboard, _MAX_LINE_LENGTH)
        except BlockingIOError:  # Another program has them, or is waiting for them.
            return None
        self.last_input = time.monotonic()
        return keys

    def _write(self, keys: bytes) -> None:
        while keys and self._stop_event not in ready_now(Wait((self._stop_event,), (self._inner,))):
            with contextlib.suppress(BlockingIOError):
                keys = keys[os.write(self._inner, keys) :]

    def stop(self) -> None:
        """Stop once the command has ended."""
        os.eventfd_write(self._stop_event, 1)
        self.join(1)
