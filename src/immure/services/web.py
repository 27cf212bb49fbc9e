"""What every route shares: refusals, request bodies with a limit, and responses."""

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

MAX_BODY_BYTES = 4 << 20
#: Seconds for which a client may pause in the middle of a body.
BODY_TIMEOUT = 60.0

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
    """Refuse a request for a missing sandbox, in the words that the E2B SDKs look for."""
    return Refusal(502, f"the sandbox was not found: {why}")


def unsupported(what: str) -> Refusal:
    return Refusal(501, f"immure does not support {what}")


#: The errors that a client is told about. Anything else is a fault in the server.
EXPECTED = (Refusal, ImmureError, OSError, ClientDisconnect)


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, SandboxGone):
        return gone(error.message)
    if isinstance(error, ImmureError):
        message = f"{error.message} (fix: {error.fix})" if error.fix else error.message
        return Refusal(403 if isinstance(error, Denied | PolicyError) else 500, message)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return Refusal(_STATUSES.get(error.errno or 0, 400), f"{place}{error.strerror or error}")
    return Refusal(400, "the client left")


def answer(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encoded(value), status, headers, "application/json")


def encoded(value: object) -> bytes:
    """Encode JSON with the standard library, since msgspec refuses the lone surrogates that stand for bytes."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":")).encode()


def decoded(data: bytes, model: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=model)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the request cannot be read: {error}") from None


async def chunks(request: Request, limit: float) -> AsyncGenerator[bytes, None]:
    too_long = Refusal(413, f"this request's body has at most {text.size(limit)}", {"Connection": "close"})
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_long
    stream = request.stream()
    while True:
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                chunk = await anext(stream, None)
        except TimeoutError:
            raise Refusal(408, "the rest of the body did not come", {"Connection": "close"}) from None
        if chunk is None:
            return
        if (limit := limit - len(chunk)) < 0:
            raise too_long
        # A body with no limit is streamed, so its chunks are not counted.
        if limit < math.inf and (hold := request.scope.get("hold")):
            at_end(request).enter_context(hold(len(chunk)))
        yield chunk


def meter(request: Request, hold: Callable[[int], contextlib.AbstractContextManager[None]]) -> None:
    """Count each chunk of the request's body with `hold`, until the response has been sent."""
    request.scope["hold"] = hold


async def body(request: Request, model: type[T], limit: int = MAX_BODY_BYTES) -> T:
    return decoded(b"".join([chunk async for chunk in chunks(request, limit)]), model)


def query(request: Request, model: type[T]) -> T:
    try:
        return msgspec.convert(dict(request.query_params), model, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, f"the query cannot be read: {error}") from None


def at_end(request: Request) -> contextlib.AsyncExitStack:
    """Return the stack that is closed once the response has been sent, or has failed."""
    stack: contextlib.AsyncExitStack = request.scope["at_end"]
    return stack


class Stream(Response):
    """A streaming response whose source is cancelled as soon as the client leaves, even while it is idle."""

    def __init__(
        self,
        source: AsyncGenerator[bytes, None],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        write_timeout: float | None = None,
    ) -> None:
        """With `write_timeout`, a client that reads nothing for so many seconds is dropped."""
        self._write_timeout = write_timeout
        self._source, self.status_code, self.media_type = source, 200, media_type
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with running(self._pump(send)) as pump, running(_disconnect(receive)) as disconnect:
            await asyncio.wait((pump, disconnect), return_when=asyncio.FIRST_COMPLETED)
            if pump.done():
                pump.result()

    async def _pump(self, send: Send) -> None:
        async with contextlib.aclosing(self._source):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async for chunk in self._source:
                try:
                    async with asyncio.timeout(self._write_timeout):
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                except TimeoutError:
                    return
        await send({"type": "http.response.body"})


async def hang_up(request: Request) -> None:
    """Break off a `Stream`. The E2B SDKs then ask whether the sandbox is running, and raise an error that says so."""
    request.state.connection.abort()  # The Python SDK takes only a reset for a lost connection.
    await asyncio.Event().wait()  # The lost connection cancels this.


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@contextlib.asynccontextmanager
async def running(work: Coroutine[object, None, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run a coroutine as a task, and cancel and await it at the end of the block."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
