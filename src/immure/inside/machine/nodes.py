"""The files that a guest has looked up, each under a number that follows it through renames."""

from __future__ import annotations

import errno
import os
import stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    Place = tuple["Node", bytes]

_UNSTEADY = (b"overlay", b"fuse", b"9p", b"cifs", b"smb", b"vfat", b"exfat", b"sysfs")


class Node:
    __slots__ = ("children", "handles", "identity", "is_shared", "is_steady", "lookups", "number", "places", "version")

    def __init__(self, number: int, *, is_shared: bool = False, is_steady: bool = False) -> None:
        self.number = number
        #: Whether the host's own programs are expected to change it.
        self.is_shared = is_shared
        #: Whether its file system keeps its inode number. An overlay does not.
        self.is_steady = is_steady
        self.places: list[Place] = []
        self.children: dict[bytes, Node] = {}
        self.handles: set[int] = set()
        self.lookups = 0
        self.identity: tuple[int, ...] = (stat.S_IFDIR,)
        #: What its content was when it was last opened.
        self.version: tuple[int, ...] = ()

    def route(self, name: bytes, *, from_root: bool = False) -> tuple[int | None, bytes]:
        """The way to a name in this folder, from the nearest folder that is open, which the host may have moved."""
        names, node = [name], self
        while node.number != 1 and (from_root or not node.handles):
            if not node.places:
                raise OSError(errno.ENOENT, "it has been removed")
            if len(names) > 2048:  # Deeper than a path can say, or a hostile guest has made a loop.
                raise OSError(errno.ENAMETOOLONG, "it is too deep")
            node, name = node.places[0]
            names.append(name)
        path = b"/".join(reversed(names))
        return (None, b"/" + path) if node.number == 1 else (next(iter(node.handles)), path)

    def could_be(self, status: os.stat_result) -> bool:
        return self.identity[: 3 if self.is_steady else 1] == identity(status)[: 3 if self.is_steady else 1]

    def give(self, name: bytes, child: Node) -> None:
        self.take(name)
        self.children[name] = child
        child.places.append((self, name))

    def take(self, name: bytes) -> Node | None:
        if child := self.children.pop(name, None):
            child.places.remove((self, name))
        return child


def identity(status: os.stat_result) -> tuple[int, ...]:
    """A link is another once it has changed, since the guest keeps its text."""
    kind = stat.S_IFMT(status.st_mode)
    return kind, status.st_dev, status.st_ino, status.st_ctime_ns if kind == stat.S_IFLNK else 0


def _unsteady_devices() -> set[int]:
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [(line.split()[2], line.partition(b" - ")[2]) for line in table]
    return {os.makedev(*map(int, device.split(b":"))) for device, kind in rows if kind.startswith(_UNSTEADY)}


class Nodes:
    def __init__(self, shared: Collection[bytes]) -> None:
        self._shared = shared
        self._unsteady = _unsteady_devices()
        self._proc = os.stat("/proc")
        self._all = {1: Node(1)}
        self._last = 1

    def __getitem__(self, number: int) -> Node:
        return self._all[number]

    def reach(self, node: Node) -> int:
        """A new O_PATH descriptor for the very file, never for one that has taken its name or that a link leads to."""
        if node.number == 1:
            return os.open("/", os.O_PATH)
        failure = errno.ESTALE if node.places else errno.ENOENT
        for folder, name in node.places:
            try:
                start, path = folder.route(name)
                file = os.open(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=start)
            except OSError as error:
                failure = failure if error.errno in (errno.ENOENT, errno.ENOTDIR) else error.errno or failure
                continue
            if node.could_be(status := os.fstat(file)) and not self._is_within_proc(status):
                return file
            os.close(file)
        if node.handles:  # A file that is open outlives its name.
            return os.dup(next(iter(node.handles)))
        raise OSError(failure, os.strerror(failure))

    def _is_within_proc(self, status: os.stat_result) -> bool:
        """Its links lead to this process's own program, which is outside the container."""
        return status.st_dev == self._proc.st_dev and status.st_ino != self._proc.st_ino

    def found(self, folder: Node, name: bytes, status: os.stat_result) -> Node:
        """The guest is about to be told of it once more."""
        if self._is_within_proc(status):
            raise OSError(errno.EACCES, "the guest has processes of its own")
        node, is_folder = folder.children.get(name), stat.S_ISDIR(status.st_mode)
        if node is None or not (node.could_be(status) if is_folder else node.identity == identity(status)):
            self._last += 1
            is_shared = folder.is_shared or folder.route(name, from_root=True)[1] in self._shared
            is_steady = status.st_dev not in self._unsteady if is_folder else folder.is_steady
            node = self._all[self._last] = Node(self._last, is_shared=is_shared, is_steady=is_steady)
            folder.give(name, node)
        node.identity = identity(status)
        node.lookups += 1
        return node

    def forget(self, number: int, times: int) -> None:
        if number != 1 and (node := self._all.get(number)):
            node.lookups -= times
            if node.lookups <= 0:
                del self._all[number]
                for folder, name in list(node.places):
                    folder.take(name)
