"""Carry one request to a sandbox's port, and its response back. Both are streamed, at the pace of their reader.

Each message is parsed and framed anew, and each request has a connection of its own inside. So nothing that a workload
sends can pass for a second response. A WebSocket is relayed as bytes, once the workload has agreed to it.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine

import h11
from starlette.requests import Request
from starlette.types import Send

from immure.network import limits
from immure.services import web
from immure.services.http_server import Connection
from immure.services.previews.access import Headers

#: The bytes that are read at once in either direction.
CHUNK = 64 << 10

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    b"upgrade expect".split()
)
_UPGRADE = [(b"connection", b"Upgrade"), (b"upgrade", b"websocket")]


def _end_to_end(headers: Headers) -> Headers:
    """Drop the headers that concern one connection, and a length that chunking overrides."""
    is_chunked = any(name == b"transfer-encoding" for name, _ in headers)
    dropped = _HOP_BY_HOP | {b"content-length"} if is_chunked else _HOP_BY_HOP
    return [(name, value) for name, value in headers if name not in dropped]


async def until_either(*works: Coroutine[object, None, None]) -> None:
    """Run coroutines until one ends, cancel the rest, and raise what that one raised."""
    async with contextlib.AsyncExitStack() as stack:
        tasks = [await stack.enter_async_context(web.running(work)) for work in works]
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            task.result()


class Exchange:
    def __init__(
        self,
        request: Request,
        send: Send,
        inside: tuple[asyncio.StreamReader, asyncio.StreamWriter],
        check: Callable[[int], None],
    ) -> None:
        """`check` is told the length of each piece from the sandbox before that is used, and may raise."""
        self._request, self._send, self._check = request, send, check
        self._reader, self._writer = inside
        self._http = h11.Connection(h11.CLIENT, limits.HEAD_BYTES)
        self._visitor: Connection = request.state.connection
        self._switch: Headers | None = None

    async def run(self, headers: Headers, edit: Callable[[Headers], Headers]) -> None:
        """Send the request with `headers`, and pass on the response with its own put through `edit`."""
        scope, given = self._request.scope, self._request.headers
        is_websocket = scope["method"] == "GET" and given.get("upgrade", "").lower() == "websocket"
        headers = _end_to_end(headers) + (_UPGRADE if is_websocket else [(b"connection", b"close")])
        if "transfer-encoding" in given:
            headers.append((b"transfer-encoding", b"chunked"))
        headers = [(name.title(), value) for name, value in headers]  # Some small servers know no other spelling.
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        self._writer.write(self._http.send(h11.Request(method=scope["method"], target=target, headers=headers)))
        await until_either(self._send_body(), self._relay_response(edit))
        if self._switch is not None:
            from_visitor = self._visitor.switch_protocols(self._switch)
            await until_either(self._relay_in(from_visitor), self._relay_out())

    async def _send_body(self) -> None:
        """Pass on the request's body, and return when the visitor has left."""
        is_wanted = True
        while (message := await self._request.receive())["type"] == "http.request":
            try:
                if is_wanted and message["body"]:
                    self._writer.write(self._http.send(h11.Data(message["body"])))
                if is_wanted and not message["more_body"]:
                    self._writer.write(self._http.send(h11.EndOfMessage()))
                await self._writer.drain()
            except (OSError, h11.LocalProtocolError):  # The workload may answer without reading all of it.
                is_wanted = False

    async def _read(self) -> bytes:
        data = await self._reader.read(CHUNK)
        self._check(len(data))
        return data

    async def _next_event(self) -> object:
        await asyncio.sleep(0)  # A flood of tiny chunks must not keep the loop from other tenants.
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._read())
        return event

    async def _relay_response(self, edit: Callable[[Headers], Headers]) -> None:
        while isinstance(head := await self._next_event(), h11.InformationalResponse):
            if head.status_code == 101:
                self._switch = edit(_end_to_end(list(head.headers))) + _UPGRADE
                return
        if not isinstance(head, h11.Response) or head.status_code > 599:
            raise h11.RemoteProtocolError("there is no valid status")
        headers = [each for each in edit(_end_to_end(list(head.headers))) if each[0] != b"date"]
        await self._send({"type": "http.response.start", "status": head.status_code, "headers": headers})
        while isinstance(piece := await self._next_event(), h11.Data):
            await self._send({"type": "http.response.body", "body": bytes(piece.data), "more_body": True})
        await self._send({"type": "http.response.body"})

    async def _relay_in(self, from_visitor: asyncio.StreamReader) -> None:
        while data := await from_visitor.read(CHUNK):
            self._writer.write(data)
            await self._writer.drain()

    async def _relay_out(self) -> None:
        await self._visitor.write(self._http.trailing_data[0])
        while data := await self._read():
            await self._visitor.write(data)
        self._visitor.transport.close()
