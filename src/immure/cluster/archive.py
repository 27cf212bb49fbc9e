"""Read a node's records for the driver, while they may still be growing."""

import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

from immure.api.holding import PURPOSE
from immure.errors import ImmureError
from immure.record import checkpoints, reader, tasks
from immure.record.writer import is_task_id


class Snapshot(NamedTuple):
    """A checkpoint, and a length of the log that goes with it."""

    checkpoint: bytes | None
    length: int
    is_sealing: bool
    is_running: bool


def snapshot(task: str) -> Snapshot:
    log = _log_of(task)
    folder, is_running = os.path.dirname(log), tasks.is_running(task)
    while True:
        checkpoint, length = _checkpoint_in(folder), os.path.getsize(log)
        is_sealing = os.path.lexists(os.path.join(folder, checkpoints.DRAFT))
        if checkpoint == _checkpoint_in(folder):  # Or else a log with its end might go with an older checkpoint.
            return Snapshot(checkpoint, length, is_sealing, is_running)


def piece(task: str, offset: int, count: int) -> bytes:
    with open(_log_of(task), "rb") as file:
        return os.pread(file.fileno(), count, offset)


def with_reviews(started: Collection[str]) -> list[str]:
    """An apply, undo or discard after a task's end is recorded as a task of its own."""
    purposes, first = {PURPOSE + task for task in started}, min(started, default="~")
    later = (task for task in tasks.task_ids() if task > first and task not in started)
    return [*started, *(task for task in later if _purpose_of(task) in purposes)]


def _purpose_of(task: str) -> str | None:
    with contextlib.suppress(ImmureError):
        policy = next(reader.entries(task), {}).get("policy")
        return policy.get("purpose") if isinstance(policy, dict) else None
    return None


def _log_of(task: str) -> str:
    if not is_task_id(task):
        raise ValueError(f"{task!r} is not a task's id")
    return tasks.log_path(task)


def _checkpoint_in(folder: str) -> bytes | None:
    try:
        with open(os.path.join(folder, checkpoints.NAME), "rb") as file:
            return file.read(checkpoints.LONGEST + 1)
    except FileNotFoundError:
        return None
