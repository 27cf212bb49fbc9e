"""Find the secrets in `.env` files, and in shell scripts that set variables."""

import re
from collections.abc import Container, Iterator

from immure.policy import dotenv
from immure.workspace.secrets import values
from immure.workspace.secrets.names import Secrecy, secrecy_of
from immure.workspace.secrets.spans import Span, trimmed

#: These commands turn up in `.env` files that a shell reads.
_COMMAND = re.compile(rb"(?:\.|source|set|unset|export|use|layout|if|elif|then|else|fi)(?!\S)")


def in_dotenv(content: bytes, lent: Container[str]) -> Iterator[Span]:
    """Yield the secrets of a `.env` file. A line that cannot be parsed may be part of a value, so it is hidden."""
    for line in dotenv.lines(content):
        if line.value or line.is_comment or _COMMAND.match(content, line.start):
            yield from _in_line(content, line, lent)
        else:
            yield Span(*trimmed(content, line.start, line.end))


def in_shell(content: bytes, lent: Container[str]) -> Iterator[Span]:
    """Yield the secrets of a script. In its commands, only what looks like a secret is hidden."""
    for line in dotenv.lines(content):
        yield from _in_line(content, line, lent)


def _in_line(content: bytes, line: dotenv.DotenvLine, lent: Container[str]) -> Iterator[Span]:
    rest = line.start
    if line.value:
        if line.name not in lent and values.has_secret(line.name.encode()):
            # A line of base64 that ends with padding looks like an assignment.
            yield Span(*trimmed(content, line.start, line.end), is_comment=line.is_comment)
            return
        secrecy = Secrecy.ALWAYS if line.name in lent else secrecy_of(line.name)
        for start, end in values.in_value(content, line.value.start, line.value.end, secrecy):
            yield Span(start, end, line.name, is_comment=line.is_comment)
        rest = line.value.end
    for start, end in values.in_text(content, rest, line.end):
        yield Span(start, end, is_comment=line.is_comment or line.value is not None)
