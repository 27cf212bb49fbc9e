"""Read and write HTTP/1.1 messages, with no I/O. Heads and trailers are parsed by llhttp, by way of httptools.

Bodies are framed here. Given a whole stream, httptools would not say where one message ends, could not be told that a
response answers a HEAD, and would skip the body of a request for an upgrade.
"""

import contextlib
import enum
import re
from typing import NamedTuple

import httptools

from immure.network import limits
from immure.network.exchange import Headers, without

_BLANK_LINE = re.compile(rb"\n\r?\n")
_METHOD = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_LENGTH_LINE = re.compile(rb"\r\ncontent-length:([^\r]*)", re.IGNORECASE)
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(;[\t -~\x80-\xff]*)?\r\n")
_MAX_LENGTH_DIGITS = 20
_VERSIONS = ("1.0", "1.1")
_INVALID = "it is not valid HTTP/1.1, or its framing is ambiguous"


class Malformed(ValueError):
    """A message is invalid, or two servers could disagree about it. The text quotes nothing of the message."""


class Delimiter(enum.Enum):
    """What ends a body that has no stated length."""

    LAST_CHUNK = enum.auto()
    CLOSE = enum.auto()


#: A body's length in bytes, or what ends it.
Framing = int | Delimiter


class Request(NamedTuple):
    method: bytes
    target: bytes
    version: str
    headers: Headers
    #: The values of each header, by its name in lower case, joined with commas.
    fields: dict[bytes, bytes]
    framing: Framing
    #: The head as it came, but with CRLF at the end of every line.
    raw: bytes


class Response(NamedTuple):
    status: int
    reason: bytes
    version: str
    headers: Headers
    fields: dict[bytes, bytes]


def fields_of(headers: Headers) -> dict[bytes, bytes]:
    """Join the values of each header, under its name in lower case."""
    fields = {name.lower(): value for name, value in headers}
    if len(fields) < len(headers):
        values: dict[bytes, list[bytes]] = {name: [] for name in fields}
        for name, value in headers:
            values[name.lower()].append(value)
        fields = {name: b", ".join(each) for name, each in values.items()}
    return fields


def framing_of(fields: dict[bytes, bytes], otherwise: Framing) -> Framing:
    """Return the framing that a message's headers state, or `otherwise` if they state none."""
    if (coding := fields.get(b"transfer-encoding")) is not None:
        if coding.lower() != b"chunked":
            raise Malformed(_INVALID)
        return Delimiter.LAST_CHUNK
    if (length := fields.get(b"content-length")) is None:
        return otherwise
    if not length.isdigit() or len(length) > _MAX_LENGTH_DIGITS:
        raise Malformed(_INVALID)
    return int(length)


def keeps_alive(message: Request | Response) -> bool:
    return message.version == "1.1" and b"close" not in message.fields.get(b"connection", b"").lower()


class _Parts:
    """What llhttp has found so far. It calls the methods whose names begin with `on_`."""

    def __init__(self) -> None:
        self.target = self.reason = b""
        self.headers: Headers = []
        self.has_head = False

    def on_url(self, target: bytes) -> None:
        self.target += target

    def on_status(self, reason: bytes) -> None:
        self.reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        self.has_head = True


def _feed_head(parser: httptools.HttpRequestParser | httptools.HttpResponseParser, head: bytes) -> None:
    """Parse a head. Only `has_head` says whether it was valid: httptools also raises after one that asks to upgrade."""
    with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
        parser.feed_data(head)


def _parse_request(head: bytes) -> Request:
    method, _, rest = head.partition(b" ")
    parts = _Parts()
    parser = httptools.HttpRequestParser(parts)
    # llhttp knows a fixed list of methods, and a server may take any word.
    _feed_head(parser, head if method == b"CONNECT" else b"PUT " + rest)
    version = parser.get_http_version()
    has_plain_first_line = rest.startswith(b"%s HTTP/%s\r\n" % (parts.target, version.encode()))
    if not (parts.has_head and _METHOD.fullmatch(method) and has_plain_first_line and version in _VERSIONS):
        raise Malformed(_INVALID)
    fields = fields_of(parts.headers)
    if b"," in fields.get(b"host", b"") or (version == "1.1" and b"host" not in fields):
        raise Malformed("it must name exactly one Host")
    if b"transfer-encoding" in fields and (b"content-length" in fields or version != "1.1"):
        raise Malformed("it has Transfer-Encoding beside Content-Length, or in HTTP/1.0")
    return Request(method, parts.target, version, parts.headers, fields, framing_of(fields, 0), head)


def _parse_response(head: bytes) -> Response:
    """Parse a response's head, with the faults that browsers and curl forgive. It is written anew in any case."""
    parts = _Parts()
    parser = httptools.HttpResponseParser(parts)
    parser.set_dangerous_leniencies(lenient_headers=True, lenient_chunked_length=True)
    _feed_head(parser, _with_one_length(head))
    status = parser.get_status_code()
    version = parser.get_http_version()
    if not (parts.has_head and head.startswith(b"HTTP/") and version in _VERSIONS and status >= 100):
        raise Malformed(_INVALID)
    if any(name.endswith(b" ") for name, _ in parts.headers):  # llhttp's leniency lets `Content-Length :` through.
        raise Malformed(_INVALID)
    return Response(status, parts.reason, version, parts.headers, fields_of(parts.headers))


def _with_one_length(head: bytes) -> bytes:
    """Merge repeated Content-Length values into one header, if they are all equal."""
    lengths = [each.strip() for line in _LENGTH_LINE.findall(head) for each in line.split(b",")]
    if len(lengths) < 2 or len(set(lengths)) > 1:
        return head
    return b"%sContent-Length: %s\r\n\r\n" % (_LENGTH_LINE.sub(b"", head).removesuffix(b"\r\n"), lengths[0])


def _parse_trailers(lines: bytes) -> Headers:
    parts = _Parts()
    _feed_head(httptools.HttpResponseParser(parts), b"HTTP/1.1 200 OK\r\n" + lines)
    if not parts.has_head:
        raise Malformed(_INVALID)
    return without(parts.headers, b"content-length", b"transfer-encoding")


class _Chunks:
    """Decodes one chunked body."""

    def __init__(self) -> None:
        #: The trailers, once the body has ended.
        self.trailers: Headers | None = None
        #: The bytes of the present chunk that are still to come, or None if a chunk's size is next.
        self._remaining: int | None = None

    def decode(self, data: bytes) -> tuple[bytes, int]:
        """Return the body's bytes in `data`, and how much of `data` has been used. A partial line is not used."""
        pieces, used = [], 0
        while self.trailers is None:
            if self._remaining:
                pieces.append(data[used : used + self._remaining])
                self._remaining -= len(pieces[-1])
                end = used + len(pieces[-1])
            else:
                end = self._read_size(data, used) if self._remaining is None else self._read_chunk_end(data, used)
            if end == used:
                if len(data) - used >= limits.HEAD_BYTES:
                    raise Malformed(f"a chunk's size or its trailers are longer than {limits.HEAD_BYTES >> 10}K")
                break
            used = end
        return b"".join(pieces), used

    def _read_size(self, data: bytes, start: int) -> int:
        """Read the line that begins a chunk, and after the last one the trailers. Returns where they end."""
        if (newline := data.find(b"\n", start, start + limits.HEAD_BYTES)) < 0:
            return start
        if not (line := _CHUNK_LINE.fullmatch(data, start, newline + 1)):
            raise Malformed(_INVALID)
        if size := int(line[1], 16):
            self._remaining = size
            return line.end()
        if not (blank := _BLANK_LINE.search(data, newline, start + limits.HEAD_BYTES)):
            return start
        self.trailers = _parse_trailers(data[line.end() : blank.end()])
        return blank.end()

    def _read_chunk_end(self, data: bytes, start: int) -> int:
        ending = data[start : start + 2]
        if not b"\r\n".startswith(ending):
            raise Malformed(_INVALID)
        if ending != b"\r\n":
            return start
        self._remaining = None
        return start + 2


class Reader:
    """Splits what one peer sends into heads and bodies. Its methods raise `Malformed`."""

    def __init__(self) -> None:
        #: What has arrived and has not been read.
        self.unread = b""
        #: Whether more of a body is still to be read.
        self.is_in_body = False
        #: The trailers of the last body, once it has ended.
        self.trailers: Headers = []
        self._searched = 0
        self._framing: Framing = 0
        self._chunks: _Chunks | None = None

    def feed(self, data: bytes) -> None:
        self.unread += data

    def request(self) -> Request | None:
        """Return the next request, if all of its head has arrived. Its body is then to be read."""
        if not (head := self._head()):
            return None
        request = _parse_request(head)
        self.begin_body(request.framing)
        return request

    def response(self) -> Response | None:
        """Return the next response, if all of its head has arrived. The caller decides whether to `begin_body`."""
        head = self._head()
        return _parse_response(head) if head else None

    def _head(self) -> bytes:
        self.unread = self.unread.lstrip(b"\r\n")
        blank = _BLANK_LINE.search(self.unread, self._searched, limits.HEAD_BYTES)
        if not blank:
            if len(self.unread) >= limits.HEAD_BYTES:
                raise Malformed(f"its head is longer than {limits.HEAD_BYTES >> 10}K")
            if self.unread and not _METHOD.match(self.unread):
                raise Malformed(_INVALID)
            self._searched = max(len(self.unread) - 2, 0)
            return b""
        head = self.unread[: blank.end()]
        self.unread = self.unread[blank.end() :]
        self._searched = 0
        return head.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")

    def begin_body(self, framing: Framing) -> None:
        self._framing = framing
        self._chunks = _Chunks() if framing is Delimiter.LAST_CHUNK else None
        self.is_in_body = framing != 0
        self.trailers = []

    def body(self, *, has_ended: bool = False) -> bytes:
        """Return what has arrived of the body since the last call. `has_ended` says that the peer will send no more."""
        if not self.is_in_body:
            return b""
        if self._chunks:
            body, used = self._chunks.decode(self.unread)
            if self._chunks.trailers is not None:
                self.is_in_body = False
                self.trailers = self._chunks.trailers
        elif isinstance(self._framing, int):
            body = self.unread[: self._framing]
            used = len(body)
            self._framing -= used
            self.is_in_body = self._framing > 0
        else:
            body = self.unread
            used = len(self.unread)
            self.is_in_body = not has_ended
        self.unread = self.unread[used:]
        return body


def write_head(first_line: bytes, headers: Headers) -> bytes:
    """Return a message's head, or with a first line of `0`, the last chunk and its trailers."""
    head = b"\r\n".join([first_line, *map(b": ".join, headers), b"\r\n"])
    lines = len(headers) + 2
    if head.count(b"\n") != lines or head.count(b"\r") != lines or b"\0" in head:
        raise Malformed("a header has a line break or a NUL in it")
    return head


class BodyWriter:
    """Frames one body. Raises `Malformed` if the body's length differs from the length that was declared."""

    def __init__(self, framing: Framing) -> None:
        self._framing = framing

    def piece(self, data: bytes) -> bytes:
        if isinstance(self._framing, int):
            self._framing -= len(data)
            if self._framing < 0:
                raise Malformed("its body is longer than was stated")
        elif self._framing is Delimiter.LAST_CHUNK and data:  # An empty chunk would end the body.
            return b"%x\r\n%s\r\n" % (len(data), data)
        return data

    def end(self, trailers: Headers) -> bytes:
        if isinstance(self._framing, int) and self._framing:
            raise Malformed("its body is shorter than was stated")
        return write_head(b"0", trailers) if self._framing is Delimiter.LAST_CHUNK else b""
