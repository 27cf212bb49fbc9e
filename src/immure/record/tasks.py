"""Find tasks in the state folder. `immure stop` needs this, so it imports little."""

import json
import os

from immure import state
from immure.errors import ImmureError
from immure.state import locks

LOG_NAME = "log.jsonl"


def task_ids() -> list[str]:
    """Return the ids of all tasks, oldest first."""
    path = os.path.join(state.folder(), "tasks")
    try:
        with os.scandir(path) as found:
            return sorted(each.name for each in found if each.is_dir())
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None


def running_ids() -> list[str]:
    """Return the ids of the running tasks that have a socket, oldest first."""
    path = os.path.join(state.folder(), state.RUNNING)
    return sorted(filter(is_running, os.listdir(path))) if os.path.isdir(path) else []


def find_task(name: str) -> str:
    """Return the id that an id, a unique prefix or `last` stands for."""
    known = task_ids()
    matches = [task for task in known if name and task.startswith(name)]
    if name == "last":
        matches = next(([task] for task in reversed(known) if _can_be_last(task)), [])
    if not matches:
        raise ImmureError(f"no task matches `{name}` in {state.folder()}", fix="`immure tasks` lists them")
    if len(matches) > 1:
        raise ImmureError(f"`{name}` matches {len(matches)} tasks, among them {matches[-2]} and {matches[-1]}")
    return matches[0]


def _can_be_last(task: str) -> bool:
    """Return whether `last` may mean this task: it has a first line, and is not an MCP server's."""
    try:
        with open(os.open(log_path(task), os.O_RDONLY | os.O_NONBLOCK), "rb") as log:
            line = log.readline(4 << 20)
        return bool(line) and json.loads(line).get("is_server") is not True
    except FileNotFoundError:
        return False
    except (OSError, ValueError, AttributeError, RecursionError):
        return True


def log_path(task: str) -> str:
    return os.path.join(state.folder(), "tasks", task, LOG_NAME)


def is_running(task: str) -> bool:
    try:
        return is_locked(log_path(task))
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_locked(path: str) -> bool:
    if os.name != "posix":
        return False
    try:
        with locks.holding(path, shared=True, wait=False):
            return False
    except BlockingIOError:
        return True
