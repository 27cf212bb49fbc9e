"""What every route shares: refusals, bodies with a limit, and answers."""

import asyncio
import contextlib
import errno
import json
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Mapping
from typing import TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from immure import text
from immure.errors import Denied, ImmureError, PolicyError, SandboxGone

T = TypeVar("T")

LONGEST_BODY = 4 << 20
#: Seconds for which a client may pause in the middle of a body.
BODY_PATIENCE = 60.0

_STATUSES = {
    **dict.fromkeys((errno.ENOENT, errno.ENOTDIR), 404),
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), 507),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN), 429),
    errno.EEXIST: 409,
    errno.EFBIG: 413,
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        self.message = text.clipped(message.encode(errors="backslashreplace").decode(), 2000)

    def response(self) -> Response:
        return answer({"code": self.status, "message": self.message}, self.status, self.headers)


def gone(why: str) -> Refusal:
    """The SDKs look for these words."""
    return Refusal(502, f"the sandbox was not found: {why}")


def unsupported(what: str) -> Refusal:
    return Refusal(501, f"immure does not support {what}")


#: What a client is told of. Anything else is a fault of the server's.
EXPECTED = (Refusal, ImmureError, OSError, ClientDisconnect)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, SandboxGone):
        return gone(error.message)
    if isinstance(error, ImmureError):
        said = f"{error.message} (fix: {error.fix})" if error.fix else error.message
        return Refusal(403 if isinstance(error, Denied | PolicyError) else 500, said)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return Refusal(_STATUSES.get(error.errno or 0, 400), f"{place}{error.strerror or error}")
    return Refusal(400, "the client left")


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(value), status, headers, "application/json")


def encoded(value: object) -> bytes:
    """Not msgspec's encoder, which refuses the lone surrogates that stand for bytes."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decoded(data: bytes, model: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=model)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the request cannot be read: {error}") from None


async def pieces(request: Request, limit: float) -> AsyncGenerator[bytes, None]:
    too_long = Refusal(413, f"this request's body has at most {text.size(limit)}", {"Connection": "close"})
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(BODY_PATIENCE):
                piece = await anext(stream, None)
        except TimeoutError:
            raise Refusal(408, "the rest of the body did not come", {"Connection": "close"}) from None
        if piece is None:
            return
        if (limit := limit - len(piece)) < 0:
            raise too_long
        if limit < math.inf and (hold := request.scope.get("hold")):  # An endless body is passed on as it comes.
            at_end(request).enter_context(hold(len(piece)))
        yield piece


def meter(request: Request, hold: Callable[[int], contextlib.AbstractContextManager[None]]) -> None:
    """Each piece of its body is held by this until its end."""
    request.scope["hold"] = hold


async def content(request: Request, limit: int = LONGEST_BODY) -> bytes:
    return b"".join([piece async for piece in pieces(request, limit)])


async def body(request: Request, model: type[T], limit: int = LONGEST_BODY) -> T:
    return decoded(await content(request, limit), model)


def query(request: Request, model: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), model, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, f"the query cannot be read: {error}") from None


def at_end(request: Request) -> contextlib.AsyncExitStack:
    """It is closed once the answer has been sent, or has failed."""
    stack: contextlib.AsyncExitStack = request.scope["at_end"]
    return stack


class Stream(Response):
    """Its source is cancelled as soon as the client leaves, even while it has nothing to say."""

    def __init__(
        self,
        source: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        patience: float | None = None,
    ) -> None:
        """With `patience`, a client that reads nothing for so many seconds is dropped."""
        self._patience = patience
        self._source, self.status_code, self.media_type = source, 200, media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with running(self._pump(send)) as pump, running(_departure(receive)) as departure:
            await asyncio.wait((pump, departure), return_when=asyncio.FIRST_COMPLETED)
            if pump.done():
                pump.result()

    async def _pump(self, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for piece in self._source:
                try:
                    async with asyncio.timeout(self._patience):
                        await send({"type": "http.response.body", "body": piece, "more_body": True})
                except TimeoutError:
                    return
        await send({"type": "http.response.body"})


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@contextlib.asynccontextmanager
async def running(work: Coroutine[object, None, T]) -> AsyncIterator[asyncio.Task[T]]:
    """A task that has ended, one way or another, by the end of the block."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
