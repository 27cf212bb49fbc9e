"""Declare how each key of a policy is compared, merged with another file's, and checked for use on a cluster.

Each field of a section is annotated with its `Key`, most often one of the common kinds below:

    calls: Annotated[int | None, keys.ceiling("its budget of calls is larger, or gone")] = None

A field that holds another section needs none. `findings` walks two policies by their keys, and is the comparison behind
ceilings, delegation and `immure radius --against`. It answers one of three questions:

- `widens`: what would the new policy allow if it replaced the old one? A restriction that it leaves out is lost.
- `within`: what does the new policy grant that the old one lacks? It runs under the old one, whose restrictions hold.
- `root_only`: what does the new policy set, as a child of the old one, that only a root task may set?
"""

from __future__ import annotations

import functools
import math
import operator
import typing
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, TypeVar

import msgspec

from immure.policy import joins
from immure.policy.joins import Data, Join
from immure.policy.schema import Section, field_types, is_section

S = TypeVar("S")

Question = Literal["widens", "within", "root_only"]


class Comparison(msgspec.Struct, frozen=True):
    """One question about two whole policies. Their type is left open because `Policy` is built on this module."""

    question: Question
    new: Any
    old: Any
    #: For `within`: what messages call the old policy, and whether it is a ceiling.
    old_name: str = ""
    is_ceiling: bool = False
    #: For `widens`: the comparisons that must look at this machine or at the gate, which `immure.radius` supplies.
    reach: Any = None
    #: For `root_only`: the root task's policy, and whether the new policy may repeat what the old one runs on the host.
    root: Any = None
    may_repeat: bool = False


class Pair(msgspec.Struct, Generic[S], frozen=True):
    """The same section in the two policies, and the field of it that is being compared."""

    comparison: Comparison
    new: S
    old: S
    #: The dotted key in the new policy, such as `network[0].address`.
    key: str = ""
    #: What messages call the section: a host, or the name of a tool or a secret.
    subject: str = ""
    #: The port at which two `[[network]]` entries are compared.
    port: int = 0
    field: str = ""

    @property
    def values(self) -> tuple[Any, Any]:
        """The field's new value and its old one."""
        return getattr(self.new, self.field), getattr(self.old, self.field)

    def message(self, template: str, **more: object) -> str:
        """Fill in `{subject}`, `{field}`, `{new}`, `{old}`, and `{outer}` for the old policy's name."""
        new, old = self.values
        names = {"subject": self.subject, "field": self.field, "outer": self.comparison.old_name}
        return template.format(new=new, old=old, **names, **more)

    def descend(self, new: Any, old: Any, suffix: str = "", subject: str = "", port: int = 0) -> Iterator[Finding]:
        """Compare two sections inside this field. `suffix` extends the key, as `.NAME` or `[0]` does."""
        return findings(Pair(self.comparison, new, old, self.key + suffix, subject or self.subject, port))

    def defines(self, what: str, suffix: str = "") -> Finding:
        """Report that the new policy defines something that only a root task may."""
        fix = "leave it out: the root task's applies"
        return Finding(self.key + suffix, f"only a root task can define {what}", fix)

    def new_entry(self, suffix: str, widens: str, lacks: str) -> Finding:
        """Report an entry that the old policy lacks.

        For the `within` question, the message is the old policy's name followed by `lacks`. Otherwise it is `widens`.
        """
        is_within = self.comparison.question == "within"
        return Finding(self.key + suffix, f"{self.comparison.old_name} {lacks}" if is_within else widens)


class Finding(msgspec.Struct, frozen=True):
    """One way in which the new policy goes beyond the old."""

    key: str
    message: str
    fix: str | None = None


class NodeUse(msgspec.Struct, frozen=True):
    """Something in a policy that would mean another thing on a cluster's node than on its driver."""

    #: "state" is what one machine keeps between tasks, and "project" is the current project.
    kind: Literal["state", "project", "path", "variable"]
    key: str
    name: str = ""


#: Compares one field. A plain string is a finding about that field's own key.
Check = Callable[[Pair[Any]], Iterable[str | Finding]]
#: Given a field's value and its key, lists what the value depends on in the machine that enforces it.
Portability = Callable[[Any, str], Iterable[NodeUse]]


class Harmless(str):
    """The reason why no change to a field lets a task do more."""


class Key(msgspec.Struct, frozen=True, eq=False):
    """The behaviour of one field. In place of a function, a sentence says why the field needs none."""

    widens: Check | str
    #: By default `widens` answers this question too, so that whatever is wider is refused.
    within: Check | str | None = None
    #: By default a section or a table of sections is joined by its own keys, and any other value by `joins.by_default`.
    join: Join | None = None
    #: By default only the sections that the field holds are looked at.
    portable: Portability | str | None = None
    root_only: Check | None = None


# The two usual reasons why `within` needs no check.
LAYERED = "The outer policy's value is enforced too, whatever the inner one says."
ROOT_ONLY = "Only a root task can set it, which `root_only` checks for this key or for the one that it goes with."


class PolicySection(Section, frozen=True):
    """A table of a task's policy. A subclass may define three more things.

    `compared_elsewhere` says where its fields without a `Key` are compared. `report_order` names the fields whose
    findings come first. `join_defaults` has the values that omitted keys take when two files are merged.
    """

    @classmethod
    def join(cls, earlier: Data, later: Data, key: str) -> Data:
        """Merge two files' versions of this table. Raises `Conflict` where both cannot hold."""
        by_name = {name: each.join for _, name, each in declared(cls) if each.join}
        defaults = getattr(cls, "join_defaults", {})
        return joins.by_key(by_name, defaults | earlier, defaults | later, key)


@functools.cache
def declared(model: type[PolicySection]) -> list[tuple[str, str, Key]]:
    """Return each field's name, its name in a file and its `Key`, in the order of reporting."""
    types = field_types(model)
    fields = {each.name: each for each in msgspec.structs.fields(model)}
    found = []
    for field in dict.fromkeys((*getattr(model, "report_order", ()), *fields)):
        kind = types[field]
        key = next((each for each in typing.get_args(fields[field].type) if isinstance(each, Key)), None)
        if key is None and hasattr(model, "compared_elsewhere"):
            key = Key(model.compared_elsewhere)
        elif key is None and is_section(kind):
            key = section(kind)
        elif key is None:
            raise TypeError(f"{model.__name__}.{field} must be annotated with its `Key`")
        if key.join is None and is_section(kind):
            key = msgspec.structs.replace(key, join=kind.join)
        elif key.join is None and hasattr(kind, "section"):
            key = msgspec.structs.replace(key, join=joins.each_value(kind.section.join))
        found.append((field, fields[field].encode_name, key))
    return found


def findings(pair: Pair[Any]) -> Iterator[Finding]:
    """Compare two sections, field by field."""
    model: type = type(pair.new)
    for field, name, each in declared(model):
        checks = {"widens": each.widens, "within": each.within or each.widens, "root_only": each.root_only}
        if not callable(check := checks[pair.comparison.question]):
            continue
        key = f"{pair.key}.{name}" if pair.key else name
        for found in check(Pair(pair.comparison, pair.new, pair.old, key, pair.subject, pair.port, field)):
            yield Finding(key, found) if isinstance(found, str) else found


def section(model: type[PolicySection], portable: Portability | None = None) -> Key:
    """Return the `Key` of a field that holds another section. One that is left out counts as empty."""

    def compare(pair: Pair[Any]) -> Iterator[Finding]:
        new, old = pair.values
        return pair.descend(new or model(), old or model())

    return Key(compare, portable=portable, root_only=compare)


def harmless(reason: str) -> Key:
    """Return the `Key` of a field in which no change lets a task do more."""
    return Key(Harmless(reason))


def ceiling(widens: str) -> Key:
    """Return the `Key` of a number that bounds something. None is no bound."""
    return Key(when(rises, widens), LAYERED, joins.least)


def permission(widens: str, lacks: str) -> Key:
    """Return the `Key` of a flag that allows more when it is on."""
    return Key(when(turned_on, widens), when(turned_on, lacks))


def safeguard(widens: str, root_only: Check | None = None) -> Key:
    """Return the `Key` of a flag that allows less when it is on."""
    return Key(when(turned_off, widens), LAYERED, joins.greatest, root_only=root_only)


def exact(widens: str, lacks: str = "", portable: Portability | str | None = None) -> Key:
    """Return the `Key` of a value in which any change is wider. Without `lacks`, one message serves both questions."""
    return Key(when(operator.ne, widens), when(operator.ne, lacks or widens), joins.require_equal, portable)


def grants(widens: str, lacks: str) -> Key:
    """Return the `Key` of a list in which each `{item}` allows something."""
    return Key(added(widens), added(lacks))


def when(test: Callable[[Any, Any], object], message: str) -> Check:
    """Return a check that reports `message` if `test(new, old)` is true of the field's two values."""
    return lambda pair: [pair.message(message)] if test(*pair.values) else []


def added(message: str) -> Check:
    """Return a check that reports `message` for each `{item}` that only the new list has."""
    return lambda pair: [pair.message(message, item=item) for item in _missing(*pair.values)]


def removed(message: str) -> Check:
    """Return a check that reports `message` for each `{item}` that only the old list has."""
    return lambda pair: [pair.message(message, item=item) for item in _missing(*reversed(pair.values))]


def _missing(items: Iterable[str], others: Iterable[str]) -> list[str]:
    return sorted(set(items).difference(others))


def rises(new: float | None, old: float | None) -> bool:
    """Whether a bound has gone up. None is no bound."""
    return (math.inf if new is None else new) > (math.inf if old is None else old)


def turned_on(new: object, old: object) -> bool:
    return bool(new and not old)


def turned_off(new: object, old: object) -> bool:
    return bool(old and not new)


def new_host_command(pair: Pair[Any]) -> Iterator[str]:
    """Report a command that runs on the host if it is new, or if it or its section's `folder` has changed."""
    new, old = pair.values
    if new and (new, pair.new.folder or "/") != (old, pair.old.folder or "/"):
        yield f"`{pair.key}` runs a new command on the host"


def host_setting(what: str) -> Check:
    """Return the `root_only` check of something that runs or is trusted on the host."""

    def check(pair: Pair[Any]) -> Iterator[Finding]:
        new, old = pair.values
        if new and not (pair.comparison.may_repeat and new == old):
            yield pair.defines(what)

    return check


def node_uses(value: Any, key: str) -> Iterator[NodeUse]:
    """Yield the paths, variables and state of the enforcing machine that a section, or a collection of them, uses."""
    if isinstance(value, tuple | list | dict):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from node_uses(entry, key)
    elif isinstance(value, PolicySection):
        model: type = type(value)
        for field, name, each in declared(model):
            if not isinstance(each.portable, str):
                is_shorthand = name == getattr(value, "shorthand", None)
                inner_key = key if is_shorthand else f"{key}.{name}".lstrip(".")
                yield from (each.portable or node_uses)(getattr(value, field), inner_key)


def node_path(path: str | None, key: str) -> list[NodeUse]:
    return [NodeUse("path", key, path)] if path else []


def node_state(value: object, key: str) -> list[NodeUse]:
    return [NodeUse("state", key)] if value else []
