"""What one question on the terminal shows, and what each key does to it. It does no I/O.

A yes must hold a random number that only the real question shows. A workload cannot read the screen, so neither a
stray key, nor anything that it makes the terminal type, nor an answer to a question that it drew can approve.
"""

import enum
import math
import re
import secrets

from immure.gate.approvals.questions import Question
from immure.runtime.approvals import keys
from immure.runtime.approvals.page import MOVES, Pager, cut
from immure.text import escape_controls

#: Seconds for which a new question shows no number and takes no answer, since nobody can have read it yet.
READING_TIME = 0.6

_FRAME_HEIGHT = 5
_MIN_WIDTH = 24
_START_OF_ANSWER = re.compile(r"y|ye|yes|t|n|no|non|none|[0-9]{1,2}|[yt][0-9][ -~]{0,4}")


class Choice(enum.Enum):
    YES = enum.auto()
    YES_FOR_TASK = enum.auto()
    NO = enum.auto()
    NO_TO_ALL = enum.auto()


_REFUSALS = {"": Choice.NO, "n": Choice.NO, "no": Choice.NO, "none": Choice.NO_TO_ALL}


def _new_number() -> int:
    return 10 + secrets.randbelow(90)


class Dialog:
    def __init__(self, question: Question, kept: list[bytes]) -> None:
        """Keys that are no part of an answer are added to `kept`, for the program that they were typed at."""
        self._question, self._kept = question, kept
        self._pager = Pager(question.lines())
        self._number = _new_number()
        self._has_shown_number = False
        self._await_pause(READING_TIME)
        #: The keys of the answer so far.
        self._typed: list[bytes] = []
        self._remark = ""

    def _await_pause(self, seconds: float) -> None:
        """Take every key to be for the program, until there has been none for this long."""
        self._is_listening, self._pause, self._quiet_since = False, seconds, math.inf

    def note_quiet(self, now: float) -> None:
        """Note that no key is waiting. Time alone proves nothing, since old keys may still be unread."""
        self._quiet_since = min(self._quiet_since, now)
        self._is_listening = now - self._quiet_since >= self._pause

    @property
    def _word(self) -> str:
        return "".join(map(keys.meaning, self._typed)).lower()

    def press(self, key: bytes) -> Choice | None:
        """Take one key, and return the person's choice if it completes one."""
        meaning = keys.meaning(key)
        if not self._is_listening:
            self._keep(key)
        elif meaning == keys.ENTER:
            return self._enter()
        elif meaning in (keys.ESCAPE, keys.CTRL_D):
            return Choice.NO
        elif meaning == keys.CTRL_U:
            (self._typed or self._kept).clear()
        elif meaning == keys.BACKSPACE and self._typed:
            self._typed.pop()
        elif _START_OF_ANSWER.fullmatch(self._word + meaning.lower()):
            self._typed.append(key)
        elif meaning in ("y", "t"):  # What came before it was a stray key.
            self._kept += self._typed
            self._typed = [key]
        elif meaning in MOVES and (meaning != " " or not (self._typed or self._pager.is_one_page)):
            self._pager.move(meaning)
        else:
            self._keep(key)
        return None

    def _keep(self, key: bytes) -> None:
        """The person is typing at the program, so leave them to it until they pause."""
        self._kept += [*self._typed, key]
        self._typed = []
        self._await_pause(keys.TYPING_PAUSE)

    def _enter(self) -> Choice | None:
        word = self._word
        approvals = {f"y{self._number}": Choice.YES, f"t{self._number}": Choice.YES_FOR_TASK}
        if choice := _REFUSALS.get(word) or (approvals.get(word) if self._has_shown_number else None):
            return choice
        self._typed = []
        if not self._has_shown_number:
            return None
        if word.isalpha() or word == str(self._number):
            self._remark = "A yes needs both its letter and its number."
        else:
            self._remark = "That was not this question's number. Read the question again."
            self._number, self._has_shown_number = _new_number(), False
            self._await_pause(READING_TIME)
        return None

    def lines(self, size: tuple[int, int], *, others: int = 0, is_waiting: bool = True) -> list[str]:
        """Return the lines to draw on a terminal of `size` (rows, columns). The first is the heading.

        `others` is the number of questions that wait behind this one.
        """
        height, width = size[0] - _FRAME_HEIGHT, size[1] - 1
        if height < 1 or width < _MIN_WIDTH:
            return [cut("immure: enlarge to see a question", width)]
        subject = escape_controls(f"Allow {self._question.operation} {self._question.resource}?")
        lines = [
            f" immure: approval needed ({self._question.id}) ",
            *self._pager.page(height, width),
            subject if cut(subject, width) == subject else "Allow this?",
        ]
        if not is_waiting:
            lines.append("That question is no longer waiting.")
        elif not self._is_listening:
            lines.append("What you type is kept for the program. Pause to answer." if self._kept else "")
        else:
            lines += filter(None, [self._note(others)])
            lines.append(self._prompt(width - len(self._word)) + self._word)
        return [cut(line, width) for line in lines]

    def _note(self, others: int) -> str:
        notes = [self._remark]
        if self._kept:  # They are counted and not shown, since they may be a password.
            notes.append(f"Keys kept for the program: {len(self._kept)} (Ctrl-U drops them).")
        if others:
            notes.append(f"{others} more waiting (`none` refuses all).")
        return " ".join(filter(None, notes))

    def _prompt(self, width: int) -> str:
        if not self._pager.has_shown_end:
            full, short = "Read to the end to allow it, n = no [n]: ", "Read on, or n: "
        else:
            self._has_shown_number = True
            yes, for_task = f"y{self._number}", f"t{self._number}"
            full = f"{yes} = yes, {for_task} = yes for the rest of the task, n = no [n]: "
            short = f"{yes}, {for_task} or n: "
        return full if len(full) <= width else short
