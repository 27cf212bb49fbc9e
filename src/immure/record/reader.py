"""Read tasks' logs."""

import json
import os
import time
from collections.abc import Iterator
from typing import IO, Any, Literal

import msgspec

from immure.errors import ImmureError
from immure.record.tasks import is_locked, is_running, log_path
from immure.record.writer import FORMAT_VERSION

Entry = dict[str, Any]

_TAIL = 1 << 16
_ALWAYS = {"seq": int, "time": str, "task": str, "agent": str, "operation": str, "resource": str}


class Summary(msgspec.Struct, frozen=True):
    id: str
    started: str
    agent: str
    state: Literal["running", "ended", "stopped", "quarantined", "crashed", "unreadable"]
    #: The latest one, and how it ended.
    command: str | None = None
    exit_code: int | None = None
    ended: str | None = None


def entries(task: str, *, follows: bool = False, start: int = 0) -> Iterator[Entry]:
    """With `follows`, it waits for more for as long as the task runs. It skips `start` lines."""
    path = log_path(task)
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(_following(file, task) if follows else file, 1):
                if not line.endswith(b"\n"):
                    return  # It is being written, or its writer crashed.
                if 1 < number <= start:
                    continue
                entry = _parse(line, f"{path}: line {number}")
                if number == 1 and entry.get("format") not in range(1, FORMAT_VERSION + 1):
                    raise ImmureError(f"{path}: unknown record format {entry.get('format')!r}", fix="upgrade immure")
                if number > start:
                    yield entry
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None


def _following(file: IO[bytes], task: str) -> Iterator[bytes]:
    place, may_grow = 0, True
    while True:
        if (line := file.readline()).endswith(b"\n"):
            place += len(line)
            yield line
            continue
        if not may_grow:
            return
        if may_grow := is_running(task):
            time.sleep(0.05)
        # Half a line may have been taken back, for lack of room. Going to the end first empties the buffer.
        file.seek(0, os.SEEK_END)
        file.seek(place)


def _parse(line: bytes, place: str) -> Entry:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if not isinstance(entry, dict) or any(type(entry.get(key)) is not kind for key, kind in _ALWAYS.items()):
        raise ImmureError(f"{place} is not a record entry")
    return entry


def summarise(task: str) -> Summary:
    """From the two ends of a log, so that a long one costs no more than a short one."""
    try:
        running = is_locked(log_path(task))
        head = next(entries(task), None)
        tail = _tail(log_path(task))
    except (ImmureError, OSError):
        return Summary(task, "", "", "unreadable")
    if not head:
        return Summary(task, "", "", "running" if running else "crashed")
    last = next((entry for entry in reversed(tail) if entry["operation"] in ("command.start", "command.end")), {})
    finished = bool(tail) and tail[-1]["operation"] == "task.end"
    return Summary(
        task,
        head["time"],
        head["agent"],
        _ending(tail[-1]) if finished else "running" if running else "crashed",
        last.get("resource"),
        last.get("exit_code"),
        last.get("ended"),
    )


def _ending(last: Entry) -> Literal["ended", "stopped", "quarantined"]:
    how = last.get("ended")
    return "stopped" if how == "stopped" else "quarantined" if how == "quarantined" else "ended"


def _tail(path: str) -> list[Entry]:
    with open(path, "rb") as file:
        start = file.seek(max(os.path.getsize(path) - _TAIL, 0))
        lines = file.read().split(b"\n")
    return [_parse(line, path) for line in lines[1 if start else 0 : -1]]
