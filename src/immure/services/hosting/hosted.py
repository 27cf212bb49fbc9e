"""One sandbox that the server keeps for a tenant."""

import asyncio
import contextlib
import os
import signal
import time
from pathlib import PurePosixPath
from typing import TypeVar

import msgspec

from immure.runtime.code import Notebook
from immure.runtime.files import FileOperations
from immure.runtime.sandbox import SandboxRuntime
from immure.services.hosting.accounts import Account, Quota
from immure.services.hosting.commands import Commands
from immure.services.hosting.contexts import DEFAULT_CONTEXT, Context
from immure.services.web import Refusal, unsupported
from immure.steps import Steps, await_on
from immure.walls.rootfs.user import TENANTS_HOME

T = TypeVar("T")

MAX_WATCHES = 16

#: A folder's changes, in E2B's form. An exception means that the watch has failed.
Changes = asyncio.Queue[dict[str, str] | Exception]


class Watcher(msgspec.Struct):
    changes: Changes
    #: Closing this ends the watch.
    stack: contextlib.AsyncExitStack
    failure: Exception | None = None


class SandboxOptions(msgspec.Struct, kw_only=True):
    """What the client asked for when it created the sandbox."""

    template: str
    metadata: dict[str, str]
    env: dict[str, str]
    #: Seconds until the sandbox is ended or paused.
    timeout: float
    #: Seconds for which a paused sandbox is kept.
    retention: float
    pauses_at_timeout: bool = False
    keeps_processes_at_timeout: bool = True
    resumes_on_use: bool = False


class HostedSandbox:
    def __init__(self, sandbox: SandboxRuntime, account: Account, options: SandboxOptions) -> None:
        self.sandbox, self.task, self.account, self.options = sandbox, sandbox.task, account, options
        self.id = self.task.record.task
        self.token = os.urandom(24).hex()
        self.started = time.time()
        self.is_paused = False
        #: When the sandbox times out, or its retention ends if it is paused, on the monotonic clock.
        self.deadline = time.monotonic() + options.timeout
        self.folder, self._home = sandbox.plan.folder, sandbox.plan.environment["HOME"]
        self.files = FileOperations(sandbox)
        self.commands = Commands(sandbox)
        self.contexts = {DEFAULT_CONTEXT: Context(DEFAULT_CONTEXT, sandbox, Notebook(self.folder, options.env))}
        #: The watches that clients poll, by id.
        self.watchers: dict[str, Watcher] = {}
        self.watches = Quota(MAX_WATCHES, f"a sandbox may have {MAX_WATCHES} watches at once")
        self._changing = asyncio.Lock()
        self._operations = asyncio.Semaphore(8)

    @property
    def is_alive(self) -> bool:
        return self.task.is_running and not self.sandbox.init.cause

    @property
    def state(self) -> str:
        return "paused" if self.is_paused else "running"

    def path(self, given: str) -> str:
        """Resolve a client's path. Without mounts there is no /home/user, so the working folder stands for it."""
        if "\0" in given:
            raise Refusal(400, "a path cannot hold NUL")
        if given == "~" or given.startswith("~/"):
            return self._home + given[1:]
        if not self.sandbox.wall.has_mounts and f"{given}/".startswith(f"{TENANTS_HOME}/"):
            return self.folder + given.removeprefix(TENANTS_HOME)
        return str(PurePosixPath(self.folder, given))

    def require_user(self, name: str | None) -> None:
        """Refuse a user name that does not mean the sandbox's one user."""
        if name and name not in ("user", "root", self.sandbox.plan.environment.get("USER")):
            raise unsupported("users other than `user` and `root`")

    async def perform(self, steps: Steps[T]) -> T:
        """Run an operation in the sandbox. Only a few run at once, so that a busy init has room for them."""
        async with self._operations:
            return await await_on(steps)

    async def pause(self, *, keeps_processes: bool) -> bool:
        """Pause the sandbox. Returns False if it was paused already."""
        async with self._changing:
            if self.is_paused:
                return False
            self.is_paused, self.deadline = True, time.monotonic() + self.options.retention
            await (asyncio.to_thread(self.sandbox.init.freeze) if keeps_processes else self._end_processes())
            self.task.note("sandbox.pause", self.task.policy.isolation, keeps_processes=keeps_processes)
            return True

    async def resume(self, timeout: float, *, keeps_processes: bool = True) -> bool:
        """Resume the sandbox. If it was running, only extend its time-out, and return False."""
        async with self._changing:
            if not self.is_paused:
                self.deadline = max(self.deadline, time.monotonic() + timeout)
                return False
            self.is_paused = False
            self.deadline = time.monotonic() + timeout
            self.task.note("sandbox.resume", self.task.policy.isolation, keeps_processes=keeps_processes)
            if keeps_processes:
                self.sandbox.init.signal_workload(signal.SIGCONT)
            else:
                await self._end_processes()
            return True

    async def _end_processes(self) -> None:
        self.sandbox.init.signal_workload(signal.SIGKILL)
        await asyncio.gather(*(context.restart() for context in self.contexts.values()))

    async def release(self) -> None:
        """Free the interpreters and watches, once the sandbox's task has closed."""
        for context in self.contexts.values():
            context.close()
        while self.watchers:
            await self.watchers.popitem()[1].stack.aclose()
