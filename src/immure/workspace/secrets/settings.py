"""Find the secrets in INI, TOML, YAML and HCL files, by their lines and their indentation.

A parser for each language would not say where a value lies. A line that is not understood here counts as a secret.
"""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

from immure.policy import dotenv
from immure.workspace.secrets import values
from immure.workspace.secrets.names import Secrecy, secrecy_of
from immure.workspace.secrets.spans import Range, Span, trimmed

_SPACE = re.compile(rb"\s*+")
_COMMENT = re.compile(rb"[#;][#; \t]*+|//[ \t]++")
_SECTION = re.compile(rb"\[\[?([\w .:/@\"'-]++)\]\]?[ \t]*+(?:#.*)?")
_PUNCTUATION = re.compile(rb"[-\[\]{}(),. \t]++")
_DASHES = re.compile(rb"(?:-[ \t]+)*")
_NAME = re.compile(
    rb"""(?:"([^"]*+)"|'([^']*+)')[ \t]*+[=:]  # A name in quotes.
    | ([^\s="']+):(?=[ \t]|\Z)                 # YAML.
    | ([^\s="']++)[ \t]*+=                     # INI, TOML and HCL.
    | (?:"([^"]*+)"|([\w-]++))[ \t]++(?=")     # Yarn's first format.
    """,
    re.VERBOSE,
)
# A here-document's end word must be in capitals. Otherwise a workload could use it to test guesses at a password.
_FENCE = re.compile(rb"""[ \t]*+(?:("{3}|'{3})|<<-?([A-Z_]{1,20})(?=[\r\n]))""")
_BLOCK_SCALAR = re.compile(rb"[|>][-+0-9]{0,2}")
_ITEM = re.compile(rb"""(?:"((?:[^"\\]|\\.)*+)"|'([^']*+)'|([^\s,=:\[\]{}]++))([ \t]*+(?:=|:[ \t]))?""")
#: A Kubernetes Secret keeps its values under these, with names of any kind.
_SECRET_MAPS = ("data", "stringData")


class _Key(NamedTuple):
    """A section or a setting, which the lines that are indented further belong to."""

    indent: int
    name: str
    scope: int
    secrecy: Secrecy

    def child(self, indent: int, name: str) -> "_Key":
        secrecy = secrecy_of(name, Secrecy.SECRET if name in _SECRET_MAPS else self.secrecy)
        return _Key(indent, name, hash((self.scope, self.name)), secrecy)


_TOP = _Key(-2, "", 0, Secrecy.ORDINARY)


def in_ini(content: bytes, lent: Container[str]) -> Iterator[Span]:
    """Yield the secrets of a file whose values run to the end of the line, with no comment after them."""
    return _Reader(content, lent, is_ini=True).spans()


def in_config(content: bytes, lent: Container[str]) -> Iterator[Span]:
    """Yield the secrets of a TOML, YAML or HCL file."""
    return _Reader(content, lent, is_ini=False).spans()


class _Reader:
    """One pass over a file."""

    def __init__(self, content: bytes, lent: Container[str], *, is_ini: bool) -> None:
        self._content, self._lent, self._is_ini = content, lent, is_ini
        self._parents = [_TOP]
        #: The end of the line that is being read. A multi-line value advances it.
        self._end = dotenv.start_of_text(content)

    def spans(self) -> Iterator[Span]:
        while (line := self._next_line()) is not None:
            start, indent = line
            self._end = dotenv.end_of_line(self._content, start)
            yield from self._in_line(start, indent)

    def _next_line(self) -> tuple[int, int] | None:
        """Return the start and the indentation of the next line that is not blank."""
        start = dotenv.skip(_SPACE, self._content, self._end)
        if start == len(self._content):
            return None
        space = self._content[self._end : start]
        return start, len(space) - len(space.rstrip(b" \t"))

    def _in_line(self, start: int, indent: int) -> Iterator[Span]:
        content, end = self._content, self._end
        if comment := _COMMENT.match(content, start, end):
            yield from self._in_comment(comment.end())
        elif indent == 0 and (section := _SECTION.fullmatch(content, start, end)):
            name = "" if values.has_secret(section[1]) else section[1].decode()
            self._parents = [_TOP, _TOP.child(-1, name)]
            yield from self._in_free_text(start, is_comment=False)
        elif not _PUNCTUATION.fullmatch(content, start, end):
            item = dotenv.skip(_DASHES, content, start)
            while self._parents[-1].indent >= indent + item - start:
                self._parents.pop()
            yield from self._in_entry(item, indent + item - start, is_item=item > start)

    def _in_comment(self, start: int) -> Iterator[Span]:
        if named := self._name_at(start):
            name, position = named
            yield from self._in_setting(self._parents[-1].child(0, name), position, is_comment=True)
        else:
            yield from self._in_free_text(start, is_comment=True)

    def _in_entry(self, start: int, indent: int, *, is_item: bool) -> Iterator[Span]:
        parent = self._parents[-1]
        if named := self._name_at(start):
            name, position = named
            self._parents.append(parent.child(indent, name))
            yield from self._in_setting(self._parents[-1], position, is_comment=False)
        elif parent.indent >= 0 and (is_item or self._content.startswith((b'"', b"'", b"{", b"["), start)):
            yield from self._in_setting(parent._replace(indent=indent), start, is_comment=False)
        else:
            yield Span(*trimmed(self._content, start, self._end))

    def _name_at(self, start: int) -> tuple[str, int] | None:
        """Return the name that a line begins with, and the position after its equals sign or colon."""
        match = _NAME.match(self._content, start, self._end)
        if match is None or values.has_secret(name := match[match.lastindex or 0]):
            return None
        return name.decode(errors="replace"), match.end()

    def _in_setting(self, key: _Key, position: int, *, is_comment: bool) -> Iterator[Span]:
        content = self._content
        secrecy = Secrecy.ALWAYS if key.name in self._lent else key.secrecy
        block = None if is_comment or self._is_ini else self._read_block(position, key.indent)
        value = dotenv.DotenvValue(*block, b"") if block else self._read_value(position, is_comment=is_comment)
        is_collection = not (block or value.quote or self._is_ini) and content.startswith((b"[", b"{"), value.start)
        if is_collection and secrecy is not Secrecy.ORDINARY:
            found = _in_collection(content, value, secrecy)
        else:
            found = values.in_value(content, value.start, value.end, secrecy)
        for start, end in found:
            yield Span(start, end, key.name, 0 if is_comment else key.scope, is_comment)
        yield from self._in_free_text(value.end, is_comment=True)

    def _read_value(self, position: int, *, is_comment: bool) -> dotenv.DotenvValue:
        limit = self._end if is_comment or self._is_ini else len(self._content)
        value = dotenv.read_value(self._content, position, limit)
        if self._is_ini and not value.quote:
            return dotenv.DotenvValue(*trimmed(self._content, position, self._end), b"")
        self._end = dotenv.end_of_line(self._content, value.end)
        return value

    def _read_block(self, position: int, indent: int) -> Range | None:
        """Read a string in triple quotes, a here-document or a block scalar, if one begins here."""
        content = self._content
        if fence := _FENCE.match(content, position):
            closing = fence[1] or rb"(?m)^[ \t]*+" + fence[2] + rb"\r?$"
            closed = re.compile(closing).search(content, fence.end())
            end = closed.start() if closed else len(content)
            self._end = dotenv.end_of_line(content, end)
            return trimmed(content, fence.end(), end)
        header = dotenv.read_value(content, position, position)
        if not _BLOCK_SCALAR.fullmatch(content, header.start, header.end):
            return None
        start = self._end
        while (line := self._next_line()) is not None and line[1] > indent:
            self._end = dotenv.end_of_line(content, line[0])
        return trimmed(content, start, self._end)

    def _in_free_text(self, start: int, *, is_comment: bool) -> Iterator[Span]:
        for first, last in values.in_text(self._content, start, self._end):
            yield Span(first, last, is_comment=is_comment)


def _in_collection(content: bytes, value: dotenv.DotenvValue, secrecy: Secrecy) -> Iterator[Range]:
    """Yield the secrets of a list or a table on one line, and leave its punctuation and its names."""
    for item in _ITEM.finditer(content, value.start, value.end):
        start, end = max(item.span(1), item.span(2), item.span(3))
        is_name = item[4] is not None
        yield from values.in_value(content, start, end, Secrecy.ORDINARY if is_name else secrecy)
