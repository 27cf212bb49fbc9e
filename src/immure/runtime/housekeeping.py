"""Clear up after tasks that crashed, and remove old ones."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from immure import state
from immure.errors import ImmureError
from immure.record import reader
from immure.record.tasks import is_running, log_path, task_ids
from immure.record.writer import Record
from immure.state import store
from immure.version import __version__

#: The resource of `task.start` in the record that `immure prune` writes. Such a record is never pruned.
PRUNING = "immure prune"

_RECOVERY_INTERVAL = 10.0
_last_recovery: tuple[str, float] = ("", 0.0)


def recover(*, at_once: bool = False) -> Iterator[str]:
    """Remove what crashed tasks left in the state folder, and give their ids. Their records stay as they are."""
    global _last_recovery
    last_folder, last_time = _last_recovery
    if not at_once and last_folder == state.folder() and time.monotonic() < last_time + _RECOVERY_INTERVAL:
        return
    _last_recovery = state.folder(), time.monotonic()
    folder = os.path.join(state.folder(), state.RUNNING)
    crashed = [task for task in _names_in(folder) if not is_running(task)]
    if crashed:
        from immure.runtime.approvals import pending

        pending.waiting([])
        notes = os.path.join(state.folder(), state.PRIVATE)
        for name in _names_in(notes):
            if name.partition("-")[0] in crashed:
                _remove_private(os.path.join(notes, name))
    for task in crashed:
        with contextlib.suppress(OSError):  # Another starting task has already cleared up after this one.
            os.unlink(os.path.join(folder, task))
            remove_checkpoints(task)
            _remove_own(state.LAYERS, task)
            _remove_own(state.SHADOWS, task)
            close_journals(task)
            yield task
    if os.path.isdir(os.path.join(state.folder(), state.ORIGINALS)) and sys.platform == "linux":
        from immure.workspace.journal import retention

        retention.prune()


def _names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def has_crashed(task: str) -> bool:
    """Return whether a task has crashed, and nothing has cleared up after it yet."""
    return os.path.lexists(os.path.join(state.folder(), state.RUNNING, task)) and not is_running(task)


def close_journals(task: str) -> None:
    """Remove the mount points that a crashed task left in its project, and start the retention period of its undo data.

    Changes that are locked are skipped, so call this before taking their lock.
    """
    if not has_changes(task):
        return
    from immure.workspace.git import provenance
    from immure.workspace.held import Held
    from immure.workspace.journal import closing, reader, retention

    for held in Held.of(task):
        with contextlib.suppress(ImmureError), held.locked():
            provenance.end(held.name, (journal := reader.JournalReader(held)).histories)
            if held.has_journal:
                closing.remove_mount_points(journal)
                retention.enter(held)
            elif not held.has_uppers:
                held.remove()


def has_changes(task: str) -> bool:
    """Return whether a task may have changes to show, apply or undo."""
    return os.path.isdir(os.path.join(state.folder(), state.HELD, task))


@contextlib.contextmanager
def private_folder(task: str, sandbox: int) -> Iterator[str]:
    """Provide a temporary folder for a sandbox without mounts. Its path is short, since socket paths must be."""
    import tempfile

    folder = os.path.join(os.path.realpath(tempfile.gettempdir()), f"immure-{os.urandom(5).hex()}")
    note = os.path.join(state.ensure(state.PRIVATE), f"{task}-{sandbox}")
    os.symlink(folder, note)  # First, so that whatever a crash leaves can be found.
    try:
        os.mkdir(folder, 0o700)
    except OSError:
        os.unlink(note)
        raise
    try:
        yield folder
    finally:
        _remove_private(note)


def _remove_private(note: str) -> None:
    with contextlib.suppress(ImmureError, OSError):
        with contextlib.suppress(FileNotFoundError):
            if os.lstat(folder := os.readlink(note)).st_uid == os.geteuid():
                remove_tree(folder)
        os.unlink(note)


def remove_checkpoints(task: str) -> None:
    folder = os.path.join(state.folder(), state.HELD, task)
    with contextlib.suppress(ImmureError, OSError):
        remove_tree(f"{folder}/checkpoints")
        os.rmdir(folder)


def _remove_own(kind: str, task: str) -> None:
    """Remove what a task's sandboxes have in one folder of the state."""
    folder = os.path.join(state.folder(), kind)
    with contextlib.suppress(ImmureError, OSError):
        for name in os.listdir(folder):
            if name.partition(".")[0] == task:
                remove_tree(f"{folder}/{name}")


class Old(NamedTuple):
    task: str
    #: Why the task is kept despite its age, or None if it can be removed.
    kept_for: str | None


def old_tasks(seconds: float, *, with_evidence: bool) -> Iterator[Old]:
    """Yield the ended tasks that have written nothing for this many seconds."""
    for task in task_ids():
        folder = os.path.dirname(log := log_path(task))
        try:
            is_old = time.time() - os.path.getmtime(log if os.path.exists(log) else folder) >= seconds
            first = _first_entry(task)
            if not is_old or is_running(task) or (first.get("resource") == PRUNING and "policy" not in first):
                continue
        except FileNotFoundError:
            continue
        if not first and time.time() - os.path.getmtime(folder) < 2:  # It may be just starting.
            continue
        if os.path.isdir(f"{folder}/evidence"):
            yield Old(task, None if with_evidence else "it holds evidence, which `--evidence` removes too")
        else:
            yield Old(task, "it holds changes; apply or discard them first" if _holds_changes(task) else None)


def _holds_changes(task: str) -> bool:
    if not has_changes(task):
        return False
    from immure.workspace import held
    from immure.workspace.review import review
    from immure.workspace.review.repositories import MOVED_ON

    try:
        return any(
            review.is_interrupted(each) or any(change.left_out != MOVED_ON for change in review.Review(each).held)
            for each in held.Held.of(task)
        )
    except ImmureError:
        return True


def _first_entry(task: str) -> reader.Entry:
    try:
        return next(reader.entries(task), {})
    except ImmureError:
        return {}


def prune(tasks: list[str]) -> str:
    """Remove tasks, after naming each with its record's state and root in a new record. Returns that record's id."""
    from immure.record import keys, verify

    trusted = [key for path in keys.public_files() for key in keys.read_public(path)]
    record = Record("immure")
    try:
        record.begin(PRUNING, immure=__version__)
        for task in tasks:
            folder = os.path.dirname(log_path(task))
            try:
                found = verify.verify(folder, trusted)
                facts = {"state": found.state, "entries": found.entries, "root": found.root}
            except ImmureError:
                facts = {"state": "unreadable"}
            record.append("task.prune", task, **facts)
        record.checkpoint()
        for task in tasks:
            remove_tree(os.path.join(state.folder(), state.HELD, task))
            remove_tree(os.path.dirname(log_path(task)))
        _forget_leases(set(tasks))
    finally:
        record.seal(ended="closed")
    return record.task


def _forget_leases(tasks: set[str]) -> None:
    from immure.credentials import inventory

    for item in inventory.items([]):
        if item.task in tasks and item.state != "owed":
            with contextlib.suppress(FileNotFoundError):
                os.unlink(store.path_of(inventory.FOLDER, item.id))


def remove_tree(path: str) -> None:
    """Remove a tree that may be a workload's: of any depth, with any modes, and with links, which are not followed."""
    try:
        if os.path.islink(path):
            os.unlink(path)
        elif sys.platform == "linux":
            from immure.workspace import subordinate_ids

            subordinate_ids.remove(path)
        else:  # Sandboxes run only on Linux, so no workload made this tree.
            import shutil

            shutil.rmtree(path)
    except FileNotFoundError:
        return
    except OSError as error:
        raise ImmureError(f"cannot remove {path}: {error.strerror}") from None
