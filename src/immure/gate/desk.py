"""Where one task tree's questions wait for an answer."""

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from immure.gate.questions import Answer, Question
from immure.steps import Steps, Wait

#: Questions that can wait at once: so many from inside the wall, and as many about tools.
MOST_WAITING = 32
#: Once this many questions from inside the wall have got no yes within a minute, further ones are denied unasked.
MOST_REFUSED = 30

_LOOK_AGAIN = 0.2


class Channel(Protocol):
    """A way for a question to reach somebody, whose answer goes to `Desk.answer`."""

    def post(self, question: Question) -> None:
        """It must not wait."""

    def remove(self, question: Question) -> None: ...


class Pending:
    def __init__(self, question: Question, merges_as: object, *, from_inside: bool) -> None:
        self.question, self.merges_as, self.from_inside = question, merges_as, from_inside
        #: On the monotonic clock, so that setting the wall clock back gives it no more time.
        self.deadline = time.monotonic() + question.expires - time.time()
        self.answer: Answer | None = None
        self.waiters: list[socket.socket] = []


class Desk:
    def __init__(self) -> None:
        self.channels: Sequence[Channel] = ()
        self._lock = threading.RLock()
        self._waiting: dict[str, Pending] = {}
        self._refused: collections.deque[float] = collections.deque(maxlen=MOST_REFUSED)

    def asking(
        self,
        new: Pending,
        begin: Callable[[Question], None],
        gone: Callable[[], object],
    ) -> Steps[tuple[Question, Answer]]:
        """`begin` is called if the question is really put. Once `gone` is true, nobody needs the answer."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            with self._lock:
                same = (each for each in self._waiting.values() if new.merges_as and each.merges_as == new.merges_as)
                pending = next(same, new)
                if pending is new and (crowded := self._crowding(new)):
                    return new.question, Answer(False, crowded)
                self._waiting[pending.question.id] = pending
                pending.waiters.append(theirs)
            try:
                if pending is new:
                    begin(new.question)
                    for channel in self.channels:
                        channel.post(new.question)
                return pending.question, (yield from self._answer_to(pending, ours, gone))
            finally:
                self._leave(pending, theirs)

    def _crowding(self, new: Pending) -> str | None:
        if sum(each.from_inside == new.from_inside for each in self._waiting.values()) >= MOST_WAITING:
            return f"{MOST_WAITING} questions are waiting already"
        if new.from_inside and len(self._refused) == MOST_REFUSED and time.monotonic() - self._refused[0] < 60:
            return f"{MOST_REFUSED} questions have been refused or dropped in the last minute"
        return None

    def _answer_to(self, pending: Pending, woken: socket.socket, gone: Callable[[], object]) -> Steps[Answer]:
        while pending.answer is None:
            if gone():
                return Answer(False, "the question was withdrawn")
            if time.monotonic() >= pending.deadline:
                self.answer(pending.question.id, Answer(False, "nobody answered in time"))
            else:
                yield Wait((woken.fileno(),), until=min(pending.deadline, time.monotonic() + _LOOK_AGAIN))
        return pending.answer

    def _leave(self, pending: Pending, waiter: socket.socket) -> None:
        with self._lock:
            pending.waiters.remove(waiter)
            if pending.waiters:
                return
            self.answer(pending.question.id, Answer(False, "the question was withdrawn"))
        for channel in self.channels:
            channel.remove(pending.question)

    def answer(self, question: str, answer: Answer) -> bool:
        """From any thread. The first answer stands, and a later one gets False."""
        with self._lock:
            if (pending := self._waiting.pop(question, None)) is None:
                return False
            is_late = answer.is_yes and (time.monotonic() > pending.deadline or time.time() > pending.question.expires)
            pending.answer = Answer(False, "nobody answered in time") if is_late else answer
            if pending.from_inside and not pending.answer.is_yes:
                self._refused.append(time.monotonic())
            for waiter in pending.waiters:
                with contextlib.suppress(OSError):
                    waiter.send(b"!")
            return not is_late

    def is_waiting(self, question: str) -> bool:
        return question in self._waiting

    def withdraw(self, task: str) -> None:
        with self._lock:
            for pending in list(self._waiting.values()):
                if pending.question.task == task:
                    self.answer(pending.question.id, Answer(False, "the task ended first"))
