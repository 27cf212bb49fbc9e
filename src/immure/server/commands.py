"""A hosted sandbox's commands. Each goes on whether or not any client follows its output."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Iterator

import msgspec

from immure.api.job import Launch
from immure.api.pipes import Size
from immure.api.result import Chunk, Result
from immure.api.running import Spawned
from immure.api.session import Session
from immure.server.web import Refusal
from immure.steps import await_on

MOST_RUNNING = 128

#: Output, and last of all the outcome.
Feed = asyncio.Queue[Chunk | Result | Exception]


class Command:
    def __init__(self, spawned: Spawned, pid: int, told: object, tag: str | None, *, has_terminal: bool) -> None:
        """`told` is how its client described it."""
        self.spawned, self.pid, self.told, self.tag, self.has_terminal = spawned, pid, told, tag, has_terminal
        self._feeds: set[Feed] = set()

    @contextlib.contextmanager
    def followed(self) -> Iterator[Feed]:
        """A slow follower slows the command."""
        self._feeds.add(feed := Feed(16))
        try:
            yield feed
        finally:
            self._feeds.remove(feed)
            while not feed.empty():
                feed.get_nowait()

    async def relay(self) -> Result | Exception:
        try:
            with self.spawned.reading():
                while (chunk := await await_on(self.spawned.next_chunk())) is not None:
                    await self.tell(chunk)
            return await await_on(self.spawned.wait(None))
        except Exception as error:
            return error

    async def tell(self, news: Chunk | Result | Exception) -> None:
        for feed in list(self._feeds):
            if feed in self._feeds:
                await feed.put(news)

    def signal(self, number: signal.Signals) -> None:
        if number == signal.SIGKILL:
            self.spawned.kill()
        else:
            self.spawned.signal(number)


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._relays: dict[Command, asyncio.Task[None]] = {}
        # One order at a time, so that a busy init has room for it.
        self._turn = asyncio.Lock()

    @property
    def running(self) -> list[Command]:
        return [command for command in self._relays if not command.spawned.has_ended]

    async def start(self, launch: Launch, size: Size | None, told: object, tag: str | None) -> Command:
        """Follow it before the next await, or its first output is lost."""
        session, launch = self._session, msgspec.structs.replace(launch, tells_pid=True)
        number = await await_on(session.permit_command(launch.line, launch.cwd, launch.env))
        async with self._turn:
            if len(self._relays) >= MOST_RUNNING:
                raise Refusal(429, f"a sandbox may have {MOST_RUNNING} commands running at once")
            spawned = Spawned(session, launch, number, size, captures=False)
            try:
                pid = await await_on(spawned.pid())
            except BaseException:
                spawned.kill()
                raise
        if pid is None:
            said = (await await_on(spawned.wait(None))).stderr
            raise session.cell.gone() if session.cell.cause else Refusal(400, os.fsdecode(said).strip())
        command = Command(spawned, pid, told, tag, has_terminal=size is not None)
        self._relays[command] = asyncio.create_task(self._relay(command))
        return command

    async def _relay(self, command: Command) -> None:
        try:
            await command.tell(await command.relay())
        finally:
            del self._relays[command]

    def find(self, pid: int | None, tag: str | None) -> Command:
        for command in reversed(self.running):
            if command.pid == pid or (tag is not None and command.tag == tag):
                return command
        raise Refusal(404, f"no command is running with the {f'pid {pid}' if tag is None else 'given tag'}")
