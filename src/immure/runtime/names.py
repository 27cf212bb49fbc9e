"""Give a name to one running task at a time. `record/tasks.py` looks names up.

In the folder of names, NAME.json says which task was the latest to have the name, NAME.lock is held while a task of
that name starts, and NAME.txt has what its supervisor said after the start. A name is taken for exactly as long as its
task's record is locked, so a crash frees it.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TextIO

from immure import state
from immure.errors import ImmureError
from immure.record import tasks
from immure.record.writer import is_task_id, new_task_id
from immure.state import locks, store
from immure.text import clipped

#: This leaves room for a suffix in the name of an idle sandbox's saved state.
MAX_LENGTH = 48
#: The first three characters of ids stay the same for 38 hours, so nobody means a task by as few as that.
_SHORTEST_PREFIX = 4


def check(name: str) -> None:
    """Raise unless a new sandbox may have this name."""
    if not tasks.is_plain(name) or len(name) > MAX_LENGTH:
        raise ImmureError(
            f"`{clipped(name, 80)}` cannot be a sandbox's name",
            fix=f"use up to {MAX_LENGTH} of the letters a to z, digits, `.`, `_` and `-`, with a letter or digit first",
        )
    if name == "last":
        raise ImmureError("`last` always means the latest task", fix="choose another name")
    if len(name) < _SHORTEST_PREFIX or tasks.read_name(name):
        return
    if is_task_id(name) or any(task.startswith(name) for task in (new_task_id(), *tasks.task_ids())):
        raise ImmureError(f"`{name}` could be mistaken for a task's id", fix=f"choose another name, such as box-{name}")


@contextlib.contextmanager
def reserving(name: str, on_wait: Callable[[], None]) -> Iterator[None]:
    """Keep other starts of this name waiting during the block. Raises if a running task has the name."""
    with _locked(name, on_wait):
        if (task := tasks.read_name(name).get("task")) and tasks.is_running(task):
            raise ImmureError(
                f"a sandbox named {name} is running already, as task {task}",
                fix=f"use it with `immure exec {name}`, end it with `immure stop {name}`, or choose another name",
            )
        yield


@contextlib.contextmanager
def _locked(name: str, on_wait: Callable[[], None] | None) -> Iterator[None]:
    """Hold a name's lock. Without `on_wait`, raises BlockingIOError if somebody else has it."""
    state.ensure(tasks.NAMES)
    path = tasks.name_path(name, "lock")
    while True:
        with locks.holding(path, create=True, wait=on_wait is not None, on_wait=on_wait) as descriptor:
            if not os.fstat(descriptor).st_nlink:  # Its previous holder has removed it.
                continue
            try:
                yield
            finally:
                _remove(path)
            return


def assign(name: str, task: str, *, saved: str | None = None) -> None:
    """Make a name stand for a task. The caller has reserved the name, or is the running task that has it."""
    content = {"format": tasks.NAMES_FORMAT, "task": task} | ({"saved": saved} if saved else {})
    store.save(tasks.name_path(name), content, durable=True)


def new_messages(name: str) -> TextIO:
    """Open an empty file for the messages of the supervisor that has reserved a name. It is locked until closed."""
    path = tasks.name_path(name, "txt")
    _remove(path)  # An `immure stop` may still be reading the previous one.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except OSError as error:
        raise ImmureError(f"cannot write {path}: {error.strerror}", fix="make room, or set IMMURE_HOME") from None
    locks.take(descriptor)
    return open(descriptor, "w", buffering=1, encoding="utf-8", errors="backslashreplace")


def forget(name: str) -> None:
    """Remove what is stored for a name, if its latest task has been pruned."""
    with contextlib.suppress(ImmureError, OSError):
        if tasks.is_plain(name):
            with _locked(name, None):
                if not tasks.read_name(name):
                    _remove(tasks.name_path(name))
                    _remove(tasks.name_path(name, "txt"))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
