"""This process's terminal, which a command in the foreground shares with immure's questions."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Protocol


class Occupant(Protocol):
    """A command whose streams are relayed to the terminal."""

    def is_using_terminal(self) -> bool | None:
        """None where the terminal's own modes must tell."""

    def key_was_just_pressed(self) -> bool: ...

    def lend_terminal(self) -> contextlib.AbstractContextManager[None]: ...


class Screen:
    def __init__(self) -> None:
        #: Held for as long as a question is shown.
        self.turn = threading.Lock()
        #: Clear while a question is shown. Relays wait for it, so that the workload neither draws nor hears.
        self.may_relay = threading.Event()
        self.may_relay.set()
        self.occupant: Occupant | None = None

    def is_free(self) -> bool:
        """Whether this process has a terminal on which nothing is reading keys or drawing a screen."""
        if os.name != "posix" or not os.isatty(2):
            return False
        import termios

        with contextlib.suppress(OSError):  # If it is not our controlling terminal, job control does not apply.
            if os.tcgetpgrp(2) != os.getpgrp():
                return False
        if self.occupant and (is_used := self.occupant.is_using_terminal()) is not None:
            return not is_used
        try:
            return takes_lines(2)
        except termios.error:
            return False

    def is_ready(self) -> bool:
        """Whether it is free, and the person has paused: keys meant for the command must not answer a question."""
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
    """Editors, shells, pagers and password prompts all turn one of these modes off."""
    import termios

    from immure.inside.wire import READS_LINES

    usual, modes = termios.ICANON | termios.ECHO, termios.tcgetattr(terminal)[3]
    return bool(modes & usual == usual or modes == READS_LINES)


screen = Screen()
