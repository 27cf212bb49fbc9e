"""Labels follow data through a kept home: to later tasks that use it, and to those that use it now.

A task enrols before it reads the labels, and stores a label before it lists who is enrolled. So of two tasks, at least
one sees the other.
"""

import contextlib
import os

import msgspec

from immure.api import control
from immure.gate.scope import Tree
from immure.policy.values import LABELS, Label
from immure.record import state, store
from immure.record.tasks import is_running

_FOLDER = "home-labels"


class _Mark(store.Filed):
    """A label that the home bears, or a task that is using it."""

    task: str


class SharedHome:
    def __init__(self, name: str, task: str, tree: Tree) -> None:
        self._name, self._task, self._tree = name, task, tree
        self._labels, self._users = f"{_FOLDER}/{name}", f"{_FOLDER}/{name}/users"

    def join(self) -> None:
        """The task must already be listening for `label`."""
        self._mark(self._users, self._task, durable=False)
        self._start_afresh()
        for label in store.names(self._labels):
            store.load(store.path_of(self._labels, label), _Mark)  # For its check of the format.
        self.hear({"labels": store.names(self._labels)})
        self._tree.pass_on = self._pass_on

    def _is_deleted(self) -> bool:
        """Being empty is not enough: the folder's own times and attributes can hold data."""
        try:
            os.lstat(os.path.join(state.folder(), "homes", self._name))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def _start_afresh(self) -> None:
        """A home that was deleted has no labels, unless the task that gave them may still write to it."""
        labels = store.names(self._labels)
        if labels and not self._others() and self._is_deleted():
            for label in labels:
                _remove(store.path_of(self._labels, label))
            if self._others():  # One has just come, and may have relied on them.
                for label in labels:
                    self._mark(self._labels, label, durable=True)

    def _mark(self, kind: str, name: str, *, durable: bool) -> None:
        store.write(store.path_of(kind, name), msgspec.json.encode(_Mark(id=name, task=self._task)), durable=durable)

    def _others(self) -> list[str]:
        running = []
        for task in set(store.names(self._users)) - {self._task}:
            if is_running(task):
                running.append(task)
            else:
                _remove(store.path_of(self._users, task))
        return running

    def hear(self, message: control.Message) -> control.Message:
        labels = [label for label in LABELS if label in message["labels"]]
        self._tree.label(labels, f"the kept home `{self._name}`", is_passed_on=True)
        return {}

    def _pass_on(self, labels: frozenset[Label]) -> None:
        for label in labels:
            self._mark(self._labels, label, durable=True)
        for task in self._others():
            try:
                control.ask(task, {"op": "label", "labels": sorted(labels)})
            except control.Unanswered:
                if task in store.names(self._users):
                    raise

    def leave(self) -> None:
        """Once its sandboxes have ended."""
        _remove(store.path_of(self._users, self._task))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
