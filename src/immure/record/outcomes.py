"""Say in plain words how a task ended."""

import signal
from collections.abc import Mapping, Sequence
from typing import Any

#: The words for a command that a limit ended, by the `ended` of its `command.end`.
_LIMITS = {"time": "timed out", "memory": "out of memory", "disk": "out of disk", "processes": "too many processes"}


def describe(state: str, tail: Sequence[Mapping[str, Any]], command: Mapping[str, Any]) -> str:
    """`tail` has the last entries of the record, and `command` is the latest start or end of a command, or empty."""
    operations = {entry["operation"] for entry in tail}
    if state == "stopped" and "task.idle" in operations:
        return "closed when idle"
    if state != "ended":
        return state
    if tail[-1].get("ended") == "time":
        return _LIMITS["time"]
    if "task.failed" in operations or ("sandbox.failed" in operations and not command):
        return "could not start"
    return "refused" if command.get("decision") == "deny" else _of_command(command)


def _of_command(command: Mapping[str, Any]) -> str:
    ended, status = str(command.get("ended")), command.get("exit_code")
    if ended in _LIMITS:
        return _LIMITS[ended]
    # A command that still runs when its sandbox is closed has ended as "stopped", though nobody stopped the task.
    if ended == "stopped" or not isinstance(status, int):
        return "closed"
    if ended == "signal":
        names = {each.value: each.name for each in signal.Signals}
        return f"killed by {names.get(status - 128, f'signal {status - 128}')}"
    return f"failed (exit {status})" if status else "succeeded"
