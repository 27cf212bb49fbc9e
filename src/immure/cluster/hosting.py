"""One driver's sandboxes on one node. The driver calls these methods by name, and chooses the key of each thing."""

import asyncio
import contextlib
import functools
import inspect
import operator
import time
from collections.abc import Sequence
from typing import Any

from immure import __version__
from immure.api.aio import AsyncSandbox, AsyncTask
from immure.api.result import Chunk, Notice
from immure.cluster import archive, portable
from immure.cluster.capacity import Ledger, Room
from immure.cluster.questions import Letter, Outbox
from immure.errors import Denied, HostUnsupported, PolicyError, SandboxGone
from immure.gate.questions import Approval, Approver
from immure.policy import Policy
from immure.record import keys, state

#: Seconds for which a wall that could not be built is not tried again.
_PROBE_AGAIN = 60.0
_NEWS_EVERY = 1.0

#: A task's labels and notices.
Standing = tuple[frozenset[str], tuple[Notice, ...]]


class Host:
    def __init__(self, node: str, capacity: Room, hidden: Sequence[str]) -> None:
        self._hidden = hidden
        self._ledger = Ledger(state.ensure("cluster", node), capacity)
        self._outbox = Outbox()
        # Fixed now, so that a rotation cannot leave the driver with records that its keys do not cover.
        self._signers = keys.signers()
        self._probes: dict[Policy, tuple[float, asyncio.Task[HostUnsupported | None]]] = {}
        #: Sandboxes, processes, streams and checkpoints.
        self._things: dict[str, Any] = {}
        #: Each under the key of its first sandbox.
        self._tasks: dict[str, AsyncTask] = {}
        self._opening: dict[str, asyncio.Task[str]] = {}
        self._started: set[str] = set()
        self._is_shut = False

    async def hello(self) -> tuple[str, list[str], Room]:
        return __version__, [str(key) for key in keys.publish(self._signers)], self._ledger.others()

    async def news(self) -> tuple[list[Letter], Room]:
        return await self._outbox.letters(_NEWS_EVERY), self._ledger.others()

    async def answer(self, question: str, approval: Approval | None) -> None:
        self._outbox.answer(question, approval)

    async def reserve(self, key: str, wall: Policy, need: Room) -> tuple[bool, Room]:
        """Nothing of the caller's happens here, so the driver may try another node after any failure."""
        since, probe = self._probes.get(wall, (0, None))
        if probe is None or (probe.done() and probe.result() and time.monotonic() > since + _PROBE_AGAIN):
            self._probes[wall] = time.monotonic(), (probe := asyncio.create_task(_why_not(wall)))
        if problem := await asyncio.shield(probe):
            raise HostUnsupported(problem.message, fix=problem.fix)
        return self._ledger.claim(key, need), self._ledger.others()

    async def open(self, key: str, policy: Policy, *, has_approver: bool) -> str:
        if self._is_shut:
            raise SandboxGone("the cluster has been closed")
        approver = functools.partial(self._outbox.ask, key) if has_approver else None
        policy = portable.for_this_node(policy, self._hidden)
        self._opening[key] = asyncio.create_task(self._open(key, policy, approver))
        try:
            return await self._opening[key]
        finally:
            del self._opening[key]

    async def _open(self, key: str, policy: Policy, approver: Approver | None) -> str:
        task = self._tasks[key] = await asyncio.to_thread(AsyncTask, policy, approver=approver, signers=self._signers)
        self._started.add(task.id)
        self._things[key] = await task.sandbox().__aenter__()
        return task.id

    async def use(self, key: str, member: str, /, *arguments: object, **options: object) -> object:
        result = operator.attrgetter(member)(self._thing(key))(*arguments, **options)
        return await result if inspect.isawaitable(result) else result

    async def make(self, new: str, key: str, member: str, /, *arguments: object, **options: object) -> str | None:
        """As `use`, for a result that stays here. Returns its id, if it has one."""
        self._things[new] = await self.use(key, member, *arguments, **options)
        return getattr(self._things[new], "id", None)

    async def rollback(self, key: str, checkpoint: str) -> None:
        await self.use(key, "rollback", self._thing(checkpoint))

    async def fork(self, new: str, key: str, checkpoint: str | None, need: Room) -> None:
        await self.make(new, key, "fork", checkpoint and self._thing(checkpoint))
        self._ledger.claim(new, need, even_if_full=True)

    async def next_chunk(self, key: str) -> Chunk | None:
        chunk: Chunk | None = await anext(self._thing(key), None)
        return chunk

    async def standing(self, key: str) -> Standing:
        task = self._thing(key).task
        return task.labels, task.notices

    async def end(self, key: str) -> Standing | None:
        """Close a sandbox, or the whole task if it is the first. It can still be asked about its held changes."""
        if key in self._opening and key not in self._tasks:  # The driver has given up on a start that is under way.
            await asyncio.wait([self._opening[key]])
        task = self._tasks.get(key)
        boxes = {name: each for name, each in self._things.items() if isinstance(each, AsyncSandbox)}
        try:
            if closable := task or boxes.get(key):
                await closable.close()
        finally:
            for name in {key, *(name for name, box in boxes.items() if box.task is task)}:
                self._ledger.free(name)
        return (task.labels, task.notices) if task else None

    async def forget(self, key: str) -> None:
        try:
            if inspect.isasyncgen(stream := self._things.get(key)):
                await stream.aclose()
            else:
                await self.end(key)
        finally:
            self._things.pop(key, None)
            self._tasks.pop(key, None)

    async def records(self) -> list[str]:
        return await asyncio.to_thread(archive.with_reviews, set(self._started))

    async def snapshot(self, task: str) -> archive.Snapshot:
        return await asyncio.to_thread(archive.snapshot, task)

    async def piece(self, task: str, offset: int, count: int) -> bytes:
        return await asyncio.to_thread(archive.piece, task, offset, count)

    async def shut(self) -> None:
        self._is_shut = True
        for outcome in await asyncio.gather(*map(self.end, {*self._tasks, *self._opening}), return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _thing(self, key: str) -> Any:
        if key not in self._things:
            raise SandboxGone("the sandbox has ended, and its node has forgotten it")
        return self._things[key]


async def _why_not(wall: Policy) -> HostUnsupported | None:
    """Build the wall, and run a command behind it."""
    try:
        # The site's ceiling may refuse this bare policy and allow the real one, whose own start then decides.
        with contextlib.suppress(PolicyError, Denied):
            async with AsyncSandbox(wall) as box:
                if (result := await box.run("exit 0")).exit_code:
                    return HostUnsupported(f"a trial command ended with {result.exit_code}", fix="run `immure doctor`")
    except HostUnsupported as problem:
        return problem
    except Exception as error:
        return HostUnsupported(f"a trial sandbox failed: {error}", fix="run `immure doctor`")
    return None
