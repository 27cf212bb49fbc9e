"""Resolve and compare absolute host paths, and safely read small files."""

import errno
import os
import stat
from collections.abc import Container, Iterator
from typing import NamedTuple

_MAX_LINKS = 40


class Traced(NamedTuple):
    real: str
    #: The target of each symbolic link that was followed, keyed by the link's own real path.
    links: dict[str, str]


def trace(path: str, start: str = "") -> Traced:
    """Resolve a path as the kernel would. `start` is a real folder for a relative path. Raises if it leads nowhere."""
    links: dict[str, str] = {}
    real = "" if path.startswith("/") else start.rstrip("/")
    pending = path.split("/")[::-1]
    followed = 0
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name not in ("", "."):
            here = f"{real}/{name}"
            if not stat.S_ISLNK(os.lstat(here).st_mode):
                real = here
                continue
            if (followed := followed + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            text = links[here] = os.readlink(here)
            real = "" if text.startswith("/") else real
            pending += text.split("/")[::-1]
    return Traced(real or "/", links)


def trace_if_there(path: str, start: str = "") -> Traced | None:
    try:
        return trace(path, start)
    except (OSError, ValueError):
        return None


def closed_folder(path: str) -> str | None:
    """Return the folder above a path that this user cannot enter, but owns and so could open again."""
    try:
        trace(path)
    except PermissionError as error:
        folder = os.path.dirname(error.filename)
        return folder if os.lstat(folder).st_uid == os.geteuid() else None
    except (OSError, ValueError):
        pass
    return None


def is_out_of_reach(path: str) -> bool:
    """Return whether a folder on the way to the path is closed to this user."""
    try:
        trace(path)
    except (OSError, ValueError) as error:
        return isinstance(error, PermissionError)
    return False


def exists(path: str) -> bool:
    """Do what `os.path.lexists` does, without the cost of an exception."""
    return "\0" not in path and os.access(path, os.F_OK, follow_symlinks=False)


def stamp(path: str) -> tuple[int, int] | None:
    """Return a path's inode number and change time, or None if it cannot be reached."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/") or folder == "/"


def lineage(path: str) -> Iterator[str]:
    """Yield the path, then each folder above it, ending with `/`."""
    while path and path != "/":
        yield path
        path = path.rpartition("/")[0]
    yield "/"


def enclosing(path: str, folders: Container[str]) -> str | None:
    """Return the deepest of `folders` that is or holds `path`."""
    while path:
        if path in folders:
            return path
        path = path.rpartition("/")[0]
    return "/" if "/" in folders else None


def read_small(path: str, most: int = 1 << 20) -> str | None:
    """Return the text of a regular file, or None. A workload may have planted it, so this never blocks or reads far."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return None
        file = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (OSError, ValueError):
        return None
    try:
        return read_open(file, most)
    finally:
        os.close(file)


def read_open(file: int, most: int = 1 << 20) -> str | None:
    status = os.fstat(file)
    if not stat.S_ISREG(status.st_mode) or status.st_size > most:
        return None
    return os.fsdecode(os.pread(file, status.st_size, 0))
