"""Search the read-only grants for a file whose mode would mean something else once a sandbox has several users."""

import os
import stat
from collections.abc import Callable

from immure.walls.rootfs.view import Access

#: The most entries that are looked at. Each takes a few microseconds of a sandbox's start.
MAX_ENTRIES = 200_000


class TooMany(Exception):
    pass


def closed_to_root(status: os.stat_result) -> bool:
    """Check for a file of root's that denies its owner, and which only a capability would open."""
    return (status.st_uid, status.st_gid) == (0, 0) and _lacks(status, status.st_mode >> 6)


def closed_to_others(status: os.stat_result) -> bool:
    """Check for a file that the caller may be able to use, and a subordinate id cannot."""
    is_callers = status.st_uid == os.geteuid() and not _lacks(status, status.st_mode >> 6)
    return _lacks(status, status.st_mode) and (is_callers or status.st_gid == os.getegid())


def _lacks(status: os.stat_result, allowed: int) -> bool:
    needed = {stat.S_IFREG: os.R_OK, stat.S_IFDIR: os.R_OK | os.X_OK, stat.S_IFLNK: 0}
    return bool(needed.get(stat.S_IFMT(status.st_mode), os.R_OK | os.W_OK) & ~allowed)


def find(access: Access, is_closed: Callable[[os.stat_result], bool]) -> str | None:
    """Return the first such path that is granted and not hidden. Raises `TooMany` past `MAX_ENTRIES`."""
    pending = [path for path, is_writable in access.all_grants().items() if not is_writable]
    count = 0
    while pending:
        if (path := pending.pop()) in access.hidden:
            continue
        try:
            if is_closed(status := os.lstat(path)):
                return path
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if (count := count + len(names)) > MAX_ENTRIES:
            raise TooMany
        pending += [f"{path}/{name}" for name in names]
    return None
