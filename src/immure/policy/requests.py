"""Rules on a request's method and path, and on what its body would do."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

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


#: The kinds of body that can be read. For each, what the first segment of an action may be, if that is a fixed list.
READERS = {"git": ("create", "update", "force", "delete", "option"), "github": ()}

#: The pattern of one segment: the literal pieces between its stars, or the length that its question marks give.
_Segment = list[bytes] | int


class Action(NamedTuple):
    """One thing that a request's body would do, such as `git:delete/refs/heads/old`."""

    reader: str
    segments: tuple[bytes, ...]

    def __str__(self) -> str:
        return f"{self.reader}:{escape(self.segments)}"


def escape(segments: Sequence[bytes]) -> str:
    """Write segments as a rule would that matches them alone."""
    escaped = (re.sub(rb"[^\w.~:@,=+;-]", lambda char: b"%%%02X" % char[0][0], segment) for segment in segments)
    return b"/".join(escaped).decode()


def unescape(segment: bytes) -> bytes:
    return (
        re.sub(rb"%([0-9A-Fa-f]{2})", lambda code: bytes([int(code[1], 16)]), segment) if b"%" in segment else segment
    )


class RequestRule(str):
    """`METHOD /path`. `*` stands for any method, or any text within a segment; `**` for any number of segments.

    A segment of question marks alone matches one with that many bytes.
    A third word, `READER:PATTERN`, makes the rule match only those actions of the body that fit the pattern.
    """

    @classmethod
    def read(cls, value: object) -> Self:
        words = value.split() if isinstance(value, str) and len(value) <= 2000 else []
        if len(words) not in (2, 3) or not words[1].startswith("/"):
            raise ValueError(f'{value!r} is not a method and a path, such as "GET /repos/acme/**"')
        method = words[0].upper()
        path = words[1]
        if method not in ("*", *_USUAL_METHODS, *_RARE_METHODS):
            raise ValueError(f"`{method}` is not a method{did_you_mean(method, _USUAL_METHODS)}")
        segments = path.split("/")[1:]
        if words[2:]:
            segments += _action_segments(words[2])
        if "#" in path or any("?" in each and each.strip("?") for each in path.split("/")):
            raise ValueError(f"{value!r}: a rule matches the path alone, not the query")
        if any(("**" in each and each != "**") or each in (".", "..") for each in segments) or "//" in path:
            raise ValueError(f"{value!r}: `**` must be a whole segment, and no segment is empty, `.` or `..`")
        return cls(" ".join([method, *words[1:]]))

    @property
    def path(self) -> str:
        return self.split(" ")[1]

    @property
    def reader(self) -> str | None:
        """The kind of body whose actions the rule names, if it names any."""
        return self.split(" ")[2].partition(":")[0] if self.count(" ") == 2 else None

    def _action_pattern(self, *, folded: bool) -> "RequestRule":
        """Return the pattern for actions, as a rule on paths. GitHub's names are the same in any case."""
        pattern = self.split(" ")[2].partition(":")[2]
        return RequestRule(f"* /{pattern.lower() if folded or self.reader == 'github' else pattern}")

    def matches_action(self, action: Action | None, *, any_case: bool = False) -> bool:
        """Whether the rule's third word, if it has one, matches. None stands for a body with no action."""
        if not self.reader or action is None:
            return True
        if action.reader != self.reader:
            return False
        folded = [each.lower() for each in action.segments]
        if (any_case or self.reader == "github") and self._action_pattern(folded=True).matches("", folded):
            return True
        return self._action_pattern(folded=False).matches("", action.segments)

    def _covers_actions(self, other: "RequestRule") -> bool:
        if not self.reader or self.reader != other.reader:
            return not self.reader
        return self._action_pattern(folded=False).covers(other._action_pattern(folded=False))

    def matches(self, method: str, segments: Sequence[bytes]) -> bool:
        """Whether a request's method and its path's decoded segments match. See also `matches_action`."""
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
        reached = {0} if wanted in ("*", method) and self._covers_actions(other) else set()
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
        method, path = self.split(" ")[:2]
        others = [each for each in others if each._covers_actions(self)]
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
            if isinstance(ours, int) or isinstance(their, int):
                continue
            if len(ours) == len(their) == 1 and _folded(ours[0]) != _folded(their[0]):
                return False
        beyond = patterns[len(theirs) :] + theirs[len(patterns) :]
        return all(parts in (None, [b""]) for parts in beyond)


def _action_segments(word: str) -> list[str]:
    """Check a rule's third word, and return its pattern's segments."""
    reader, _, pattern = word.partition(":")
    segments = pattern.split("/")
    if reader not in READERS or not all(segments):
        raise ValueError(f'`{word}` is not an action, such as "git:update/refs/heads/**" or "github:read/acme/app"')
    if (verbs := READERS[reader]) and "*" not in segments[0] and segments[0] not in verbs:
        raise ValueError(f"`{word}`: after `{reader}:` comes one of {', '.join(verbs)}, or `*`")
    return segments


def _folded(literal: bytes) -> str:
    return literal.decode(errors="replace").lower()


def _holds(parts: _Segment, other: _Segment | None) -> bool:
    """Whether the segment pattern `parts` matches all that `other` does. Only a `*` can match a `*` in `other`."""
    if isinstance(other, int):
        return parts in (other, [b"", b""])
    if isinstance(parts, int):
        return other is not None and len(other) == 1 and _fits(parts, other[0])
    return other is not None and not any(b"\0" in part for part in parts) and _fits(parts, b"\0".join(other))


@functools.lru_cache(maxsize=4096)
def _compiled(rule: str) -> tuple[str, list[_Segment | None]]:
    """The method, and the pattern of each segment, or None for `**`."""
    method, path = rule.split(" ")[:2]
    segments = path.encode().split(b"/")[1:]
    return method, [None if each == b"**" else _pattern_of(each) for each in segments]


def _pattern_of(segment: bytes) -> _Segment:
    return len(segment) if set(segment) == set(b"?") else [unescape(part) for part in segment.split(b"*")]


def _fits(parts: _Segment, segment: bytes) -> bool:
    if isinstance(parts, int):
        return len(segment) == parts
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
