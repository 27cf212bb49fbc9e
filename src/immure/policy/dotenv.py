"""Read the syntax of `.env` files, in linear time and without decoding them."""

import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

_INDENT = re.compile(rb"\s*+")
_REST_OF_LINE = re.compile(rb"[^\r\n]*+")
_ASSIGNMENT = re.compile(
    rb"""(?P<comment>\#[# \t]*+)?
    (?:(?:export|set|declare[ ]-x|readonly|local)[ \t]++)?
    (?P<quote>['"]?)(?P<name>[\w.-]++)(?P=quote)
    [ \t]*+(?:=|:(?=[ \t]))""",
    re.VERBOSE,
)
_BLANKS = re.compile(rb"[ \t]*+")
_QUOTED = re.compile(
    rb""""[^"\\]*+(?:\\.[^"\\]*+)*+"|'[^'\\]*+(?:\\.[^'\\]*+)*+'|`[^`]*+`""",
    re.DOTALL,
)
_AFTER_QUOTES = re.compile(rb"[ \t]*+[,;]?[ \t]*+(?:[#\r\n]|//|\Z)")
_INLINE_COMMENT = re.compile(rb"[ \t]#")
_ESCAPES = {
    b'"': {b"n": b"\n", b"r": b"\r", b"t": b"\t", b'"': b'"', b"\\": b"\\"},
    b"'": {b"'": b"'", b"\\": b"\\"},
}


class DotenvValue(NamedTuple):
    """A value's offsets in the file, excluding its quotes, and its quote character, if any."""

    start: int
    end: int
    quote: bytes


class DotenvLine(NamedTuple):
    """A line that is not blank. It runs on over line breaks that are within a quoted value."""

    start: int
    end: int
    is_comment: bool
    #: The variable that the line assigns, or would assign if it were not a comment. It is empty on any other line.
    name: str = ""
    value: DotenvValue | None = None


def dotenv_value(content: bytes, name: str) -> bytes | None:
    """Return the unquoted value of a variable's last assignment, or None. References are not expanded."""
    last = None
    for line in lines(content):
        if line.name == name and not line.is_comment:
            last = line.value
    if last is None:
        return None
    escapes = _ESCAPES.get(last.quote, {})
    return re.sub(rb"\\(.)", lambda match: escapes.get(match[1], match[0]), content[last.start : last.end])


def lines(content: bytes) -> Iterator[DotenvLine]:
    """Yield each line of a file, with the assignment that it holds."""
    position = start_of_text(content)
    while (start := skip(_INDENT, content, position)) < len(content):
        position = end_of_line(content, start)
        is_comment = content.startswith(b"#", start)
        if assignment := _ASSIGNMENT.match(content, start):
            value = read_value(content, assignment.end(), position if is_comment else len(content))
            position = end_of_line(content, value.end)
            yield DotenvLine(start, position, is_comment, assignment["name"].decode(), value)
        else:
            yield DotenvLine(start, position, is_comment)


def read_value(content: bytes, position: int, limit: int) -> DotenvValue:
    """Find the value that follows an equals sign. Quotes count only if they close before `limit` and end the value."""
    start = skip(_BLANKS, content, position)
    quoted = _QUOTED.match(content, start, limit)
    if quoted and _AFTER_QUOTES.match(content, quoted.end()):
        return DotenvValue(start + 1, quoted.end() - 1, content[start : start + 1])
    end = end_of_line(content, start)
    if comment := _INLINE_COMMENT.search(content, position, end):
        end = max(start, comment.start())
    return DotenvValue(start, start + len(content[start:end].rstrip()), b"")


def start_of_text(content: bytes) -> int:
    """Return the position after a byte order mark, or 0 if there is none."""
    return len(codecs.BOM_UTF8) if content.startswith(codecs.BOM_UTF8) else 0


def end_of_line(content: bytes, position: int) -> int:
    """Return the position of the next line break, or of the end of the content."""
    return skip(_REST_OF_LINE, content, position)


def skip(pattern: re.Pattern[bytes], content: bytes, position: int) -> int:
    """Return the position after whatever a pattern matches here."""
    match = pattern.match(content, position)
    return match.end() if match else position
