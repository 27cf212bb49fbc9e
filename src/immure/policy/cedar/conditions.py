"""Find tests in a Cedar rule whose result can never vary, such as `method == "delete"` (methods are upper case).

Cedar's own validator checks types. These checks are about values, and work on a rule in Cedar's JSON form.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from immure.policy import hosts
from immure.policy.requests import RequestRule, unescape
from immure.text import nearest

Node = Any
#: The names that follow `context`, as in ("request", "method").
Field = tuple[str, ...]

#: The least and the greatest value of each number in the context.
_RANGES: dict[Field, tuple[int, int]] = {
    ("port",): (1, 65535),
    ("time", "year"): (1970, 9999),
    ("time", "month"): (1, 12),
    ("time", "day"): (1, 31),
    ("time", "weekday"): (1, 7),
    ("time", "hour"): (0, 23),
    ("time", "minute"): (0, 59),
    ("time", "epoch"): (0, 99_999_999_999),
}
#: The fields that hold the name of an entity, and its kind.
_NAMING: dict[Field, str] = {("secret",): "Secret", ("namespace",): "Memory", ("server",): "Server"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
#: Stands for a wildcard in the text of a `like` pattern.
_ANY = "\0"


class RuleError(Exception):
    """What is wrong with a rule, and the way out."""

    def __init__(self, problem: str, fix: str | None = None) -> None:
        self.problem, self.fix = problem, fix


class _Comparison(NamedTuple):
    field: Field
    #: One of `_MIRRORED`, or "like".
    operator: str
    value: Any


def field_of(node: Node) -> Field | None:
    """Return the fields after `context`, if that is all that the expression is."""
    if node == {"Var": "context"}:
        return ()
    above = field_of(node["."]["left"]) if "." in node else None
    return None if above is None else (*above, node["."]["attr"])


def check(conditions: Sequence[Node], choices: Mapping[str, Sequence[object]]) -> None:
    """Raise `RuleError` for a test that no request can pass. `choices` are the values that arguments may have."""
    for condition in conditions:
        for node in _expressions(condition["body"]):
            for comparison in _comparisons(node):
                _check_value(comparison, choices)
            if "&&" in node:
                _check_together(list(_conjuncts(node)))
    _check_together([part for each in conditions if each["kind"] == "when" for part in _conjuncts(each["body"])])


def names(conditions: Sequence[Node]) -> Iterator[tuple[str, str]]:
    """Yield the kind and the name of each secret, namespace and server with which the context is compared."""
    for condition in conditions:
        for node in _expressions(condition["body"]):
            for field, operator, value in _comparisons(node):
                if field in _NAMING and operator != "like" and isinstance(value, str):
                    yield _NAMING[field], value


def _expressions(node: Node) -> Iterator[Node]:
    yield node
    ((operator, parts),) = node.items()
    if operator not in ("Value", "Var"):
        for child in parts.values() if isinstance(parts, dict) else parts:
            if isinstance(child, dict):
                yield from _expressions(child)


def _conjuncts(node: Node) -> Iterator[Node]:
    if "&&" in node:
        yield from _conjuncts(node["&&"]["left"])
        yield from _conjuncts(node["&&"]["right"])
    else:
        yield node


def _comparisons(node: Node) -> Iterator[_Comparison]:
    """Yield the constants with which this one expression compares a field."""
    ((operator, parts),) = node.items()
    if operator in _MIRRORED:
        for side, other, sense in (("left", "right", operator), ("right", "left", _MIRRORED[operator])):
            if (field := field_of(parts[side])) and "Value" in parts[other]:
                yield _Comparison(field, sense, parts[other]["Value"])
    elif operator == "like" and (field := field_of(parts["left"])):
        text = "".join(_ANY if each == "Wildcard" else each["Literal"] for each in parts["pattern"])
        yield _Comparison(field, "like" if _ANY in text else "==", text)
    elif operator in ("contains", "containsAny", "containsAll"):
        for listed, tested in ((parts["left"], parts["right"]), (parts["right"], parts["left"])):
            values = [each["Value"] for each in listed.get("Set", ()) if "Value" in each]
            for item in tested.get("Set", [tested]):
                if field := field_of(item):
                    yield from (_Comparison(field, "==", value) for value in values)


def _check_value(comparison: _Comparison, choices: Mapping[str, Sequence[object]]) -> None:
    field, operator, value = comparison
    if field in _RANGES and type(value) is int:
        least, most = _bounds(field, [comparison._replace(operator=operator.replace("!=", "=="))])
        if least > most:
            raise RuleError(f"{_name(field)} is from {_RANGES[field][0]} to {_RANGES[field][1]}", _fix_for_range(field))
    elif isinstance(value, str):
        fix = _TEXT_CHECKS[field](value) if field in _TEXT_CHECKS else None
        if field[0] == "args" and _ANY not in value:
            fix = _fix_for_choice(value, choices.get(field[-1], ()))
        if fix:
            never = "is never like" if operator == "like" else "is never"
            raise RuleError(f"{_name(field)} {never} {_quoted(value)}", fix)


def _check_together(nodes: Sequence[Node]) -> None:
    """Raise `RuleError` if these expressions, which are joined by `&&`, cannot all be true at once."""
    by_field: dict[Field, list[_Comparison]] = {}
    for node in nodes:
        if not _MIRRORED.keys().isdisjoint(node):
            for comparison in _comparisons(node):
                by_field.setdefault(comparison.field, []).append(comparison)
    for field, comparisons in by_field.items():
        least, most = _bounds(field, comparisons)
        wanted, refused = ({repr(each.value) for each in comparisons if each.operator == op} for op in ("==", "!="))
        if least > most or len(wanted) > 1 or wanted & refused:
            raise RuleError(f"{_name(field)} cannot pass all of these tests at once", "to match any of them, use `||`")


def _bounds(field: Field, comparisons: Sequence[_Comparison]) -> tuple[float, float]:
    """Return the least and the greatest number that passes every comparison."""
    least, most = _RANGES.get(field, (-math.inf, math.inf))
    for _, operator, value in comparisons:
        if type(value) is int:
            least = max(least, {"==": value, ">=": value, ">": value + 1}.get(operator, least))
            most = min(most, {"==": value, "<=": value, "<": value - 1}.get(operator, most))
    return least, most


def _name(field: Field) -> str:
    return f"`context.{'.'.join(field)}`"


def _quoted(text: str) -> str:
    return f'"{text.replace(_ANY, "*")}"'


def _fix_for_range(field: Field) -> str:
    if field == ("time", "weekday"):
        return "Monday is 1 and Sunday is 7"
    return "count in seconds" if field == ("time", "epoch") else "compare it with a number in that range"


def _fix_for_choice(text: str, choices: Sequence[object]) -> str | None:
    alike = (each for each in choices if isinstance(each, str) and each.casefold() == text.strip().casefold())
    match = None if text in choices else next(alike, None)
    return match and f"write {_quoted(match)}, as the tool's `choices` do"


def _fix_for_method(text: str) -> str | None:
    method = text.strip().upper()
    if not re.fullmatch(rf"[A-Z0-9_{_ANY}-]+", method):
        return 'name one method; for several, write `["PUT", "DELETE"].contains(context.request.method)`'
    if _ANY not in method and not _is_method(method) and (match := nearest(method, _METHODS, likeness=0.75)):
        method = match
    return None if method == text else f"write {_quoted(method)}"


def _is_method(text: str) -> bool:
    try:
        RequestRule.read(f"{text} /")
    except ValueError:
        return False
    return True


def _fix_for_host(text: str) -> str | None:
    if "*" in text:
        return f"`*` is a wildcard only after `like`: write `context.host like {_quoted(text.lower())}`"
    alone = "give the host alone, with no scheme or path, and test its port with `context.port`"
    if _ANY not in text:
        try:
            normal = hosts.normalise(text.strip())
        except ValueError:
            return alone
    elif not text.isascii():
        return "write an international name in its `xn--` form"
    else:
        normal = text.strip().lower().removesuffix(".")
        if not re.fullmatch(rf"[a-z0-9_.{_ANY}-]+|[0-9a-f:{_ANY}]+", normal):
            return alone
    return None if normal == text else f"hosts are compared in their normal form, so write {_quoted(normal)}"


def _fix_for_request_path(text: str) -> str | None:
    if not text.startswith(("/", _ANY)):
        return "a path starts with `/`, and has no scheme or host"
    if re.search(r"\?.*=", text):
        return "the path ends before `?`; test the rest with `context.request.query`"
    if re.search(r"%(?!2[fF]|25|5[cC]|00|2[eE])[0-9A-Fa-f]{2}", text):
        return f"paths are compared decoded, so write {_quoted(unescape(text.encode()).decode(errors='replace'))}"
    return _fix_for_segments(text)


def _fix_for_query(text: str) -> str | None:
    return f"leave out the `?`: write {_quoted(text[1:])}" if text.startswith("?") else None


def fix_for_file(text: str) -> str | None:
    """Return advice on correcting a file path that could never match, or None if the path is fine."""
    if not text.startswith(("/", _ANY)):
        return "write the absolute path, or start a `like` pattern with `*/`"
    if text != "/" and text.endswith("/"):
        return f"a path has no final `/`; for what a folder holds, use `like {_quoted(text + '*')}`"
    return _fix_for_segments(text)


def _fix_for_segments(text: str) -> str | None:
    if "*" in text and _ANY not in text:
        return f"`*` is a wildcard only after `like`: write `like {_quoted(text)}`"
    if not {".", ".."}.isdisjoint(text.split("/")):
        return "paths are compared with `.` and `..` resolved, so write it without them"
    return None


#: A check for each text field. It returns advice on correcting a constant, or None if the field can have that value.
_TEXT_CHECKS: dict[Field, Callable[[str], str | None]] = {
    ("host",): _fix_for_host,
    ("path",): fix_for_file,
    ("request", "method"): _fix_for_method,
    ("request", "path"): _fix_for_request_path,
    ("request", "query"): _fix_for_query,
}
