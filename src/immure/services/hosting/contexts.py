"""A hosted sandbox's code contexts. Each is one interpreter, of one language."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

import msgspec

from immure.runtime.code import CodeResult, Interpreter, Notebook, Rich
from immure.runtime.languages import PYTHON
from immure.runtime.pipes import Listener
from immure.runtime.sandbox import SandboxRuntime
from immure.services.web import Refusal
from immure.steps import Steps, await_on

T = TypeVar("T")

DEFAULT_CONTEXT = "default"
MAX_CONTEXTS = 32

#: The languages whose default contexts clients expect to be listed from the start. Neither runs until it is used.
_ALWAYS_LISTED = (PYTHON, "javascript")


class Described(msgspec.Struct, frozen=True):
    id: str
    language: str
    cwd: str


class Cell:
    """A cell that is running, or waiting for its turn."""

    def __init__(self, task: asyncio.Task[CodeResult], number: int) -> None:
        self.task, self.number = task, number
        #: Set if the sandbox was paused. The cell then loses its client, and goes on when the sandbox resumes.
        self.detached: asyncio.Future[None] = asyncio.get_running_loop().create_future()


class Context:
    def __init__(
        self, described: Described, sandbox: SandboxRuntime, env: dict[str, str], *, is_restored: bool
    ) -> None:
        self.described, self._sandbox, self._notebook = described, sandbox, Notebook(described.cwd, env)
        self.is_used = is_restored
        self._renew(follows_another=is_restored)

    def _renew(self, *, follows_another: bool = False) -> None:
        self._interpreter = Interpreter(
            self._sandbox, follows_another=follows_another, notebook=self._notebook, language=self.described.language
        )
        #: Whatever is using the interpreter or waiting for it, oldest first, with its cell if it is one.
        self._tasks: dict[asyncio.Task[Any], Cell | None] = {}
        self._count = 0

    def _begin(self, steps: Steps[T]) -> asyncio.Task[T]:
        tasks, task = self._tasks, asyncio.create_task(await_on(steps))

        def forget(_: object) -> None:
            del tasks[task]
            if not task.cancelled():
                task.exception()  # A detached cell has nobody to report to, and asyncio would log it.

        tasks[task] = None
        task.add_done_callback(forget)
        return task

    async def start(self) -> None:
        task = self._begin(self._interpreter.start())
        await asyncio.wait([task])
        if task.cancelled():
            raise Refusal(409, "the context was restarted, removed or paused as it started")
        task.result()

    @contextlib.asynccontextmanager
    async def cell(
        self, code: str, env: dict[str, str], listener: Listener, on_result: Callable[[Rich], None]
    ) -> AsyncIterator[Cell]:
        """Start a cell. Leaving the block interrupts it, unless it has been detached."""
        self.is_used = True
        self._count += 1
        task = self._begin(self._interpreter.run(code, None, env, listener, on_result=on_result))
        cell = self._tasks[task] = Cell(task, self._count)
        try:
            yield cell
        finally:
            if not cell.detached.done():
                await _interrupt([task])

    async def pause(self) -> None:
        """Detach every cell, and let only the oldest go on, so that cells without a client cannot pile up.

        This waits for any that is being interrupted, since once frozen it would be killed for not answering.
        """
        cells = [cell for cell in self._tasks.values() if cell]
        for cell in cells:
            if not cell.detached.done():
                cell.detached.set_result(None)
        kept = cells[0].task if cells else None
        await _interrupt([task for task in self._tasks if task is not kept or task.cancelling()])

    async def restart(self) -> None:
        interpreter, tasks = self._interpreter, list(self._tasks)
        self._renew()
        await _interrupt(tasks)
        await await_on(interpreter.end())

    def close(self) -> None:
        """Free the interpreter, once the sandbox has ended."""
        self._interpreter.close_if_idle()


async def _interrupt(tasks: list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        if not task.cancelling():  # A second cancellation would kill the interpreter.
            task.cancel()
    if tasks:
        await asyncio.wait(tasks)


def _default_id(language: str) -> str:
    return DEFAULT_CONTEXT if language == PYTHON else f"{DEFAULT_CONTEXT}-{language.encode().hex()}"


class Contexts:
    """All of one sandbox's contexts. Each language has a default one, for cells that name no context."""

    def __init__(self, sandbox: SandboxRuntime, notebook: Notebook, earlier: Iterable[Described] = ()) -> None:
        """`earlier` are the contexts that the sandbox had when it was saved."""
        self._sandbox, self._notebook = sandbox, notebook
        self._by_id: dict[str, Context] = {}
        for language in _ALWAYS_LISTED:
            self._keep(Described(_default_id(language), language, notebook.cwd))
        for described in earlier:
            self._keep(described, is_restored=True)

    def _keep(self, described: Described, *, is_restored: bool = False) -> Context:
        context = Context(described, self._sandbox, self._notebook.env, is_restored=is_restored)
        self._by_id[described.id] = context
        return context

    def described(self) -> list[Described]:
        return [context.described for context in self._by_id.values()]

    def worth_saving(self) -> list[Described]:
        """Leave out the untouched contexts that every sandbox has, which have no variables to lose."""
        usual = set(map(_default_id, _ALWAYS_LISTED))
        return [context.described for name, context in self._by_id.items() if context.is_used or name not in usual]

    def find(self, name: str) -> Context:
        if name not in self._by_id:
            raise Refusal(404, "there is no such context")
        return self._by_id[name]

    async def default(self, language: str) -> Context:
        name = _default_id(language)
        return self._by_id.get(name) or await self.add(language, self._notebook.cwd, name)

    async def add(self, language: str, cwd: str, name: str | None = None) -> Context:
        """Add a context. Any interpreter but Python's starts now, to find out whether the sandbox has the language."""
        if len(self._by_id) >= MAX_CONTEXTS:
            raise Refusal(429, f"a sandbox may have {MAX_CONTEXTS} contexts")
        context = self._keep(Described(name or str(uuid.uuid4()), language, cwd))
        try:
            if language != PYTHON:
                await context.start()
        except BaseException:
            if not context.is_used:  # Otherwise another request has a cell in it, which may yet start it.
                self._by_id.pop(context.described.id, None)
            raise
        return context

    async def remove(self, name: str) -> None:
        """End a context's interpreter, and remove the context unless it is Python's default one."""
        context = self.find(name)
        if name != DEFAULT_CONTEXT:
            del self._by_id[name]
        await context.restart()

    async def pause(self) -> None:
        await asyncio.gather(*(context.pause() for context in self._by_id.values()))

    async def restart(self) -> None:
        await asyncio.gather(*(context.restart() for context in self._by_id.values()))

    def close(self) -> None:
        for context in self._by_id.values():
            context.close()
