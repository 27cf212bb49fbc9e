"""Clear up after tasks that crashed, and remove old ones."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from immure import __version__
from immure.errors import ImmureError
from immure.record import reader, state, store
from immure.record.tasks import is_running, log_path, task_ids
from immure.record.writer import Record

#: What `task.start` has as its resource in the record of a pruning. Such a record is never pruned.
PRUNING = "immure prune"

_LOOK_AGAIN = 10.0
_last_look: tuple[str, float] = ("", 0.0)


def recover(*, at_once: bool = False) -> Iterator[str]:
    """Remove what crashed tasks left in the state folder, and give their ids. Their records stay as they are."""
    global _last_look
    if not at_once and _last_look[0] == state.folder() and time.monotonic() < _last_look[1] + _LOOK_AGAIN:
        return
    _last_look = state.folder(), time.monotonic()
    folder = os.path.join(state.folder(), state.RUNNING)
    crashed = [task for task in os.listdir(folder) if not is_running(task)] if os.path.isdir(folder) else []
    if crashed:
        from immure.api import board

        board.waiting([])
        notes = os.path.join(state.folder(), state.PRIVATE)
        for name in os.listdir(notes) if os.path.isdir(notes) else ():
            if name.partition("-")[0] in crashed:
                _remove_private(os.path.join(notes, name))
    for task in crashed:
        with contextlib.suppress(OSError):  # Another start has seen to it.
            os.unlink(os.path.join(folder, task))
            remove_checkpoints(task)
            _remove_layers(task)
            yield task


@contextlib.contextmanager
def private_folder(task: str, sandbox: int) -> Iterator[str]:
    """For a sandbox that has no file system of its own. Its path is short, since a socket's must be."""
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


def _remove_layers(task: str) -> None:
    folder = os.path.join(state.folder(), state.LAYERS)
    with contextlib.suppress(ImmureError, OSError):
        for name in os.listdir(folder):
            if name.partition(".")[0] == task:
                remove_tree(f"{folder}/{name}")


class Old(NamedTuple):
    task: str
    #: Why it stays all the same, if it does.
    kept_for: str | None


def old_tasks(seconds: float, *, with_evidence: bool) -> Iterator[Old]:
    """Those that have written nothing for so long."""
    for task in task_ids():
        folder = os.path.dirname(log := log_path(task))
        try:
            is_old = time.time() - os.path.getmtime(log if os.path.exists(log) else folder) >= seconds
            first = _first(task)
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
    if not os.path.isdir(os.path.join(state.folder(), state.HELD, task)):
        return False
    from immure.workspace import held, review

    try:
        return any(review.is_interrupted(each) or review.Review(each).changes() for each in held.Held.of(task))
    except ImmureError:
        return True


def _first(task: str) -> reader.Entry:
    try:
        return next(reader.entries(task), {})
    except ImmureError:
        return {}


def prune(tasks: list[str]) -> str:
    """Each is named, with the state and root of its record, before it goes. Returns the id of the record of that."""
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
    """It may be a workload's: of any depth, with any modes, and with links, none of which is followed."""
    try:
        if os.path.islink(path):
            os.unlink(path)
        elif sys.platform == "linux":
            from immure.workspace import steward

            steward.remove(path)
        else:  # There are no workloads.
            import shutil

            shutil.rmtree(path)
    except FileNotFoundError:
        return
    except OSError as error:
        raise ImmureError(f"cannot remove {path}: {error.strerror}") from None
