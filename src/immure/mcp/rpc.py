"""JSON-RPC, one message on each line, with MCP's cancellation and progress. It does no I/O of its own."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

Message = dict[str, Any]
Progress = Callable[[Message], None]

MODERN = "2026-07-28"
#: Those that begin with `initialize`, the newest first.
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
META = "io.modelcontextprotocol/"

PARSE_ERROR, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
UNSUPPORTED_VERSION = -32022

#: Bytes in one message, and requests that are served at once.
LONGEST, MOST_AT_ONCE = 32 << 20, 256
#: The same for a server's own requests, and the brackets in any message, each of which takes far more once it is read.
_LONGEST_ASKED, _MOST_ASKED, _MOST_BRACKETS = 1 << 20, 16, 500_000


class Failure(Exception):
    """An error reply."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data


class _Frame(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: Message | None = None
    result: Message | None = None
    error: Message | None = None


_decode, _encode = msgspec.json.Decoder(_Frame).decode, msgspec.json.Encoder().encode


class Peer:
    def __init__(
        self,
        write: Callable[[bytes], None],
        serve: Callable[[str, Message], Awaitable[Message]],
        hear: Callable[[str], None],
        *,
        is_client: bool,
    ) -> None:
        """`serve` answers the other side's requests, and `hear` is told the names of its notifications."""
        self._write, self._serve, self._hear, self._is_client = write, serve, hear, is_client
        self._unread = bytearray()
        self._is_skipping = False
        self._numbers = itertools.count(1)
        self._waiting: dict[object, tuple[asyncio.Future[Message], Progress | None]] = {}
        self.serving: dict[int | str, asyncio.Task[None]] = {}
        self._gone: Failure | None = None

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            whole, was_skipping = self._unread + line, self._is_skipping
            self._unread, self._is_skipping = bytearray(), False
            if whole.strip() and not was_skipping:
                self._take(whole)
        self._unread += rest
        if len(self._unread) > LONGEST:
            self._unread, was_skipping, self._is_skipping = bytearray(), self._is_skipping, True
            if not was_skipping:
                self._lose(Failure(INVALID_REQUEST, f"a message has at most {LONGEST >> 20} MiB"))

    def _lose(self, failure: Failure) -> None:
        """A message that cannot be read may have been the reply to any request."""
        self._fail_waiting(failure)
        self._complain(failure)

    def _complain(self, failure: Failure) -> None:
        if self._is_client:
            self._send({"id": None, "error": _described(failure)})

    def _take(self, line: bytearray) -> None:
        if len(line) > _MOST_BRACKETS and line.count(b"{") + line.count(b"[") > _MOST_BRACKETS:
            self._lose(Failure(INVALID_REQUEST, f"a message has at most {_MOST_BRACKETS:,} brackets"))
            return
        try:
            frame = _decode(line)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            code = INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else PARSE_ERROR
            # Many servers print a greeting or a log line among their messages.
            (self._lose if b'"jsonrpc"' in line else self._complain)(Failure(code, f"not a message: {error}"))
            return
        if frame.method is None:
            self._take_reply(frame)
        elif frame.id is None:
            self._take_notice(frame.method, frame.params or {})
        elif frame.id in self.serving or not self._has_room(len(line)):
            failure = Failure(INVALID_REQUEST, "that id is in use, or too much is under way")
            self._send({"id": frame.id, "error": _described(failure)})
        else:
            number = frame.id
            self.serving[number] = task = asyncio.create_task(self._answer(number, frame.method, frame.params or {}))
            task.add_done_callback(lambda _: self.serving.pop(number))

    def _has_room(self, size: int) -> bool:
        if self._is_client:
            return len(self.serving) < MOST_AT_ONCE
        return len(self.serving) < _MOST_ASKED and size <= _LONGEST_ASKED

    def _take_reply(self, frame: _Frame) -> None:
        future, _ = self._waiting.get(frame.id, (None, None))
        if future is None or future.done():
            return
        if frame.result is not None:
            future.set_result(frame.result)
        else:
            code, message = ((frame.error or {}).get(key) for key in ("code", "message"))
            future.set_exception(Failure(code if type(code) is int else INTERNAL_ERROR, str(message)))

    def _take_notice(self, method: str, params: Message) -> None:
        if method == "notifications/cancelled":
            if isinstance(number := params.get("requestId"), int | str) and number in self.serving:
                self.serving[number].cancel()
        elif method == "notifications/progress":
            waiting = self._waiting.get(number) if isinstance(number := params.get("progressToken"), int) else None
            if waiting and waiting[1]:
                waiting[1](params)
        else:
            self._hear(method)

    async def _answer(self, number: int | str, method: str, params: Message) -> None:
        try:
            self._send({"id": number, "result": await self._serve(method, params)})
        except Exception as error:
            failure = error if isinstance(error, Failure) else Failure(INTERNAL_ERROR, type(error).__name__)
            self._send({"id": number, "error": _described(failure)})

    async def request(self, method: str, params: Message, progress: Progress | None = None) -> Message:
        """Raises `Failure`. Cancelling it tells the other side."""
        if self._gone:
            raise Failure(self._gone.code, self._gone.message)
        number, future = next(self._numbers), asyncio.get_running_loop().create_future()
        if progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": number}}
        self._waiting[number] = future, progress
        try:
            self._send({"id": number, "method": method, "params": params})
            result: Message = await future
            return result
        except asyncio.CancelledError:
            self.notify("notifications/cancelled", {"requestId": number})
            raise
        finally:
            del self._waiting[number]

    def notify(self, method: str, params: Message | None = None) -> None:
        self._send({"method": method, **({"params": params} if params else {})})

    def _send(self, message: Message) -> None:
        if not self._gone:
            self._write(_encode({"jsonrpc": "2.0", **message}) + b"\n")

    def close(self, reason: str) -> None:
        self._gone = self._gone or Failure(INTERNAL_ERROR, reason)
        self._fail_waiting(self._gone)
        for task in self.serving.values():
            task.cancel()

    def _fail_waiting(self, failure: Failure) -> None:
        for future, _ in self._waiting.values():
            if not future.done():
                future.set_exception(Failure(failure.code, failure.message))


def _described(failure: Failure) -> Message:
    return {"code": failure.code, "message": failure.message, **({"data": failure.data} if failure.data else {})}


def table(value: object) -> Message:
    """For a part of a message that ought to be an object."""
    return value if isinstance(value, dict) else {}


def only(message: Message, kinds: dict[str, type | tuple[type, ...]]) -> Message:
    """The keys that are known, where their values are of the right kinds."""
    return {key: message[key] for key, kind in kinds.items() if key in message and isinstance(message[key], kind)}


def text_result(text: str, *, is_error: bool = False) -> Message:
    # A file's name may hold a lone surrogate, which JSON in UTF-8 cannot.
    return {"content": [{"type": "text", "text": text.encode(errors="replace").decode()}], "isError": is_error}
