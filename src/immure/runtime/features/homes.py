"""Pass labels between the tasks that share a kept folder, whether they use it at the same time or later.

A kept folder outlasts its task: it is a named HOME, or a project's package cache. A label, such as `private`, says what
kind of data a task has read, and so may have written there.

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
    """A file that stands for a label that the folder has, or for a task that is using it."""

    task: str


class KeptFolders(TaskFeature):
    """A task's kept home and its project's cache. Data can move between the two, so each gets the other's labels."""

    def __init__(self, task: TaskRuntime, cache: str | None = None) -> None:
        """`cache` is the name under which the project's cache is stored, if the task has it."""
        self._task = task
        home = task.policy.files.home
        titles = {home: f"the kept home `{home}`", cache: "the project's package cache"}
        self._folders = [_Folder(task, name, title) for name, title in titles.items() if name]
        #: The labels that came from another task, and that have been passed on from one folder to the other.
        self._relayed: set[Label] = set()

    def open(self) -> None:
        """Enrol a root task, and take the folders' labels. Its descendants share those."""
        task = self._task
        if task.root is not task:
            return
        task.listen("label", self._on_label_request)
        for folder in self._folders:
            folder.enrol()
        for folder in self._folders:
            self._take_labels(folder.labels(), folder.title)
        task.scope.tree.pass_on = self._pass_on

    def _on_label_request(self, caller: Caller, request: Message) -> Message:
        self._take_labels(request["labels"], " or ".join(folder.title for folder in self._folders))
        return {}

    def _take_labels(self, names: Collection[str], source: str) -> None:
        labels = frozenset(label for label in LABELS if label in names)
        self._task.scope.tree.label(labels, source, is_passed_on=True)
        if len(self._folders) > 1 and (new := labels - self._relayed):
            self._relayed |= new  # First, because the tasks that are told will tell this one in turn.
            try:
                self._pass_on(new)
            except BaseException:
                self._relayed -= new
                raise

    def _pass_on(self, labels: frozenset[Label]) -> None:
        for folder in self._folders:
            folder.pass_on(labels)

    def close(self) -> None:
        for folder in self._folders:
            folder.leave()

    def keep_evidence(self) -> None:
        for folder in self._folders:
            folder.keep_evidence()


class _Folder:
    """The stored labels and users of one kept folder."""

    def __init__(self, task: TaskRuntime, name: str, title: str) -> None:
        self._task, self._name, self.title = task, name, title
        self._labels, self._users = f"{_FOLDER}/{name}", f"{_FOLDER}/{name}/users"

    def enrol(self) -> None:
        self._store(self._users, self._task.record.task, durable=False)
        self._start_afresh()

    def labels(self) -> list[str]:
        for label in (labels := store.names(self._labels)):
            store.load(store.path_of(self._labels, label), _Entry)  # Raises if the format is unknown.
        return labels

    def _is_deleted(self) -> bool:
        """Return whether the folder is gone. An empty one can still hold data, in its times and attributes."""
        try:
            os.lstat(os.path.join(state.folder(), "homes", self._name))
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def _start_afresh(self) -> None:
        """Drop the labels of a folder that was deleted, unless the task that gave them may still write to it."""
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
        """Return the other running tasks that use the folder, and remove the entries of those that have died."""
        running = []
        for task in set(store.names(self._users)) - {self._task.record.task}:
            if is_running(task):
                running.append(task)
            else:
                _remove(store.path_of(self._users, task))
        return running

    def pass_on(self, labels: frozenset[Label]) -> None:
        for label in labels:
            self._store(self._labels, label, durable=True)
        for task in self._others():
            try:
                Supervisor(task).label(labels)
            except Unanswered:
                if task in store.names(self._users):
                    raise

    def leave(self) -> None:
        _remove(store.path_of(self._users, self._task.record.task))

    def keep_evidence(self) -> None:
        """Move the folder into the quarantine's evidence folder, so that no later task starts with it."""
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
