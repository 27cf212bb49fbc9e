"""Describe where in a file a secret lies."""

from collections.abc import Iterable
from typing import NamedTuple

#: The start and the end of some bytes in a file.
Range = tuple[int, int]


class Span(NamedTuple):
    """The place of one secret, and the key whose value it is in."""

    start: int
    end: int
    #: The variable or setting that has the secret. It is empty for a secret in a comment or on a line of its own.
    name: str = ""
    #: A hash of the sections or objects around the name, which tells apart equal names in one file.
    scope: int = 0
    is_comment: bool = False
    #: Whether the secret is a number in JSON, so that its stand-in needs quotes.
    is_number: bool = False

    @property
    def key(self) -> tuple[int, str]:
        return self.scope, self.name


def trimmed(content: bytes, start: int, end: int) -> Range:
    """Return a range without the white space at its two ends."""
    text = content[start:end].lstrip()
    start = end - len(text)
    return start, start + len(text.rstrip())


def merged(spans: Iterable[Span]) -> list[Span]:
    """Sort spans, drop the empty ones, and join those that touch. A joined span has the key of its first part."""
    result: list[Span] = []
    for span in sorted(spans, key=lambda each: (each.start, -each.end, not each.name)):
        if span.start >= span.end:
            continue
        if not result or span.start > result[-1].end:
            result.append(span)
        elif span.end > result[-1].end:
            result[-1] = result[-1]._replace(end=span.end)
    return result
