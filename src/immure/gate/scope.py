"""A task's scope: every policy that its requests must pass, and what it shares with the rest of its tree.

A *tree* is a root task and its descendants. A *ceiling* is a policy, set by the site's administrator or for a server's
API key, that limits every task under it.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from immure.policy import Policy
from immure.policy.hosts import HostPattern
from immure.policy.values import Label
from immure.steps import Activity

if TYPE_CHECKING:
    from immure.gate.approvals.queue import ApprovalQueue
    from immure.gate.rules import CedarRules


class Layer:
    """One policy that a request must pass: the task's current one, an earlier one, an ancestor's or a ceiling."""

    def __init__(self, policy: Policy, *, is_ceiling: bool = False) -> None:
        self.policy, self.is_ceiling = policy, is_ceiling
        #: What has been used of its budgets. Each kind of effect keeps its own entries, under the tree's lock.
        self.spent: dict[object, Any] = {}
        folders = {check.beneath for tool in policy.tools.values() for check in tool.args.values() if check.beneath}
        #: The real path of each `beneath` folder, resolved now because a command could later replace it with a link.
        self.folders: dict[str, str] = {folder: os.path.realpath(folder) for folder in folders}
        self.rules: CedarRules | None = None
        if policy.rules:
            from immure.gate import rules

            self.rules = rules.CedarRules(policy)

    def describe(self, entry: str) -> str:
        """Name an entry of this policy for a message, with its file if it is a ceiling."""
        return f"{entry} of {self.policy.source}" if self.is_ceiling else entry


class Dropped(NamedTuple):
    """The grants that a task has given up by name."""

    tools: frozenset[str] = frozenset()
    hosts: frozenset[HostPattern] = frozenset()
    secrets: frozenset[str] = frozenset()

    def joined(self, other: "Dropped") -> "Dropped":
        return Dropped(self.tools | other.tools, self.hosts | other.hosts, self.secrets | other.secrets)


class Purpose(NamedTuple):
    """What the user asked of a root task. Nothing that a child or a later policy says adds to it."""

    text: str
    #: The values that the user named. None means that every word of `text` is one.
    trusted: tuple[object, ...] | None = None
    #: The `trusted` list of each ceiling that has one. A value counts only if it is in all of them.
    bounds: tuple[tuple[object, ...], ...] = ()

    @classmethod
    def of(cls, policy: Policy, ceilings: Iterable[Policy] = ()) -> "Purpose":
        return cls(policy.purpose, policy.trusted, tuple(each.trusted for each in ceilings if each.trusted is not None))


class TaskTree:
    """What a root task and all its descendants share."""

    def __init__(self, purpose: Purpose) -> None:
        self.purpose = purpose
        #: Held for each decision, so that labels, grants and budgets do not change in the middle of one.
        self.lock = threading.RLock()
        self.labels: frozenset[Label] = frozenset()
        #: Returns the approval queue, or None if nobody could answer one.
        self.approval_queue: Callable[[], ApprovalQueue | None] = lambda: None
        #: State that other modules keep for the whole tree, each under its own name.
        self.shared: dict[str, Any] = {}
        #: Called with new labels, to pass them on to other trees. If it raises, the labelled data must not be released.
        self.pass_on: Callable[[frozenset[Label]], None] = lambda labels: None
        #: The clients, commands, questions and published connections that keep a named sandbox from being idle.
        self.activity = Activity()
        self._settled: frozenset[Label] = frozenset()
        self._watchers: dict[Callable[[str], None], None] = {}

    def watch(self, watcher: Callable[[str], None]) -> None:
        """Have `watcher` called with the cause whenever labels or grants change, before the change is relied on."""
        with self.lock:
            self._watchers[watcher] = None

    def unwatch(self, watcher: Callable[[str], None]) -> None:
        with self.lock:
            self._watchers.pop(watcher, None)

    def label(self, labels: Iterable[Label], source: str, *, is_passed_on: bool = False) -> None:
        """Add labels, before the task is given the labelled data. `is_passed_on` means they came from another tree."""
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
    """The policies that apply to one task, the grants that it has dropped, and the tree that it belongs to."""

    def __init__(self, policy: Policy, *, parent: "Scope | None" = None, ceilings: Iterable[Policy] = ()) -> None:
        """`ceilings` are a server key's and the site's, in that order."""
        self._parent = parent
        self._own = (Layer(policy), *(Layer(each, is_ceiling=True) for each in ceilings))
        self.tree: TaskTree = parent.tree if parent else TaskTree(Purpose.of(policy, self.ceilings))
        self._dropped = Dropped()

    def beside(self, policy: Policy) -> "Scope":
        """Return the scope of an MCP server, which has its own grants and this scope's labels, rules and ceilings."""
        scope = Scope(policy)
        scope.tree, scope._own = self.tree, (*scope._own, *(layer for layer in self.layers if layer.is_ceiling))
        scope._own[0].rules = self._own[0].rules
        return scope

    @property
    def layers(self) -> tuple[Layer, ...]:
        """Every policy that a request must pass: the task's newest first, and the ceilings last."""
        return self._own + self._parent.layers if self._parent else self._own

    @property
    def policy(self) -> Policy:
        return self._own[0].policy

    @property
    def policies(self) -> list[Policy]:
        """The policies of the layers that are not ceilings, from this task's newest to the root task's first."""
        return [layer.policy for layer in self.layers if not layer.is_ceiling]

    @property
    def ceilings(self) -> list[Policy]:
        return [layer.policy for layer in self.layers if layer.is_ceiling]

    @property
    def dropped(self) -> Dropped:
        return self._dropped.joined(self._parent.dropped) if self._parent else self._dropped

    @property
    def revision(self) -> object:
        """A value that changes whenever this task or an ancestor is narrowed."""
        return self.layers, self.dropped

    @property
    def has_rules(self) -> bool:
        return any(layer.rules for layer in self.layers)

    def narrow(self, layer: Layer | None, dropped: Dropped) -> None:
        with self.tree.changing("narrowing"):
            self._own = (layer, *self._own) if layer else self._own
            self._dropped = self._dropped.joined(dropped)
