"""The gateway's client for one MCP server, in any protocol version. Nothing that the server sends is trusted.

A "legacy" server opens a session with `initialize`. A "modern" one (version `rpc.MODERN`) has no session, and expects
the client's details in each request.
"""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Protocol, TypeVar

import msgspec

from immure.errors import ImmureError
from immure.runtime.task import TaskRuntime
from immure.services.mcp import rpc
from immure.services.mcp.process import ServerProcess
from immure.services.mcp.rpc import IMPLEMENTATION, META, Message, RpcError

T = TypeVar("T")

#: Seconds for a server to start, and to answer a request for a list.
START_TIMEOUT, LIST_TIMEOUT = 45, 15
#: The most starts of a server in a minute, items in a list, and rounds of questions in one call.
_MAX_STARTS, _MAX_LISTED, _MAX_ROUNDS = 3, 2000, 20
#: The most bytes in a list, the most lines of stderr that are passed on, and the seconds for which tools are cached.
_MAX_LIST_LENGTH, _MAX_LINES, _TOOLS_TTL = 4 << 20, 500, 10
#: Seconds for which a server that hung at its start is not started again.
_BACKOFF = 300


class Caller(Protocol):
    """The client's request on whose behalf the server is called."""

    progress: rpc.Progress | None

    def ask(self, method: str, params: Message) -> Awaitable[Message]: ...


class Transport(Protocol):
    """What carries messages to one server: a `ServerProcess` or a `RemoteServer`."""

    #: Set by `end`, and done when everything is released.
    closed: asyncio.Future[None]

    def attach(self, peer: rpc.Peer, on_log: Callable[[str], None], on_end: Callable[[str], None]) -> None: ...
    def write(self, data: bytes) -> None: ...
    def denials(self) -> list[str]: ...
    def end(self, reason: str) -> None: ...


#: Passes a server's request to the client, if that is granted.
Relay = Callable[["UpstreamServer", str, Message, Caller | None], Awaitable[Message]]


class ServerUnavailable(ImmureError):
    """The server is not running. The message contains no text that came from the server."""


class UpstreamServer:
    def __init__(
        self, gateway: TaskRuntime, name: str, say: Callable[[str], None], relay: Relay, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called when the server's tools may have changed."""
        self.name, self.grant = name, gateway.policy.mcp[name]
        self._gateway, self._say, self._relay, self._on_change = gateway, say, relay, on_change
        #: The server keeps one task across restarts, so a restart cannot renew a budget or a lease, or undo a stop.
        self._task: TaskRuntime | None = None
        self._transport: Transport | None = None
        self._backoff_until = self._listed_at = 0.0
        self._lines = self._notices = 0
        self._starting: asyncio.Task[rpc.Peer] | None = None
        self._starts: deque[float] = deque(maxlen=_MAX_STARTS)
        self._callers: list[Caller] = []
        self._is_modern = self._is_closed = False
        self._server_capabilities: Message = {}
        self._listing: asyncio.Task[list[Message]] | None = None
        self._tools: list[Message] = []

    async def _peer(self) -> rpc.Peer:
        if self._starting is None:
            if self._is_closed or (self._task and not self._task.is_running):
                raise ServerUnavailable(f"the server {self.name} has been stopped, or its time is up")
            is_crash_looping = len(self._starts) == _MAX_STARTS and self._starts[0] > time.monotonic() - 60
            if is_crash_looping or time.monotonic() < self._backoff_until:
                raise ServerUnavailable(
                    f"the server {self.name} keeps ending or hanging, and is left alone for a while"
                )
            self._starts.append(time.monotonic())
            self._starting = _shared_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> rpc.Peer:
        try:
            transport = self._transport = await asyncio.to_thread(self._launch)
        except ImmureError as error:
            self._starting = None
            self._say(f"the server {self.name} cannot start: {error.message}{f'; {error.fix}' if error.fix else ''}")
            raise ServerUnavailable(f"the server {self.name} cannot start: {error.message}") from None
        peer = rpc.Peer(transport.write, self._serve, self._on_notification, faces_client=False)
        transport.attach(peer, self._log_line, functools.partial(self._ended, peer))
        try:
            async with asyncio.timeout(START_TIMEOUT):
                await self._handshake(peer)
            return peer
        except TimeoutError:
            self._backoff_until = time.monotonic() + _BACKOFF
            transport.end("it did not answer in time")
        except rpc.Undelivered as failure:
            transport.end(failure.message)
            raise ServerUnavailable(f"the server {self.name} did not start: {failure.message}") from None
        except RpcError:
            transport.end("it speaks no known version")
        raise ServerUnavailable(f"the server {self.name} did not start")

    def _launch(self) -> Transport:
        task = self._task = self._task or self._gateway.for_server(self.name)
        if self.grant.url:
            from immure.services.mcp.http_endpoint import HttpEndpoint
            from immure.services.mcp.remote import RemoteServer

            return RemoteServer(HttpEndpoint(task, self.grant.url, self.grant.secret), self._input_schema)
        process = ServerProcess(task, self.grant.command)
        fresh = task.notices[self._notices :]
        self._notices = len(task.notices)
        for notice in (each for each in fresh if each.kind != "installation"):
            self._say(f"for the server {self.name}, {notice}")
        return process

    def _input_schema(self, tool: str) -> Message:
        return next((rpc.table(each.get("inputSchema")) for each in self._tools if each.get("name") == tool), {})

    def _log_line(self, line: str) -> None:
        self._lines += 1
        if self._lines <= _MAX_LINES:
            self._say(f"{self.name}: {line}")

    async def _handshake(self, peer: rpc.Peer) -> None:
        """Try `initialize` first. A modern server refuses that, but a legacy one may ignore `server/discover`."""
        opening = {"protocolVersion": rpc.LEGACY[0], "capabilities": self._capabilities(), "clientInfo": IMPLEMENTATION}
        try:
            answer = await peer.request("initialize", opening)
            self._is_modern = False
            peer.notify("notifications/initialized")
        except RpcError:
            self._is_modern = True
            answer = await peer.request("server/discover", self._with_meta({}))
        self._server_capabilities = rpc.table(answer.get("capabilities"))

    def _capabilities(self) -> Message:
        return {name: {} for name in self.grant.may_ask}

    def _with_meta(self, params: Message) -> Message:
        if not self._is_modern:
            return params
        facts = {
            "protocolVersion": rpc.MODERN,
            "clientCapabilities": self._capabilities(),
            "clientInfo": IMPLEMENTATION,
        }
        return {**params, "_meta": {META + key: value for key, value in facts.items()}}

    def _ended(self, peer: rpc.Peer, reason: str) -> None:
        self._starting = self._listing = None
        peer.close(f"the server {self.name} is down: {reason}")
        if self._transport and not self._is_closed:
            self._say(f"the server {self.name} is down: {reason}")
            for denial in self._transport.denials()[:5]:
                self._say(f"the server {self.name} was denied {denial}")

    def announce_when_started(self) -> None:
        if self._starting and not self._starting.done():
            self._starting.add_done_callback(lambda _: self._on_change())

    def _on_notification(self, method: str) -> None:
        if method == "notifications/tools/list_changed":
            self._listing = None
            self._on_change()

    async def _serve(self, method: str, params: Message) -> Message:
        """Handle a server's request. A legacy server does not say which call it is for, so assume the latest."""
        if method == "ping":
            return {}
        return await self._relay(self, method, params, self._callers[-1] if self._callers else None)

    async def tools(self, *, afresh: bool = False) -> list[Message]:
        """Return the server's tools. They are cached only briefly, since not every server announces a change."""
        listing = self._listing
        afresh = afresh or time.monotonic() > self._listed_at + _TOOLS_TTL
        if listing is None or (listing.done() and (afresh or listing.cancelled() or listing.exception())):
            self._listed_at = time.monotonic()
            listing = self._listing = _shared_task(self.listed("tools", "tools"))
        self._tools = await asyncio.shield(listing)
        return self._tools

    async def listed(self, kind: str, key: str) -> list[Message]:
        """Fetch every page of one of the server's lists."""
        peer = await self._peer()
        found = list[Message]()
        params = Message()
        if kind.partition("/")[0] not in self._server_capabilities:
            return []
        try:
            async with asyncio.timeout(LIST_TIMEOUT):
                room = _MAX_LIST_LENGTH
                for _ in range(_MAX_LISTED):
                    page = await peer.request(f"{kind}/list", self._with_meta(params))
                    if (room := room - len(msgspec.json.encode(page))) < 0:
                        raise ServerUnavailable(
                            f"the server {self.name} lists more than {_MAX_LIST_LENGTH >> 20} MiB of {kind}"
                        )
                    found += map(rpc.table, page[key] if isinstance(page.get(key), list) else ())
                    if not isinstance(cursor := page.get("nextCursor"), str) or len(found) > _MAX_LISTED:
                        break
                    params = {"cursor": cursor}
        except rpc.Undelivered as failure:
            raise ServerUnavailable(f"the server {self.name} failed: {failure.message}") from None
        except (RpcError, TimeoutError):
            raise ServerUnavailable(f"the server {self.name} gave no list of its {kind}") from None
        return found[:_MAX_LISTED]

    async def call(self, method: str, params: Message, caller: Caller) -> Message:
        """Call the server and relay its questions.

        Raises `RpcError` if the server returns an error or ends meanwhile.
        """
        peer = await self._peer()
        more = Message()
        self._callers.append(caller)
        try:
            for _ in range(_MAX_ROUNDS):
                result = await peer.request(method, self._with_meta(params | more), caller.progress)
                if result.get("resultType") != "input_required":
                    return result
                answers = {}
                for key, each in rpc.table(result.get("inputRequests")).items():
                    asked, given = (rpc.table(each).get(part) for part in ("method", "params"))
                    answers[key] = await self._relay(self, str(asked), rpc.table(given), caller)
                more = rpc.only(result, {"requestState": str}) | ({"inputResponses": answers} if answers else {})
        finally:
            self._callers.remove(caller)
        raise RpcError(rpc.INTERNAL_ERROR, f"the server {self.name} never stopped asking")

    async def close(self) -> None:
        self._is_closed = True
        if self._transport:
            self._transport.end("the gateway is closing")
            await self._transport.closed
        if self._task:
            await asyncio.to_thread(self._task.close)


def _shared_task(work: Coroutine[None, None, T]) -> asyncio.Task[T]:
    """Start a task that several callers await through `asyncio.shield`, so that none cancels it for the others."""
    task = asyncio.create_task(work)
    # Retrieve any exception, since every caller may have stopped waiting.
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    return task
