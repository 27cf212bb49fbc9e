"""Find and end a process's descendants where no PID namespace does. It must be a subreaper, so that none can leave."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from immure.inside import linux

_HAS_LISTS = os.path.exists("/proc/thread-self/children")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:  # It has just ended.
        return b""


def fields_of(pid: int | str) -> list[bytes]:
    """Those of /proc/PID/stat, from its state on. None at all if it has gone."""
    return _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _by_parent() -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        if fields := fields_of(name):
            found.setdefault(int(fields[1]), []).append(int(name))
    return found


def children(pid: int) -> list[int]:
    if not _HAS_LISTS:
        return _by_parent().get(pid, [])
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()]


def descendants(pid: int) -> list[int]:
    table = None if _HAS_LISTS else _by_parent()
    found, seen = [pid], {pid}
    for each in found:
        fresh = [child for child in (children(each) if table is None else table.get(each, ())) if child not in seen]
        found += fresh
        seen.update(fresh)
    return found[1:]


def is_descendant(pid: int, ancestor: int) -> bool:
    """`pid` may be a thread's."""
    for _ in range(100_000):
        if pid <= 1 or not (fields := fields_of(pid)):
            return False
        if (pid := int(fields[1])) == ancestor:
            return True
    return False


def proc_is_ours() -> bool:
    """In the /proc of another PID namespace, each id means some other process."""
    status = _read("/proc/self/status")
    ids = status.partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return bool(status) and len(ids) <= 1


def send(pid: int, number: int, ancestor: int) -> None:
    """Signal a descendant. It is held before it is checked, since its id may have passed to a stranger."""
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


def end_children(spared: set[int]) -> None:
    """Kill and reap until none is left. A child's id cannot pass to anybody else meanwhile."""
    if not proc_is_ours():  # Then the process wall has not started, and nothing else leaves orphans.
        return
    own_group, dead = os.getpgrp(), set[int]()
    while doomed := [child for child in children(os.getpid()) if child not in spared]:
        for child in doomed:
            # Its group is in a session of the workload's, and a signal to a group cannot be outrun by a fork.
            if (fields := fields_of(child)) and 1 < int(fields[2]) != own_group:
                _kill(-int(fields[2]))
            _kill(child)
        if dead.issuperset(doomed):
            # A debugger can hold its own parent at the point of exit, and so never becomes an orphan.
            for child in doomed:
                for pid in descendants(child):
                    send(pid, signal.SIGKILL, child)
            time.sleep(0.001)
        dead.update(doomed)
        for child in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, os.WNOHANG)
