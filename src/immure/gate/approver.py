"""Put questions to the caller's own function, which may be slow, async or wrong."""

import asyncio
import concurrent.futures
import contextvars
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable

from immure import steps
from immure.gate.desk import Desk
from immure.gate.questions import Answer, Approval, Approver, Question

Loop = asyncio.AbstractEventLoop


class Callback:
    def __init__(self, approver: Approver, desk: Desk, home: Callable[[], Loop | None]) -> None:
        """`home` gives the loop on which an async approver should run, if the task has one."""
        self._approver, self._desk, self._home = approver, desk, home
        self._running: dict[str, concurrent.futures.Future[object]] = {}

    def post(self, question: Question) -> None:
        here, blocks = asyncio._get_running_loop(), steps.is_blocking()
        loop = self._home() if blocks else here
        usable = loop if loop and loop.is_running() and not (blocks and loop is here) else None
        work = (self._consult, question, usable)
        threading.Thread(target=contextvars.copy_context().run, args=work, name="immure-ask", daemon=True).start()

    def remove(self, question: Question) -> None:
        if running := self._running.get(question.id):
            running.cancel()

    def _consult(self, question: Question, loop: Loop | None) -> None:
        answer = Answer(False, "the approver failed")
        try:
            result: object = self._approver(question)
            if inspect.isawaitable(result):
                result = self._awaited(result, question, loop)
            answer = _read(result)
        except (asyncio.CancelledError, concurrent.futures.CancelledError):
            return
        except Exception:
            logging.getLogger("immure").exception("immure: the approver failed, so the answer is no")
        finally:
            self._desk.answer(question.id, answer)

    def _awaited(self, result: Awaitable[object], question: Question, loop: Loop | None) -> object:
        async def outcome() -> object:
            return await result

        async def on(loop: Loop | None) -> object:
            future = asyncio.run_coroutine_threadsafe(outcome(), loop or asyncio.get_running_loop())
            self._running[question.id] = future
            try:
                if not self._desk.is_waiting(question.id):
                    future.cancel()
                return await asyncio.wrap_future(future)
            finally:
                del self._running[question.id]

        return asyncio.run(on(loop))


def _read(result: object) -> Answer:
    if isinstance(result, Approval):
        return Answer(True, str(result.by or "the approver"), result.for_task is True)
    if result is True:
        return Answer(True, "the approver")
    if result is False or result is None:
        return Answer(False, "the approver said no")
    return Answer(False, f"the approver returned a {type(result).__name__}, which is neither True nor an Approval")
