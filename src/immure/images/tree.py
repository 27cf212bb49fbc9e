"""Paths within an unpacked image, whose links are followed as if it were the root."""

import errno
import os
import stat

_MOST_LINKS = 40
_LARGEST_TABLE = 4 << 20


def resolve(root: str, path: str) -> str:
    """An absolute path within `root` that has no link and no `..` in it. It need not exist.

    Nothing else may be changing the tree.
    """
    real, pending, followed = "", path.split("/")[::-1], 0
    while pending:
        name = pending.pop()
        if name == "..":
            real = real.rpartition("/")[0]
        elif name in ("", "."):
            continue
        elif kind_of(f"{root}{real}/{name}") != stat.S_IFLNK:
            real = f"{real}/{name}"
        elif (followed := followed + 1) > _MOST_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        else:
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
    """The rows of a file such as /etc/passwd, or none if it is not a plain file."""
    if kind_of(real := root + resolve(root, path)) != stat.S_IFREG:
        return []
    with open(real, "rb") as file:
        text = file.read(_LARGEST_TABLE).decode(errors="replace")
    return [line.split(":") for line in text.split("\n") if "\0" not in line]
