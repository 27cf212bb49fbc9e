"""Every system call that takes a path, and which arguments hold it. The xattr calls are refused, so are not listed."""

from __future__ import annotations

import os

from immure.inside.core import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import SystemCall

#: How a call treats its path's last name: it never or always follows a link there, makes or removes it, or opens it.
NEVER, ALWAYS, ENTRY, OPEN = "never", "always", "entry", "open"

#: The argument index of the folder descriptor (or None), that of the path, and how the last name is treated. The third
#: item can also be a tuple: the index of a flags argument, a bit, and whether a link is followed when that bit is set.
PathArgument = tuple[int | None, int, str | tuple[int, int, bool]]


def _unless_flagged(flags: int) -> list[PathArgument]:
    return [(0, 1, (flags, 0x100, False))]


_PATHS: dict[str, list[PathArgument]] = {
    "open creat": [(None, 0, OPEN)],
    "openat": [(0, 1, OPEN)],
    "stat access statfs chdir execve truncate chmod chown utime utimes": [(None, 0, ALWAYS)],
    "lstat readlink lchown": [(None, 0, NEVER)],
    "faccessat fchmodat futimesat": [(0, 1, ALWAYS)],
    "readlinkat": [(0, 1, NEVER)],
    "statx": _unless_flagged(2),
    "newfstatat faccessat2 fchmodat2 utimensat": _unless_flagged(3),
    "fchownat execveat": _unless_flagged(4),
    "inotify_add_watch": [(None, 1, (2, 0x2000000, False))],
    "mkdir mknod unlink rmdir": [(None, 0, ENTRY)],
    "mkdirat mknodat unlinkat": [(0, 1, ENTRY)],
    "symlink": [(None, 1, ENTRY)],
    "symlinkat": [(1, 2, ENTRY)],
    "rename": [(None, 0, ENTRY), (None, 1, ENTRY)],
    "renameat renameat2": [(0, 1, ENTRY), (2, 3, ENTRY)],
    "link": [(None, 0, NEVER), (None, 1, ENTRY)],
    "linkat": [(0, 1, (4, 0x400, True)), (2, 3, ENTRY)],
}
PATH_CALLS = {name: paths for names, paths in _PATHS.items() for name in names.split()}
OPENING = ("open", "openat", "creat")


def read_path(call: SystemCall, argument: PathArgument) -> tuple[int, str, bool]:
    """Return a path's folder, the path, and whether a link at its end is followed."""
    folder_index, index, last = argument
    if isinstance(last, tuple):
        follows = bool(call.arguments[last[0]] & last[1]) == last[2]
    elif last == OPEN:
        flags = open_flags(call)[0]
        follows = not (flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
    else:
        follows = last == ALWAYS
    folder = linux.AT_FDCWD if folder_index is None else call.integer(folder_index)
    try:
        return folder, call.keep_path(index), follows
    except OSError:  # The memory is unreadable, or the address is bad, which the kernel will report.
        return folder, "", follows


def open_flags(call: SystemCall) -> tuple[int, int]:
    """Return the flags and the mode of one of `OPENING`."""
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC, call.arguments[1] & 0o7777
    first = 2 if call.name == "openat" else 1
    return call.integer(first), call.arguments[first + 1] & 0o7777
