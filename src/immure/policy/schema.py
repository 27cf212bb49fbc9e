"""Convert plain data strictly into policy structs, with errors that name the file, the key and the likely fix."""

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

_fields = functools.cache(msgspec.structs.fields)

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
    """A table in a TOML file. A subclass may define four things that `convert` reads.

    `shorthand` names the key that a bare value stands for. `internal` names the fields that no file may set.
    `load_time_keys` names the keys that are taken out before conversion, for the sake of messages.
    `check_keys` gets the raw table first, and may change it or raise ValueError.
    """


def convert(data: object, model: type[S], *, base: str, origin: str) -> S:
    def read_leaf(kind: Any, value: object) -> object:
        if hasattr(kind, "section"):
            return _named_sections(kind, value, base)
        return kind.read(value, base) if hasattr(kind, "takes_base") else kind.read(value)

    try:
        return msgspec.convert(_checked(data, model, ""), model, dec_hook=read_leaf)
    except _SchemaError as error:
        raise PolicyError(f"{origin}: {error}") from None
    except msgspec.ValidationError as error:
        raise PolicyError(f"{origin}: {_reworded(str(error))}") from None


def _named_sections(kind: Any, value: object, base: str) -> object:
    """Convert tables such as [secrets.NAME] one by one, since msgspec would leave the name out of its errors."""
    if not isinstance(value, Mapping) or len(value) > kind.most:
        raise ValueError(f"expected at most {kind.most} tables, each with a name")
    sections = {}
    for name, table in value.items():
        try:
            sections[kind.read_name(name)] = convert(table, kind.section, base=base, origin=name)
        except PolicyError as error:
            rest = error.message.removeprefix(f"{name}: ")
            joint = "." if re.match(r"[^\s:]+: ", rest) else ": "  # An error about one key begins with that key.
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
    fields = _fields(model)
    return [each.default if each.default_factory is msgspec.NODEFAULT else each.default_factory() for each in fields]


class _SchemaError(Exception):
    pass


@functools.cache
def field_types(model: type[msgspec.Struct]) -> dict[str, Any]:
    """Return each field's type, without `Annotated` and without `| None`."""
    return {field.name: _bare(field.type) for field in _fields(model)}


@functools.cache
def _keys(model: type[msgspec.Struct]) -> dict[str, Any]:
    internal = getattr(model, "internal", ())
    types = field_types(model)
    return {field.encode_name: types[field.name] for field in _fields(model) if field.name not in internal}


def is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _bare(kind: Any) -> Any:
    options = typing.get_args(kind)
    is_wrapped = typing.get_origin(kind) is typing.Annotated or (len(options) == 2 and type(None) in options)
    return _bare(options[0]) if is_wrapped else kind


def _checked(value: Any, kind: Any, where: str) -> Any:
    """Check keys, choices and lengths, which msgspec would report with less help, and expand shorthands."""
    if is_section(kind):
        if hasattr(kind, "shorthand") and not isinstance(value, Mapping):
            value = {kind.shorthand: value}
        return _checked_section(value, kind, where) if isinstance(value, Mapping) else value
    origin = typing.get_origin(kind)
    options = typing.get_args(kind)
    if origin is tuple and isinstance(value, list | tuple):
        if len(value) > MAX_ITEMS:
            raise _SchemaError(f"{where}: a list has at most {MAX_ITEMS} items")
        item_type = _bare(options[0])
        return [_checked(item, item_type, f"{where}[{index}]") for index, item in enumerate(value)]
    if origin is tuple and isinstance(value, Mapping) and is_section(options[0]):
        raise _SchemaError(f"{where}: expected a list of tables; in a file, head each with [[{where}]]")
    if origin is Literal and isinstance(value, str) and value not in options:
        if not all(isinstance(each, str) for each in options):
            raise _SchemaError(f"{where}: expected {' or '.join(map(str, options))}, without quotes")
        hint = did_you_mean(value, options)
        raise _SchemaError(f"{where}: `{clipped(value, 80)}` is not a choice (choose {' or '.join(options)}){hint}")
    return value


def _checked_section(table: Mapping[Any, Any], model: type[msgspec.Struct], where: str) -> dict[str, Any]:
    keys = _keys(model)
    prefix = f"{where}." if where else ""
    for key in table:
        if key not in keys:
            raise _SchemaError(
                f"{prefix}{clipped(str(key), 80)}: {_why_unknown(str(key), keys, getattr(model, 'load_time_keys', ()))}"
            )
        if hasattr(keys[key], "section") and isinstance(table[key], str | int) and (name := _section_with(key, keys)):
            raise _SchemaError(f"{prefix}{key}: expected tables here; did you mean `{key}` under [{name}]?")
    table = dict(table)  # `check_keys` may fill in defaults.
    try:
        if hasattr(model, "check_keys"):
            model.check_keys(table)
    except ValueError as error:
        raise _SchemaError(f"{where}: {error}") from None
    return {key: _checked(value, keys[key], prefix + key) for key, value in table.items()}


def _section_with(key: str, keys: dict[str, Any]) -> str | None:
    return next((name for name, section in keys.items() if is_section(section) and key in _keys(section)), None)


def _why_unknown(key: str, keys: dict[str, Any], load_time_keys: tuple[str, ...]) -> str:
    if name := _section_with(key, keys):
        return f"unknown key; did you mean `{key}` under [{name}]?"
    if key in load_time_keys:
        return "it works only in the policy's own tables, and not in those of an MCP server"
    if match := nearest(key, [*keys, *load_time_keys]):
        return f"unknown key; did you mean `{match}`?"
    return f"unknown key; the keys here are {', '.join(keys)}"


def _type_names(quoted: re.Match[str]) -> str:
    names = quoted[1].replace("int | float", "float").split(" | ")
    return " or ".join(_TYPE_NAMES[name] for name in names) if _TYPE_NAMES.keys() >= set(names) else quoted[0]


def _reworded(message: str) -> str:
    problem, _, place = message.rpartition(" - at `$")
    problem = problem or message
    if problem.startswith(("Expected `", "Object missing")):
        problem = re.sub(r"`(\w+(?: \| \w+)*?)(?: \| null)?`", _type_names, problem)
        problem = problem.replace("Expected", "expected").replace("Object missing required field", "needs the key")
    place = place.strip(".`") if " - at `$" in message else ""
    place = place.removesuffix(".stored")  # Users write this key in shorthand, so they never see its name.
    if problem.startswith(_NESTED):
        return clipped(f"{place}.{problem[1:]}", 500)
    return clipped(f"{place}: {problem}" if place else problem, 500)
