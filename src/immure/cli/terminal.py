"""The user's terminal, while a command has one of its own."""

import contextlib
import os
import stat
import termios
import threading
import tty
from collections.abc import Iterator
from typing import Any

from immure.cli.relay import in_foreground


class Terminal:
    def __init__(self, streams: list[int]) -> None:
        #: The standard streams that the command gets as a terminal.
        self.streams = streams
        self.screen = next((each for each in streams if each), 0)
        self.takes_keys = 0 in streams
        self._saved: list[Any] | None = None
        self._lock = threading.RLock()
        self._is_lent = self._is_wanted = False

    @classmethod
    def if_any(cls) -> "Terminal | None":
        # In a pipeline, a pager further on may want the keyboard and the terminal's modes.
        alone = stat.S_IFMT(os.fstat(1).st_mode) not in (stat.S_IFIFO, stat.S_IFSOCK)
        keys = [0] if alone and os.isatty(0) and in_foreground(0) else []
        streams = keys + [each for each in (1, 2) if os.isatty(each)]
        return cls(streams) if streams else None

    def request(self) -> dict[str, Any]:
        """For init: a terminal like this one."""
        modes = termios.tcgetattr(self.streams[0])
        modes[6] = [each[0] if isinstance(each, bytes) else each for each in modes[6]]
        if not self.takes_keys:  # The real terminal stays as it is, and will translate the line ends itself.
            modes[1] &= ~termios.OPOST
        return {"streams": self.streams, "size": termios.tcgetwinsize(self.screen), "modes": modes}

    def pass_size(self, master: int) -> None:
        with contextlib.suppress(termios.error):
            termios.tcsetwinsize(master, termios.tcgetwinsize(self.screen))

    @property
    def is_raw(self) -> bool:
        return self._saved is not None

    def take(self) -> None:
        """Raw mode: the command's own terminal now does the editing, the echo and Ctrl-C."""
        with self._lock, contextlib.suppress(termios.error):
            self._is_wanted = True
            if self.takes_keys and self._saved is None and not self._is_lent and in_foreground(0):
                self._saved = termios.tcgetattr(0)
                tty.setraw(0, termios.TCSADRAIN)

    def give_back(self) -> None:
        with self._lock, contextlib.suppress(termios.error):
            saved, self._saved, self._is_wanted = self._saved, None, False
            if saved is not None:
                # Flushed, so that the terminal's answer to something the command printed is not typed at the shell.
                termios.tcsetattr(0, termios.TCSAFLUSH, saved)

    @contextlib.contextmanager
    def lent(self) -> Iterator[None]:
        """In its usual modes, for a question."""
        with self._lock:
            was_wanted = self._is_wanted
            self.give_back()
            self._is_lent, self._is_wanted = True, was_wanted
        try:
            yield
        finally:
            with self._lock:
                self._is_lent = False
                if self._is_wanted:
                    self.take()
