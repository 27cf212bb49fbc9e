"""This process's terminal, which a command in the foreground shares with immure's approval prompts."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator


class Loan:
    """The terms on which questions have the terminal. These are for one on which no command is relayed."""

    #: Whether questions cover the screen. Otherwise they go below the cursor, which keeps other programs' output.
    covers = False
    #: Whether output that immure cannot hold back may still be on its way to the terminal.
    may_have_late_output = True

    def opening(self) -> bytes:
        """Return what puts the screen and its modes aside."""
        return b""

    def closing(self) -> bytes:
        """Return what brings them back."""
        return b""

    def pass_report(self, report: bytes) -> None:
        """Take something that the terminal typed by itself, such as the answer to a query."""

    def pass_keys(self, typed: bytes) -> bool:
        """Take the keys that were no answer. Returns False if they are for whoever reads the terminal next."""
        return False


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Protocol

    class Occupant(Protocol):
        """A command whose streams are relayed to the terminal."""

        def terminal_with_keys(self) -> int | None:
            """Return a descriptor for the terminal whose keys the command can read. It need not be standard error."""

        def has_keyboard(self) -> bool:
            """Return whether every key goes to the command, so that no program outside is reading any."""

        def last_key_time(self) -> float:
            """Return when the command last got a key, by `time.monotonic`."""

        def lend_terminal(self) -> contextlib.AbstractContextManager[Loan]:
            """Keep the command from drawing and from reading keys during the block."""


class Screen:
    def __init__(self) -> None:
        #: Held for as long as a question is shown.
        self.turn = threading.Lock()
        #: Clear while a question is shown. All of a workload's output waits for it, since a pipe may lead here too.
        self.may_relay = threading.Event()
        self.may_relay.set()
        #: Tells a question that is shown to step aside at once.
        self.is_wanted_back = False
        self.occupant: Occupant | None = None

    def descriptor(self) -> int | None:
        """Return the terminal for questions: the one that a foreground command was given, or else standard error."""
        if (occupant := self.occupant) and (terminal := occupant.terminal_with_keys()) is not None:
            return terminal
        return 2 if os.isatty(2) else None

    def is_free(self) -> bool:
        """Return whether this process has a terminal that no program is using, except one that immure relays."""
        if os.name != "posix" or (terminal := self.descriptor()) is None:
            return False
        import termios

        if not in_foreground(terminal):
            return False
        if (occupant := self.occupant) and occupant.has_keyboard():
            return True
        try:
            return takes_lines(terminal)
        except termios.error:
            return False

    def seconds_since_key(self) -> float:
        """Return the time since a person's last key went to the command."""
        occupant = self.occupant
        return time.monotonic() - occupant.last_key_time() if occupant else math.inf

    @contextlib.contextmanager
    def lent(self) -> Iterator[Loan]:
        """Hold back the command, if there is one, and yield its terms. The caller holds `turn`."""
        self.may_relay.clear()
        try:
            with self.occupant.lend_terminal() if self.occupant else contextlib.nullcontext(Loan()) as loan:
                yield loan
        finally:
            self.may_relay.set()

    @contextlib.contextmanager
    def reclaimed(self) -> Iterator[None]:
        """Keep questions off the terminal during the block. One that was shown comes back afterwards."""
        self.is_wanted_back = True
        with self.turn:
            self.is_wanted_back = False
            yield


def in_foreground(terminal: int) -> bool:
    try:
        return os.tcgetpgrp(terminal) == os.getpgrp()
    except OSError:  # It is not our controlling terminal, so job control does not apply.
        return os.isatty(terminal)


def takes_lines(terminal: int) -> bool:
    """Return whether a terminal echoes and reads whole lines. Editors, shells and password prompts turn that off."""
    import termios

    from immure.inside.core.wire import READS_LINES

    usual = termios.ICANON | termios.ECHO
    modes = termios.tcgetattr(terminal)[3]
    return bool(modes & usual == usual or modes == READS_LINES)


screen = Screen()
