"""The Connect protocol, with JSON and no compression."""

import asyncio
import contextlib
import math
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from immure.services import web
from immure.services.e2b import entry, users
from immure.services.e2b.users import Caller
from immure.services.web import Refusal

M = TypeVar("M")
T = TypeVar("T")

#: Seconds between the messages that keep a quiet stream open through a proxy.
KEEPALIVE = 25.0

_HEAD = struct.Struct(">BI")
_END = 2
_STREAMED = "application/connect+json"
_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    408: "deadline_exceeded",
    409: "already_exists",
    413: "out_of_range",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    504: "deadline_exceeded",
    507: "failed_precondition",
}


def unary(path: str, model: type[M], handle: Callable[[Caller, M], Awaitable[object]]) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            caller = await _addressed(request, "application/json")
            return web.answer(await handle(caller, await web.body(request, model)) or {})
        except web.EXPECTED as error:
            refusal = web.as_refusal(error)
            return web.answer(_described(refusal), refusal.status, refusal.headers)

    return Route(path, endpoint, methods=["POST"])


def server_streaming(
    path: str, model: type[M], handle: Callable[[Caller, M, float], AsyncGenerator[object, None]]
) -> Route:
    """Route a call that returns a stream. `handle` is also given the seconds that the client allows."""

    async def endpoint(request: Request) -> Response:
        try:
            caller = await _addressed(request, _STREAMED)
            if len(given := [each async for each in _messages(request, model, web.MAX_BODY_BYTES)]) != 1:
                raise Refusal(400, "this call takes one message")
            return web.Stream(_frames(request, caller, handle(caller, given[0], _seconds(request))), _STREAMED)
        except web.EXPECTED as error:
            return Response(_error_frame(error), media_type=_STREAMED)

    return Route(path, endpoint, methods=["POST"])


def client_streaming(
    path: str, model: type[M], handle: Callable[[Caller, AsyncGenerator[M, None]], Awaitable[None]]
) -> Route:
    async def endpoint(request: Request) -> Response:
        try:
            await handle(await _addressed(request, _STREAMED), _messages(request, model, math.inf))
            return Response(_frame({}) + _frame({}, _END), media_type=_STREAMED)
        except web.EXPECTED as error:
            return Response(_error_frame(error), media_type=_STREAMED)

    return Route(path, endpoint, methods=["POST"])


async def next_or_keepalive(source: asyncio.Queue[T]) -> T | None:
    """Return the queue's next item, or None if it is time to send a keep-alive message."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(KEEPALIVE):
            return await source.get()
    return None


async def _addressed(request: Request, kind: str) -> Caller:
    hosted = await entry.addressed(request)
    headers = request.headers
    encoding = headers.get("connect-content-encoding") or headers.get("content-encoding") or "identity"
    if headers.get("content-type", "").partition(";")[0].strip() != kind or encoding != "identity":
        raise web.unsupported(f"this call other than as uncompressed {kind}")
    return await users.caller(request, hosted)


def _seconds(request: Request) -> float:
    given = request.headers.get("connect-timeout-ms", "0")
    if not (given.isascii() and given.isdigit() and len(given) <= 15):
        raise Refusal(400, "Connect-Timeout-Ms is not a number")
    return int(given) / 1000 or math.inf


async def _messages(request: Request, model: type[M], limit: float) -> AsyncGenerator[M, None]:
    pending = bytearray()
    async for chunk in web.chunks(request, limit):
        pending += chunk
        for message in take_frames(pending):
            yield web.decoded(message, model)
    if pending:
        raise Refusal(400, "the body ends in the middle of a message")


def take_frames(pending: bytearray) -> Iterator[bytes]:
    """Remove each complete frame from the start of the buffer, and yield its message."""
    while len(pending) >= _HEAD.size:
        flags, length = _HEAD.unpack_from(pending)
        if flags or not 0 < length <= web.MAX_BODY_BYTES:
            raise Refusal(400, f"a message has no flags, and from 1 to {web.MAX_BODY_BYTES} bytes")
        if len(pending) < (end := _HEAD.size + length):
            return
        message = bytes(pending[_HEAD.size : end])
        del pending[:end]
        yield message


async def _frames(
    request: Request, caller: Caller, source: AsyncGenerator[object, None]
) -> AsyncGenerator[bytes, None]:
    try:
        async with contextlib.aclosing(source):
            async for message in source:
                yield _frame(message)
    except web.EXPECTED as error:
        if caller.hosted.has_ended:  # The SDKs would blame any error of ours on the sandbox's time-out.
            await web.hang_up(request)
        yield _error_frame(error)
    else:
        yield _frame({}, _END)


def _frame(message: object, flags: int = 0) -> bytes:
    data = web.encoded(message)
    return _HEAD.pack(flags, len(data)) + data


def _error_frame(error: Exception) -> bytes:
    return _frame({"error": _described(web.as_refusal(error))}, _END)


def _described(refusal: Refusal) -> dict[str, str]:
    return {"code": _CODES.get(refusal.status, "internal"), "message": refusal.message}
