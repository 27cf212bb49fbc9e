"""Show questions (requests for approval) on the terminal, one at a time, whenever no program is using it."""

import contextlib
import os
import termios
import threading
import time
from collections.abc import Callable

from immure.gate.approvals.questions import Answer, Question
from immure.gate.approvals.queue import ApprovalQueue
from immure.runtime.approvals.screen import screen
from immure.runtime.supervisor import user_name
from immure.steps import Wait, ready_now

#: A value longer than this is shown whole only on request, and until then the question cannot be approved here.
MAX_SHOWN_LENGTH = 2000

_POLL_INTERVAL = 0.1
# The pause before a prompt, so that pending output, and the terminal's replies to escape sequences in it, can arrive.
_SETTLE_SECONDS = 0.25
# Ends any escape sequence that the workload left open, and turns off whatever could disguise the prompt: a scrolling
# region, hidden text, another character set and the clipping of long lines.
_RESET_TERMINAL = "\x18\x1b\\\x1b7\x1b[r\x1b8\x1b[0m\x1b(B\x0f\x1b[?7h\x1b[?25h\r\n\x1b[J"


class Prompt:
    def __init__(self, queue: ApprovalQueue) -> None:
        self._queue = queue
        #: The thread that shows each question, by the question's id.
        self._threads: dict[str, threading.Thread] = {}
        #: The thread that last had its turn at the terminal.
        self._showing: threading.Thread | None = None

    def post(self, question: Question) -> None:
        thread = threading.Thread(target=self._show_when_free, args=(question,), name="immure-ask", daemon=True)
        thread.start()
        self._threads[question.id] = thread

    def remove(self, question: Question) -> None:
        """Wait until the question has left the terminal, since the caller may be about to read from the terminal."""
        thread = self._threads.pop(question.id, None)
        if thread and thread is self._showing:
            thread.join()

    def _show_when_free(self, question: Question) -> None:
        def is_waiting() -> bool:
            return self._queue.is_waiting(question.id)

        while is_waiting():
            with screen.turn:
                self._showing = threading.current_thread()
                if is_waiting() and screen.is_ready():
                    with contextlib.suppress(OSError, termios.error), screen.borrowed():
                        self._converse(question, is_waiting)
                    return
            time.sleep(_POLL_INTERVAL)

    def _converse(self, question: Question, is_waiting: Callable[[], bool]) -> None:
        with open(_open_terminal(), "r+b", 0) as terminal:
            time.sleep(_SETTLE_SECONDS)
            if not is_waiting():
                return
            dialog = _Dialog(terminal.fileno(), is_waiting)
            termios.tcflush(terminal, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
            answer = dialog.ask(question)
            if answer is None or not self._queue.answer(question.id, answer):
                termios.tcflush(terminal, termios.TCIFLUSH)
                dialog.show("\nimmure: that question is no longer waiting\n")


def ask_plainly(question: str) -> str:
    """Prompt for one line of input. Call it only once every workload has ended.

    The terminal is reset and its pending input is dropped first, since a workload may have left it in any state, or
    made it generate input.
    """
    with open(_open_terminal(), "r+b", 0) as terminal:
        dialog = _Dialog(terminal.fileno(), lambda: True)
        time.sleep(_SETTLE_SECONDS)
        termios.tcflush(terminal, termios.TCIFLUSH)
        dialog.show(_RESET_TERMINAL + question)
        return dialog.read_line() or ""


def _open_terminal() -> int:
    """Open the terminal anew, so that the descriptor's flags are not shared."""
    flags = os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK
    try:
        return os.open(os.ttyname(screen.descriptor() or 2), flags)
    except OSError:  # After `su`, the terminal's device file belongs to another user.
        return os.open("/dev/tty", flags)


class _Dialog:
    def __init__(self, terminal: int, is_waiting: Callable[[], bool]) -> None:
        self._terminal, self._is_waiting = terminal, is_waiting

    def ask(self, question: Question) -> Answer | None:
        whole, lines = list(question.lines()), list(question.lines(MAX_SHOWN_LENGTH))
        who = f"{user_name()}, on the terminal"
        self.show(_RESET_TERMINAL)
        while True:
            self.show("".join(f"{line}\n" for line in (f"immure: approval needed ({question.id})", *lines)))
            choices = "y = yes, t = yes for the rest of the task" if lines == whole else "s = show all of it first"
            self.show(f"Allow? {choices}, n = no [n]: ")
            if (word := self.read_line()) is None:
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

    def read_line(self) -> str | None:
        while self._is_waiting():
            if ready_now(Wait((self._terminal,), until=time.monotonic() + _POLL_INTERVAL)):
                with contextlib.suppress(BlockingIOError):
                    return os.read(self._terminal, 4096).decode(errors="replace").strip().lower()
        return None
