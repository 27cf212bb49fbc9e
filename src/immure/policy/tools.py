"""`[tools]`: which functions a task may call, with which arguments, and how much."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

import msgspec

from immure.policy.schema import Section
from immure.policy.values import Duration, HostPath, Labels, Table

Operation = Literal["read", "write", "delete", "export", "admin", "actuate"]
Kind = Literal["string", "number", "integer", "boolean"]

_Count = Annotated[int, msgspec.Meta(ge=0)]


def read_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,128}", value):
        raise ValueError(f"{str(value)[:200]!r} is not a name: use letters, digits, dots, dashes and underscores")
    return value


def kind_of(value: object) -> Kind | None:
    if isinstance(value, bool):
        return "boolean"
    return "string" if isinstance(value, str) else "number" if isinstance(value, int | float) else None


class Pattern(str):
    """A regular expression that the whole value must match."""

    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or len(value) > 10_000:
            raise ValueError("expected a regular expression in quotes, of at most 10,000 characters")
        try:
            re.compile(value)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"not a valid regular expression: {error}") from None
        return cls(value)


class Rate(str):
    """So many calls in any window of this length: "10/1m"."""

    @classmethod
    def read(cls, value: object) -> Self:
        match = re.fullmatch(r"\s*(\d{1,7})\s*(?:/|per )(.+)", value) if isinstance(value, str) else None
        if match and int(match[1]):
            window = match[2].strip()
            window = f"1{window}" if window.isalpha() else window
            with contextlib.suppress(ValueError):
                Duration.read(window)
                return cls(f"{int(match[1])}/{window}")
        raise ValueError(f'{value!r} is not a rate; write it like "10/1m" or "100/hour"')

    @property
    def calls(self) -> int:
        return int(self.partition("/")[0])

    @property
    def seconds(self) -> float:
        return Duration.read(self.partition("/")[2])


class Sums(Table[float]):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, Mapping):
            raise ValueError("expected an argument's name and its total, as in `sum.amount = 200`")
        for name, most in value.items():
            if kind_of(most) != "number" or not 0 <= most < math.inf:
                raise ValueError(f"the total for `{read_name(name)}` must be a number, and not negative")
        return cls({read_name(name): most for name, most in value.items()})


class Argument(Section, frozen=True):
    """Checks on one argument. A list passes if each of its items does."""

    type: Kind | None = None
    min: int | float | None = None
    max: int | float | None = None
    choices: tuple[str | bool | int | float, ...] | None = None
    pattern: Pattern | None = None
    beneath: HostPath | None = None
    max_length: _Count | None = None
    max_items: _Count | None = None
    trusted: bool = False
    #: None passes, and so does an empty list where it is `trusted`.
    optional: bool = False
    #: The record has a keyed hash in place of its value.
    hashed: bool = False

    def __post_init__(self) -> None:
        if any(isinstance(each, float) and not math.isfinite(each) for each in (self.min, self.max)):
            raise ValueError("`min` and `max` must be finite")
        if any(isinstance(each, float) and not math.isfinite(each) for each in self.choices or ()):
            raise ValueError("`choices` must be finite")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is greater than `max`")
        if len(kinds := self._kinds()) > 1:
            raise ValueError(f"no value could pass: these checks want a {' and a '.join(sorted(kinds))}")

    def _kinds(self) -> set[str]:
        kinds: set[str] = {self.type.replace("integer", "number")} if self.type else set()
        if self.min is not None or self.max is not None:
            kinds.add("number")
        if self.pattern is not None or self.beneath or self.max_length is not None:
            kinds.add("string")
        return kinds

    @property
    def kind(self) -> str | None:
        """ "string", "number" or "boolean", where the checks settle that."""
        kinds: set[str | None] = {*self._kinds()} or {*map(kind_of, self.choices or ())}
        kinds = kinds or {"string" if self.trusted else None}
        return kinds.pop() if len(kinds) == 1 else None


class Arguments(Table[Argument]):
    section, most, read_name = Argument, 200, staticmethod(read_name)


class ToolBudget(Section, frozen=True):
    """For the task and its children together."""

    calls: _Count | None = None
    rate: Rate | None = None
    sum: Sums = msgspec.field(default_factory=Sums)
    #: With this, `calls` and `sum` are for any window of that length, and not for the whole task.
    per: Duration | None = None


class Tool(Section, frozen=True):
    operation: Operation
    args: Arguments = msgspec.field(default_factory=Arguments)
    budget: ToolBudget = msgspec.field(default_factory=ToolBudget)
    labels: Labels = ()
    accepts: Labels = ()
    #: Its results can satisfy a `trusted` argument.
    vouches: bool = False
    ask: bool = False

    def kinds(self) -> dict[str, str | None]:
        """Each argument that it names, and its kind where that is known."""
        return {name: each.kind for name, each in self.args.items()} | dict.fromkeys(self.budget.sum, "number")


class Tools(Table[Tool]):
    section, most, read_name = Tool, 1000, staticmethod(read_name)
