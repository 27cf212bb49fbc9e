"""Resolve paths within an unpacked image, following symbolic links as if the image were the root file system."""

import errno
import os
import stat

_MAX_LINKS = 40
_MAX_TABLE_BYTES = 4 << 20


def resolve(root: str, path: str) -> str:
    """Resolve a path to an absolute one within `root` that has no link and no `..` in it. It need not exist.

    Nothing else may be changing the tree.
    """
    real = ""
    pending = path.split("/")[::-1]
    followed = 0
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif kind_of(f"{root}{real}/{name}") != stat.S_IFLNK:
            real = f"{real}/{name}"
        elif followed == _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
            followed += 1
            text = os.readlink(f"{root}{real}/{name}")
            real = "" if text.startswith("/") else real
            pending += text.split("/")[::-1]
    return real or "/"


def kind_of(path: str) -> int | None:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return None


def has_folder(root: str, path: str) -> bool:
    return kind_of(root + resolve(root, path)) == stat.S_IFDIR


def table(root: str, path: str) -> list[list[str]]:
    """Read the rows of a file such as /etc/passwd, or none if it is not a plain file."""
    if kind_of(real := root + resolve(root, path)) != stat.S_IFREG:
        return []
    with open(real, "rb") as file:
        text = file.read(_MAX_TABLE_BYTES).decode(errors="replace")
    return [line.split(":") for line in text.split("\n") if "\0" not in line]
