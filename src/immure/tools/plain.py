"""Any value as plain data, for a person, the record and the rules."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

#: The most values, counting those inside others, that a call's arguments may have, and the deepest that they may nest.
MOST_VALUES, DEEPEST = 100_000, 50

AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, complex)
SEQUENCES = (list, tuple, set, frozenset)


class TooLarge(ValueError):
    pass


class Flattener:
    def __init__(self) -> None:
        #: False once a value has been shown in a form that another value could have too.
        self.is_exact = True
        self._room = MOST_VALUES

    def plain(self, value: Any, depth: int = 0) -> Any:
        self._room -= 1
        if self._room < 0 or depth > DEEPEST:
            raise TooLarge(f"they hold more than {MOST_VALUES:,} values, or nest more than {DEEPEST} deep")
        if value is None or type(value) in (str, bool):
            return value
        if isinstance(value, enum.Enum):
            return self.plain(value.value, depth + 1)
        if isinstance(value, str):
            return str.__str__(value)[:]
        if isinstance(value, int | float | decimal.Decimal | fractions.Fraction):
            return self._number(value)
        if isinstance(value, SEQUENCES):
            return [self.plain(item, depth + 1) for item in value]
        if (fields := _fields(value)) is not None:
            table = {
                key if type(key) is str else repr(key): self.plain(item, depth + 1) for key, item in fields.items()
            }
            if len(table) != len(fields):
                raise TooLarge("two of their keys look the same")
            return table
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, bytes | bytearray):
            return value.decode(errors="surrogateescape")
        self.is_exact &= isinstance(value, AS_TEXT)
        return str(value) if isinstance(value, AS_TEXT) else repr(value)

    def _number(self, value: Any) -> int | float | str:
        if isinstance(value, int):
            if value.bit_length() > 4096:
                raise TooLarge("a number has more than 4,096 bits")
            return int(value)
        if not math.isfinite(nearest := float(value)):
            return str(value)
        # Not as fractions: that of 1e-999999999 has a billion digits.
        self.is_exact &= isinstance(value, float) or decimal.Decimal(repr(nearest)) == value
        return nearest


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "model_fields") else None  # A pydantic model.


def leaves(plain: Any, *, with_keys: bool = False) -> Iterator[Any]:
    """Every value in plain data that holds no other."""
    if with_keys and isinstance(plain, dict):
        yield from plain
    if isinstance(plain, dict | list):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from leaves(item, with_keys=with_keys)
    else:
        yield plain


def concealed(plain: Any, conceal: Callable[[str], str]) -> Any:
    """Plain data with each of its texts changed."""
    if isinstance(plain, dict):
        return {conceal(key): concealed(item, conceal) for key, item in plain.items()}
    if isinstance(plain, list):
        return [concealed(item, conceal) for item in plain]
    return conceal(plain) if isinstance(plain, str) else plain
