"""`[memory]`: the namespaces that a task may read, and those that it may write. `policy.keys` explains `Key`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from immure.policy import joins, keys
from immure.policy.joins import Data
from immure.policy.keys import Finding, Key, Pair, PolicySection
from immure.policy.sections.tools import read_name
from immure.policy.values import Table


def _compare_access(pair: "Pair[Namespace]") -> Iterator[Finding]:
    """Report read or write access that the old policy lacks. `pair.old` is None if it lacks the whole namespace."""
    if getattr(pair.new, pair.field) and not (pair.old and pair.old.covers(pair.new, pair.field)):
        kind = "shared memory" if pair.new.shared else "memory"
        yield pair.new_entry("", f"it can now {pair.field} the {kind} {pair.subject}", "does not grant this")


class Namespace(PolicySection, frozen=True):
    read: Annotated[bool, Key(_compare_access, join=joins.greatest)] = False
    write: Annotated[bool, Key(_compare_access, join=joins.greatest)] = False
    #: Whether this is the namespace that all agents share under this name. Otherwise each agent has its own.
    shared: Annotated[bool, Key("`read` and `write` compare it.", join=joins.require_equal)] = False

    join_defaults: ClassVar[Data] = {"shared": False}

    def __post_init__(self) -> None:
        if not (self.read or self.write):
            raise ValueError("it grants nothing; set `read = true`, `write = true` or both")

    def covers(self, inner: "Namespace", access: str) -> bool:
        return bool(getattr(self, access)) and self.shared == inner.shared


class Namespaces(Table[Namespace]):
    section = Namespace
    most = 100
    read_name = staticmethod(read_name)


def _compare_namespaces(pair: "Pair[Any]") -> Iterator[Finding]:
    for name, namespace in pair.new.memory.items():
        yield from pair.descend(namespace, pair.old.memory.get(name), f".{name}", name)


MEMORY = Key(_compare_namespaces, portable=keys.node_state)
