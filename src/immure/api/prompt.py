"""Put questions on the terminal, one at a time, whenever it is free."""

import contextlib
import os
import termios
import threading
import time
from collections.abc import Callable

from immure.api.control import user_name
from immure.api.screen import screen
from immure.gate.desk import Desk
from immure.gate.questions import Answer, Question
from immure.steps import Wait, ready_now

#: A value longer than this is shown whole only on request, and until then the question cannot be approved here.
LONGEST_SHOWN = 2000

_LOOK_AGAIN = 0.1
# For output that is on its way, and for the terminal's replies to anything in it.
_SETTLING = 0.25
# End any sequence that the workload left open; then no scrolling region, hidden text, other character set or clipping.
_PLAIN = "\x18\x1b\\\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?25h\r\n\x1b[J"


class Prompt:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def post(self, question: Question) -> None:
        threading.Thread(target=self._put, args=(question,), name="immure-ask", daemon=True).start()

    def remove(self, question: Question) -> None:
        pass

    def _put(self, question: Question) -> None:
        def is_waiting() -> bool:
            return self._desk.is_waiting(question.id)

        while is_waiting():
            with screen.turn:
                if is_waiting() and screen.is_ready():
                    with contextlib.suppress(OSError, termios.error), screen.borrowed():
                        self._converse(question, is_waiting)
                    return
            time.sleep(_LOOK_AGAIN)

    def _converse(self, question: Question, is_waiting: Callable[[], bool]) -> None:
        with open(_open_terminal(), "r+b", 0) as terminal:
            time.sleep(_SETTLING)
            if not is_waiting():
                return
            talk = _Talk(terminal.fileno(), is_waiting)
            termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
            answer = talk.about(question)
            if answer is None or not self._desk.answer(question.id, answer):
                termios.tcflush(terminal, termios.TCIFLUSH)
                talk.show("\nimmure: that question is no longer waiting\n")


def ask_plainly(question: str) -> str:
    """For when no workload is left. One may have left the terminal in any state, and made it type."""
    with open(_open_terminal(), "r+b", 0) as terminal:
        talk = _Talk(terminal.fileno(), lambda: True)
        time.sleep(_SETTLING)
        termios.tcflush(terminal, termios.TCIFLUSH)
        talk.show(_PLAIN + question)
        return talk.line() or ""


def _open_terminal() -> int:
    """Anew, so that its flags are ours alone."""
    flags = os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK
    try:
        return os.open(os.ttyname(2), flags)
    except OSError:  # After `su`, its file belongs to somebody else.
        return os.open("/dev/tty", flags)


class _Talk:
    def __init__(self, terminal: int, is_waiting: Callable[[], bool]) -> None:
        self._terminal, self._is_waiting = terminal, is_waiting

    def about(self, question: Question) -> Answer | None:
        whole, lines = list(question.lines()), list(question.lines(LONGEST_SHOWN))
        who = f"{user_name()}, on the terminal"
        self.show(_PLAIN)
        while True:
            self.show("".join(f"{line}\n" for line in (f"immure: approval needed ({question.id})", *lines)))
            choices = "y = yes, t = yes for the rest of the task" if lines == whole else "s = show all of it first"
            self.show(f"Allow? {choices}, n = no [n]: ")
            if (word := self.line()) is None:
                return None
            if word in ("y", "yes", "t") and lines == whole:
                return Answer(True, who, for_task=word == "t")
            if word not in ("s", "y", "yes", "t"):
                return Answer(False, f"{who}, said no")
            lines = whole

    def show(self, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        while data:
            if not ready_now(Wait(write=(self._terminal,), until=time.monotonic() + 1)) and not self._is_waiting():
                return
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(self._terminal, data) :]

    def line(self) -> str | None:
        while self._is_waiting():
            if ready_now(Wait((self._terminal,), until=time.monotonic() + _LOOK_AGAIN)):
                with contextlib.suppress(BlockingIOError):
                    return os.read(self._terminal, 4096).decode(errors="replace").strip().lower()
        return None
