"""Replace `${NAME}` and its relatives as Compose does, and read the files that set such variables."""

import os
import re
from collections.abc import Callable, Mapping

from immure.policy import dotenv

LONGEST_VALUE = 100_000

Lookup = Callable[[str], str | None]

_DEEPEST = 16
_REFERENCE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*+)|\{([A-Za-z_]\w*+)(\}|:?[-+?])|\{)", re.ASCII)
_BRACE = re.compile(r"[{}]")


def interpolate(text: str, lookup: Lookup, on_unset: Callable[[str], None], depth: int = 0) -> str:
    """Return a text with its references replaced. Raises ValueError for a malformed one, or a failed `${NAME:?}`."""
    if depth > _DEEPEST:
        raise ValueError("`${...}` is nested too deeply")
    result, position = "", 0
    while match := _REFERENCE.search(text, position):
        dollar, name, operator = match[1], match[2] or match[3], match[4] or "}"
        result += text[position : match.start()]
        position = match.end()
        if dollar:
            result += dollar
        elif not name:
            raise ValueError("`${` needs a variable's name and a `}`; for a dollar sign itself, write `$$`")
        elif operator == "}":
            if (value := lookup(name)) is None:
                on_unset(name)
            result += value or ""
        else:
            end = _closing_brace(text, position)
            value, other, position = lookup(name), text[position:end], end + 1
            is_set = bool(value) if operator.startswith(":") else value is not None
            if operator.endswith("?") and not is_set:
                raise ValueError(f"the variable {name} needs a value" + (f": {other}" if other else ""))
            takes_other = is_set if operator.endswith("+") else not is_set
            result += interpolate(other, lookup, on_unset, depth + 1) if takes_other else value or ""
        if len(result) > LONGEST_VALUE:
            raise ValueError(f"a value has more than {LONGEST_VALUE:,} characters")
    return result + text[position:]


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("a `${` is not closed; for a dollar sign itself, write `$$`")


def read_env_file(text: str, outer: Mapping[str, str], on_unset: Callable[[str], None]) -> dict[str, str]:
    """Return the variables of an `env_file` or a `.env`. Its values may refer to `outer`, and to its earlier lines."""
    content, size = os.fsencode(text), 0
    found: dict[str, str] = {}
    for line in dotenv.lines(content):
        written = content[line.start : line.end]
        if line.is_comment:
            continue
        if line.value:
            value = os.fsdecode(dotenv.dotenv_value(written, line.name) or b"")
            if line.value.quote != b"'":
                value = interpolate(value, lambda name: outer.get(name, found.get(name)), on_unset)
            found[line.name] = value
            size += len(value)
        elif not re.fullmatch(rb"[\w.-]+\s*", written):
            number = content.count(b"\n", 0, line.start) + 1
            raise ValueError(f"line {number} is not NAME=VALUE")
        elif (name := written.decode().strip()) in outer:
            found[name] = outer[name]
        if size > 10 * LONGEST_VALUE:
            raise ValueError(f"its values have more than {10 * LONGEST_VALUE:,} characters")
    return found
