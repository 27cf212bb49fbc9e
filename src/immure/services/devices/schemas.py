"""The data schemas of a Thing Description: whether one is bounded, and whether a value fits it."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from immure.policy.sections.tools import Argument, kind_of
from immure.tools import arguments

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Number = int | float


class DataSchema(msgspec.Struct, rename="camel", kw_only=True):
    type: Literal["boolean", "integer", "number", "string", "object", "array", "null"] | None = None
    unit: str = ""
    enum: Annotated[list[Any], msgspec.Meta(min_length=1)] | None = None
    const: Any = msgspec.UNSET
    one_of: "list[DataSchema] | None" = None
    minimum: _Number | None = None
    maximum: _Number | None = None
    exclusive_minimum: _Number | None = None
    exclusive_maximum: _Number | None = None
    multiple_of: Annotated[float, msgspec.Meta(gt=0)] | None = None
    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    items: "DataSchema | list[DataSchema] | None" = None
    max_items: _Count | None = None
    properties: "dict[str, DataSchema]" = {}
    required: list[str] = []

    @property
    def choices(self) -> list[Any] | None:
        return self.enum if self.const is msgspec.UNSET else [self.const]

    @property
    def lowest(self) -> _Number | None:
        return max((each for each in (self.minimum, self.exclusive_minimum) if each is not None), default=None)

    @property
    def highest(self) -> _Number | None:
        return min((each for each in (self.maximum, self.exclusive_maximum) if each is not None), default=None)

    @property
    def is_scalar(self) -> bool:
        if self.choices:
            return not self.one_of and all(map(kind_of, self.choices))
        return not self.one_of and self.type in ("boolean", "integer", "number", "string")

    def __str__(self) -> str:
        if self.choices:
            shown = ", ".join(map(json.dumps, self.choices[:20]))
            return f"one of {shown} and others" if len(self.choices) > 20 else f"one of {shown}"
        if self.one_of or self.properties:
            fields = ", ".join(f"{name}: {each}" for name, each in self.properties.items())
            return " or ".join(map(str, self.one_of)) if self.one_of else f"{{{fields}}}"
        parts = [
            self.type or "anything",
            f"from {self.lowest}" if self.lowest is not None else "",
            f"to {self.highest}" if self.highest is not None else "",
            self.unit,
            f"of at most {self.max_length} characters" if self.max_length is not None else "",
            f"of at most {self.max_items}" if self.max_items is not None else "",
        ]
        return " ".join(part for part in parts if part)


def gaps(shape: DataSchema, name: str) -> Iterator[str]:
    """Describe each way in which a schema is unbounded. An object takes no field that it does not list."""
    if shape.choices or shape.type in ("boolean", "null"):
        return
    if shape.one_of:
        yield from (gap for each in shape.one_of for gap in gaps(each, name))
    elif shape.type in ("number", "integer"):
        limits = {"minimum": shape.lowest, "maximum": shape.highest}
        yield from (f"{name} has no `{key}`" for key, limit in limits.items() if limit is None)
    elif shape.type == "string":
        if shape.max_length is None:
            yield f"{name} has neither `enum` nor `maxLength`"
    elif shape.type == "array":
        items = shape.items if isinstance(shape.items, list) else [shape.items or DataSchema()]
        if isinstance(shape.items, list) and len(items) < (shape.max_items or 0):
            items = [*items, DataSchema()]  # The items after the listed ones can be anything.
        if shape.max_items is None:
            yield f"{name} has no `maxItems`"
        yield from (gap for each in items for gap in gaps(each, f"an item of {name}"))
    elif shape.type == "object" and shape.properties:
        yield from (gap for field, each in shape.properties.items() for gap in gaps(each, f"`{field}`"))
    else:
        yield f"{name} has no `{'properties' if shape.type else 'type'}`"


def fault(shape: DataSchema, value: object) -> str | None:
    """Return what is wrong with a scalar value, as the end of a sentence."""
    if kind_of(value) is None:
        return "is not a number, a text, true or false"
    kind = shape.type if shape.type in ("boolean", "integer", "number", "string") else None
    checks = [Argument(type=kind), Argument(min=shape.minimum), Argument(max=shape.maximum)]
    checks += [Argument(choices=tuple(shape.choices) if shape.choices else None), Argument(max_length=shape.max_length)]
    problems = (arguments.fault(check, value, {}, ()) for check in checks)
    return next((problem for problem in problems if problem), None) or _finer_fault(shape, value)


def _finer_fault(shape: DataSchema, value: object) -> str | None:
    if isinstance(value, str):
        if len(value) < shape.min_length or (shape.pattern and not re.search(shape.pattern, value[:10_000])):
            return "is too short, or does not match its pattern"
    elif (number := arguments.amount(value)) is not None:
        above, below, step = map(
            arguments.amount, (shape.exclusive_minimum, shape.exclusive_maximum, shape.multiple_of)
        )
        if (above is not None and number <= above) or (below is not None and number >= below):
            return "is outside its range"
        if step and number % step:
            return f"is not a multiple of {shape.multiple_of}"
    return None
