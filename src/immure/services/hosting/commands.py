"""A hosted sandbox's commands. Each goes on whether or not any client follows its output."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from immure.runtime.launch import Launch
from immure.runtime.pipes import Size
from immure.runtime.results import Chunk, Result
from immure.runtime.running import Spawned
from immure.runtime.sandbox import SandboxRuntime
from immure.services.web import Refusal
from immure.steps import await_on

MAX_RUNNING = 128
#: The most commands that may be starting at once. It is more than can be waiting for approval, so that those do not
#: block the rest, and few enough to fit in a busy init's queue.
_MAX_STARTING = 36

#: A client's queue of a command's output, which ends with its result or an exception.
Feed = asyncio.Queue[Chunk | Result | Exception]


class Command:
    def __init__(self, spawned: Spawned, pid: int, config: object, tag: str | None, *, has_terminal: bool) -> None:
        """`config` is the client's description of the command, which listings repeat."""
        self.spawned, self.pid, self.config, self.tag, self.has_terminal = spawned, pid, config, tag, has_terminal
        self._feeds: set[Feed] = set()

    @contextlib.contextmanager
    def subscribed(self) -> Iterator[Feed]:
        """Subscribe to the command's output. A slow subscriber slows the command."""
        self._feeds.add(feed := Feed(16))
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
            while not feed.empty():
                feed.get_nowait()

    async def relay(self) -> None:
        """Publish the command's output, and then how it ended."""
        try:
            with self.spawned.reading():
                while (chunk := await await_on(self.spawned.next_chunk())) is not None:
                    await self._publish(chunk)
            await self._publish(await await_on(self.spawned.wait(None)))
        except Exception as error:
            await self._publish(error)

    async def _publish(self, event: Chunk | Result | Exception) -> None:
        for feed in list(self._feeds):
            if feed in self._feeds:
                await feed.put(event)


class Commands:
    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._sandbox = sandbox
        self._relays: dict[Command, asyncio.Task[None]] = {}
        self._starts = asyncio.Semaphore(_MAX_STARTING)
        #: Commands that have been accepted and are not yet running, which count towards `MAX_RUNNING`.
        self._starting = 0

    @property
    def running(self) -> list[Command]:
        return [command for command in self._relays if not command.spawned.has_ended]

    async def start(self, launch: Launch, size: Size | None, config: object, tag: str | None) -> Command:
        """Start a command. The caller must subscribe to it before its next await, or the first output is lost."""
        sandbox = self._sandbox
        if len(self._relays) + self._starting >= MAX_RUNNING:
            raise Refusal(429, f"a sandbox may have {MAX_RUNNING} commands running at once")
        self._starting += 1
        try:
            async with self._starts:
                spawned = await await_on(Spawned.start(sandbox, launch, size, captures=False))
        finally:
            self._starting -= 1
        if (pid := spawned.pid) is None:
            stderr = (await await_on(spawned.wait(None))).stderr
            raise sandbox.init.gone() if sandbox.init.cause else Refusal(400, os.fsdecode(stderr).strip())
        command = Command(spawned, pid, config, tag, has_terminal=size is not None)
        self._relays[command] = asyncio.create_task(command.relay())
        self._relays[command].add_done_callback(lambda _: self._relays.pop(command))
        return command

    def find(self, pid: int | None, tag: str | None) -> Command:
        for command in reversed(self.running):
            if command.pid == pid or (tag is not None and command.tag == tag):
                return command
        selector = f"pid {pid}" if tag is None else "given tag"
        raise Refusal(404, f"no command is running with the {selector}")
