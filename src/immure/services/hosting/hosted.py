"""One sandbox that the server keeps for a tenant. It is *loaded* while its wall is up, and otherwise only on disk."""

import asyncio
import contextlib
import math
import time
from pathlib import PurePosixPath
from typing import Literal, Protocol, TypeVar, cast

import msgspec

from immure.runtime.code import Notebook
from immure.runtime.files import FileOperations
from immure.runtime.sandbox import SandboxRuntime
from immure.runtime.saved.spending import LayerUse
from immure.runtime.task import TaskRuntime
from immure.services import web
from immure.services.hosting.accounts import Account, Quota
from immure.services.hosting.commands import Commands
from immure.services.hosting.contexts import Contexts, Described
from immure.services.hosting.start_up import StartUp
from immure.services.web import Refusal
from immure.steps import Steps, await_on
from immure.walls.rootfs.user import TENANTS_HOME

MAX_WATCHES = 16

#: A folder's changes, in E2B's form. An exception means that the watch has failed.
Changes = asyncio.Queue[dict[str, object] | Exception]


class Watcher(msgspec.Struct):
    changes: Changes
    #: Closing this ends the watch.
    stack: contextlib.AsyncExitStack
    failure: Exception | None = None


class SandboxOptions(msgspec.Struct, kw_only=True):
    """What the client asked for when it created the sandbox. It is stored, so a new field needs a default."""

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
    allows_public_traffic: bool = True
    #: The Host header that its previews get, if not the visitor's.
    request_host: str = ""
    #: Its template's commands, which run whenever it gets new processes.
    start_up: StartUp | None = None
    #: Sandboxes of one family share their budgets.
    family: str = ""


class Facts(msgspec.Struct, kw_only=True):
    """All that outlasts a sandbox's task, other than what its saved state holds. Times are seconds since 1970."""

    id: str
    #: The name and the digest of its key, and the key itself if a server made it.
    key: str
    digest: str
    made_key: str | None
    token: str
    started: float
    options: SandboxOptions
    #: "current" means that it is running and its saved files are its latest, and "stale" that they may not be.
    standing: Literal["paused", "current", "stale"] = "stale"
    #: When it times out, or its retention ends if it is paused.
    ends: float = 0
    #: When its `limits.time` runs out, if it has one.
    expires: float | None = None
    #: Its latest task.
    task: str = ""
    cpus: float | None = None
    memory: int = 0
    disk: int = 0
    #: The hosts to which its client has narrowed its network, if it has.
    hosts: list[str] | None = None
    spent: list[LayerUse] = []
    denials: int = 0
    contexts: list[Described] = []

    @property
    def saved_as(self) -> str:
        return f"sandbox-{self.id}"


class Part(Protocol):
    """State that another module keeps for a loaded sandbox. See `HostedSandbox.part`."""

    def __init__(self, hosted: "HostedSandbox") -> None: ...

    async def close(self) -> None: ...


T = TypeVar("T")
P = TypeVar("P", bound=Part)


class Loaded:
    """What a sandbox has only while its wall is up."""

    def __init__(self, sandbox: SandboxRuntime, facts: Facts, memory: contextlib.ExitStack) -> None:
        """Closing `memory` gives the sandbox's share of its key's quota back."""
        self.sandbox, self._memory = sandbox, memory
        self.files, self.commands = FileOperations(sandbox), Commands(sandbox)
        folder = PurePosixPath(sandbox.plan.folder)
        earlier = [msgspec.structs.replace(each, cwd=str(folder / each.cwd)) for each in facts.contexts]
        self.contexts = Contexts(sandbox, Notebook(sandbox.plan.folder, facts.options.env), earlier)
        self.parts: dict[type, Part] = {}
        #: Closing this lets the processes of a paused sandbox go on.
        self.frozen = contextlib.ExitStack()
        #: The length of the task's record when its files were saved, or None if they have not been since the pause.
        self.saved_at: int | None = None

    def contexts_to_save(self) -> list[Described]:
        """Describe the contexts, with folders relative to the sandbox's, which behind the process wall will change."""
        folder, found = self.sandbox.plan.folder, self.contexts.worth_saving()
        return [
            msgspec.structs.replace(each, cwd=str(cwd.relative_to(folder)))
            if (cwd := PurePosixPath(each.cwd)).is_relative_to(folder)
            else each
            for each in found
        ]

    async def release(self) -> None:
        """Free all of it, once the sandbox's task has closed."""
        with self._memory, self.frozen:
            self.contexts.close()
            while self.parts:
                await self.parts.popitem()[1].close()


class HostedSandbox:
    def __init__(self, account: Account, facts: Facts) -> None:
        self.account, self.facts = account, facts
        self.id, self.token, self.started, self.options = facts.id, facts.token, facts.started, facts.options
        self.loaded: Loaded | None = None
        self.is_paused = facts.standing == "paused"
        #: Whether its processes are stopped, for a pause or a shutdown. Nothing may be done in it then.
        self.is_frozen = False
        #: Whether it may have anything on disk.
        self.is_stored = False
        self.has_ended = False
        #: When it times out or its retention ends, and when a paused one gives up its memory, on the monotonic clock.
        self.deadline, self.unloads_at = time.monotonic() + facts.ends - time.time(), math.inf
        #: Orders the changes of its state, and counts those that are waiting or under way.
        self.changing, self.changes = asyncio.Lock(), 0
        #: The watches that clients poll, by id.
        self.watchers: dict[str, Watcher] = {}
        self.watches = Quota(MAX_WATCHES, f"a sandbox may have {MAX_WATCHES} watches at once")
        self._operations = asyncio.Semaphore(8)

    def require_loaded(self) -> Loaded:
        if self.loaded is None:
            raise web.gone("it has ended") if self.has_ended else paused()
        return self.loaded

    @property
    def sandbox(self) -> SandboxRuntime:
        return self.require_loaded().sandbox

    @property
    def task(self) -> TaskRuntime:
        return self.sandbox.task

    @property
    def folder(self) -> str:
        return self.sandbox.plan.folder

    @property
    def files(self) -> FileOperations:
        return self.require_loaded().files

    @property
    def commands(self) -> Commands:
        return self.require_loaded().commands

    @property
    def contexts(self) -> Contexts:
        return self.require_loaded().contexts

    def part(self, kind: type[P]) -> P:
        """Return the sandbox's object of this class. It is made on first use, and closed when the wall comes down."""
        parts = self.require_loaded().parts
        if kind not in parts:
            parts[kind] = kind(self)
        return cast(P, parts[kind])

    @property
    def is_alive(self) -> bool:
        if self.loaded is None:
            return not self.has_ended and time.time() < (self.facts.expires or math.inf)
        return self.task.is_running and (self.is_saved or not self.sandbox.init.cause)

    @property
    def is_saved(self) -> bool:
        return self.account.disk.size_of(self.facts.saved_as) is not None

    @property
    def state(self) -> str:
        return "paused" if self.is_paused else "running"

    def end_at(self, when: float) -> None:
        """Set the time-out. Clients are told `facts.ends`, which stays the same until the next call."""
        self.deadline, self.facts.ends = time.monotonic() + when - time.time(), when

    def path(self, given: str) -> str:
        """Resolve a client's path. Without mounts there is no /home/user, so the working folder stands for it."""
        if "\0" in given:
            raise Refusal(400, "a path cannot hold NUL")
        if given == "~" or given.startswith("~/"):
            return self.sandbox.plan.environment["HOME"] + given[1:]
        if not self.sandbox.wall.has_mounts and f"{given}/".startswith(f"{TENANTS_HOME}/"):
            return self.folder + given.removeprefix(TENANTS_HOME)
        return str(PurePosixPath(self.folder, given))

    async def perform(self, steps: Steps[T]) -> T:
        """Run an operation in the sandbox. Only a few run at once, so that a busy init has room for them."""
        async with self._operations:
            loaded = self.require_loaded()
            if self.is_frozen:
                raise paused()
            result = await await_on(steps)
            if self.is_frozen or self.loaded is not loaded:  # The saved files may lack it, so it must not succeed.
                raise paused()
            return result

    async def end_watches(self) -> None:
        while self.watchers:
            await self.watchers.popitem()[1].stack.aclose()


def paused() -> Refusal:
    return web.gone("it is paused, and `connect` resumes it")


def needs_resuming() -> Refusal:
    """Like `paused`, for a request about the sandbox and not one to it."""
    return Refusal(409, "the sandbox is paused, and `connect` resumes it")
