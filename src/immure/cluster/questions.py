"""Carry questions from a node to the driver's approver, and the answers back."""

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable

from immure.gate.approver import Callback
from immure.gate.desk import Desk
from immure.gate.questions import Answer, Approval, Approver, Question

#: The key of the sandbox whose approver it is for, the question, and whether it still waits.
Letter = tuple[str, Question, bool]


class Outbox:
    """The node's end. The gate there keeps the time, so a driver that is silent has said no."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._letters: asyncio.Queue[Letter] = asyncio.Queue()
        self._waiting: dict[str, concurrent.futures.Future[Approval | None]] = {}

    async def ask(self, key: str, question: Question) -> Approval | None:
        """On any loop."""
        answer = self._waiting[question.id] = concurrent.futures.Future()
        self._loop.call_soon_threadsafe(self._letters.put_nowait, (key, question, True))
        try:
            return await asyncio.wrap_future(answer)
        finally:
            del self._waiting[question.id]
            self._loop.call_soon_threadsafe(self._letters.put_nowait, (key, question, False))

    def answer(self, question: str, approval: Approval | None) -> None:
        with contextlib.suppress(KeyError, concurrent.futures.InvalidStateError):  # It has been withdrawn.
            self._waiting[question].set_result(approval)

    async def letters(self, patience: float) -> list[Letter]:
        letters = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience):
                letters.append(await self._letters.get())
        return letters + [self._letters.get_nowait() for _ in range(self._letters.qsize())]


class Inbox(Desk):
    """The driver's end. Approvers are consulted exactly as a local task's are."""

    def __init__(self, reply: Callable[[str, Approval | None], None]) -> None:
        super().__init__()
        self._reply = reply
        self.approvers: dict[str, Approver] = {}
        self._consulted: dict[str, tuple[Question, Callback]] = {}

    def deliver(self, key: str, question: Question, is_waiting: bool) -> None:
        if not is_waiting:
            self._withdraw(question.id)
        elif (approver := self.approvers.get(key)) is None:
            self._reply(question.id, None)
        else:
            callback = Callback(approver, self, lambda: None)
            self._consulted[question.id] = question, callback
            callback.post(question)

    def answer(self, question: str, answer: Answer) -> bool:
        if is_first := self._consulted.pop(question, None) is not None:
            self._reply(question, Approval(by=answer.text, for_task=answer.for_task) if answer.is_yes else None)
        return is_first

    def is_waiting(self, question: str) -> bool:
        return question in self._consulted

    def withdraw_all(self) -> None:
        for question in list(self._consulted):
            self._withdraw(question)

    def _withdraw(self, question: str) -> None:
        if found := self._consulted.pop(question, None):
            found[1].remove(found[0])
