"""Have a sandbox, its forks and the sandboxes from its snapshots draw on one set of budgets.

They are separate tasks, which share their counters and the lock that guards those. Once a family has spent anything,
that is in server-families/NAME.json too, so neither a member's end nor a restart refunds it.
"""

import contextlib
import os
import threading

from immure.errors import ImmureError
from immure.gate import Layer, Scope
from immure.runtime.feature import TaskFeature
from immure.runtime.saved import spending
from immure.runtime.task import TaskRuntime
from immure.services.hosting.hosted import SandboxOptions
from immure.state import store

FOLDER = "server-families"


class _File(store.Versioned, kw_only=True):
    used: list[spending.LayerUse]


class _Family:
    def __init__(self, name: str, first: Scope) -> None:
        self._name, self._lock = name, first.tree.lock
        #: The scopes whose counters are shared. There are several only if a policy changed between two starts.
        self._scopes = [first]
        self._stored: list[spending.LayerUse] = []
        self._storing = threading.Lock()
        self.members: set[TaskRuntime] = set()

    def used(self) -> list[spending.LayerUse]:
        with self._lock:
            used = [use for scope in self._scopes for use in spending.of(scope)]
        return [each for each in used if each.hosts or each.previews or each.recent]

    def share_with(self, scope: Scope) -> None:
        """Give the counters to a task in which nothing has run yet."""
        with self._lock:
            _charge_afresh(scope, self.used())
            scope.tree.lock = self._lock
            shared = [layer for each in self._scopes for layer in spending.charged_layers(each)]
            has_new_policy = False
            for layer in spending.charged_layers(scope):
                if same := next((each for each in shared if _budgets_of(each) == _budgets_of(layer)), None):
                    shared.remove(same)
                    layer.spent = same.spent
                else:
                    has_new_policy = True
            if has_new_policy:
                self._scopes.append(scope)

    @property
    def is_stored(self) -> bool:
        return self.used() == self._stored

    def store(self) -> None:
        """Bring the family's file up to date. On a full disk, the family stays in memory and this is tried again."""
        with self._storing, contextlib.suppress(ImmureError):
            if (used := self.used()) != self._stored:
                store.save(store.path_of(FOLDER, self._name), _File(id=self._name, used=used), durable=True)
                self._stored = used


def _budgets_of(layer: Layer) -> object:
    return layer.is_ceiling, layer.policy.network, layer.policy.tools, layer.policy.previews


def _charge_afresh(scope: Scope, used: list[spending.LayerUse]) -> None:
    for layer in scope.layers:
        layer.spent = {}
    spending.restore(scope, used)


class _Membership(TaskFeature):
    """Stores the family's spending when a task ends."""

    family: _Family

    def __init__(self, task: TaskRuntime) -> None:
        self._task = task

    def close(self) -> None:
        self.family.store()
        self.family.members.discard(self._task)


class Families:
    """The families that have a running task. Every method may block, and is thread-safe."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._lock = threading.Lock()
        #: The families that this server has known to be needed. Others' files may be another server's.
        self._known: set[str] = set()

    def found(self, task: TaskRuntime, name: str) -> None:
        """Start a family with what a running task has spent."""
        with self._lock:
            self._enrol(task, name, _Family(name, task.scope))

    def join(self, task: TaskRuntime, options: SandboxOptions) -> None:
        """Add a task in which nothing has run yet to its sandbox's family, if that has one."""
        if not (name := options.family):
            return
        with self._lock:
            if (family := self._families.get(name)) is None:
                # After a SIGKILL, either the sandbox's own figures or the family's may be the later ones.
                stored = store.load(store.path_of(FOLDER, name), _File)
                _charge_afresh(task.scope, [*spending.of(task.scope), *(stored.used if stored else ())])
            self._enrol(task, name, family or _Family(name, task.scope))
        if family:
            family.share_with(task.scope)

    def _enrol(self, task: TaskRuntime, name: str, family: _Family) -> None:
        self._families[name] = task.feature(_Membership).family = family
        family.members.add(task)
        self._known.add(name)

    def maintain(self, needed: set[str]) -> None:
        """Store what has been spent, and remove each family that has no running task and is no longer `needed`."""
        for name, family in self._families.copy().items():
            family.store()
            with self._lock:
                if not family.members and family.is_stored:
                    del self._families[name]
        with self._lock:
            unneeded = self._known - needed - self._families.keys()
            self._known = (self._known | needed) - unneeded
        for name in unneeded:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(store.path_of(FOLDER, name))
