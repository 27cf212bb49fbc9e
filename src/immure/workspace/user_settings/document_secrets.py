"""Replace what is evidently a secret in a document. It is prose or code, which a looser search would spoil."""

import re
from collections.abc import Iterator

from immure.record import tokens
from immure.workspace.git.redaction import STAND_IN
from immure.workspace.secrets import values

#: Literal values only, so that code such as `token = read_token()` stays as it is.
_QUOTED = re.compile(r"""(?<![\w-])([\w-]++)["']?\]?[ \t]*+[:=,][ \t]*+["']([^\s"'`$<{(\\]{6,}+)["']""")
_BARE = re.compile(r"""(?<![\w-])([\w-]++)(?:=|: ++)([^\s"'`$<{(\[\\;&,)]{6,}+)(?![(\[])""")
#: A variable's name, a path, a reference such as `env:NAME`, a host or file's name, or a shortened example.
_NO_SECRET = re.compile(r"[A-Z]+_[A-Z_]+|[~./].*|(?:env|file):.*|[\w*.-]+\.[a-z]{2,4}|.*\.\.\.")
_LOGIN = re.compile(r"://[\w.%+-]*+:([^\s/@$<{(\[\\]++)@|\bBearer (?=[\w.~+/=-]{12})([\w.~+/=-]*\d[\w.~+/=-]*)")
#: Skills can have megabytes, so the patterns above are tried only on the lines that have one of these.
_SIGNS = ("key", "token", "secret", "pass", "pwd", "auth", "credential", "cookie", "://", "bearer ")


def without_secrets(text: str) -> str:
    if "\0" in text:
        return text
    pieces, position = [], 0
    for start, end in sorted(_secrets(text)):
        if start >= position:
            pieces += [text[position:start], STAND_IN]
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _secrets(text: str) -> Iterator[tuple[int, int]]:
    plain = text.encode("ascii", "replace")  # Each character keeps its position.
    if b"PRIVATE KEY" in plain:
        yield from values.private_keys(plain)
    yield from tokens.well_known(text)
    for start, end in _lines_with_signs(plain.lower()):
        yield from (found.span(found.lastindex or 0) for found in _LOGIN.finditer(text, start, end))
        for pattern in (_QUOTED, _BARE):
            yield from (found.span(2) for found in pattern.finditer(text, start, end) if _is_secret(found))


def _lines_with_signs(text: bytes) -> set[tuple[int, int]]:
    lines = set()
    for sign in _SIGNS:
        end = 0
        while (position := text.find(sign.encode(), end)) >= 0:
            end = text.find(b"\n", position) + 1 or len(text)
            lines.add((text.rfind(b"\n", 0, position) + 1, end))
    return lines


def _is_secret(found: re.Match[str]) -> bool:
    name, value = found.groups()
    is_credential = tokens.is_credential_name(name)
    if not (is_credential or name.lower().endswith("key")) or "://" in value or "immure_" in value:
        return False
    is_assigned = name.isupper() if found.re is _BARE else "," not in found.string[found.end(1) : found.start(2)]
    is_literal = is_credential and is_assigned and not _NO_SECRET.fullmatch(value)
    return is_literal or values.is_token(value.encode(errors="replace"))
