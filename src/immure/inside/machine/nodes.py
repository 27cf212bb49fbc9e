"""The files that a guest has looked up, each under a number that follows it through renames."""

from __future__ import annotations

import errno
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Collection

    Place = tuple["Node", bytes]


class Node:
    __slots__ = ("children", "handles", "identity", "is_shared", "lookups", "number", "places", "version")

    def __init__(self, number: int, *, is_shared: bool) -> None:
        self.number = number
        #: Whether the host's own programs are expected to change it.
        self.is_shared = is_shared
        self.places: list[Place] = []
        self.children: dict[bytes, Node] = {}
        self.handles: set[int] = set()
        self.lookups = 0
        self.identity: tuple[int, ...] = ()
        #: What its content was when it was last opened.
        self.version: tuple[int, ...] = ()

    def path(self, name: bytes = b"") -> bytes:
        names, node = [name] if name else [], self
        while node.number != 1:
            if not node.places:
                raise OSError(errno.ENOENT, "it has been removed")
            if len(names) > 2048:  # Deeper than a path can say, or a hostile guest has made a loop.
                raise OSError(errno.ENAMETOOLONG, "it is too deep")
            node, name = node.places[0]
            names.append(name)
        return b"/" + b"/".join(reversed(names))

    def path_or_handle(self) -> bytes | int:
        """A file that is open outlives its name."""
        return next(iter(self.handles)) if self.handles and not self.places else self.path()

    def give(self, name: bytes, child: Node) -> None:
        self.take(name)
        self.children[name] = child
        child.places.append((self, name))

    def take(self, name: bytes) -> Node | None:
        if child := self.children.pop(name, None):
            child.places.remove((self, name))
        return child


def identity(status: os.stat_result) -> tuple[int, ...]:
    """A folder is the same while it has its name. A link is not once it has changed, since the guest keeps its text."""
    kind = stat.S_IFMT(status.st_mode)
    if kind == stat.S_IFDIR:
        return (kind,)
    return kind, status.st_dev, status.st_ino, status.st_ctime_ns if kind == stat.S_IFLNK else 0


class Nodes:
    def __init__(self, shared: Collection[bytes]) -> None:
        self._shared = shared
        self._all = {1: Node(1, is_shared=False)}
        self._last = 1

    def __getitem__(self, number: int) -> Node:
        return self._all[number]

    def found(self, folder: Node, name: bytes, status: os.stat_result) -> Node:
        """The guest is about to be told of it once more."""
        node = folder.children.get(name)
        if node is None or node.identity != identity(status):
            self._last += 1
            is_shared = folder.is_shared or folder.path(name) in self._shared
            node = self._all[self._last] = Node(self._last, is_shared=is_shared)
            folder.give(name, node)
        node.lookups += 1
        return node

    def forget(self, number: int, times: int) -> None:
        if number != 1 and (node := self._all.get(number)):
            node.lookups -= times
            if node.lookups <= 0:
                del self._all[number]
                for folder, name in list(node.places):
                    folder.take(name)
