"""Turn plain data into the model strictly, with errors that name the file, the key and the likely intention."""

import functools
import re
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import msgspec

from immure.errors import PolicyError
from immure.text import clipped, did_you_mean, nearest

S = TypeVar("S", bound=msgspec.Struct)

MAX_ITEMS = 1000

_NESTED = "\0"

_TYPE_NAMES = {
    "str": "a string",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
    "null": "nothing",
}


class Section(msgspec.Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True):
    """A table of the policy. It may have `shorthand`, `internal` and `check_keys`, which this module reads."""


def convert(data: object, model: type[S], *, base: str, origin: str) -> S:
    def read_leaf(kind: Any, value: object) -> object:
        if hasattr(kind, "section"):
            return _named_sections(kind, value, base)
        return kind.read(value, base) if hasattr(kind, "takes_base") else kind.read(value)

    try:
        return msgspec.convert(_checked(data, model, ""), model, dec_hook=read_leaf)
    except _Misfit as misfit:
        raise PolicyError(f"{origin}: {misfit}") from None
    except msgspec.ValidationError as error:
        raise PolicyError(f"{origin}: {_plainly(str(error))}") from None


def _named_sections(kind: Any, value: object, base: str) -> object:
    """Tables such as [secrets.NAME]. msgspec would leave the name out of its errors."""
    if not isinstance(value, Mapping) or len(value) > kind.most:
        raise ValueError(f"expected at most {kind.most} tables, each with a name")
    sections = {}
    for name, table in value.items():
        try:
            sections[kind.read_name(name)] = convert(table, kind.section, base=base, origin=name)
        except PolicyError as error:
            rest = error.message.removeprefix(f"{name}: ")
            joint = "." if re.match(r"[^\s:]+: ", rest) else ": "  # It starts with a key, or is about the whole table.
            raise ValueError(f"{_NESTED}{name}{joint}{rest}") from None
    return kind(sections)


def to_plain(value: Any) -> Any:
    if isinstance(value, msgspec.Struct):
        fields = zip(
            value.__struct_encode_fields__, msgspec.structs.astuple(value), _defaults(type(value)), strict=True
        )
        return {key: to_plain(item) for key, item, default in fields if item != default}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [to_plain(item) for item in value]
    return next((kind(value) for kind in (bool, str, int, float) if isinstance(value, kind)), value)


@functools.cache
def _defaults(model: type[msgspec.Struct]) -> list[object]:
    fields = msgspec.structs.fields(model)
    return [each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory() for each in fields]


class _Misfit(Exception):
    pass


@functools.cache
def _keys(model: type[msgspec.Struct]) -> dict[str, Any]:
    internal = getattr(model, "internal", ())
    return {field.encode_name: field.type for field in msgspec.structs.fields(model) if field.name not in internal}


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _without_none(kind: Any) -> Any:
    options = typing.get_args(kind)
    return options[0] if len(options) == 2 and type(None) in options else kind


def _checked(value: Any, kind: Any, where: str) -> Any:
    """Check keys, choices and lengths, which msgspec would report with less help, and expand shorthands."""
    kind = _without_none(kind)
    kind = typing.get_args(kind)[0] if typing.get_origin(kind) is typing.Annotated else kind
    if _is_section(kind):
        if hasattr(kind, "shorthand") and not isinstance(value, Mapping):
            value = {kind.shorthand: value}
        return _checked_section(value, kind, where) if isinstance(value, Mapping) else value
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin is tuple and isinstance(value, list | tuple):
        if len(value) > MAX_ITEMS:
            raise _Misfit(f"{where}: a list has at most {MAX_ITEMS} items")
        return [_checked(item, options[0], f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is tuple and isinstance(value, Mapping) and _is_section(options[0]):
        raise _Misfit(f"{where}: expected a list of tables; in a file, head each with [[{where}]]")
    if origin is Literal and isinstance(value, str) and value not in options:
        if not all(isinstance(each, str) for each in options):
            raise _Misfit(f"{where}: expected {' or '.join(map(str, options))}, without quotes")
        hint = did_you_mean(value, options)
        raise _Misfit(f"{where}: `{clipped(value, 80)}` is not a choice (choose {' or '.join(options)}){hint}")
    return value


def _checked_section(table: Mapping[Any, Any], model: type[msgspec.Struct], where: str) -> dict[str, Any]:
    keys = _keys(model)
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in keys:
            raise _Misfit(f"{prefix}{clipped(str(key), 80)}: {_why_unknown(str(key), keys)}")
        if hasattr(keys[key], "section") and isinstance(table[key], str | int) and (name := _section_with(key, keys)):
            raise _Misfit(f"{prefix}{key}: expected tables here; did you mean `{key}` under [{name}]?")
    table = dict(table)  # `check_keys` may fill in defaults.
    try:
        getattr(model, "check_keys", len)(table)
    except ValueError as error:
        raise _Misfit(f"{where}: {error}") from None
    return {key: _checked(value, keys[key], prefix + key) for key, value in table.items()}


def _section_with(key: str, keys: dict[str, Any]) -> str | None:
    sections = ((name, _without_none(kind)) for name, kind in keys.items())
    return next((name for name, section in sections if _is_section(section) and key in _keys(section)), None)


def _why_unknown(key: str, keys: dict[str, Any]) -> str:
    if name := _section_with(key, keys):
        return f"unknown key; did you mean `{key}` under [{name}]?"
    if match := nearest(key, keys):
        return f"unknown key; did you mean `{match}`?"
    return f"unknown key; the keys here are {', '.join(keys)}"


def _type_names(quoted: re.Match[str]) -> str:
    names = quoted[1].replace("int | float", "float").split(" | ")
    return " or ".join(_TYPE_NAMES[name] for name in names) if _TYPE_NAMES.keys() >= set(names) else quoted[0]


def _plainly(complaint: str) -> str:
    problem, _, place = complaint.rpartition(" - at `$")
    problem = problem or complaint
    if problem.startswith(("Expected `", "Object missing")):
        problem = re.sub(r"`(\w+(?: \| \w+)*?)(?: \| null)?`", _type_names, problem)
        problem = problem.replace("Expected", "expected").replace("Object missing required field", "needs the key")
    place = place.strip(".`") if " - at `$" in complaint else ""
    place = place.removesuffix(".stored")  # The shorthand's own key, which nobody writes.
    if problem.startswith(_NESTED):
        return clipped(f"{place}.{problem[1:]}", 500)
    return clipped(f"{place}: {problem}" if place else problem, 500)
