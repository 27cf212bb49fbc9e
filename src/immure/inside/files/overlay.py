"""Rename a folder that is in an overlay's lower layer. In an unprivileged overlay, the kernel refuses that.

The folder is first rebuilt in the upper layer, with the same name and contents. The kernel can then rename it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable

_DEEPEST = 200
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def rename(folder: int, name: str, attempt: Callable[[], object]) -> None:
    """Rename `name` within its mount by calling `attempt`, and copy it up if the overlay refuses."""
    try:
        attempt()
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy_up(folder, name)
        attempt()


def copy_up(folder: int, name: str) -> None:
    """Copy a folder to the overlay's upper layer. On a failure, such as a full disk, what was moved goes back."""
    draft = f".immure-{os.urandom(6).hex()}"
    try:
        _move(folder, name, folder, draft, 0)
    except OSError:
        with contextlib.suppress(OSError):
            _move(folder, draft, folder, name, 0)
        raise
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _move(source: int, name: str, target: int, new_name: str, depth: int) -> None:
    """Move a file, or a folder name by name, into a folder that may exist already."""
    status = os.lstat(name, dir_fd=source)
    if not stat.S_ISDIR(status.st_mode):
        os.rename(name, new_name, src_dir_fd=source, dst_dir_fd=target)
        return
    if depth > _DEEPEST:
        raise OSError(errno.EXDEV, "it is too deep")
    with contextlib.suppress(FileExistsError):
        os.mkdir(new_name, 0o700, dir_fd=target)
    with contextlib.ExitStack() as stack:
        old, new = (_open_up(stack, *place) for place in ((source, name), (target, new_name)))
        for child in os.listdir(old):
            _move(old, child, new, child, depth + 1)
        with contextlib.suppress(OSError):  # If only one id is mapped, there is no other owner to restore.
            os.chown(new, status.st_uid, status.st_gid)
        os.chmod(new, stat.S_IMODE(status.st_mode))
        os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.rmdir(name, dir_fd=source)


def _open_up(stack: contextlib.ExitStack, parent: int, name: str) -> int:
    stack.callback(os.close, handle := os.open(name, os.O_PATH | _FOLDER, dir_fd=parent))
    if (mode := stat.S_IMODE(os.fstat(handle).st_mode)) & 0o700 != 0o700:
        os.chmod(f"/proc/self/fd/{handle}", mode | 0o700)
    stack.callback(os.close, opened := os.open(".", _FOLDER, dir_fd=handle))
    return opened
