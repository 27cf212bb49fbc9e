"""Lend the terminal of a command in the foreground to immure's questions, and give it back as it was."""

import contextlib
import os
import re
import termios
import time
from collections.abc import Iterator

from immure.cli.terminal.display import Display
from immure.cli.terminal.relay import KeyRelay
from immure.cli.terminal.screen_state import ScreenState
from immure.cli.terminal.user_terminal import UserTerminal
from immure.runtime.approvals.screen import Loan, screen, takes_lines

# For how long, at least and at most, a command is shown another size. Some wait for a resize to end before they look.
_MIN_RESIZED, _MAX_RESIZED = 0.3, 2.0
_CURSOR_REPORT = re.compile(rb"\x1b\[([0-9]{1,5});([0-9]{1,5})R")


@contextlib.contextmanager
def lend(terminal: UserTerminal, display: Display, keys: KeyRelay) -> Iterator[Loan]:
    """Keep the command from drawing and from reading keys during the block."""
    with terminal.left_alone(), display.paused(), keys.reading:
        loan = _CommandLoan(terminal, display, keys)
        yield loan
    if terminal.pass_size():
        display.resized()
    elif loan.has_lost_screen() and terminal.inner is not None and not takes_lines(terminal.inner):
        _make_redraw(terminal, display.state())


def _make_redraw(terminal: UserTerminal, state: ScreenState) -> None:
    """Resize the command's terminal and put it back, since most programs ignore a SIGWINCH that changes nothing."""
    terminal.pass_size(narrower_by=1)
    deadline = time.monotonic() + _MAX_RESIZED
    time.sleep(_MIN_RESIZED)
    while not (state.is_complete or screen.is_wanted_back) and time.monotonic() < deadline:
        time.sleep(0.05)
    terminal.pass_size()


def _has_alternate_screen() -> bool:
    is_gnu_screen = "STY" in os.environ  # It has one only if it is configured to.
    return not (is_gnu_screen or re.fullmatch(r"|dumb|linux.*|vt[0-9].*", os.environ.get("TERM", "")))


class _CommandLoan(Loan):
    def __init__(self, terminal: UserTerminal, display: Display, keys: KeyRelay) -> None:
        self._terminal, self._display, self._keys = terminal, display, keys
        self._state = display.state()
        self.covers = self._state.is_alternate or (terminal.is_taken and _has_alternate_screen())
        self.may_have_late_output = terminal.is_shared
        self._awaits_cursor = self.covers and self._state.needs_cursor
        self._cursor: tuple[int, int] | None = None

    def has_lost_screen(self) -> bool:
        """Return whether only the command can put its screen right."""
        return not self._state.is_complete if self._state.is_alternate else not self.covers

    def opening(self) -> bytes:
        return self._state.put_aside(covers=self.covers)

    def closing(self) -> bytes:
        if self._terminal.is_resized():
            self._state.resized()
        width = termios.tcgetwinsize(self._terminal.screen)[1]
        return self._state.bring_back(covers=self.covers, cursor=self._cursor, width=width) + self._display.unfinished()

    def pass_report(self, report: bytes) -> None:
        if self._awaits_cursor and (match := _CURSOR_REPORT.fullmatch(report)):
            self._awaits_cursor, self._cursor = False, (int(match[1]), int(match[2]))
        elif self._terminal.is_taken:
            self._keys.send(report)

    def pass_keys(self, typed: bytes) -> bool:
        if self._terminal.is_shared and self._terminal.would_signal(typed[-1:]):  # It is for the whole pipeline.
            return False
        if self._terminal.is_taken:
            self._keys.send(typed)
        return self._terminal.is_taken
