"""Find and kill a process's descendants where there is no PID namespace to do it.

The process must be a child subreaper, so that orphans remain its descendants.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from immure.inside.core import linux

_HAS_CHILDREN_FILES = os.path.exists("/proc/thread-self/children")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # It has just ended.
        return b""


def stat_fields(pid: int | str) -> list[bytes]:
    """Return the fields of /proc/PID/stat from the state on, or none if the process has gone."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _children_by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := stat_fields(name):
            found.setdefault(int(fields[1]), []).append(int(name))
    return found


def children(pid: int) -> list[int]:
    if not _HAS_CHILDREN_FILES:
        return _children_by_parent().get(pid, [])
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def descendants(pid: int) -> list[int]:
    table = None if _HAS_CHILDREN_FILES else _children_by_parent()
    found, seen = [pid], {pid}
    for each in found:
        fresh = [child for child in (children(each) if table is None else table.get(each, ())) if child not in seen]
        found += fresh
        seen.update(fresh)
    return found[1:]


def is_descendant(pid: int, ancestor: int) -> bool:
    """Check whether a process or thread descends from `ancestor`."""
    for _ in range(100_000):
        if pid <= 1 or not (fields := stat_fields(pid)):
            return False
        if (pid := int(fields[1])) == ancestor:
            return True
    return False


def proc_matches_namespace() -> bool:
    """Check that /proc belongs to this PID namespace. Otherwise its ids would refer to other processes."""
    status = _read("/proc/self/status")
    ids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return bool(status) and len(ids) <= 1


def send_signal(pid: int, number: int, ancestor: int) -> None:
    """Signal a descendant. Its /proc entry is opened before the check, in case its pid is reused meanwhile."""
    with contextlib.suppress(ProcessLookupError, PermissionError, FileNotFoundError):
        process = os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY)
        try:
            if is_descendant(pid, ancestor):
                linux.pidfd_send_signal(process, number)
        finally:
            os.close(process)


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGKILL)


def kill_children(spared: set[int]) -> None:
    """Kill and reap every child but those `spared`. A child's id cannot be reused until it is reaped."""
    if not proc_matches_namespace():  # No process wall can have started, and only that leaves orphans.
        return
    own_group = os.getpgrp()
    dead = set[int]()
    while victims := [child for child in children(os.getpid()) if child not in spared]:
        for child in victims:
            # Kill the child's whole process group, which is the workload's. No fork can escape a group signal.
            if (fields := stat_fields(child)) and 1 < int(fields[2]) != own_group:
                _kill(-int(fields[2]))
            _kill(child)
        if dead.issuperset(victims):
            # A debugger can stop its own parent from finishing its exit, and so never becomes our child.
            for child in victims:
                for pid in descendants(child):
                    send_signal(pid, signal.SIGKILL, child)
            time.sleep(0.001)
        dead.update(victims)
        for child in victims:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, os.WNOHANG)
