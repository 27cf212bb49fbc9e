"""Read a TOML or Cedar file, tolerating byte-order marks and any line ending, and explain common syntax errors."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from immure.errors import PolicyError
from immure.text import decode, nearest

FORMAT_VERSION = 1
#: The top-level keys that are used up when a file is loaded, so that no `Policy` has them.
LOAD_TIME_KEYS = ("profiles", "discover", "program")
MAX_BYTES = 1 << 20
#: The parser's time and memory grow with the square of the number of parts in a dotted key.
MAX_KEY_PARTS = 16
#: The limit on dots and opening brackets outside strings. Each can start a table, which costs the parser about 1 KB.
MAX_TABLES = 50_000

# Stray characters that word processors, chat windows and terminals leave in pasted text, each with its advice.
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
_STRING_OR_COMMENT = "|".join(
    (
        r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}',
        r"'''(?:[^']|'(?!''))*+'{0,5}",
        r'"(?:[^"\\\n]|\\.)*+"?',
        r"'[^'\n]*+'?",
        r"#[^\n]*+",
    )
)
_DEEP_KEY = rf"(?:\.[^.=,\[\]{{}}\n]*+){{{MAX_KEY_PARTS}}}"


class CheckedFile(str):
    """The path of a policy file that has already been read and checked. Loading it does not read it again."""

    data: dict[str, Any]
    #: The digest that each Cedar file had at that time, by its path.
    rules: dict[str, str]


class Document(NamedTuple):
    """The unchecked data of one policy file, or of a dict that stands for one."""

    #: What messages call it.
    origin: str
    #: The folder from which its relative paths start.
    base: str
    data: Mapping[str, Any]
    path: str | None = None
    #: The name by which it was asked for, if it is a profile.
    profile: str | None = None
    #: If it comes from a `CheckedFile`, the digest that each of its Cedar files must have.
    rules: Mapping[str, str] = {}
    #: Whether it comes from a `CheckedFile`.
    is_trusted: bool = False

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> Self:
        name = str(os.path.expanduser(source))
        path = os.path.abspath(name)
        if isinstance(source, CheckedFile):
            return cls(name, os.path.dirname(path), source.data, path, rules=source.rules, is_trusted=True)
        return cls(name, os.path.dirname(path), read(name), path)

    def require_same_rules(self, loaded: Mapping[str, str]) -> None:
        """Raise unless the Cedar files that were loaded, given with their digests, are those that were checked."""
        for path, digest in self.rules.items():
            if loaded.get(path) != digest:
                raise PolicyError(f"{path} changed while {self.origin} was being loaded", fix="run the command again")


class PolicyFile(NamedTuple):
    """One of the files that a policy is read from."""

    path: str
    #: The MCP servers that this file is the first to name. They are pinned in a lock file beside it.
    servers: tuple[str, ...] = ()
    #: The name by which it was asked for, if it is a profile.
    profile: str | None = None
    #: Whether it is a project's file, whose content is compared with what the user trusted each time that it is used.
    is_trusted: bool = False


def require_known_version(data: Mapping[str, Any], origin: str) -> None:
    version = data.get("version", FORMAT_VERSION)
    if type(version) is int and version != FORMAT_VERSION:
        raise PolicyError(
            f"{origin}: version: this release reads version {FORMAT_VERSION}, not {version}",
            fix="upgrade immure" if version > FORMAT_VERSION else None,
        )


def read(path: str) -> dict[str, Any]:
    return parse(read_text(path, "policy"), path)


def parse(text: str, path: str) -> dict[str, Any]:
    import tomllib

    _require_shallow(text, path)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"{path}: not valid TOML: {error}", fix=_cause(text, str(error))) from None
    except (RecursionError, ValueError):
        raise PolicyError(f"{path}: a value is nested too deeply, or a number is too long") from None


def _require_shallow(text: str, path: str) -> None:
    """Refuse, before it is parsed, a small file that would take gigabytes or minutes."""
    if sum(map(text.count, ".[{")) < MAX_TABLES and all(line.count(".") < MAX_KEY_PARTS for line in text.split("\n")):
        return
    bare = re.sub(_STRING_OR_COMMENT, lambda match: "\n" * match[0].count("\n"), text, flags=re.DOTALL)
    if deep := re.search(_DEEP_KEY, bare):
        line = bare.count("\n", 0, deep.start()) + 1
        raise PolicyError(
            f"{path}: line {line}: a key has more than {MAX_KEY_PARTS} dotted parts",
            fix="no setting lies that deep; if the dots belong to a name, put it in quotes",
        )
    if sum(map(bare.count, ".[{")) > MAX_TABLES:
        raise PolicyError(f"{path}: it has more than {MAX_TABLES:,} tables and lists", fix="remove some")


def read_text(path: str, noun: str) -> str:
    return re.sub(r"\r+\n|\r", "\n", _decode(_content(path, noun), path)).rstrip("\x1a")


def stray_in(text: str) -> str | None:
    """Describe what a word processor or a chat window may have left in text that does not parse."""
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
    try:
        return decode(content).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise PolicyError(f"{path}: line {line} is not valid UTF-8", fix="save the file as UTF-8") from None


def _cause(text: str, message: str) -> str | None:
    place = re.search(r"at line (\d+)", message)
    line = text.split("\n")[int(place[1]) - 1 if place else -1][:500]
    return next((cause for pattern, cause in _CAUSES if re.search(pattern, line)), None)


def similar_path(path: str) -> str:
    """Return a "did you mean" for a path that does not exist, or an empty string."""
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


def load_time_key(data: Mapping[str, Any]) -> str | None:
    """Return the first key in a policy's data that is resolved at load, or None if it has none."""
    grants, secrets = data.get("network"), data.get("secrets")
    places = (
        ([data], LOAD_TIME_KEYS),
        (grants if isinstance(grants, list | tuple) else (), ("url_from", "optional")),
        (secrets.values() if isinstance(secrets, Mapping) else (), ("optional",)),
    )
    tables = ((table, keys) for tables, keys in places for table in tables if isinstance(table, Mapping))
    return next((key for table, keys in tables for key in keys if key in table), None)
