"""`[tools]`: which functions a task may call, with which arguments, and how much.

A `trusted` argument needs approval unless its value comes from the policy, or from a tool that `vouches`.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from immure.paths import within
from immure.policy import joins, keys
from immure.policy.joins import Conflict, Data
from immure.policy.keys import LAYERED, Finding, Key, Pair, PolicySection, when
from immure.policy.sections.labels import AcceptedLabels, GivenLabels
from immure.policy.values import Duration, HostPath, Table, require_one_path
from immure.text import did_you_mean

Operation = Literal["read", "write", "delete", "export", "admin", "actuate"]
Kind = Literal["string", "number", "integer", "boolean"]

#: The longest text that is tried against a `pattern`, where `max_length` does not say.
MAX_MATCHED_LENGTH = 10_000

_Count = Annotated[int, msgspec.Meta(ge=0)]
_LOOSER = "{subject} has a looser `{field}`"


def read_name(value: object) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[\w.-]{1,128}", value):
        raise ValueError(f"{str(value)[:200]!r} is not a name: use letters, digits, dots, dashes and underscores")
    return value


def kind_of(value: object) -> Kind | None:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, str):
        return "string"
    return "number" if isinstance(value, int | float) else None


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
    """A limit on calls in any window of a given length, such as "10/1m" for ten a minute."""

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


def _is_replaced(new: str | None, old: str | None) -> bool:
    return old not in (None, new)


def _has_wider_type(new: str | None, old: str | None) -> bool:
    return _is_replaced(new, old) and (old, new) != ("number", "integer")


def _falls(new: float | None, old: float | None) -> bool:
    return old is not None and (new is None or new < old)


def _has_more_choices(new: tuple[object, ...] | None, old: tuple[object, ...] | None) -> bool:
    """Choices are compared by `repr`, which tells 1 from True."""
    return old is not None and (new is None or not {*map(repr, new)} <= {*map(repr, old)})


def _leaves_folder(new: str | None, old: str | None) -> bool:
    return old is not None and not (new and within(os.path.realpath(new), os.path.realpath(old)))


def _max_length_widens(pair: "Pair[Argument]") -> Iterator[str]:
    if keys.rises(pair.new.longest, pair.old.longest) and pair.values != (None, None):
        yield pair.message(_LOOSER)


def _optional_widens(pair: "Pair[Argument]") -> Iterator[str]:
    if keys.turned_on(*pair.values) and pair.old != Argument():
        yield pair.message(_LOOSER)


def _newly_hashed(pair: "Pair[Argument]") -> Iterator[Finding]:
    if keys.turned_on(*pair.values):
        yield pair.defines("what the record leaves out")


_CHOICES = Key(when(_has_more_choices, _LOOSER), LAYERED, joins.common)
_BENEATH = Key(when(_leaves_folder, _LOOSER), LAYERED, joins.require_equal, portable="Tools run on the driver.")


class Argument(PolicySection, frozen=True):
    """Checks on one argument. A list passes if each of its items does."""

    type: Annotated[Kind | None, Key(when(_has_wider_type, _LOOSER), LAYERED, joins.require_equal)] = None
    min: Annotated[int | float | None, Key(when(_falls, _LOOSER), LAYERED, joins.greatest)] = None
    max: Annotated[int | float | None, keys.ceiling(_LOOSER)] = None
    choices: Annotated[tuple[str | bool | int | float, ...] | None, _CHOICES] = None
    pattern: Annotated[Pattern | None, Key(when(_is_replaced, _LOOSER), LAYERED, joins.require_equal)] = None
    beneath: Annotated[HostPath | None, _BENEATH] = None
    max_length: Annotated[_Count | None, Key(_max_length_widens, LAYERED, joins.least)] = None
    max_items: Annotated[_Count | None, keys.ceiling(_LOOSER)] = None
    trusted: Annotated[bool, keys.safeguard(_LOOSER)] = False
    #: Whether the value may be None or, for a `trusted` argument, an empty list.
    optional: Annotated[bool, Key(_optional_widens, LAYERED, joins.least)] = False
    #: Whether the record shows a keyed hash in place of the value.
    hashed: Annotated[bool, keys.safeguard(_LOOSER, root_only=_newly_hashed)] = False

    report_order = ("type", "min", "max", "max_items", "max_length", "choices", "pattern", "beneath", "optional")
    join_defaults: ClassVar[Data] = {"optional": False}

    def __post_init__(self) -> None:
        if any(isinstance(each, float) and not math.isfinite(each) for each in (self.min, self.max)):
            raise ValueError("`min` and `max` must be finite")
        if any(isinstance(each, float) and not math.isfinite(each) for each in self.choices or ()):
            raise ValueError("`choices` must be finite")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is greater than `max`")
        if self.beneath:
            require_one_path(self.beneath)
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
        """The kind of value that the checks want, if they settle that: "string", "number" or "boolean"."""
        kinds: set[str | None] = {*self._kinds()} or {*map(kind_of, self.choices or ())}
        kinds = kinds or {"string" if self.trusted else None}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def longest(self) -> int | None:
        """The most characters that a value may have."""
        return MAX_MATCHED_LENGTH if self.max_length is None and self.pattern is not None else self.max_length


class Arguments(Table[Argument]):
    section = Argument
    most = 200
    read_name = staticmethod(read_name)


def _window_widens(pair: "Pair[ToolBudget]") -> Iterator[str]:
    if (pair.old.calls is not None or pair.old.sum) and keys.rises(pair.old.per, pair.new.per):
        yield f"{pair.subject}: its budget's window is shorter"


def _is_faster(new: Rate | None, old: Rate | None) -> bool:
    return old is not None and (new is None or new.calls * math.ceil(old.seconds / new.seconds) > old.calls)


def _sums_widen(pair: "Pair[ToolBudget]") -> Iterator[str]:
    for name, most in pair.old.sum.items():
        if keys.rises(pair.new.sum.get(name), most):
            yield f"{pair.subject}: its budget for `{name}` is larger, or gone"


_RATE = Key(when(_is_faster, "{subject}: its rate is higher, or gone"), LAYERED, joins.require_equal)


class ToolBudget(PolicySection, frozen=True):
    """How much a task and its children together may use a tool."""

    calls: Annotated[_Count | None, keys.ceiling("{subject}: its budget of calls is larger, or gone")] = None
    rate: Annotated[Rate | None, _RATE] = None
    sum: Annotated[Sums, Key(_sums_widen, LAYERED, joins.each_value(joins.least))] = msgspec.field(default_factory=Sums)
    #: With this, `calls` and `sum` are for any window of that length, and not for the whole task.
    per: Annotated[Duration | None, Key(_window_widens, LAYERED, joins.require_equal)] = None

    report_order = ("calls", "per")

    @classmethod
    def join(cls, earlier: Data, later: Data, key: str) -> Data:
        with_totals = [side for side in (earlier, later) if "calls" in side or side.get("sum")]
        if any(side.get("per") != later.get("per", earlier.get("per")) for side in with_totals):
            raise Conflict(f"{key}.per", "the policies count over different times")
        return super().join(earlier, later, key)


def _compare_arguments(pair: "Pair[Tool]") -> Iterator[str | Finding]:
    new, old = pair.new, pair.old
    for name, check in old.args.items():
        yield from pair.descend(new.args.get(name) or Argument(), check, f".{name}", f"{pair.subject}: `{name}`")
    # A call whose arguments are trusted needs no approval after untrusted content, so adding `trusted` can allow more.
    if pair.comparison.question == "widens" and new.trusted_arguments - old.trusted_arguments and not new.ask:
        had_to_ask = old.operation != "read" and "untrusted" not in old.accepts
        was_spared = any(check.trusted and not check.optional for check in old.args.values())
        if had_to_ask and not was_spared and pair.comparison.old.may_be_labelled("untrusted"):
            yield f"{pair.subject}: with its trusted arguments, it no longer asks after untrusted content"


class Tool(PolicySection, frozen=True):
    operation: Annotated[Operation, keys.exact("{subject}: its operation is now {new}", "in {outer} it is {old}")]
    args: Annotated[Arguments, Key(_compare_arguments)] = msgspec.field(default_factory=Arguments)
    budget: ToolBudget = msgspec.field(default_factory=ToolBudget)
    labels: GivenLabels = ()
    accepts: AcceptedLabels = ()
    #: Whether values from this tool's results can satisfy a `trusted` argument.
    vouches: Annotated[bool, keys.permission("{subject}: it now vouches", "in {outer} it does not vouch")] = False
    ask: Annotated[bool, keys.safeguard("{subject}: it no longer asks")] = False

    report_order = ("operation", "vouches", "labels", "accepts", "ask", "budget")

    def kinds(self) -> dict[str, str | None]:
        """Return each argument that the tool's checks or budget name, with its kind if that is known."""
        return {name: each.kind for name, each in self.args.items()} | dict.fromkeys(self.budget.sum, "number")

    @property
    def trusted_arguments(self) -> set[str]:
        return {name for name, check in self.args.items() if check.trusted}


class Tools(Table[Tool]):
    section = Tool
    most = 1000
    read_name = staticmethod(read_name)


def _compare_tools(pair: "Pair[Any]") -> Iterator[Finding]:
    new, old = pair.values
    for name, tool in new.items():
        if name not in old:
            hint = did_you_mean(name, old) if pair.comparison.question == "within" else ""
            yield pair.new_entry(
                f".{name}", f"it has the tool {name} ({tool.operation})", f"does not grant this tool{hint}"
            )
        else:
            yield from pair.descend(tool, old[name], f".{name}", name)


def _root_only_arguments(pair: "Pair[Any]") -> Iterator[Finding]:
    for name, tool in pair.new.tools.items():
        outer = pair.old.tools[name].args if name in pair.old.tools else Arguments()
        for argument, check in sorted(tool.args.items()):
            yield from pair.descend(check, outer.get(argument) or Argument(), f".{name}.args.{argument}")


TOOLS = Key(_compare_tools, root_only=_root_only_arguments)
