"""Recognise the plainest HTTP/1.1 messages without the full parser, which takes most of a small request's time.

Each function accepts a strict subset of what h11 does, and declines anything else, which then goes through h11.
"""

import re
from typing import NamedTuple

import h11

from immure.egress import limits
from immure.egress.passage import Head

_REQUEST_LINE = re.compile(rb"GET (/[!-~]{0,8000}) HTTP/1\.1\r\n")
# With any of these, a request has a body, or says what becomes of its connection.
_NOT_PLAIN = (b"content-length", b"transfer-encoding", b"upgrade", b"expect")
_RESPONSE_HEAD = re.compile(
    rb"HTTP/1\.1 (?!204|304)[2-5][0-9][0-9] [ -~]*\r\n"
    rb"(?:content-length: ?(?(1)(?!))(0|[1-9][0-9]{0,9})\r\n"
    rb"|connection: ?keep-alive\r\n"
    rb"|(?!(?:content-length|transfer-encoding|connection|alt-svc):)[a-z0-9-]+:[\t -~]*\r\n)*+"
    rb"\r\n",
    re.IGNORECASE,
)


class Habit(NamedTuple):
    """The headers of a client's last plain GET, as it wrote them and as h11 read them. Most clients repeat them."""

    written: bytes
    head: Head

    def repeated_in(self, data: bytes) -> Head | None:
        """If `data` is one whole request, and differs from that one only in its target."""
        line = _REQUEST_LINE.match(data)
        if line and data[line.end() :] == self.written:
            return Head(b"GET", self.head.authority, line[1], self.head.headers)
        return None


def habit_of(data: bytes, request: h11.Request, head: Head) -> Habit | None:
    """`data` is what h11 read `request` from."""
    line = _REQUEST_LINE.match(data)
    if not line or len(data) > limits.HEAD_BYTES // 2 or re.search(rb"\n\r?\n.", data, re.DOTALL):
        return None
    for name, value in request.headers:
        if name in _NOT_PLAIN or (name == b"connection" and value.lower() != b"keep-alive"):
            return None
    return Habit(data[line.end() :], head) if data.endswith(b"\r\n\r\n") else None


def written(head: Head) -> bytes:
    """A request without a body, whose parts have all been checked."""
    headers = b"".join([b"%s: %s\r\n" % header for header in head.headers])
    return b"%s %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (head.method, head.target, head.authority, headers)


def is_whole_response(data: bytes) -> bool:
    """Whether `data` is exactly one final response to a GET, which leaves its connection open and needs no change."""
    head = _RESPONSE_HEAD.match(data, 0, limits.HEAD_BYTES) if data.startswith(b"HTTP") else None
    return head is not None and head[1] is not None and head.end() + int(head[1]) == len(data)
