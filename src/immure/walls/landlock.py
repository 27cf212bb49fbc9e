"""Landlock rules that allow writes only where the sandbox's mounts do, as a second layer of defence.

A rule covers everything beneath its path, so a grant within a private folder is protected only by its read-only mount.
"""

import errno
import functools
import os
import stat

from immure.errors import HostUnsupported
from immure.inside.core import linux
from immure.walls.plan import Bind, LandlockRules, MountStep, Scratch, Volume

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_CHAR, MAKE_REG, MAKE_BLOCK = 1 << 6, 1 << 8, 1 << 11
TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_ABSTRACT_SOCKETS, SIGNALS = 1, 2

#: How many file rights each version of the ABI knows.
_RIGHT_COUNTS = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
#: From this version, signals and abstract sockets stay within the sandbox.
SCOPES_ABI = 6
#: From this version, a socket that a host process listens on needs a grant of its own.
HOST_SOCKETS_ABI = 9

#: The fix to suggest when the kernel has Landlock, but its system calls are refused.
FIX = "in a container or a systemd service, allow the three `landlock_*` system calls (systemd's group `@sandbox`)"


@functools.cache
def abi() -> int:
    """Return the newest version of the ABI that the kernel has in full.

    That can be less than it reports: some RHEL 9 kernels report 6, and lack the scope for signals.
    """
    try:
        for version in range(linux.landlock_abi(), 1, -1):
            if _is_accepted(version):
                return version
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # Running out of descriptors says nothing about Landlock.
            raise
        raise _unavailable(error) from None
    return 1


def refuses_moves() -> bool:
    """Return whether the kernel refuses each rename and link between folders, so that the file broker must make it."""
    return abi() == 1


def _is_accepted(version: int) -> bool:
    try:
        os.close(linux.landlock_create_ruleset(_handled(version), 0, _scopes(version)))
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.E2BIG):  # An unknown bit, and an unknown field.
            raise
        return False
    return True


def _unavailable(error: OSError) -> HostUnsupported:
    if error.errno == errno.EOPNOTSUPP:
        cause = "this kernel has Landlock, but was started without it"
        fix = "add `landlock` to the kernel's `lsm=` option, beside the names in /sys/kernel/security/lsm, and restart"
    elif error.errno == errno.ENOSYS:
        cause = f"this kernel ({os.uname().release}) was built without Landlock"
        fix = "use a kernel with CONFIG_SECURITY_LANDLOCK, as in RHEL 9.6, Ubuntu 22.04, Debian 12 and later"
        if "Seccomp:\t2" in _own_status():
            cause, fix = f"{cause}, or a seccomp filter around immure hides it", f"{fix}; {FIX}"
    else:
        cause = str(error.strerror)
        fix = FIX
    return HostUnsupported(f"cannot apply the landlock layer: {cause}", fix=fix)


def _own_status() -> str:
    try:
        with open("/proc/self/status", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _handled(version: int) -> int:
    return (1 << max(count for since, count in _RIGHT_COUNTS.items() if since <= version)) - 1


def _scopes(version: int) -> int:
    return _ABSTRACT_SOCKETS | SIGNALS if version >= SCOPES_ABI else 0


def rules(mounts: tuple[MountStep, ...], version: int) -> LandlockRules:
    handled = _handled(version)
    write = handled & ~(MAKE_CHAR | MAKE_BLOCK | IOCTL_DEV | RESOLVE_UNIX)
    allowed = {"/": EXECUTE | READ_FILE | READ_DIR, "/dev": (WRITE_FILE | TRUNCATE | IOCTL_DEV) & handled}
    for step in mounts:
        if isinstance(step, Scratch):
            allowed[step.target] = write
        elif isinstance(step, Volume):  # The task's other sandboxes may listen on sockets in it.
            allowed[step.target] = (write if step.writable else allowed["/"]) | RESOLVE_UNIX & handled
        elif isinstance(step, Bind) and step.writable:
            allowed[step.target] = write | (RESOLVE_UNIX & handled if _is_socket(step.source) else 0)
        elif isinstance(step, Bind) and step.is_brokered:
            # A file that the broker opened is on the host's own mount, where the rule for `/` does not reach.
            allowed[step.target] = allowed["/"]
    for_files = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX
    return LandlockRules(version, handled, _scopes(version), for_files, allowed)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.lstat(path).st_mode)
    except OSError:  # Mounting it will fail, and say why.
        return False
