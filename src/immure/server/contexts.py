"""A hosted sandbox's interpreters."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator

from immure.api.cells import CodeResult, Interpreter, Notebook
from immure.api.pipes import Listener
from immure.api.session import Session
from immure.server import web
from immure.steps import await_on

MOST = 32
USUAL = "default"


class Context:
    def __init__(self, name: str, session: Session, notebook: Notebook) -> None:
        self.id, self.cwd, self._session, self._notebook = name, notebook.cwd, session, notebook
        self._renew()

    def _renew(self) -> None:
        self._interpreter = Interpreter(self._session, follows_another=False, notebook=self._notebook)
        self._cells: set[asyncio.Task[CodeResult]] = set()
        self.count = 0

    @contextlib.asynccontextmanager
    async def cell(self, code: str, env: dict[str, str], listener: Listener) -> AsyncIterator[asyncio.Task[CodeResult]]:
        """Leaving the block interrupts it."""
        self.count += 1
        cells = self._cells
        async with web.running(self._run(self._interpreter, code, env, listener)) as task:
            cells.add(task)
            task.add_done_callback(cells.discard)
            yield task

    @staticmethod
    async def _run(interpreter: Interpreter, code: str, env: dict[str, str], listener: Listener) -> CodeResult:
        return await await_on(interpreter.run(code, None, env, listener))

    async def restart(self) -> None:
        interpreter, cells = self._interpreter, list(self._cells)
        self._renew()
        for cell in cells:
            cell.cancel()
        await asyncio.gather(*cells, return_exceptions=True)
        await await_on(interpreter.end())

    def close(self) -> None:
        """Once the sandbox has ended."""
        self._interpreter.close_if_idle()


class Contexts:
    def __init__(self, session: Session, folder: str, env: dict[str, str]) -> None:
        self._session, self._env = session, env
        self.all = {USUAL: Context(USUAL, session, Notebook(folder, env))}

    def add(self, cwd: str) -> Context:
        if len(self.all) >= MOST:
            raise web.Refusal(429, f"a sandbox may have {MOST} contexts")
        context = Context(str(uuid.uuid4()), self._session, Notebook(cwd, self._env))
        self.all[context.id] = context
        return context

    def find(self, name: str) -> Context:
        if name not in self.all:
            raise web.Refusal(404, "there is no such context")
        return self.all[name]

    async def remove(self, name: str) -> None:
        context = self.find(name)
        if name != USUAL:
            del self.all[name]
        await context.restart()
