"""Remove cgroups, as both the launcher and the supervisor do."""

import os
import time


def remove_cgroups(folder: str, timeout: float = 2.0) -> None:
    """Remove a cgroup and those directly beneath it, waiting for dying processes to leave."""
    deadline = time.monotonic() + timeout
    # Try without listing it first, since that takes a descriptor, which the process may not have.
    while not (_remove(folder) or _remove_with_children(folder)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _remove(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return not os.path.isdir(folder)
    return True


def _remove_with_children(folder: str) -> bool:
    try:
        children = [entry.path for entry in os.scandir(folder) if entry.is_dir()]
    except OSError:
        return False
    for child in children:
        _remove(child)
    return _remove(folder)
