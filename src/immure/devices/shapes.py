"""The data schemas of a Thing Description: whether one is bounded, and whether a value fits it."""

import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import msgspec

from immure.policy.tools import Argument, kind_of
from immure.tools import arguments

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Number = int | float


class Shape(msgspec.Struct, rename="camel", kw_only=True):
    type: Literal["boolean", "integer", "number", "string", "object", "array", "null"] | None = None
    unit: str = ""
    enum: Annotated[list[Any], msgspec.Meta(min_length=1)] | None = None
    const: Any = msgspec.UNSET
    one_of: "list[Shape] | None" = None
    minimum: _Number | None = None
    maximum: _Number | None = None
    exclusive_minimum: _Number | None = None
    exclusive_maximum: _Number | None = None
    multiple_of: Annotated[float, msgspec.Meta(gt=0)] | None = None
    min_length: _Count = 0
    max_length: _Count | None = None
    pattern: str | None = None
    items: "Shape | list[Shape] | None" = None
    max_items: _Count | None = None
    properties: "dict[str, Shape]" = {}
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
            return f"one of {', '.join(map(json.dumps, self.choices[:20]))}{' and others' * (len(self.choices) > 20)}"
        if self.one_of or self.properties:
            fields = ", ".join(f"{name}: {each}" for name, each in self.properties.items())
            return " or ".join(map(str, self.one_of)) if self.one_of else f"{{{fields}}}"
        said = [self.type or "anything", self.lowest is not None and f"from {self.lowest}"]
        said += [self.highest is not None and f"to {self.highest}", self.unit]
        said += [self.max_length is not None and f"of at most {self.max_length} characters"]
        said += [self.max_items is not None and f"of at most {self.max_items}"]
        return " ".join(each for each in said if isinstance(each, str) and each)


def gaps(shape: Shape, name: str) -> Iterator[str]:
    """Each way in which it is unbounded. An object takes no field that it does not list."""
    if shape.choices or shape.type in ("boolean", "null"):
        return
    if shape.one_of:
        yield from (gap for each in shape.one_of for gap in gaps(each, name))
    elif shape.type in ("number", "integer"):
        limits = {"minimum": shape.lowest, "maximum": shape.highest}
        yield from (f"{name} has no `{key}`" for key, limit in limits.items() if limit is None)
    elif shape.type == "string":
        yield from [f"{name} has neither `enum` nor `maxLength`"] * (shape.max_length is None)
    elif shape.type == "array":
        items = shape.items if isinstance(shape.items, list) else [shape.items or Shape()]
        is_open = isinstance(shape.items, list) and len(items) < (shape.max_items or 0)
        yield from [f"{name} has no `maxItems`"] * (shape.max_items is None)
        yield from (gap for each in (*items, *[Shape()] * is_open) for gap in gaps(each, f"an item of {name}"))
    elif shape.type == "object" and shape.properties:
        yield from (gap for field, each in shape.properties.items() for gap in gaps(each, f"`{field}`"))
    else:
        yield f"{name} has no `{'properties' if shape.type else 'type'}`"


def fault(shape: Shape, value: object) -> str | None:
    """For a scalar's. What is wrong with the value, as the end of a sentence."""
    if kind_of(value) is None:
        return "is not a number, a text, true or false"
    kind = shape.type if shape.type in ("boolean", "integer", "number", "string") else None
    checks = [Argument(type=kind), Argument(min=shape.minimum), Argument(max=shape.maximum)]
    checks += [Argument(choices=tuple(shape.choices) if shape.choices else None), Argument(max_length=shape.max_length)]
    problems = (arguments.fault(check, value, {}, ()) for check in checks)
    return next(filter(None, problems), None) or _finer_fault(shape, value)


def _finer_fault(shape: Shape, value: object) -> str | None:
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
