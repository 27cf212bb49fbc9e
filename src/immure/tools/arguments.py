"""Check one argument of a tool call against the constraints that one policy sets for it."""

import decimal
import enum
import fractions
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

from immure.policy.sections.tools import Argument
from immure.tools.plain_data import SEQUENCES

Exact = int | fractions.Fraction


def items(value: Any) -> Iterator[Any]:
    if isinstance(value, SEQUENCES):
        for item in value:
            yield from items(item)
    else:
        yield value.value if isinstance(value, enum.Enum) else value


def amount(value: object) -> Exact | None:
    """Return a finite number as an exact value, or else None. A float is read as it prints, so 0.1 + 0.2 equals 0.3."""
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
    """Replace each path in `value` with its real path, keeping lists and the like.

    A relative path starts at `folder`.
    """
    if type(value) in SEQUENCES:
        return type(value)(resolved(item, folder) for item in value)
    if not isinstance(value, str | os.PathLike) or not isinstance(text := os.fspath(value), str):
        return value
    real = os.path.realpath(os.path.join(folder, text)) if text and "\0" not in text else ""
    return real if isinstance(value, str) else type(value)(real)  # type: ignore[call-arg]


def fault(check: Argument, value: Any, folders: Mapping[str, str], off_limits: Sequence[str]) -> str | None:
    """Say what is wrong with a value, as the end of a sentence, or return None.

    `check.beneath` is the folder that a path must lie in, and `folders` maps it to its real path. `off_limits` are real
    paths that are refused even within that folder.
    """
    if value is None and check.optional:
        return None
    found = list(items(value))
    # Count a mapping's entries too: a function that loops over a list would also loop over a mapping sent in its place.
    length = len(value) if isinstance(value, Sized) and not isinstance(value, str | bytes) else 0
    if check.max_items is not None and max(len(found), length) > check.max_items:
        return f"has more than {check.max_items} items"
    for item in found:
        problem = _type_fault(check, item) or _value_fault(check, item) or _path_fault(check, item, folders, off_limits)
        if problem:
            return f"has an item that {problem}" if isinstance(value, SEQUENCES) else problem
    return None


def _type_fault(check: Argument, item: Any) -> str | None:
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


def _value_fault(check: Argument, item: Any) -> str | None:
    if check.choices is not None and not any(_is_same(item, choice) for choice in check.choices):
        shown = ", ".join(map(repr, check.choices[:20]))
        return f"is not one of {shown} and others" if len(check.choices) > 20 else f"is not one of {shown}"
    if check.type == "string" or check.pattern is not None or check.max_length is not None:
        if not isinstance(text := os.fspath(item) if isinstance(item, os.PathLike) else item, str):
            return "is not text"
        longest = check.longest
        if longest is not None and len(text) > longest:
            return f"is longer than {longest} characters"
        if check.pattern is not None and not re.fullmatch(check.pattern, text):
            return f"does not match `{check.pattern}`"
    return None


def _is_same(item: object, choice: object) -> bool:
    """Compare a value with a choice, without taking True for 1 as Python does."""
    if isinstance(choice, str | bool):
        return isinstance(item, type(choice)) and choice == item
    return amount(item) == amount(choice)


def _path_fault(check: Argument, item: Any, folders: Mapping[str, str], off_limits: Sequence[str]) -> str | None:
    if not check.beneath:
        return None
    if not isinstance(item, str | os.PathLike) or not isinstance(path := os.fspath(item), str):
        return "is not a path"
    # `resolved` gives up at a loop of links, and the rest of such a path may still have links in it.
    if not os.path.isabs(path) or os.path.realpath(path) != path or not within(path, folders[check.beneath]):
        return f"is not beneath {check.beneath}"
    return "is hidden from this task" if any(within(path, each) for each in off_limits) else None


def within(path: str, folder: str) -> bool:
    return os.path.commonpath([path, folder]) == folder
