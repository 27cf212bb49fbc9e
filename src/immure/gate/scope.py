"""Where a task stands: every policy that its requests must pass, and what it shares with the rest of its tree."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from immure.policy import Policy
from immure.policy.hosts import HostPattern
from immure.policy.values import Label

if TYPE_CHECKING:
    from immure.gate.desk import Desk
    from immure.gate.rules import Rules


class Layer:
    """One policy: a task's own, an earlier one that it narrowed, an ancestor's or a ceiling."""

    def __init__(self, policy: Policy, *, is_ceiling: bool = False) -> None:
        self.policy, self.is_ceiling = policy, is_ceiling
        #: What has been used of its budgets. Each kind of effect keeps its own entries, under the tree's lock.
        self.spent: dict[object, Any] = {}
        folders = {check.beneath for tool in policy.tools.values() for check in tool.args.values() if check.beneath}
        #: Where each `beneath` leads. It is settled now, because a command could later put a link in its place.
        self.folders: dict[str, str] = {folder: os.path.realpath(folder) for folder in folders}
        self.rules: Rules | None = None
        if policy.rules:
            from immure.gate import rules

            self.rules = rules.Rules(policy)

    def describe(self, entry: str) -> str:
        """Where in which policy, for a message."""
        return f"{entry} of {self.policy.source}" if self.is_ceiling else entry


class Dropped(NamedTuple):
    tools: frozenset[str] = frozenset()
    hosts: frozenset[HostPattern] = frozenset()
    secrets: frozenset[str] = frozenset()

    def joined(self, other: "Dropped") -> "Dropped":
        return Dropped(self.tools | other.tools, self.hosts | other.hosts, self.secrets | other.secrets)


class Tree:
    """What a root task and all its descendants share."""

    def __init__(self, purpose: str) -> None:
        self.purpose = purpose
        #: Held for each decision, so that labels, grants and budgets do not change in the middle of one.
        self.lock = threading.RLock()
        self.labels: frozenset[Label] = frozenset()
        #: Gives the place where questions wait, or None if nobody could answer one.
        self.desk: Callable[[], Desk | None] = lambda: None
        #: What each kind of effect keeps for the whole tree.
        self.shared: dict[str, Any] = {}
        #: Told of new labels, to pass them on to other trees. If it raises, the data must not be handed over.
        self.pass_on: Callable[[frozenset[Label]], None] = lambda labels: None
        self._settled: frozenset[Label] = frozenset()
        self._watchers: dict[Callable[[str], None], None] = {}

    def watch(self, watcher: Callable[[str], None]) -> None:
        """It is called with the cause whenever labels or grants change, before the change is relied on."""
        with self.lock:
            self._watchers[watcher] = None

    def unwatch(self, watcher: Callable[[str], None]) -> None:
        with self.lock:
            self._watchers.pop(watcher, None)

    def label(self, labels: Iterable[Label], source: str, *, is_passed_on: bool = False) -> None:
        """Call before handing over what bears them. `is_passed_on` says that they come from another tree."""
        if self._settled.issuperset(labels := frozenset(labels)):
            return
        with self.changing(source):
            self.labels |= labels
        if not is_passed_on:
            self.pass_on(labels)  # Not under the lock: the other tree may be doing the same.
            with self.lock:
                self._settled |= labels

    @contextlib.contextmanager
    def changing(self, cause: str) -> Iterator[None]:
        with self.lock:
            yield
            for watcher in list(self._watchers):
                watcher(cause)


class Scope:
    """One task's place in its tree."""

    def __init__(self, policy: Policy, *, parent: "Scope | None" = None, ceilings: Iterable[Policy] = ()) -> None:
        """`ceilings` are a server key's and the site's, in that order."""
        self.tree: Tree = parent.tree if parent else Tree(policy.purpose)
        self._parent = parent
        self._own = (Layer(policy), *(Layer(each, is_ceiling=True) for each in ceilings))
        self._dropped = Dropped()

    def beside(self, policy: Policy) -> "Scope":
        """For a server, which has grants of its own. It shares this one's labels, rules and ceiling."""
        scope = Scope(policy)
        scope.tree, scope._own = self.tree, (*scope._own, *(layer for layer in self.layers if layer.is_ceiling))
        scope._own[0].rules = self._own[0].rules
        return scope

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The newest of its own first, and the ceilings last."""
        return self._own + self._parent.layers if self._parent else self._own

    @property
    def policy(self) -> Policy:
        return self._own[0].policy

    @property
    def policies(self) -> list[Policy]:
        """From its own to the root task's first."""
        return [layer.policy for layer in self.layers if not layer.is_ceiling]

    @property
    def ceilings(self) -> list[Policy]:
        return [layer.policy for layer in self.layers if layer.is_ceiling]

    @property
    def dropped(self) -> Dropped:
        return self._dropped.joined(self._parent.dropped) if self._parent else self._dropped

    @property
    def standing(self) -> object:
        """It changes whenever this task or an ancestor is narrowed."""
        return self.layers, self.dropped

    @property
    def has_rules(self) -> bool:
        return any(layer.rules for layer in self.layers)

    def narrow(self, layer: Layer | None, dropped: Dropped) -> None:
        with self.tree.changing("narrowing"):
            self._own = (layer, *self._own) if layer else self._own
            self._dropped = self._dropped.joined(dropped)
