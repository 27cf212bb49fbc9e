"""Convert any value to JSON-like data, to be shown to a person, recorded, and checked against the policy's rules."""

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

#: The most values in a call's arguments, nested ones included, and the greatest depth of nesting.
MAX_VALUES, DEEPEST = 100_000, 50
#: numpy's own `repr` of a larger array visibly leaves items out.
_ARRAY_ITEMS = 1000

AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, uuid.UUID, complex)
SEQUENCES = (list, tuple, set, frozenset)


class TooLarge(ValueError):
    pass


class Flattener:
    def __init__(self, *, keeps_digits: bool = False) -> None:
        """With `keeps_digits`, a number that no float equals becomes its text, and not the nearest float."""
        self._keeps_digits = keeps_digits
        #: False once a value has been shown in a form that another value could have too.
        self.is_exact = True
        self._values_left = MAX_VALUES

    def plain(self, value: Any, depth: int = 0) -> Any:
        self._values_left -= 1
        if self._values_left < 0 or depth > DEEPEST:
            raise TooLarge(f"they hold more than {MAX_VALUES:,} values, or nest more than {DEEPEST} deep")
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
        is_array = self._keeps_digits and type(value).__module__ == "numpy"
        if is_array and getattr(value, "size", math.inf) <= _ARRAY_ITEMS:
            return self.plain(value.tolist(), depth + 1)  # Its `repr` rounds.
        return str(value) if isinstance(value, AS_TEXT) else repr(value)

    def _number(self, value: Any) -> int | float | str:
        if isinstance(value, int):
            if value.bit_length() > 4096:
                raise TooLarge("a number has more than 4,096 bits")
            return int(value)
        if not math.isfinite(nearest := float(value)):
            return str(value)
        # Compare as decimals: as a fraction, 1e-999999999 would have a billion digits.
        if isinstance(value, float) or decimal.Decimal(repr(nearest)) == value:
            return nearest
        self.is_exact = False
        return str(value) if self._keeps_digits else nearest


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "model_fields") else None  # A pydantic model.


def leaves(plain: Any, *, with_keys: bool = False) -> Iterator[Any]:
    """Yield every scalar in plain data, and with `with_keys` every dict key too."""
    if with_keys and isinstance(plain, dict):
        yield from plain
    if isinstance(plain, dict | list):
        for item in plain.values() if isinstance(plain, dict) else plain:
            yield from leaves(item, with_keys=with_keys)
    else:
        yield plain


def concealed(plain: Any, conceal: Callable[[str], str]) -> Any:
    """Return plain data with `conceal` applied to each of its texts."""
    if isinstance(plain, dict):
        return {conceal(key): concealed(item, conceal) for key, item in plain.items()}
    if isinstance(plain, list):
        return [concealed(item, conceal) for item in plain]
    return conceal(plain) if isinstance(plain, str) else plain
