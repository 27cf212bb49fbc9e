"""One sandbox that the server keeps for a tenant."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Protocol

import msgspec

from immure.api.files import FileOperations
from immure.api.session import Session
from immure.server.accounts import Account
from immure.server.commands import Commands
from immure.server.contexts import Contexts
from immure.server.web import Refusal, unsupported
from immure.steps import Steps, T, await_on
from immure.walls.user import TENANTS_HOME

MOST_WATCHES = 16


class Closable(Protocol):
    async def close(self) -> None: ...


class Terms(msgspec.Struct, kw_only=True):
    """What its client asked for."""

    template: str
    metadata: dict[str, str]
    env: dict[str, str]
    #: Seconds.
    timeout: float
    #: How long it is kept while it is paused.
    retention: float
    pauses_at_timeout: bool = False
    keeps_processes_at_timeout: bool = True
    resumes_on_use: bool = False


class Hosted:
    def __init__(self, session: Session, account: Account, terms: Terms) -> None:
        self.session, self.task, self.account, self.terms = session, session.task, account, terms
        self.id, self.token = self.task.record.task, os.urandom(24).hex()
        self.started, self.is_paused = time.time(), False
        #: On the monotonic clock: its time-out, or while it is paused, the end of its keeping.
        self.deadline = time.monotonic() + terms.timeout
        self.folder, self._home = session.cell.plan.folder, session.cell.plan.environment["HOME"]
        self.files, self.commands = FileOperations(session), Commands(session)
        self.contexts = Contexts(session, self.folder, terms.env)
        self.watchers: dict[str, Closable] = {}
        self._watches = 0
        self._changing, self._errands = asyncio.Lock(), asyncio.Semaphore(8)

    @property
    def is_alive(self) -> bool:
        return self.task.is_running and not self.session.cell.cause

    def path(self, given: str) -> str:
        """As the sandbox spells it. The process wall has no /home/user, so its own folder stands for that."""
        if "\0" in given:
            raise Refusal(400, "a path cannot hold NUL")
        if given == "~" or given.startswith("~/"):
            return self._home + given[1:]
        if self.session.cell.plan.process and f"{given}/".startswith(f"{TENANTS_HOME}/"):
            return self.folder + given.removeprefix(TENANTS_HOME)
        return str(PurePosixPath(self.folder, given))

    def require_user(self, name: str | None) -> None:
        """Each is the sandbox's one user."""
        if name and name not in ("user", "root", self.session.cell.plan.environment.get("USER")):
            raise unsupported("users other than `user` and `root`")

    async def errand(self, steps: Steps[T]) -> T:
        """Few at a time, so that a busy init has room for them."""
        async with self._errands:
            return await await_on(steps)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if self._watches >= MOST_WATCHES:
            raise Refusal(429, f"a sandbox may have {MOST_WATCHES} watches at once")
        self._watches += 1
        try:
            yield
        finally:
            self._watches -= 1

    async def pause(self, *, keeps_processes: bool) -> bool:
        """False if it was paused already."""
        async with self._changing:
            if self.is_paused:
                return False
            self.is_paused, self.deadline = True, time.monotonic() + self.terms.retention
            await (asyncio.to_thread(self.session.cell.freeze) if keeps_processes else self._end_processes())
            self.task.note("sandbox.pause", self.task.policy.isolation, keeps_processes=keeps_processes)
            return True

    async def resume(self, timeout: float, *, keeps_processes: bool = True) -> bool:
        """False if it was running. Its time-out is then only ever put off."""
        async with self._changing:
            if not self.is_paused:
                self.deadline = max(self.deadline, time.monotonic() + timeout)
                return False
            self.is_paused, self.deadline = False, time.monotonic() + timeout
            self.task.note("sandbox.resume", self.task.policy.isolation, keeps_processes=keeps_processes)
            if keeps_processes:
                self.session.cell.signal_workload(signal.SIGCONT)
            else:
                await self._end_processes()
            return True

    async def _end_processes(self) -> None:
        self.session.cell.signal_workload(signal.SIGKILL)
        await asyncio.gather(*(context.restart() for context in self.contexts.all.values()))

    async def let_go(self) -> None:
        """Once its task has closed."""
        for context in self.contexts.all.values():
            context.close()
        while self.watchers:
            await self.watchers.popitem()[1].close()
