"""Pass labels between the tasks that share a kept home, whether they use it at the same time or later.

A kept home is a named HOME that outlasts its task. A label, such as `private`, says what kind of data a task has read,
and so may have written there.

A task enrols as a user before it reads the labels, and stores a label before it lists the users. So of two concurrent
tasks, at least one sees the other.
"""

import contextlib
import os
from collections.abc import Collection

from immure import state
from immure.policy.values import LABELS, Label
from immure.record.tasks import is_running
from immure.runtime.feature import TaskFeature
from immure.runtime.results import Notice
from immure.runtime.supervisor import Caller, Message, Supervisor, Unanswered
from immure.runtime.task import TaskRuntime
from immure.state import store

_FOLDER = "home-labels"


class _Entry(store.Versioned):
    """A file that stands for a label that the home has, or for a task that is using it."""

    task: str


class KeptHome(TaskFeature):
    def __init__(self, task: TaskRuntime, name: str) -> None:
        self._task, self._name = task, name
        self._labels, self._users = f"{_FOLDER}/{name}", f"{_FOLDER}/{name}/users"

    def open(self) -> None:
        """Enrol a root task, and take the home's labels. Its descendants share those."""
        task = self._task
        if task.root is not task:
            return
        task.listen("label", self._on_label_request)
        self._store(self._users, task.record.task, durable=False)
        self._start_afresh()
        for label in store.names(self._labels):
            store.load(store.path_of(self._labels, label), _Entry)  # Raises if the format is unknown.
        self._take_labels(store.names(self._labels))
        task.scope.tree.pass_on = self._pass_on

    def _is_deleted(self) -> bool:
        """Return whether the home is gone. An empty one can still hold data, in its times and attributes."""
        try:
            os.lstat(os.path.join(state.folder(), "homes", self._name))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def _start_afresh(self) -> None:
        """Drop the labels of a home that was deleted, unless the task that gave them may still write to it."""
        labels = store.names(self._labels)
        if labels and not self._others() and self._is_deleted():
            for label in labels:
                _remove(store.path_of(self._labels, label))
            if self._others():  # Another task has just enrolled, and may have relied on the labels.
                for label in labels:
                    self._store(self._labels, label, durable=True)

    def _store(self, kind: str, name: str, *, durable: bool) -> None:
        entry = _Entry(id=name, task=self._task.record.task)
        store.save(store.path_of(kind, name), entry, durable=durable)

    def _others(self) -> list[str]:
        """Return the other running tasks that use the home, and remove the entries of those that have died."""
        running = []
        for task in set(store.names(self._users)) - {self._task.record.task}:
            if is_running(task):
                running.append(task)
            else:
                _remove(store.path_of(self._users, task))
        return running

    def _on_label_request(self, caller: Caller, request: Message) -> Message:
        self._take_labels(request["labels"])
        return {}

    def _take_labels(self, names: Collection[str]) -> None:
        labels = [label for label in LABELS if label in names]
        self._task.scope.tree.label(labels, f"the kept home `{self._name}`", is_passed_on=True)

    def _pass_on(self, labels: frozenset[Label]) -> None:
        for label in labels:
            self._store(self._labels, label, durable=True)
        for task in self._others():
            try:
                Supervisor(task).label(labels)
            except Unanswered:
                if task in store.names(self._users):
                    raise

    def close(self) -> None:
        _remove(store.path_of(self._users, self._task.record.task))

    def keep_evidence(self) -> None:
        """Move the home into the quarantine's evidence folder, so that no later task starts with it."""
        from immure.runtime import quarantine

        task, place = self._task, f"{quarantine.FOLDER}/home-{self._name}"
        try:
            if os.path.isdir(os.path.join(state.folder(), "homes", self._name)):
                task.note("evidence", place, **quarantine.take_home(self._name, f"{task.record.folder}/{place}"))
        except OSError as error:
            task.notify(Notice("evidence", place, f"is incomplete: {error.strerror}"))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
