"""The true owners and modes of a layer's files, which the cache keeps in a table beside the files.

In the cache the caller owns every file, can read and write it, and none has a set-id bit. `take` and `apply` also run
in the helper for subordinate ids, where ids read as they do in a sandbox, so only the standard library is used.
"""

import errno
import json
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

#: The name of a layer's table, which is beside its root. A layer that needs none has none.
TABLE = "attributes.json"
DEEPEST = 128


class Attributes(NamedTuple):
    user: int
    group: int
    mode: int


#: The paths whose true attributes are not the ones that they have in the cache.
Table = dict[str, Attributes]


def stored_mode(kind: int, mode: int) -> int:
    """Return the mode that a file of this kind and true mode has in the cache."""
    if kind == stat.S_IFLNK:
        return 0o777
    return mode & 0o1777 | 0o700 if kind == stat.S_IFDIR else mode & 0o777 | 0o600


def note(table: Table, path: str, kind: int, true: Attributes) -> None:
    if true == (0, 0, stored_mode(kind, true.mode)):
        table.pop(path, None)
    else:
        table[path] = true


def load(file: str) -> Table:
    try:
        with open(file, "rb") as opened:
            return {path: Attributes(*values) for path, values in json.load(opened).items()}
    except FileNotFoundError:
        return {}


def encode(table: Table) -> bytes:
    return json.dumps(table, separators=(",", ":")).encode()


def walk(root: str, folder: str = "") -> Iterator[tuple[str, os.stat_result]]:
    """Yield every path beneath `root` in order, following no link. A folder is listed only after it is yielded."""
    for name in sorted(os.listdir(root + folder)):
        if folder.count("/") > DEEPEST:
            raise OSError(errno.ELOOP, f"a path is more than {DEEPEST} folders deep")
        path = f"{folder}/{name}"
        status = os.lstat(root + path)
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            yield from walk(root, path)


def take(root: str, file: str) -> None:
    """Move the owners and modes of the files beneath `root` into a new table. Nothing else may be changing them."""
    table: Table = {}
    own = (os.geteuid(), os.getegid())
    #: The attributes of each file that has several names, as they were before its first name was changed.
    linked: dict[int, Attributes] = {}
    os.chown(root, *own)
    os.chmod(root, 0o755)
    for path, status in walk(root):
        if (kind := stat.S_IFMT(status.st_mode)) == stat.S_IFCHR:  # A whiteout.
            continue
        true = Attributes(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode))
        if true != (*own, stored_mode(kind, true.mode)):
            os.chown(root + path, *own, follow_symlinks=False)
            if kind != stat.S_IFLNK:
                os.chmod(root + path, stored_mode(kind, true.mode))
        if status.st_nlink > 1 and kind != stat.S_IFDIR:
            true = linked.setdefault(status.st_ino, true)
        note(table, path, kind, true)
    with open(file, "xb") as opened:
        opened.write(encode(table))


def apply(root: str, file: str) -> None:
    """Give the files beneath `root` the owners and modes in a table. No path in it may lead through a link."""
    for path, true in load(file).items():
        os.chown(root + path, true.user, true.group, follow_symlinks=False)
        if not os.path.islink(root + path):
            os.chmod(root + path, true.mode)  # After chown, which clears the set-id bits.
