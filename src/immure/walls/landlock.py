"""Landlock rules that repeat a root's writable mounts.

A rule covers all that lies beneath its path, so a read-only grant within a writable folder rests on its mount alone.
"""

import functools
import os
import stat

from immure.errors import HostUnsupported
from immure.inside import linux
from immure.walls.plan import Bind, LandlockRules, Scratch, Step

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_BLOCK = 1 << 6, 1 << 11
TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16

#: How many file rights each version of the ABI knows.
_RIGHTS = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
#: From this version, signals and abstract sockets stay within the sandbox.
SCOPES_ABI = 6
#: From this version, a socket that a host process listens on needs a grant of its own.
HOST_SOCKETS_ABI = 9


@functools.cache
def abi() -> int:
    try:
        return linux.landlock_abi()
    except OSError as error:
        raise HostUnsupported(
            f"cannot apply the landlock layer: {error.strerror}",
            fix="use Linux 5.14 or later with `landlock` in its `lsm=` list; in a container, allow the landlock calls",
        ) from None


def rules(mounts: tuple[Step, ...], version: int) -> LandlockRules:
    handled = (1 << max(count for since, count in _RIGHTS.items() if since <= version)) - 1
    write = handled & ~(MAKE_CHAR | MAKE_BLOCK | IOCTL_DEV | RESOLVE_UNIX)
    allowed = {"/": EXECUTE | READ_FILE | READ_DIR, "/dev": (WRITE_FILE | TRUNCATE | IOCTL_DEV) & handled}
    for step in mounts:
        if isinstance(step, Scratch):
            allowed[step.target] = write
        elif isinstance(step, Bind) and step.writable:
            allowed[step.target] = write | (RESOLVE_UNIX & handled if _is_socket(step.source) else 0)
    for_files = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
    return LandlockRules(version, handled, 3 if version >= SCOPES_ABI else 0, for_files, allowed)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:  # Mounting it will fail, and say why.
        return False
