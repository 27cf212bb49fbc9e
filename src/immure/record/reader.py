"""Read tasks' logs."""

import json
import os
import time
from collections.abc import Iterator
from typing import IO, Any, Literal

import msgspec

from immure.errors import ImmureError
from immure.record.tasks import is_locked, is_running, log_path
from immure.record.writer import FORMAT_VERSION, LAST_OPERATION

Entry = dict[str, Any]
State = Literal["running", "ended", "stopped", "quarantined", "crashed", "unreadable"]

_TAIL_BYTES = 1 << 16
_REQUIRED_FIELDS = {"seq": int, "time": str, "task": str, "agent": str, "operation": str, "resource": str}


class Summary(msgspec.Struct, frozen=True):
    id: str
    started: str
    agent: str
    state: State
    #: The latest command, and how it ended.
    command: str | None = None
    exit_code: int | None = None
    ended: str | None = None


def entries(task: str, *, follows: bool = False, start: int = 0) -> Iterator[Entry]:
    """Yield a task's entries after the first `start`. With `follows`, wait for more while the task runs."""
    path = log_path(task)
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(_following(file, task) if follows else file, 1):
                if not line.endswith(b"\n"):
                    return  # It is being written, or its writer crashed.
                if 1 < number <= start:
                    continue
                entry = _parse(line, f"{path}: line {number}")
                if number == 1 and entry.get("format") != FORMAT_VERSION:
                    raise ImmureError(f"{path}: unknown record format {entry.get('format')!r}", fix="upgrade immure")
                if number > start:
                    yield entry
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None


def _following(file: IO[bytes], task: str) -> Iterator[bytes]:
    offset, may_grow = 0, True
    while True:
        if (line := file.readline()).endswith(b"\n"):
            offset += len(line)
            yield line
            continue
        if not may_grow:
            return
        if may_grow := is_running(task):
            time.sleep(0.05)
        # On a full disk, the writer may truncate a partial line. Seeking to the end first discards our buffered copy.
        file.seek(0, os.SEEK_END)
        file.seek(offset)


def _parse(line: bytes, place: str) -> Entry:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict) or any(type(entry.get(key)) is not kind for key, kind in _REQUIRED_FIELDS.items()):
        raise ImmureError(f"{place} is not a record entry")
    return entry


def summarise(task: str) -> Summary:
    """Summarise a task from the two ends of its log, so that a long log costs no more than a short one."""
    try:
        state: State = "running" if is_locked(log_path(task)) else "crashed"
        head = next(entries(task), None)
        tail = _tail(log_path(task))
    except (ImmureError, OSError):
        return Summary(task, "", "", "unreadable")
    if not head:
        return Summary(task, "", "", state)
    last = next((entry for entry in reversed(tail) if entry["operation"] in ("command.start", "command.end")), {})
    if tail and tail[-1]["operation"] == LAST_OPERATION:
        state = _ending(tail[-1])
    command = last.get("resource")
    exit_code = last.get("exit_code")
    ended = last.get("ended")
    return Summary(task, head["time"], head["agent"], state, command, exit_code, ended)


def _ending(last: Entry) -> State:
    how: Any = last.get("ended")
    state: State = how if how in ("stopped", "quarantined") else "ended"
    return state


def _tail(path: str) -> list[Entry]:
    with open(path, "rb") as file:
        start = file.seek(max(os.path.getsize(path) - _TAIL_BYTES, 0))
        lines = file.read().split(b"\n")
    return [_parse(line, path) for line in lines[1 if start else 0 : -1]]
