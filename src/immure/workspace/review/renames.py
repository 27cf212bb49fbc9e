"""Pair deleted files with added ones, as git does when it shows a rename."""

import hashlib
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import pygit2

#: As git's `diff.renameLimit`: with more files than this on a side, only those with equal content are paired.
_MAX_COMPARED = 1000
#: The most bytes of content that are kept in memory to be compared.
_ROOM = 128 << 20


class Rename(NamedTuple):
    old: str
    new: str
    #: How similar the two files are, in per cent.
    similarity: int


class _Memory(pygit2.OdbBackend):
    """A store of git objects that needs no disk."""

    def __init__(self) -> None:
        super().__init__()
        self._objects: dict[pygit2.Oid, tuple[int, bytes]] = {}

    def write_cb(self, name: pygit2.Oid, content: bytes, kind: int) -> None:
        self._objects[name] = kind, content

    def read_cb(self, name: pygit2.Oid) -> tuple[int, bytes]:
        return self._objects[name]

    def read_header_cb(self, name: pygit2.Oid) -> tuple[int, int]:
        kind, content = self._objects[name]
        return kind, len(content)

    def exists_cb(self, name: pygit2.Oid) -> bool:
        return name in self._objects

    def refresh_cb(self) -> None:
        pass


def find(deleted: Sequence[str], added: Sequence[str], content_of: Callable[[str], bytes | None]) -> list[Rename]:
    """Pair deleted files with added ones, except those that are empty or for which `content_of` gives None."""
    digests = {name: hashlib.sha256(data).digest() for name in (*deleted, *added) if (data := content_of(name))}
    found: list[Rename] = []
    old, new = ([name for name in names if name in digests] for names in (deleted, added))
    for hint in (os.path.basename, lambda _: ""):  # Among equal files, those that have kept their names come first.
        waiting: dict[tuple[bytes, str], list[str]] = {}
        for name in reversed(old):
            waiting.setdefault((digests[name], hint(name)), []).append(name)
        for name in new:
            if twins := waiting.get((digests[name], hint(name))):
                found.append(Rename(twins.pop(), name, 100))
        paired = {name for each in found for name in (each.old, each.new)}
        old, new = ([name for name in names if name not in paired] for names in (old, new))
    return found + (_similar(old, new, content_of) if 0 < len(old) * len(new) <= _MAX_COMPARED**2 else [])


def _similar(deleted: Sequence[str], added: Sequence[str], content_of: Callable[[str], bytes | None]) -> list[Rename]:
    """Pair similar files with libgit2. It refuses some names that a workload can choose, so files go by number."""
    store = pygit2.Odb()
    repository = pygit2.Repository()
    store.add_backend(_Memory(), 1)
    repository.set_odb(store)
    names, room = [*deleted, *added], _ROOM
    before, after = repository.TreeBuilder(), repository.TreeBuilder()
    for number, name in enumerate(names):
        if (data := content_of(name)) and (room := room - len(data)) > 0:
            side = before if number < len(deleted) else after
            side.insert(str(number), repository.create_blob(data), pygit2.enums.FileMode.BLOB)
    difference = repository[before.write()].peel(pygit2.Tree).diff_to_tree(repository[after.write()].peel(pygit2.Tree))
    difference.find_similar(pygit2.enums.DiffFind.FIND_RENAMES, rename_limit=_MAX_COMPARED)
    return [
        Rename(names[int(each.old_file.path)], names[int(each.new_file.path)], min(each.similarity, 99))
        for each in difference.deltas
        if each.status == pygit2.enums.DeltaStatus.RENAMED
    ]
