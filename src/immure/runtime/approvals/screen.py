"""This process's terminal, which a command in the foreground shares with immure's approval prompts."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Protocol


class Occupant(Protocol):
    """A command whose streams are relayed to the terminal."""

    def terminal_with_keys(self) -> int | None:
        """Return a descriptor for the terminal whose keys the command can read. It need not be standard error."""

    def is_using_terminal(self) -> bool | None:
        """Return whether the command is reading keys or drawing. None means: judge by the terminal's own modes."""

    def key_was_just_pressed(self) -> bool: ...

    def lend_terminal(self) -> contextlib.AbstractContextManager[None]: ...


class Screen:
    def __init__(self) -> None:
        #: Held for as long as a question is shown.
        self.turn = threading.Lock()
        #: Clear while a question is shown. The workload's streams wait for it, so it neither draws nor gets keys.
        self.may_relay = threading.Event()
        self.may_relay.set()
        self.occupant: Occupant | None = None

    def descriptor(self) -> int | None:
        """Return the terminal for questions: standard error, or else the one that a foreground command was given."""
        if os.isatty(2):
            return 2
        occupant = self.occupant
        return occupant.terminal_with_keys() if occupant else None

    def is_free(self) -> bool:
        """Return whether this process has a terminal on which nothing is reading keys or drawing a screen."""
        if os.name != "posix" or (terminal := self.descriptor()) is None:
            return False
        import termios

        with contextlib.suppress(OSError):  # If it is not our controlling terminal, job control does not apply.
            if os.tcgetpgrp(terminal) != os.getpgrp():
                return False
        if self.occupant and (is_used := self.occupant.is_using_terminal()) is not None:
            return not is_used
        try:
            return takes_lines(terminal)
        except termios.error:
            return False

    def is_ready(self) -> bool:
        """Return whether the terminal is free and typing has paused, so that no stray key answers a question."""
        occupant = self.occupant
        return self.is_free() and not (occupant and occupant.key_was_just_pressed())

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        self.may_relay.clear()
        try:
            with self.occupant.lend_terminal() if self.occupant else contextlib.nullcontext():
                yield
        finally:
            self.may_relay.set()


def takes_lines(terminal: int) -> bool:
    """Return whether a terminal echoes and reads whole lines. Editors, shells and password prompts turn that off."""
    import termios

    from immure.inside.core.wire import READS_LINES

    usual = termios.ICANON | termios.ECHO
    modes = termios.tcgetattr(terminal)[3]
    return bool(modes & usual == usual or modes == READS_LINES)


screen = Screen()
