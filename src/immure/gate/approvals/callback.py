"""Put approval questions to the caller's `approver` function, which may be slow, async or buggy."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable

from immure import steps
from immure.gate.approvals.questions import Answer, Approval, Approver, Question
from immure.gate.approvals.queue import ApprovalQueue

Loop = asyncio.AbstractEventLoop


class Callback:
    """Delivers questions to an `approver`. Each call has a thread of its own, since the function may block."""

    def __init__(self, approver: Approver, queue: ApprovalQueue, task_loop: Callable[[], Loop | None]) -> None:
        """`task_loop` gives the loop on which an async approver should run, if the task has one."""
        self._approver, self._queue, self._task_loop = approver, queue, task_loop
        self._running: dict[str, concurrent.futures.Future[object]] = {}

    def post(self, question: Question) -> None:
        here = asyncio._get_running_loop()
        blocks = steps.is_blocking()
        loop = self._task_loop() if blocks else here
        usable = loop if loop and loop.is_running() and not (blocks and loop is here) else None
        work = (self._call_approver, question, usable)
        threading.Thread(target=contextvars.copy_context().run, args=work, name="immure-ask", daemon=True).start()

    def remove(self, question: Question) -> None:
        if running := self._running.get(question.id):
            running.cancel()

    def _call_approver(self, question: Question, loop: Loop | None) -> None:
        answer = Answer(False, "the approver failed")
        try:
            result: object = self._approver(question)
            if inspect.isawaitable(result):
                result = self._awaited(result, question, loop)
            answer = _as_answer(result)
        except (asyncio.CancelledError, concurrent.futures.CancelledError):
            return
        except Exception:
            logging.getLogger("immure").exception("immure: the approver failed, so the answer is no")
        finally:
            self._queue.answer(question.id, answer)

    def _awaited(self, result: Awaitable[object], question: Question, loop: Loop | None) -> object:
        async def outcome() -> object:
            return await result

        async def on(loop: Loop | None) -> object:
            future = asyncio.run_coroutine_threadsafe(outcome(), loop or asyncio.get_running_loop())
            self._running[question.id] = future
            try:
                if not self._queue.is_waiting(question.id):
                    future.cancel()
                return await asyncio.wrap_future(future)
            finally:
                del self._running[question.id]

        return asyncio.run(on(loop))


def _as_answer(result: object) -> Answer:
    if isinstance(result, Approval):
        return Answer(True, str(result.by or "the approver"), result.for_task is True)
    if result is True:
        return Answer(True, "the approver")
    if result is False or result is None:
        return Answer(False, "the approver said no")
    return Answer(False, f"the approver returned a {type(result).__name__}, which is neither True nor an Approval")
