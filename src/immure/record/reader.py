"""Read tasks' logs."""

import json
import os
import time
from collections.abc import Iterator
from typing import IO, Any, Literal

import msgspec

from immure.errors import ImmureError
from immure.record import outcomes
from immure.record.tasks import is_locked, is_running, log_path
from immure.record.writer import FORMAT_VERSION, LAST_OPERATION
from immure.text import clipped

Entry = dict[str, Any]
State = Literal["running", "ended", "stopped", "quarantined", "crashed", "unreadable"]

_TAIL_BYTES = 1 << 16
#: How far into each end of a log, and through how many commands, a summary looks for the latest command.
_SEARCHED_BYTES, _SEARCHED_COMMANDS = 1 << 20, 200
_COMMAND_OPERATIONS = ("command.start", "command.end")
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
    #: The name that `immure start` gave it.
    name: str | None = None
    #: How it ended, in words for a person.
    outcome: str = ""
    purpose: str = ""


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


def latest(task: str, size: int) -> list[Entry]:
    """Return the entries that lie within the last `size` bytes of a task's log."""
    path = log_path(task)
    return [_parse(line, path) for line in _lines(path, -size)]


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
    path = log_path(task)
    try:
        state: State = "running" if is_locked(path) else "crashed"
        head = next(entries(task), None)
        tail = latest(task, _TAIL_BYTES)
        if tail and tail[-1]["operation"] == LAST_OPERATION:
            state = _ending(tail[-1])
        last = _latest_command(path, tail, is_running=state == "running")
    except (ImmureError, OSError):
        return Summary(task, "", "", "unreadable", outcome="unreadable")
    if not head:
        return Summary(task, "", "", state, outcome=state)
    policy, name = head.get("policy"), head.get("name")
    return Summary(
        task,
        head["time"],
        head["agent"],
        state,
        command=last.get("resource"),
        exit_code=last.get("exit_code"),
        ended=last.get("ended"),
        name=name if isinstance(name, str) else None,
        outcome=outcomes.describe(state, tail, last),
        purpose=clipped(str(policy.get("purpose", "")) if isinstance(policy, dict) else head["resource"], 500),
    )


def _ending(last: Entry) -> State:
    how: Any = last.get("ended")
    state: State = how if how in ("stopped", "quarantined") else "ended"
    return state


def _latest_command(path: str, tail: list[Entry], *, is_running: bool) -> Entry:
    """Return the latest start or end of a command. In a running task, a command that still runs comes first."""
    found = [entry for entry in tail if entry["operation"] in _COMMAND_OPERATIONS]
    if tail and tail[0]["seq"] and (is_running or not found):
        # The programs and files of one long command can fill the end of a log.
        found = _commands_in(path, -_SEARCHED_BYTES)
        if not found:
            found = [entry for entry in _commands_in(path, _SEARCHED_BYTES)[-1:] if "ended" not in entry]
    if is_running:
        latest = {f"{entry.get('sandbox')}.{entry.get('command')}": entry for entry in found}
        found = [entry for entry in latest.values() if entry.get("decision") == "allow"] or found
    return found[-1] if found else {}


def _commands_in(path: str, count: int) -> list[Entry]:
    likely = [line for line in _lines(path, count) if b'"operation":"command.' in line]
    parsed = (_parse(line, path) for line in likely[-_SEARCHED_COMMANDS:])
    return [entry for entry in parsed if entry["operation"] in _COMMAND_OPERATIONS]


def _lines(path: str, count: int) -> list[bytes]:
    """Return the whole lines within a file's first `count` bytes, or within its last bytes if `count` is negative."""
    with open(path, "rb") as file:
        start = file.seek(max(os.path.getsize(path) + count, 0) if count < 0 else 0)
        lines = file.read(abs(count)).split(b"\n")
    return lines[1 if start else 0 : -1]
