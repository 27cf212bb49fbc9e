"""The gateway as the client of one server, in whichever era that speaks. All that the server says is hostile."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Protocol, TypeVar

import msgspec

from immure import __version__
from immure.api.lifetime import Lifetime
from immure.errors import ImmureError
from immure.mcp import rpc
from immure.mcp.process import ServerProcess
from immure.mcp.rpc import META, Failure, Message

T = TypeVar("T")

#: Seconds for a server to start, and to answer for a list.
START_PATIENCE, LIST_PATIENCE = 45, 15
#: Starts in a minute, items in a list, and rounds of questions in a call.
_MOST_STARTS, _MOST_LISTED, _MOST_ROUNDS = 3, 2000, 20
#: Bytes in a list, lines of its standard error that are passed on, and seconds for which its tools are believed.
_LONGEST_LIST, _MOST_LINES, _FRESH = 4 << 20, 500, 10
#: Seconds for which one that hung at its start is left alone.
_REST = 300
_NAME = {"name": "immure", "version": __version__}


class Caller(Protocol):
    """The client's request on whose behalf the server is called."""

    progress: rpc.Progress | None

    def ask(self, method: str, params: Message) -> Awaitable[Message]: ...


#: Passes a server's request to the client, if that is granted.
Relay = Callable[["Upstream", str, Message, Caller | None], Awaitable[Message]]


class Down(ImmureError):
    """The server is not running. The message has none of its own text."""


class Upstream:
    def __init__(
        self, gateway: Lifetime, name: str, say: Callable[[str], None], relay: Relay, changed: Callable[[], None]
    ) -> None:
        """`changed` is called when its tools may have."""
        self.name, self.grant = name, gateway.policy.mcp[name]
        self._gateway, self._say, self._relay, self._changed = gateway, say, relay, changed
        #: One for all its starts, so that a restart renews no budget and no lease, and undoes no stop.
        self._task: Lifetime | None = None
        self._process: ServerProcess | None = None
        self._resting_until = self._listed_at = 0.0
        self._lines = self._notices = 0
        self._starting: asyncio.Task[rpc.Peer] | None = None
        self._starts: deque[float] = deque(maxlen=_MOST_STARTS)
        self._callers: list[Caller] = []
        self._is_modern = self._is_closed = False
        self._offers: Message = {}
        self._listing: asyncio.Task[list[Message]] | None = None

    async def _peer(self) -> rpc.Peer:
        if self._starting is None:
            if self._is_closed or (self._task and not self._task.is_running):
                raise Down(f"the server {self.name} has been stopped, or its time is up")
            is_restless = len(self._starts) == _MOST_STARTS and self._starts[0] > time.monotonic() - 60
            if is_restless or time.monotonic() < self._resting_until:
                raise Down(f"the server {self.name} keeps ending or hanging, and is left alone for a while")
            self._starts.append(time.monotonic())
            self._starting = _started(self._start())
        return await _shared(self._starting)

    async def _start(self) -> rpc.Peer:
        try:
            process = self._process = await asyncio.to_thread(self._launch)
        except ImmureError as error:
            self._starting = None
            self._say(f"the server {self.name} cannot start: {error.message}{f'; {error.fix}' if error.fix else ''}")
            raise Down(f"the server {self.name} cannot start: {error.message}") from None
        peer = rpc.Peer(process.write, self._serve, self._hear, is_client=False)
        process.attach(peer.feed, self._pass_on, functools.partial(self._ended, peer))
        try:
            async with asyncio.timeout(START_PATIENCE):
                await self._greet(peer)
        except (Failure, TimeoutError) as error:
            self._resting_until = time.monotonic() + _REST * isinstance(error, TimeoutError)
            process.end(
                "it did not answer in time" if isinstance(error, TimeoutError) else "it speaks no known version"
            )
            raise Down(f"the server {self.name} did not start") from None
        return peer

    def _launch(self) -> ServerProcess:
        task = self._task = self._task or self._gateway.for_server(self.name)
        process = ServerProcess(task, self.grant.command)
        fresh, self._notices = task.notices[self._notices :], len(task.notices)
        for notice in (each for each in fresh if each.kind != "installation"):
            self._say(f"for the server {self.name}, {notice}")
        return process

    def _pass_on(self, line: str) -> None:
        self._lines += 1
        if self._lines <= _MOST_LINES:
            self._say(f"{self.name}: {line}")

    async def _greet(self, peer: rpc.Peer) -> None:
        """The older way first: a server of the newer era refuses that, whereas an older one may ignore the newer."""
        opening = {"protocolVersion": rpc.LEGACY[0], "capabilities": self._capabilities(), "clientInfo": _NAME}
        try:
            answer, self._is_modern = await peer.request("initialize", opening), False
            peer.notify("notifications/initialized")
        except Failure:
            self._is_modern = True
            answer = await peer.request("server/discover", self._stamped({}))
        self._offers = rpc.table(answer.get("capabilities"))

    def _capabilities(self) -> Message:
        return {name: {} for name in self.grant.may_ask}

    def _stamped(self, params: Message) -> Message:
        if not self._is_modern:
            return params
        facts = {"protocolVersion": rpc.MODERN, "clientCapabilities": self._capabilities(), "clientInfo": _NAME}
        return {**params, "_meta": {META + key: value for key, value in facts.items()}}

    def _ended(self, peer: rpc.Peer, reason: str) -> None:
        self._starting = self._listing = None
        peer.close(f"the server {self.name} is down: {reason}")
        if self._process and not self._is_closed:
            self._say(f"the server {self.name} is down: {reason}")
            for denial in self._process.denials()[:5]:
                self._say(f"the server {self.name} was denied {denial}")

    def announce_when_started(self) -> None:
        if self._starting and not self._starting.done():
            self._starting.add_done_callback(lambda _: self._changed())

    def _hear(self, method: str) -> None:
        if method == "notifications/tools/list_changed":
            self._listing = None
            self._changed()

    async def _serve(self, method: str, params: Message) -> Message:
        """A server of the older era does not say which call its request is for, so the latest stands for it."""
        if method == "ping":
            return {}
        return await self._relay(self, method, params, self._callers[-1] if self._callers else None)

    async def tools(self, *, afresh: bool = False) -> list[Message]:
        """As it lists them now, or did a moment ago: not every server announces a change."""
        listing, afresh = self._listing, afresh or time.monotonic() > self._listed_at + _FRESH
        if listing is None or (listing.done() and (afresh or listing.cancelled() or listing.exception())):
            self._listed_at = time.monotonic()
            listing = self._listing = _started(self.listed("tools", "tools"))
        return await _shared(listing)

    async def listed(self, kind: str, key: str) -> list[Message]:
        """Every page."""
        peer, found, params = await self._peer(), list[Message](), Message()
        if kind.partition("/")[0] not in self._offers:
            return []
        try:
            async with asyncio.timeout(LIST_PATIENCE):
                room = _LONGEST_LIST
                for _ in range(_MOST_LISTED):
                    page = await peer.request(f"{kind}/list", self._stamped(params))
                    if (room := room - len(msgspec.json.encode(page))) < 0:
                        raise Down(f"the server {self.name} lists more than {_LONGEST_LIST >> 20} MiB of {kind}")
                    found += map(rpc.table, page[key] if isinstance(page.get(key), list) else ())
                    if not isinstance(cursor := page.get("nextCursor"), str) or len(found) > _MOST_LISTED:
                        break
                    params = {"cursor": cursor}
        except (Failure, TimeoutError):
            raise Down(f"the server {self.name} gave no list of its {kind}") from None
        return found[:_MOST_LISTED]

    async def call(self, method: str, params: Message, caller: Caller) -> Message:
        """Raises `Failure` with the server's own error, or if it ends meanwhile."""
        peer, more = await self._peer(), Message()
        self._callers.append(caller)
        try:
            for _ in range(_MOST_ROUNDS):
                result = await peer.request(method, self._stamped(params | more), caller.progress)
                if result.get("resultType") != "input_required":
                    return result
                answers = {}
                for key, each in rpc.table(result.get("inputRequests")).items():
                    asked, given = (rpc.table(each).get(part) for part in ("method", "params"))
                    answers[key] = await self._relay(self, str(asked), rpc.table(given), caller)
                more = rpc.only(result, {"requestState": str}) | ({"inputResponses": answers} if answers else {})
        finally:
            self._callers.remove(caller)
        raise Failure(rpc.INTERNAL_ERROR, f"the server {self.name} never stopped asking")

    async def close(self) -> None:
        self._is_closed = True
        if self._process:
            self._process.end("the gateway is closing")
            await self._process.closed
        if self._task:
            await asyncio.to_thread(self._task.close)


def _started(work: Coroutine[None, None, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Whoever waited may have left.
    return task


async def _shared(task: asyncio.Task[T]) -> T:
    """One waiter's cancellation does not end it for the others."""
    return task.result() if task.done() else await asyncio.shield(task)
