"""A code context: one of a hosted sandbox's Python interpreters."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from immure.runtime.code import CodeResult, Interpreter, Notebook
from immure.runtime.pipes import Listener
from immure.runtime.sandbox import SandboxRuntime
from immure.services import web
from immure.steps import await_on

DEFAULT_CONTEXT = "default"


class Context:
    def __init__(self, name: str, sandbox: SandboxRuntime, notebook: Notebook) -> None:
        self.id, self.cwd, self._sandbox, self._notebook = name, notebook.cwd, sandbox, notebook
        self._renew()

    def _renew(self) -> None:
        self._interpreter = Interpreter(self._sandbox, follows_another=False, notebook=self._notebook)
        self._cells: set[asyncio.Task[CodeResult]] = set()
        self.count = 0

    @contextlib.asynccontextmanager
    async def cell(self, code: str, env: dict[str, str], listener: Listener) -> AsyncIterator[asyncio.Task[CodeResult]]:
        """Start a cell. Leaving the block interrupts it."""
        self.count += 1
        cells = self._cells
        async with web.running(await_on(self._interpreter.run(code, None, env, listener))) as task:
            cells.add(task)
            task.add_done_callback(cells.discard)
            yield task

    async def restart(self) -> None:
        interpreter = self._interpreter
        cells = list(self._cells)
        self._renew()
        for cell in cells:
            cell.cancel()
        await asyncio.gather(*cells, return_exceptions=True)
        await await_on(interpreter.end())

    def close(self) -> None:
        """Free the interpreter, once the sandbox has ended."""
        self._interpreter.close_if_idle()
