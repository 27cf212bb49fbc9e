"""Fill an empty volume with what the image has at its path, as Docker does.

Another sandbox may be using the volume meanwhile. So each name is made anew in an open folder, and no link is followed.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat

from immure.inside.core import linux

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def fill(volume: str, content: int) -> None:
    """Copy the folder `content`, with its owners, modes and times, into the host's folder `volume` if that is empty."""
    with contextlib.ExitStack() as stack:
        # The lock is on the folder above, which no workload can open.
        stack.callback(os.close, holder := linux.open_real(os.path.dirname(volume), _FOLDER))
        fcntl.flock(holder, fcntl.LOCK_EX)
        stack.callback(os.close, target := os.open(os.path.basename(volume), _FOLDER, dir_fd=holder))
        stack.callback(os.close, source := os.open(".", _FOLDER, dir_fd=content))
        if not os.listdir(target):
            _copy_folder(source, target)


def _copy_folder(source: int, target: int) -> None:
    for name in os.listdir(source):
        with contextlib.suppress(FileExistsError):
            _copy_entry(source, name, target)
    _copy_status(source, target)


def _copy_entry(source: int, name: str, target: int) -> None:
    status = os.lstat(name, dir_fd=source)
    with contextlib.ExitStack() as stack:
        if stat.S_ISLNK(status.st_mode):
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            os.chown(name, status.st_uid, status.st_gid, dir_fd=target, follow_symlinks=False)
        elif stat.S_ISDIR(status.st_mode):
            os.mkdir(name, 0o700, dir_fd=target)
            stack.callback(os.close, old := os.open(name, _FOLDER, dir_fd=source))
            stack.callback(os.close, new := os.open(name, _FOLDER, dir_fd=target))
            _copy_folder(old, new)
        elif stat.S_ISREG(status.st_mode):
            stack.callback(os.close, old := os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=source))
            stack.callback(os.close, new := os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=target))
            while os.sendfile(new, old, None, 1 << 30):
                pass
            _copy_status(old, new)


def _copy_status(old: int, new: int) -> None:
    status = os.fstat(old)
    os.chown(new, status.st_uid, status.st_gid)
    os.chmod(new, stat.S_IMODE(status.st_mode))
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
