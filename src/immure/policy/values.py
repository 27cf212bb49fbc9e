"""A policy's basic value types, such as sizes, durations and paths. Each `read` parses one, or raises ValueError."""

import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NoReturn, Self, TypeVar, get_args

V = TypeVar("V")

Label = Literal["private", "untrusted"]
Labels = tuple[Label, ...]
LABELS: Labels = get_args(Label)

Wall = Literal["process", "container", "microvm"]
#: From the weakest up.
WALLS: tuple[str, ...] = get_args(Wall)

_NUMBER = r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)"
_SIZE = rf"{_NUMBER}\s*(?:([kmgt])(?:i?b?)|b|bytes?)?"
_SECONDS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_MAX_SIZE = 2**60
_MAX_DURATION_SECONDS = 3650 * 86400


def _amount_text(value: object, kind: str, example: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise ValueError(f"expected a {kind} such as {example}")
    if isinstance(value, str):
        return value.strip().lower() if len(value) < 100 else ""
    if not abs(value) <= _MAX_SIZE:
        return ""
    return f"{value:.60f}" if isinstance(value, float) else f"{value:d}"  # No exponent, and no rounding that matters.


def _fits_the_system(text: str) -> bool:
    try:
        return b"\0" not in os.fsencode(text)
    except UnicodeEncodeError:
        return False


class Size(int):
    """Bytes. K, M, G and T are powers of 1024, however they are spelt."""

    @classmethod
    def read(cls, value: object) -> Self:
        example = '"512M" or "2 GiB"'
        match = re.fullmatch(_SIZE, _amount_text(value, "size", example))
        if not match:
            raise ValueError(f"{value!r} is not a size; write it like {example}")
        whole, _, fraction = match[1].partition(".")
        count = int(whole + fraction) * 1024 ** "bkmgt".index(match[2] or "b") // 10 ** len(fraction)
        if not 1 <= count <= _MAX_SIZE:
            raise ValueError(f"{value!r} is out of range: a size is at least 1 byte and at most 1048576T")
        return cls(count)


class Duration(float):
    """Seconds."""

    @classmethod
    def read(cls, value: object) -> Self:
        example = '"30s" or "1h30m"'
        text = _amount_text(value, "duration", example)
        if re.fullmatch(_NUMBER, text):
            text += "s"
        part = rf"{_NUMBER}\s*([a-z]+)\s*"
        parts = re.findall(part, text)
        if re.sub(part, "", text) or not parts or any(unit not in _SECONDS for _, unit in parts):
            raise ValueError(f"{value!r} is not a duration; write it like {example}")
        seconds = math.fsum(float(number) * _SECONDS[unit] for number, unit in parts)
        if not 1e-9 <= seconds <= _MAX_DURATION_SECONDS:
            raise ValueError(f"{value!r} is out of range: a duration is at least a nanosecond and at most 3650 days")
        return cls(seconds)


class HostPath(str):
    """An absolute path on the host. Symbolic links in it are resolved only when a sandbox starts."""

    takes_base = True

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str):
            raise ValueError("expected a path in quotes")
        if not text or not _fits_the_system(text) or len(text) > 4096:
            raise ValueError("a path has 1 to 4096 valid characters, none of them NUL")
        path = os.path.join(base, os.path.expanduser(text))
        parts = [part for part in path.split(os.sep) if part not in ("", ".")]
        # `link/..` is not the folder that holds the link, so `..` is dropped only where that changes nothing.
        if ".." in parts and os.path.realpath(path) != os.path.realpath(os.path.normpath(path)):
            return cls(os.sep + os.sep.join(parts))
        return cls(os.path.normpath(path).replace("//", "/"))


#: Syntax that a shell or another tool would interpret in a path, but immure takes literally, each with its advice.
_NOT_EXPANDED = (
    (r"\$[\w{(]|%\w+%", "variables are not expanded; write the path out, or start it with `~`"),
    (r"\{.*,.*\}|[,|]", "one entry is one path; give each on its own"),
    (r"^\s|\s\Z|[\r\n\t]", "it has stray white space; remove that"),
    (r"""^["'`\u2018\u201c]|["'`\u2019\u201d]\Z""", "it has quotes of its own; remove them"),
    ("[\u00a0\u200b-\u200f\u2060\ufeff]", "it has an invisible character; type it again"),
    (r"\\", "folders are separated by `/`, and nothing needs escaping"),
    (r"^~(?!\$)", "`~` stands for a home folder only at the start, and for a user that exists"),
)


def absent_names(path: str) -> list[str]:
    """Return the trailing components of an absolute path, starting from the first one that does not exist."""
    names = []
    while not os.path.lexists(path) and path != "/":
        path, name = os.path.split(path)
        names.append(name)
    return names[::-1]


def require_plain_names(path: str, names: Iterable[str]) -> None:
    """Raise ValueError if one of these names in a path was evidently meant to be expanded, split or trimmed."""
    for name in names:
        for sign, cause in _NOT_EXPANDED:
            if re.search(sign, name):
                raise ValueError(f"{path!r} matches nothing: {cause}")


def require_one_path(path: str) -> None:
    """Raise ValueError for a path that does not exist, and was evidently meant as a pattern or with a variable."""
    names = absent_names(path) if re.search(r"[*?$]", path) else []
    if any("*" in name or "?" in name for name in names):
        raise ValueError(f"{path} does not exist, and only `files.hide` takes patterns; name each path, or its folder")
    require_plain_names(path, names)


class VariableName(str):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str):
            raise ValueError("expected a variable's name in quotes")
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]*", value):
            name = value.partition("=")[0]  # What follows may be a secret.
            raise ValueError(
                f"{name + '=...' if '=' in value else name!r} is not a variable's name: "
                "use letters, digits and underscores, with no value and no pattern"
            )
        return cls(value)


class HomeName(str):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r"\w[\w.-]{0,59}", value):
            raise ValueError(f"{value!r} is not a name: use up to 60 letters, digits, dots, dashes and underscores")
        return cls(value)


class Table(dict[str, V]):
    """A mapping that cannot change."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("a policy cannot be changed")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


class Variables(Table[str]):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, Mapping):
            raise ValueError('expected a table such as { CI = "1" }')
        for name, text in value.items():
            VariableName.read(name)
            if not isinstance(text, str):
                raise ValueError(f"the value of `{name}` must be a string: put it in quotes")
            if not _fits_the_system(text) or len(text) > 100_000:
                raise ValueError(f"the value of `{name}` must have at most 100,000 valid characters, none of them NUL")
        return cls(value)
