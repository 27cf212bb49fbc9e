"""Basic *joins*: functions that merge two policy files' values for one key. Grants add up, and restrictions are kept.

Each file arrives as plain data with absolute paths. Where no single value keeps the restrictions of both, `Conflict` is
raised.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Data = dict[str, Any]
#: Joins an earlier value and a later one. Its last argument is their key, for messages.
Join = Callable[[Any, Any, str], Any]


class Conflict(Exception):
    """Two policies say things that cannot both hold."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(f"{key}: {problem}")


def by_default(earlier: Any, later: Any, key: str) -> Any:
    """Tables join key by key, lists add up, and any other value is replaced."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return by_key({}, earlier, later, key)
    if isinstance(earlier, list) and isinstance(later, list):
        return [*earlier, *(each for each in later if each not in earlier)]
    return later


def by_key(joins: Mapping[str, Join], earlier: Data, later: Data, key: str) -> Data:
    """Join two tables, given the join for each of their keys."""
    result = earlier | later
    for name in later:
        if name in earlier:
            result[name] = joins.get(name, by_default)(earlier[name], later[name], f"{key}.{name}".lstrip("."))
    return result


def each_value(join: Join) -> Join:
    """Return the join for a table whose keys are names, as in `[tools.NAME]`."""
    return lambda earlier, later, key: by_key(dict.fromkeys(later, join), earlier, later, key)


def entries(identity: Callable[[Data], object], join_two: Join) -> Join:
    """Return the join for a list of tables. Tables with the same `identity` are merged by `join_two`."""

    def join(earlier: list[Data], later: list[Data], key: str) -> list[Data]:
        result = list(earlier)
        identities = [identity(entry) for entry in earlier]
        for entry in later:
            if identity(entry) in identities:
                index = identities.index(identity(entry))
                result[index] = join_two(result[index], entry, f"{key}[{index}]")
            else:
                result.append(entry)
        return result

    return join


def require_equal(earlier: Any, later: Any, key: str) -> Any:
    if earlier != later:
        raise Conflict(key, "an earlier policy has another value, and neither can be dropped")
    return later


def least(earlier: Any, later: Any, key: str) -> Any:
    return min(earlier, later)


def greatest(earlier: Any, later: Any, key: str) -> Any:
    """Take the larger number, or turn a switch on if either file does."""
    return max(earlier, later)


def replaced(earlier: Any, later: Any, key: str) -> Any:
    return later


def common(earlier: list[Any], later: list[Any], key: str) -> list[Any]:
    both = [each for each in earlier if each in later]
    if earlier and later and not both:
        raise Conflict(key, "it has nothing in common with the list of an earlier policy")
    return both
