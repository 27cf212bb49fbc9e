"""The files that a guest has looked up, each under a number that follows it through renames."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Collection

Link = tuple["Node", bytes]

_UNSTABLE_INODES = (b"overlay", b"fuse", b"9p", b"cifs", b"smb", b"vfat", b"exfat", b"sysfs")


class Node:
    __slots__ = ("children", "handles", "identity", "is_shared", "is_stable", "links", "lookups", "number", "version")

    def __init__(self, number: int, *, is_shared: bool = False, is_stable: bool = False) -> None:
        self.number = number
        #: Whether the host's own programs are expected to change it.
        self.is_shared = is_shared
        #: Whether its file system keeps its inode number. An overlay does not.
        self.is_stable = is_stable
        self.links: list[Link] = []
        self.children: dict[bytes, Node] = {}
        self.handles: set[int] = set()
        self.lookups = 0
        self.identity: tuple[int, ...] = (stat.S_IFDIR,)
        #: The file's inode, size and ctime at its last open. If they are unchanged, the guest keeps its cache.
        self.version: tuple[int, ...] = ()

    def route(self, name: bytes, *, from_root: bool = False) -> tuple[int | None, bytes]:
        """Return a descriptor for the nearest open folder (None for the root), and the path from it to `name`.

        Starting from an open folder works even if the host has moved that folder.
        """
        names, node = [name], self
        while node.number != 1 and (from_root or not node.handles):
            if not node.links:
                raise OSError(errno.ENOENT, "it has been removed")
            if len(names) > 2048:  # Deeper than any valid path, or a hostile guest has made a loop.
                raise OSError(errno.ENAMETOOLONG, "it is too deep")
            node, name = node.links[0]
            names.append(name)
        path = b"/".join(reversed(names))
        return (None, b"/" + path) if node.number == 1 else (next(iter(node.handles)), path)

    def matches(self, status: os.stat_result) -> bool:
        fields = 3 if self.is_stable else 1  # The kind, the device and the inode, or only the kind.
        return self.identity[:fields] == identity(status)[:fields]

    def add_child(self, name: bytes, child: Node) -> None:
        self.remove_child(name)
        self.children[name] = child
        child.links.append((self, name))

    def remove_child(self, name: bytes) -> Node | None:
        if child := self.children.pop(name, None):
            child.links.remove((self, name))
        return child


def identity(status: os.stat_result) -> tuple[int, ...]:
    """Return a file's identity. For a link it includes the ctime, since the guest caches a link's target."""
    kind = stat.S_IFMT(status.st_mode)
    return kind, status.st_dev, status.st_ino, status.st_ctime_ns if kind == stat.S_IFLNK else 0


def _list_unstable_devices() -> set[int]:
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [(line.split()[2], line.partition(b" - ")[2]) for line in table]
    return {os.makedev(*map(int, device.split(b":"))) for device, kind in rows if kind.startswith(_UNSTABLE_INODES)}


class Nodes:
    def __init__(self, shared: Collection[bytes]) -> None:
        self._shared = shared
        self._unstable_devices = _list_unstable_devices()
        self._proc = os.stat("/proc")
        self._all = {1: Node(1)}
        self._last = 1

    def __getitem__(self, number: int) -> Node:
        return self._all[number]

    def open_node(self, node: Node) -> int:
        """Open a node's own file with O_PATH, never a file that has replaced it or the target of a link."""
        if node.number == 1:
            return os.open("/", os.O_PATH)
        failure = errno.ESTALE if node.links else errno.ENOENT
        for folder, name in node.links:
            try:
                start, path = folder.route(name)
                file = os.open(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=start)
            except OSError as error:
                failure = failure if error.errno in (errno.ENOENT, errno.ENOTDIR) else error.errno or failure
                continue
            if node.matches(status := os.fstat(file)) and not self._is_within_proc(status):
                return file
            os.close(file)
        if node.handles:  # A file that is open outlives its name.
            return os.dup(next(iter(node.handles)))
        raise OSError(failure, os.strerror(failure))

    def _is_within_proc(self, status: os.stat_result) -> bool:
        """Check whether a file is in /proc, whose links lead to this process's program, outside the container."""
        return status.st_dev == self._proc.st_dev and status.st_ino != self._proc.st_ino

    def look_up(self, folder: Node, name: bytes, status: os.stat_result) -> Node:
        """Return the node for a name, and count one more lookup of it by the guest."""
        if self._is_within_proc(status):
            raise OSError(errno.EACCES, "the guest has processes of its own")
        node = folder.children.get(name)
        is_folder = stat.S_ISDIR(status.st_mode)
        if node is None or not (node.matches(status) if is_folder else node.identity == identity(status)):
            self._last += 1
            is_shared = folder.is_shared or folder.route(name, from_root=True)[1] in self._shared
            is_stable = status.st_dev not in self._unstable_devices if is_folder else folder.is_stable
            node = self._all[self._last] = Node(self._last, is_shared=is_shared, is_stable=is_stable)
            folder.add_child(name, node)
        node.identity = identity(status)
        node.lookups += 1
        return node

    def forget(self, number: int, times: int) -> None:
        if number != 1 and (node := self._all.get(number)):
            node.lookups -= times
            if node.lookups <= 0:
                del self._all[number]
                for folder, name in list(node.links):
                    folder.remove_child(name)
