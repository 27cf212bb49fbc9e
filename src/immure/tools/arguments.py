"""Check one argument against one policy's description of it."""

import decimal
import enum
import fractions
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from immure.policy.tools import Argument
from immure.tools.plain import SEQUENCES

#: The longest text that is tried against a `pattern`, unless the argument has a `max_length`.
LONGEST_MATCHED = 10_000

Exact = int | fractions.Fraction


def items(value: Any) -> Iterator[Any]:
    if isinstance(value, SEQUENCES):
        for item in value:
            yield from items(item)
    else:
        yield value.value if isinstance(value, enum.Enum) else value


def amount(value: object) -> Exact | None:
    """A finite number, exactly. A float counts as the decimal that it prints as, so that 0.1 + 0.2 is 0.3."""
    if type(value) is int or value is None:
        return value
    if type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | float | decimal.Decimal | fractions.Fraction):
        return None
    if isinstance(value, float):
        return fractions.Fraction(float.__repr__(value)) if math.isfinite(value) else None
    if isinstance(value, decimal.Decimal) and not (value.is_finite() and abs(value.adjusted()) < 400):
        return None
    return fractions.Fraction(value)


def resolved(value: Any, folder: str) -> Any:
    """Paths as they really are, links followed, in the same containers. A relative one starts at `folder`."""
    if type(value) in SEQUENCES:
        return type(value)(resolved(item, folder) for item in value)
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str):
        return value
    real = os.path.realpath(os.path.join(folder, text)) if text and "\0" not in text else ""
    return real if isinstance(value, str) else type(value)(real)  # type: ignore[call-arg]


def fault(check: Argument, value: Any, folders: Mapping[str, str], off_limits: Sequence[str]) -> str | None:
    """What is wrong with the value, as the end of a sentence.

    `folders` has the real path of its `beneath`. `off_limits` are real paths that no `beneath` reaches.
    """
    if value is None and check.optional:
        return None
    found = list(items(value))
    # A function that loops over a list loops as readily over a table that is sent in its place.
    length = len(value) if isinstance(value, Sized) and not isinstance(value, str | bytes) else 0
    if check.max_items is not None and max(len(found), length) > check.max_items:
        return f"has more than {check.max_items} items"
    for item in found:
        if problem := _by_type(check, item) or _by_value(check, item) or _by_place(check, item, folders, off_limits):
            return f"has an item that {problem}" if isinstance(value, SEQUENCES) else problem
    return None


def _by_type(check: Argument, item: Any) -> str | None:
    if check.type in ("number", "integer") or check.min is not None or check.max is not None:
        if (number := amount(item)) is None:
            return "is not a finite number"
        if check.type == "integer" and not isinstance(item, int):
            return "is not an integer"
        if (least := amount(check.min)) is not None and number < least:
            return f"is less than {check.min}"
        if (most := amount(check.max)) is not None and number > most:
            return f"is more than {check.max}"
    return "is not true or false" if check.type == "boolean" and not isinstance(item, bool) else None


def _by_value(check: Argument, item: Any) -> str | None:
    if check.choices is not None and not any(_is_same(item, choice) for choice in check.choices):
        return f"is not one of {', '.join(map(repr, check.choices[:20]))}{' and others' * (len(check.choices) > 20)}"
    if check.type == "string" or check.pattern is not None or check.max_length is not None:
        if not isinstance(text := os.fspath(item) if isinstance(item, os.PathLike) else item, str):
            return "is not text"
        longest = LONGEST_MATCHED if check.max_length is None and check.pattern is not None else check.max_length
        if longest is not None and len(text) > longest:
            return f"is longer than {longest} characters"
        if check.pattern is not None and not re.fullmatch(check.pattern, text):
            return f"does not match `{check.pattern}`"
    return None


def _is_same(item: object, choice: object) -> bool:
    """To Python, True is 1."""
    if isinstance(choice, str | bool):
        return isinstance(item, type(choice)) and choice == item
    return amount(item) == amount(choice)


def _by_place(check: Argument, item: Any, folders: Mapping[str, str], off_limits: Sequence[str]) -> str | None:
    if not check.beneath:
        return None
    if not isinstance(item, str | os.PathLike) or not isinstance(path := os.fspath(item), str):
        return "is not a path"
    # `resolved` gives up at a loop of links, and the rest of such a path may still have links in it.
    if not os.path.isabs(path) or os.path.realpath(path) != path or not _within(path, folders[check.beneath]):
        return f"is not beneath {check.beneath}"
    return "is hidden from this task" if any(_within(path, each) for each in off_limits) else None


def _within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder
