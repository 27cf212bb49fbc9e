"""Find and read tasks' logs."""

import json
import os
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from immure.errors import ImmureError
from immure.record import state
from immure.record.writer import FORMAT_VERSION, LOG_NAME

Entry = dict[str, Any]

_TAIL = 1 << 16
_ALWAYS = {"seq": int, "time": str, "task": str, "agent": str, "operation": str, "resource": str}


class Summary(msgspec.Struct, frozen=True):
    id: str
    started: str
    agent: str
    state: Literal["running", "ended", "crashed", "unreadable"]
    #: The latest one, and how it ended.
    command: str | None = None
    exit_code: int | None = None
    ended: str | None = None


def task_ids() -> list[str]:
    """Oldest first."""
    path = os.path.join(state.folder(), "tasks")
    try:
        with os.scandir(path) as found:
            return sorted(each.name for each in found if each.is_dir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None


def find(name: str) -> str:
    """The id that an id, a unique prefix or `last` stands for."""
    known = task_ids()
    matches = known[-1:] if name == "last" else [task for task in known if name and task.startswith(name)]
    if not matches:
        raise ImmureError(f"no task matches `{name}` in {state.folder()}", fix="`immure tasks` lists them")
    if len(matches) > 1:
        raise ImmureError(f"`{name}` matches {len(matches)} tasks, among them {matches[-2]} and {matches[-1]}")
    return matches[0]


def log_path(task: str) -> str:
    return os.path.join(state.folder(), "tasks", task, LOG_NAME)


def entries(task: str) -> Iterator[Entry]:
    path = log_path(task)
    try:
        with open(path, "rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return  # It is being written, or its writer crashed.
                entry = _parse(line, f"{path}: line {number}")
                if number == 1 and entry.get("format") != FORMAT_VERSION:
                    raise ImmureError(f"{path}: unknown record format {entry.get('format')!r}", fix="upgrade immure")
                yield entry
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None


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
        running = _is_locked(log_path(task))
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
        "ended" if finished else "running" if running else "crashed",
        last.get("resource"),
        last.get("exit_code"),
        last.get("ended"),
    )


def _tail(path: str) -> list[Entry]:
    with open(path, "rb") as file:
        start = file.seek(max(os.path.getsize(path) - _TAIL, 0))
        lines = file.read().split(b"\n")
    return [_parse(line, path) for line in lines[1 if start else 0 : -1]]


def is_running(task: str) -> bool:
    try:
        return _is_locked(log_path(task))
    except FileNotFoundError:
        return False


def _is_locked(path: str) -> bool:
    if os.name != "posix":
        return False
    import fcntl

    with open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
