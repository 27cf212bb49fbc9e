"""Rules on a request's method and path."""

import functools
import re
from collections.abc import Sequence
from typing import Self

from immure.text import did_you_mean

_USUAL_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_RARE_METHODS = (
    "TRACE",
    "QUERY",
    "PROPFIND",
    "PROPPATCH",
    "MKCOL",
    "COPY",
    "MOVE",
    "LOCK",
    "UNLOCK",
    "REPORT",
    "PURGE",
)


def unescape(segment: bytes) -> bytes:
    return (
        re.sub(rb"%([0-9A-Fa-f]{2})", lambda code: bytes([int(code[1], 16)]), segment) if b"%" in segment else segment
    )


class RequestRule(str):
    """`METHOD /path`. `*` stands for any method, or any text within a segment; `**` for any number of segments."""

    @classmethod
    def read(cls, value: object) -> Self:
        words = value.split() if isinstance(value, str) and len(value) <= 2000 else []
        if len(words) != 2 or not words[1].startswith("/"):
            raise ValueError(f'{value!r} is not a method and a path, such as "GET /repos/acme/**"')
        method = words[0].upper()
        path = words[1]
        if method not in ("*", *_USUAL_METHODS, *_RARE_METHODS):
            raise ValueError(f"`{method}` is not a method{did_you_mean(method, _USUAL_METHODS)}")
        segments = path.split("/")[1:]
        if "?" in path or "#" in path:
            raise ValueError(f"{value!r}: a rule matches the path alone, not the query")
        if any(("**" in each and each != "**") or each in (".", "..") for each in segments) or "//" in path:
            raise ValueError(f"{value!r}: `**` must be a whole segment, and no segment is empty, `.` or `..`")
        return cls(f"{method} {path}")

    def matches(self, method: str, segments: Sequence[bytes]) -> bool:
        """Whether a request matches, given its method and its path's decoded segments."""
        wanted, patterns = _compiled(self)
        if wanted not in ("*", method):
            return False
        reached = {0}  # The possible numbers of segments that the pattern has consumed so far.
        for parts in patterns:
            if parts is None:
                reached = set(range(min(reached), len(segments) + 1))
            else:
                reached = {place + 1 for place in reached if place < len(segments) and _fits(parts, segments[place])}
            if not reached:
                return False
        return len(segments) in reached

    def covers(self, other: "RequestRule") -> bool:
        """True only if this rule matches every request that `other` does."""
        (wanted, patterns), (method, theirs) = _compiled(self), _compiled(other)
        reached = {0} if wanted in ("*", method) else set()
        for parts in patterns:
            if parts is None and reached:
                reached = set(range(min(reached), len(theirs) + 1))
            elif parts:
                reached = {place + 1 for place in reached if place < len(theirs) and _holds(parts, theirs[place])}
        return len(theirs) in reached

    def is_matched_by(self, others: Sequence["RequestRule"]) -> bool:
        """Whether `others` match sample requests made from this rule.

        There are two samples: with each `**` as one segment, and as more segments than any of `others` has.
        """
        method, _, path = self.partition(" ")
        parts = path.encode().split(b"/")[1:]
        longest = max((each.count("/") for each in others), default=0)
        for count in (1, longest + 1):
            segments = [unescape(part) for part in parts for _ in range(count if part == b"**" else 1)]
            if not any(each.matches(method, segments) for each in others):
                return False
        return True

    def may_overlap(self, other: "RequestRule") -> bool:
        """False only if no request matches both, in any case of letters, and with or without a final slash."""
        (wanted, patterns), (method, theirs) = _compiled(self), _compiled(other)
        if "*" not in (wanted, method) and wanted != method:
            return False
        for ours, their in zip(patterns, theirs, strict=False):
            if ours is None or their is None:
                return True
            if len(ours) == len(their) == 1 and _folded(ours[0]) != _folded(their[0]):
                return False
        beyond = patterns[len(theirs) :] + theirs[len(patterns) :]
        return all(parts in (None, [b""]) for parts in beyond)


def _folded(literal: bytes) -> str:
    return literal.decode(errors="replace").lower()


def _holds(parts: list[bytes], other: list[bytes] | None) -> bool:
    """Whether the segment pattern `parts` matches all that `other` does. Only a `*` can match a `*` in `other`."""
    return other is not None and not any(b"\0" in part for part in parts) and _fits(parts, b"\0".join(other))


@functools.lru_cache(maxsize=4096)
def _compiled(rule: str) -> tuple[str, list[list[bytes] | None]]:
    """The method, and for each segment its literal pieces, or None for `**`."""
    method, _, path = rule.partition(" ")
    segments = path.encode().split(b"/")[1:]
    return method, [None if each == b"**" else [unescape(part) for part in each.split(b"*")] for each in segments]


def _fits(parts: list[bytes], segment: bytes) -> bool:
    """Whether a segment matches a pattern, given as the literal pieces between its stars."""
    if len(parts) == 1:
        return segment == parts[0]
    place = len(parts[0])
    end = len(segment) - len(parts[-1])
    if not segment or place > end or not segment.startswith(parts[0]) or not segment.endswith(parts[-1]):
        return False
    for part in parts[1:-1]:
        if (found := segment.find(part, place, end)) < 0:
            return False
        place = found + len(part)
    return True
