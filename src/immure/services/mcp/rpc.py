"""JSON-RPC, one message on each line, with MCP's cancellation and progress. It does no I/O of its own."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from immure.version import __version__

Message = dict[str, Any]
Progress = Callable[[Message], None]

MODERN = "2026-07-28"
#: The protocol versions whose sessions begin with `initialize`, the newest first.
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
META = "io.modelcontextprotocol/"
IMPLEMENTATION = {"name": "immure", "version": __version__}

PARSE_ERROR, INVALID_REQUEST, NO_SUCH_METHOD, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
UNSUPPORTED_VERSION = -32022

#: The most bytes in one message, and the most requests from the client that are served at once.
MAX_LENGTH, MAX_AT_ONCE = 32 << 20, 256
#: The same two limits for a server's requests, and the most brackets in a message (each costs memory once decoded).
_MAX_ASKED_LENGTH, _MAX_ASKED, _MAX_BRACKETS = 1 << 20, 16, 500_000


class RpcError(Exception):
    """An error reply."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data


class Undelivered(RpcError):
    """A request got no reply. The message is immure's own, and has no text from the other side."""


class Frame(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None
    params: Message | None = None
    result: Message | None = None
    error: Message | None = None


_decode = msgspec.json.Decoder(Frame).decode
_encode = msgspec.json.Encoder().encode


def read_frame(data: bytes | bytearray) -> Frame:
    """Decode one message, or raise `RpcError`."""
    if len(data) > _MAX_BRACKETS and data.count(b"{") + data.count(b"[") > _MAX_BRACKETS:
        raise RpcError(INVALID_REQUEST, f"a message has at most {_MAX_BRACKETS:,} brackets")
    try:
        return _decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        code = INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else PARSE_ERROR
        raise RpcError(code, f"not a message: {error}") from None


class Peer:
    def __init__(
        self,
        write: Callable[[bytes], None],
        serve: Callable[[str, Message], Awaitable[Message]],
        on_notification: Callable[[str], None],
        *,
        faces_client: bool,
    ) -> None:
        """`serve` answers the other side's requests. `on_notification` is given each notification's method."""
        self._write, self._serve, self._on_notification, self._faces_client = (
            write,
            serve,
            on_notification,
            faces_client,
        )
        self._unread = bytearray()
        self._is_skipping = False
        self._numbers = itertools.count(1)
        self._waiting: dict[object, tuple[asyncio.Future[Message], Progress | None]] = {}
        self.serving: dict[int | str, asyncio.Task[None]] = {}
        self._closed_error: RpcError | None = None

    def feed(self, data: bytes) -> None:
        *lines, rest = data.split(b"\n")
        for line in lines:
            whole, was_skipping = self._unread + line, self._is_skipping
            self._unread = bytearray()
            self._is_skipping = False
            if whole.strip() and not was_skipping:
                self.receive(whole)
        self._unread += rest
        if len(self._unread) > MAX_LENGTH:
            self._unread, was_skipping, self._is_skipping = bytearray(), self._is_skipping, True
            if not was_skipping:
                self._reject(RpcError(INVALID_REQUEST, f"a message has at most {MAX_LENGTH >> 20} MiB"))

    def _reject(self, failure: RpcError, *, may_be_reply: bool = True) -> None:
        """Refuse a line that cannot be read. If it may have been a reply, every waiting request fails."""
        if may_be_reply:
            self._fail_waiting(failure)
        if self._faces_client:
            self._send_error(None, failure)

    def receive(self, line: bytes | bytearray) -> Frame | None:
        """Handle one whole message. Returns it, unless it cannot be read."""
        try:
            frame = read_frame(line)
        except RpcError as failure:
            # Many servers print a greeting or a log line among their messages.
            self._reject(failure, may_be_reply=b'"jsonrpc"' in line or len(line) > _MAX_BRACKETS)
            return None
        self.dispatch(frame, len(line))
        return frame

    def dispatch(self, frame: Frame, size: int) -> None:
        if frame.method is None:
            self._receive_reply(frame)
        elif frame.id is None:
            self._receive_notification(frame.method, frame.params or {})
        elif frame.id in self.serving or not self._has_room(size):
            self._send_error(frame.id, RpcError(INVALID_REQUEST, "that id is in use, or too much is under way"))
        else:
            number = frame.id
            self.serving[number] = task = asyncio.create_task(self._answer(number, frame.method, frame.params or {}))
            task.add_done_callback(lambda _: self.serving.pop(number))

    def _has_room(self, size: int) -> bool:
        if self._faces_client:
            return len(self.serving) < MAX_AT_ONCE
        return len(self.serving) < _MAX_ASKED and size <= _MAX_ASKED_LENGTH

    def _receive_reply(self, frame: Frame) -> None:
        future, _ = self._waiting.get(frame.id, (None, None))
        if future is None or future.done():
            return
        if frame.result is not None:
            future.set_result(frame.result)
        else:
            code, message = ((frame.error or {}).get(key) for key in ("code", "message"))
            future.set_exception(RpcError(code if type(code) is int else INTERNAL_ERROR, str(message)))

    def _receive_notification(self, method: str, params: Message) -> None:
        if method == "notifications/cancelled":
            if isinstance(number := params.get("requestId"), int | str) and number in self.serving:
                self.serving[number].cancel()
        elif method == "notifications/progress":
            waiting = self._waiting.get(number) if isinstance(number := params.get("progressToken"), int) else None
            if waiting and waiting[1]:
                waiting[1](params)
        else:
            self._on_notification(method)

    async def _answer(self, number: int | str, method: str, params: Message) -> None:
        try:
            self._send({"id": number, "result": await self._serve(method, params)})
        except Exception as error:
            failure = error if isinstance(error, RpcError) else RpcError(INTERNAL_ERROR, type(error).__name__)
            self._send_error(number, failure)

    def _send_error(self, number: int | str | None, failure: RpcError) -> None:
        """Send an error reply. If the request was unreadable the id is left out, since MCP does not allow a null id."""
        known = {} if number is None else {"id": number}
        data = {"data": failure.data} if failure.data else {}
        self._send({**known, "error": {"code": failure.code, "message": failure.message, **data}})

    async def request(self, method: str, params: Message, progress: Progress | None = None) -> Message:
        """Send a request and return its result, or raise `RpcError`. A cancellation is sent to the other side."""
        if self._closed_error:
            raise RpcError(self._closed_error.code, self._closed_error.message)
        number = next(self._numbers)
        future = asyncio.get_running_loop().create_future()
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
        if not self._closed_error:
            self._write(_encode({"jsonrpc": "2.0", **message}) + b"\n")

    def close(self, reason: str) -> None:
        self._closed_error = self._closed_error or RpcError(INTERNAL_ERROR, reason)
        self._fail_waiting(self._closed_error)
        for task in self.serving.values():
            task.cancel()

    def fail(self, number: object, failure: RpcError) -> None:
        """End the wait for a request's reply, if it is still awaited."""
        future, _ = self._waiting.get(number, (None, None))
        if future and not future.done():
            future.set_exception(failure)

    def _fail_waiting(self, failure: RpcError) -> None:
        for number in self._waiting:
            self.fail(number, RpcError(failure.code, failure.message))


def table(value: object) -> Message:
    """Return a part of a message that ought to be an object, or an empty object if it is anything else."""
    return value if isinstance(value, dict) else {}


def only(message: Message, kinds: dict[str, type | tuple[type, ...]]) -> Message:
    """Keep only the keys in `kinds` whose values have the right type."""
    return {key: message[key] for key, kind in kinds.items() if key in message and isinstance(message[key], kind)}


def text_result(text: str, *, is_error: bool = False) -> Message:
    # A file's name may hold a lone surrogate, which JSON in UTF-8 cannot.
    return {"content": [{"type": "text", "text": text.encode(errors="replace").decode()}], "isError": is_error}
