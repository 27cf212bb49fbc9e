"""The wire forms of MCP's streamable HTTP transport: server-sent events, and routing headers. There is no I/O here."""

import base64
import re
from collections.abc import Iterator

from immure.services.mcp import rpc
from immure.services.mcp.rpc import Message

#: For each method whose subject is repeated in the `Mcp-Name` header, the parameter that names the subject.
_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
#: What an event's id must be like to go back in a header.
_EVENT_ID = re.compile(rb"[!-~]{1,1000}")


class EventReader:
    """Splits one stream of server-sent events into the data of its messages."""

    def __init__(self) -> None:
        #: The id of the last whole event, after which a broken stream can be resumed.
        self.last_id = ""
        #: The seconds that the server asks a client to wait before it resumes.
        self.retry = 1.0
        self.restart()

    def restart(self) -> None:
        """Forget any unfinished event, since a new response begins."""
        self._line, self._data = bytearray(), bytearray()
        self._kind, self._id = b"", self.last_id
        self._follows_return = False

    def __len__(self) -> int:
        """The bytes held of an unfinished event."""
        return len(self._line) + len(self._data)

    def feed(self, data: bytes) -> Iterator[bytearray]:
        if self._follows_return:
            data = data.removeprefix(b"\n")
        self._follows_return = data.endswith(b"\r")
        *lines, rest = re.split(rb"\r\n?|\n", data)
        for ending in lines:
            line, self._line = self._line + ending, bytearray()
            if line:
                name, _, value = bytes(line).removeprefix(b"\xef\xbb\xbf").partition(b":")
                self._take_field(name, value.removeprefix(b" "))
                continue
            message, kind = self._data, self._kind
            self._data, self._kind, self.last_id = bytearray(), b"", self._id
            if kind in (b"", b"message") and message.strip():
                yield message
        self._line += rest

    def _take_field(self, name: bytes, value: bytes) -> None:
        if name == b"data":
            self._data += value + b"\n"
        elif name == b"event":
            self._kind = value[:100]
        elif name == b"id":
            self._id = value.decode() if _EVENT_ID.fullmatch(value) else ""
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry = int(value) / 1000


def routing_headers(method: str, params: Message, input_schema: Message) -> dict[str, str]:
    """Return the headers in which a modern request repeats parts of its body. `input_schema` is a called tool's."""
    headers = {"Mcp-Method": method}
    if method in _NAMED_BY:
        headers["Mcp-Name"] = _header_value(params[_NAMED_BY[method]])
    pending = [(input_schema, rpc.table(params.get("arguments")))]
    while pending:
        schema, arguments = pending.pop()
        for key, value in arguments.items():
            inner = rpc.table(rpc.table(schema.get("properties")).get(key))
            name = inner.get("x-mcp-header")
            if isinstance(value, dict):
                pending.append((inner, value))
            elif isinstance(value, str | int | float) and isinstance(name, str) and _HEADER_NAME.fullmatch(name):
                headers[f"Mcp-Param-{name}"] = _header_value(value)
    return headers


def _header_value(value: str | float) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if text.isascii() and text.isprintable() and text == text.strip() and not re.fullmatch(r"=\?base64\?.*\?=", text):
        return text
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="
