"""A review workspace's part in one sandbox, and the gate that its changes pass once the task has ended."""

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.errors import ImmureError
from immure.gate import Gate, Layer
from immure.gate.scope import Dropped
from immure.policy import Policy
from immure.policy.values import LABELS
from immure.record import reader, store
from immure.workspace import gitlinks, review, trees
from immure.workspace.held import Held
from immure.workspace.layout import Layout

if TYPE_CHECKING:
    from immure.gate.questions import Approver


class Holding:
    """It lasts through the rollbacks of its sandbox, and keeps the changes locked until `release`."""

    def __init__(self, task: Lifetime, number: int, layout: Layout, began: int, like: Held | None) -> None:
        """A fork's changes are `like` those of its original, and are compared with the real folder as those are."""
        self._task, self.held = task, Held(task.record.task, number)
        self._lock = contextlib.ExitStack()
        self._index: int | None = None
        notes = layout.notes(began)
        if like:
            original = like.read()
            notes.began, notes.seen, notes.staged = original.began, original.seen, original.staged
        self.roots = notes.roots
        self.held.create(notes)
        try:
            self._lock.enter_context(self.held.locked())
            self._index = self._open_index(notes.index)
            if task.scope.has_rules or task.policy.agent != Policy().agent:
                self._keep_rules()
        except BaseException:
            self.release()
            raise

    def _open_index(self, path: str | None) -> int | None:
        """Git replaces an index and never rewrites one, so this stays as it is now, at no cost."""
        with contextlib.suppress(OSError):
            return self._lock.enter_context(trees.file_beneath(*os.path.split(path))) if path else None
        return None

    def note_index(self) -> None:
        """Before the changes are looked at. It costs something only once, and only if the index has changed inside."""
        if self._index is None or not (notes := self.held.read()).index or notes.staged:
            return
        within = (os.path.relpath(notes.index, root) for root in self.roots)
        if any(
            os.path.lexists(f"{self.held.upper(n)}/{path}")
            for n, path in enumerate(within)
            if not path.startswith("../")
        ):
            notes.staged = gitlinks.staged(self._index)
            self.held.write(notes, durable=False)

    def _keep_rules(self) -> None:
        """With copies of their files, which may have changed or gone by the time of an apply."""
        notes = self.held.read()
        notes.policies = []
        for depth, policy in enumerate(reversed(self._task.scope.policies)):
            kept: dict[str, Any] = {"agent": policy.agent, "rules": []}
            for number, file in enumerate(policy.rules):
                kept["rules"].append(path := f"rules/{depth}-{number}/{os.path.basename(file)}")
                store.write(f"{self.held.folder}/{path}", file.text.encode(), durable=False)
            notes.policies.append(kept | ({"tools": policy.to_dict().get("tools", {})} if policy.rules else {}))
        self.held.write(notes, durable=False)

    def release(self) -> None:
        """Once its sandbox has ended for good."""
        with self._lock:
            try:
                if self._task.scope.has_rules:  # It may have been narrowed since.
                    self._keep_rules()
                self.note_index()
                review.settle(self.held, is_quarantined=self._task.stopped == "quarantined")
            except (ImmureError, OSError) as error:
                problem = getattr(error, "message", None) or str(error)
                self._task.notify(Notice("held", "the held changes", f"could not be checked: {problem}"))


@contextlib.contextmanager
def later_gate(held: Held, approver: "Approver | None", *, logs: bool) -> Iterator[Gate]:
    """That of a new task, with the rules and labels of the one that has ended. Its record names that one."""
    notes = held.read()
    if not notes.is_quarantined and _was_quarantined(held.task):  # After this sandbox of its had ended.
        notes.is_quarantined = True
        held.write(notes)
    policies = [Policy.from_dict(each, base=held.folder) for each in notes.policies] or [Policy()]
    root = msgspec.structs.replace(policies[0], purpose=f"{PURPOSE}{held.task}")
    with contextlib.closing(Lifetime(root, approver=approver, logs=logs)) as task:
        for policy in policies[1:]:
            task.scope.narrow(Layer(policy), Dropped())
        if task.scope.has_rules:
            borne = _labels_of(held.task)
            task.scope.tree.label([label for label in LABELS if label in borne], f"task {held.task}")
        yield task.gate


#: How the purpose of such a task begins.
PURPOSE = "review the changes of task "


def _was_quarantined(task: str) -> bool:
    with contextlib.suppress(ImmureError):  # A crash can cut a record short, and the changes are still wanted.
        return any(
            each["operation"] == "task.stop" and each.get("outcome") == "quarantined" for each in reader.entries(task)
        )
    return False


def _labels_of(task: str) -> set[str]:
    entries = reader.entries(task)
    borne = set(next(entries, {}).get("labels", ()))
    return borne | {entry["resource"] for entry in entries if entry["operation"] == "label.add"}
