"""Read a TOML or Cedar file as people really save it."""

import codecs
import itertools
import os
import re
from typing import Any

from immure.errors import PolicyError
from immure.text import nearest

MAX_BYTES = 1 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# What word processors, chat windows and Windows paths leave on a line that then fails to parse.
_STRAYS = (
    (r"(?m)^\s*(```|~~~)", "the line is a Markdown code fence; remove it"),
    ("[\u2018\u2019\u201c\u201d\u201e]", 'the line has curly quotes; use straight ones (")'),
    ("[\u00a0\u2007\u202f\u3000]", "the line has a non-breaking or wide space; use a plain one"),
    ("[\u200b-\u200f\u2060\ufeff]", "the line has an invisible character; type it again"),
    ("\x1b", "the line has a terminal's colour codes; remove them"),
)
_CAUSES = (
    *_STRAYS,
    (r'"[^"]*\\[^"\\nt]', "a backslash in double quotes starts an escape; use single quotes"),
    (r"=\s*(?!true\b|false\b)[\w.~/]*[A-Za-z~/]", "text, sizes and durations go in quotes"),
    (r"^\s*[\w.-]+\s*:", "TOML has `key = value`, not `key: value`"),
)


def read(path: str) -> dict[str, Any]:
    import tomllib

    text = read_text(path, "policy")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: not valid TOML: {error}", fix=_cause(text, str(error))) from None
    except (RecursionError, ValueError):
        raise PolicyError(f"{path}: a value is nested too deeply, or a number is too long") from None


def read_text(path: str, noun: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", _decode(_content(path, noun), path)).rstrip("\x1a")


def stray_in(text: str) -> str | None:
    """What a word processor or a chat window may have left in text that does not parse."""
    return next((cause for pattern, cause in _STRAYS if re.search(pattern, text)), None)


def _content(path: str, noun: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise PolicyError(f"{path}: cannot read the {noun}: {reason}{similar_path(path)}") from None
    if len(content) > MAX_BYTES:
        raise PolicyError(f"{path}: a {noun} file is at most {MAX_BYTES >> 20} MiB")
    return content


def _decode(content: bytes, path: str) -> str:
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        encoding = "utf-16-le" if content[0] else "utf-16-be"
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{path}: line {line} is not valid UTF-8", fix="save the file as UTF-8") from None


def _cause(text: str, complaint: str) -> str | None:
    place = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(place[1]) - 1 if place else -1][:500]
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, line)), None)


def similar_path(path: str) -> str:
    """A "did you mean" for a path that does not exist, or nothing."""
    if "\0" in path or os.path.lexists(path):
        return ""
    folder, name, rest = *os.path.split(path), ""
    while folder and not os.path.isdir(folder):
        rest = f"/{name}{rest}"
        folder, name = os.path.split(folder)
    try:
        with os.scandir(folder or ".") as entries:
            match = nearest(name, [entry.name for entry in itertools.islice(entries, 2000)])
    except OSError:
        return ""
    return f"; did you mean `{os.path.join(folder, match)}{rest}`?" if match and match != name else ""
