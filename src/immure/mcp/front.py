"""The gateway as a server on standard input and output, for a client of either era."""

import asyncio
import contextlib
import os
import signal
import time

from immure import __version__
from immure.mcp import permits, rpc
from immure.mcp.gateway import Gateway
from immure.mcp.outlet import Outlet
from immure.mcp.rpc import META, Failure, Message

_NAME = {"name": "immure", "version": __version__}
_CACHEABLE = ("/list", "/read", "/discover")
#: Seconds for a client to come back with its answers, and for requests to end once the input has.
_ANSWER_PATIENCE, _LAST_PATIENCE = 600, 60
#: Reports of progress in each second of one call.
_MOST_REPORTS = 100


class Exchange:
    """One request of the client's."""

    def __init__(self, peer: rpc.Peer, capabilities: Message, *, is_modern: bool) -> None:
        self._peer, self._capabilities, self._is_modern = peer, capabilities, is_modern
        self.progress: rpc.Progress | None = None
        self._token: object = None
        self._reports = (0, 0)
        #: For a client of the newer era: what the server has asked, until a reply carries it there and back.
        self.questions: dict[str, tuple[Message, asyncio.Future[Message]]] = {}
        self.has_question = asyncio.Event()

    def report_to(self, token: object) -> None:
        self._token = token
        self.progress = None if token is None else self._report

    def _report(self, params: Message) -> None:
        second = int(time.monotonic())
        self._reports = second, self._reports[1] + 1 if self._reports[0] == second else 1
        known = rpc.only(params, {"progress": (int, float), "total": (int, float), "message": str})
        if self._token is not None and "progress" in known and self._reports[1] <= _MOST_REPORTS:
            self._peer.notify("notifications/progress", {**known, "progressToken": self._token})

    async def ask(self, method: str, params: Message) -> Message:
        if permits.ASKINGS[method] not in self._capabilities:
            raise Failure(rpc.NO_SUCH_METHOD, f"the client does not offer {permits.ASKINGS[method]}")
        if not self._is_modern:
            return await self._peer.request(method, params)
        key, answer = os.urandom(8).hex(), asyncio.get_running_loop().create_future()
        self.questions[key] = {"method": method, "params": params}, answer
        self.has_question.set()
        try:
            async with asyncio.timeout(_ANSWER_PATIENCE):
                return rpc.table(await answer)
        finally:
            del self.questions[key]


class Front:
    def __init__(self, gateway: Gateway, output: int) -> None:
        self._gateway, self._output = gateway, Outlet(output, self.stop)
        self._peer = rpc.Peer(self._write, self._serve, lambda _: None, is_client=True)
        #: Those that a client of the older era declared.
        self._capabilities: Message = {}
        self._parked: dict[str, tuple[object, Exchange, asyncio.Task[Message]]] = {}
        self._is_over, self._is_input_over = asyncio.Event(), asyncio.Event()
        self._announcement: asyncio.TimerHandle | None = None

    async def run(self, source: int) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(source, self._read, source)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            loop.add_signal_handler(number, self.stop)
        warming = asyncio.create_task(self._gateway.list_tools())
        await self._is_input_over.wait()
        loop.remove_reader(source)
        deadline = time.monotonic() + _LAST_PATIENCE
        while (
            (self._peer.serving or self._output.unwritten)
            and not self._is_over.is_set()
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.01)
        self._output.close()
        unfinished = [warming, *self._peer.serving.values(), *(work for *_, work in self._parked.values())]
        self._peer.close("the client has gone")
        for work in unfinished:
            work.cancel()
        await asyncio.gather(*unfinished, return_exceptions=True)

    def stop(self) -> None:
        self._is_over.set()
        self._is_input_over.set()

    def _read(self, source: int) -> None:
        with contextlib.suppress(BlockingIOError):
            try:
                data = os.read(source, 1 << 16)
            except ConnectionError:
                data = b""
            self._peer.feed(data or b"\n")
            if not data:
                self._is_input_over.set()

    def _write(self, data: bytes) -> None:
        self._output.write(data)
        if len(self._output.unwritten) > 8 * rpc.LONGEST:  # The client no longer reads.
            self.stop()

    async def _serve(self, method: str, params: Message) -> Message:
        meta = rpc.table(params.get("_meta"))
        if method == "initialize":
            return self._initialize(params)
        if method == "ping":
            return {}
        version = meta.get(f"{META}protocolVersion", rpc.MODERN if method == "server/discover" else None)
        if version not in (None, rpc.MODERN):
            supported = {"supported": [rpc.MODERN, *rpc.LEGACY], "requested": str(version)}
            raise Failure(rpc.UNSUPPORTED_VERSION, "Unsupported protocol version", supported)
        if version is None:
            return _for_older(await self._begin(method, params, self._exchange(self._capabilities, meta, False)))
        result = {"resultType": "complete", **await self._serve_modern(method, params, meta)}
        if method.endswith(_CACHEABLE) and result["resultType"] == "complete":
            result |= {"ttlMs": 0, "cacheScope": "private"}
        return {**result, "_meta": {f"{META}serverInfo": _NAME}}

    def _initialize(self, params: Message) -> Message:
        self._capabilities = rpc.table(params.get("capabilities"))
        self._gateway.idle_caller = self._exchange(self._capabilities, {}, False)
        self._gateway.on_change = self._announce_soon
        asked = params.get("protocolVersion")
        offers = {name: {"listChanged": name == "tools"} for name in self._gateway.offers()}
        return {
            "protocolVersion": asked if asked in rpc.LEGACY else rpc.LEGACY[0],
            "capabilities": offers,
            "serverInfo": _NAME,
        }

    def _announce_soon(self) -> None:
        """Once for many: a server can announce changes at will."""
        loop = asyncio.get_running_loop()
        if self._announcement is None or self._announcement.when() < loop.time():
            self._announcement = loop.call_later(0.2, self._peer.notify, "notifications/tools/list_changed")

    def _exchange(self, capabilities: Message, meta: Message, is_modern: bool) -> Exchange:
        exchange = Exchange(self._peer, capabilities, is_modern=is_modern)
        exchange.report_to(meta.get("progressToken"))
        return exchange

    async def _begin(self, method: str, params: Message, exchange: Exchange) -> Message:
        if method not in self._gateway.methods:
            raise Failure(rpc.NO_SUCH_METHOD, "Method not found")
        return await self._gateway.methods[method](params, exchange)

    async def _serve_modern(self, method: str, params: Message, meta: Message) -> Message:
        if method == "server/discover":
            return {"supportedVersions": [rpc.MODERN], "capabilities": {name: {} for name in self._gateway.offers()}}
        subject = (method, *(params.get(key) or None for key in ("name", "uri", "arguments")))
        if "requestState" in params:
            exchange, work = self._resume(subject, params)
            exchange.report_to(meta.get("progressToken"))
        else:
            exchange = self._exchange(rpc.table(meta.get(f"{META}clientCapabilities")), meta, True)
            if not self._gateway.may_ask:
                return await self._begin(method, params, exchange)
            work = asyncio.create_task(self._begin(method, params, exchange))
        return await self._until_done_or_asking(subject, exchange, work)

    def _resume(self, subject: object, params: Message) -> tuple[Exchange, asyncio.Task[Message]]:
        """The call has passed the gate once, and goes on as it was checked."""
        state = str(params["requestState"])
        if state not in self._parked or self._parked[state][0] != subject:
            raise Failure(rpc.INVALID_PARAMS, "`requestState` has expired, or is another request's")
        _, exchange, work = self._parked.pop(state)
        for key, answer in rpc.table(params.get("inputResponses")).items():
            if key in exchange.questions and not exchange.questions[key][1].done():
                exchange.questions[key][1].set_result(answer)
        return exchange, work

    async def _until_done_or_asking(self, subject: object, exchange: Exchange, work: asyncio.Task[Message]) -> Message:
        while not work.done():
            if asked := {key: each for key, (each, answer) in exchange.questions.items() if not answer.done()}:
                self._parked[state := os.urandom(16).hex()] = subject, exchange, work
                exchange.report_to(None)
                asyncio.get_running_loop().call_later(_ANSWER_PATIENCE, self._expire, state)
                return {"resultType": "input_required", "inputRequests": asked, "requestState": state}
            exchange.has_question.clear()
            question = asyncio.create_task(exchange.has_question.wait())
            try:
                await asyncio.wait([work, question], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                work.cancel()
                raise
            finally:
                question.cancel()
        return work.result()

    def _expire(self, state: str) -> None:
        if parked := self._parked.pop(state, None):
            parked[2].cancel()


def _for_older(result: Message) -> Message:
    """In the older era, structured results and their schemas can only be objects."""
    if not isinstance(result.get("structuredContent", {}), dict):
        del result["structuredContent"]
    if "tools" in result:
        result["tools"] = [
            {key: value for key, value in tool.items() if key != "outputSchema" or value.get("type") == "object"}
            for tool in result["tools"]
        ]
    return result
