"""Decide who may call a task's supervisor.

A workload has its owner's uid, so neither the socket's mode nor the caller's uid keeps it out. Its wall does, by hiding
the state folder. This check is the second layer, and holds wherever the socket lies.
"""

import errno
import os
import socket

from immure.errors import Denied
from immure.runtime.connection import Connection
from immure.steps import Wait, ready_now

#: The calls that only take away. They are obeyed even if their caller has gone, as after a wait for a suspended task.
_NARROWING = ("stop", "label")
_SO_PEERPIDFD = 77


def require_owner(connection: Connection, op: str) -> int:
    """Return the caller's uid. Raises `Denied` unless that is the task's owner or root, outside every sandbox."""
    pid, user = connection.peer()
    if user not in (os.geteuid(), 0):
        raise Denied("the task belongs to another user", rule="supervisor.owner")
    try:
        if _is_in_a_sandbox(pid):
            raise Denied("a task cannot be controlled from inside a sandbox", rule="supervisor.outside")
        _require_alive(connection)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        if op not in _NARROWING:
            problem = "the supervisor cannot see the calling process, which may be inside a sandbox"
            raise Denied(problem, rule="supervisor.outside", fix="call it from the same container") from None
    return user


def _is_in_a_sandbox(pid: int) -> bool:
    """Look for two things that init gives itself and every command, and that no process can shed.

    They are the ban on new privileges, and a lowered limit on file locks (see `inside/core/commands.py`).
    """
    has_no_new_privileges = _fields(f"/proc/{pid}/status", b"NoNewPrivs:") == [b"1"]
    theirs, ours = (_fields(f"/proc/{each}/limits", b"Max file locks")[1] for each in (pid, "self"))
    return has_no_new_privileges and theirs != ours


def _fields(path: str, label: bytes) -> list[bytes]:
    with open(path, "rb") as file:
        return next((line.removeprefix(label).split() for line in file if line.startswith(label)), [])


def _require_alive(connection: Connection) -> None:
    """Raise ProcessLookupError if the caller has ended, since its pid may then have been another process's."""
    try:
        process = connection.socket.getsockopt(socket.SOL_SOCKET, _SO_PEERPIDFD)
    except OSError as error:
        if error.errno == errno.ENOPROTOOPT:  # The kernel is older than 6.5.
            return
        raise ProcessLookupError from error
    try:
        if ready_now(Wait((process,), until=0)):
            raise ProcessLookupError
    finally:
        os.close(process)
