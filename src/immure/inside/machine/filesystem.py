"""Serve this process's root to a guest.

It runs inside the policy's container, with a workload's rights and no more. So it decides nothing: the host's kernel
allows or refuses each call, and a guest that has taken over its own kernel gains no file by it.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import stat
import struct

from immure.inside import linux
from immure.inside.machine import fuse, nodes
from immure.inside.machine.ids import Ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from immure.inside.machine.fuse import Operation, Request
    from immure.inside.machine.nodes import Node

# Seconds for which the guest may trust an answer. In a shared folder it asks about a file's name every time.
_QUIET, _SHARED_FOLDER, _SHARED_ATTRIBUTES = 30, 0.1, 1
_PASSED_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_SYNC | os.O_EXCL | os.O_APPEND
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_EXCHANGE, _FROM_A_MAPPING = 2, 1


class Filesystem:
    def __init__(self, shared: Sequence[str], ids: Ids) -> None:
        self._nodes = nodes.Nodes({os.fsencode(path) for path in shared})
        self._ids = ids
        self._files: dict[int, Node] = {}
        self._listings: dict[int, list[bytes]] = {}
        self._devices: dict[int, int] = {}
        #: The descriptors that the call in hand has reached.
        self._reached: list[int] = []

    def operations(self) -> dict[int, Operation]:
        """Without the others, locks stay in the guest, and there are no extended attributes."""
        table: dict[int, Operation] = {
            1: self._look_up,
            2: self._forget,
            3: self._get_attributes,
            4: self._set_attributes,
            5: lambda request: os.readlink(b"", dir_fd=self._reach(request.node)),
            6: self._make_link,
            8: self._make_node,
            9: self._make_folder,
            10: lambda request: self._remove(request, is_folder=False),
            11: lambda request: self._remove(request, is_folder=True),
            12: lambda request: self._rename(request, request.take("Q")[0], 0),
            13: self._link,
            14: self._open,
            15: self._read,
            16: self._write,
            17: self._describe_space,
            18: self._release,
            20: self._sync,
            26: fuse.greeting,
            27: self._open_folder,
            28: self._list,
            29: self._release,
            30: self._sync,
            34: self._check_access,
            35: self._create,
            36: lambda request: None,  # An interruption. Every call ends soon without one.
            42: self._forget_many,
            43: self._allocate,
            45: lambda request: self._rename(request, *request.take("QI4x")),
        }
        return {code: functools.partial(self._call, operation) for code, operation in table.items()}

    def _call(self, operation: Operation, request: Request) -> bytes | None:
        try:
            return operation(request)
        finally:
            while self._reached:
                os.close(self._reached.pop())

    def _reach(self, number: int) -> int:
        self._reached.append(self._nodes.reach(self._nodes[number]))
        return self._reached[-1]

    def _inode(self, device: int, inode: int) -> int:
        """The guest sees one device, on which no two files may share a number."""
        return inode ^ (self._devices.setdefault(device, len(self._devices)) & 0xFFFF) << 48

    def _attributes(self, node: Node, status: os.stat_result) -> bytes:
        node.identity = nodes.identity(status)
        owners = self._ids.in_guest(status.st_uid, status.st_gid)
        return fuse.attributes(status, self._inode(status.st_dev, status.st_ino), *owners)

    def _entry(self, node: Node, status: os.stat_result) -> bytes:
        described = self._attributes(node, status)
        if not node.is_shared:
            return fuse.entry(node.number, _QUIET, _QUIET, described)
        name_lasts = _SHARED_FOLDER if stat.S_ISDIR(status.st_mode) else 0
        return fuse.entry(node.number, name_lasts, _SHARED_ATTRIBUTES, described)

    def _found(self, request: Request, folder: int, name: bytes) -> bytes:
        status = os.lstat(name, dir_fd=folder)
        return self._entry(self._nodes.found(self._nodes[request.node], name, status), status)

    def _look_up(self, request: Request) -> bytes:
        node, folder, name = self._nodes[request.node], self._reach(request.node), request.name()
        try:
            return self._found(request, folder, name)
        except FileNotFoundError:
            node.take(name)
            return fuse.entry(0, 0 if node.is_shared else _QUIET, 0)

    def _forget(self, request: Request) -> None:
        self._nodes.forget(request.node, *request.take("Q"))

    def _forget_many(self, request: Request) -> None:
        for number, times in struct.iter_unpack("QQ", request.rest[8:]):
            self._nodes.forget(number, times)

    def _get_attributes(self, request: Request) -> bytes:
        return self._described(self._nodes[request.node], self._reach(request.node))

    def _described(self, node: Node, file: int) -> bytes:
        return fuse.lasting(_SHARED_ATTRIBUTES if node.is_shared else _QUIET, self._attributes(node, os.fstat(file)))

    def _set_attributes(self, request: Request) -> bytes:
        wanted, handle, size, *times, mode, user, group = request.take("I4xQQ8xqq8xII4xI4xII")
        file = self._file(handle) if wanted & fuse.SET_HANDLE else self._reach(request.node)
        if wanted & (fuse.SET_UID | fuse.SET_GID):
            user, group = self._ids.on_host(user, group)
            os.chown(_path(file), user if wanted & fuse.SET_UID else -1, group if wanted & fuse.SET_GID else -1)
        if wanted & fuse.SET_MODE:
            os.chmod(_path(file), stat.S_IMODE(mode))
        if wanted & fuse.SET_SIZE:
            os.truncate(file if wanted & fuse.SET_HANDLE else _path(file), size)
        if wanted & (fuse.SET_ATIME | fuse.SET_MTIME):
            _set_times(file, wanted, *times)
        return self._described(self._nodes[request.node], file)

    def _made(self, request: Request, folder: int, name: bytes) -> bytes:
        self._ids.hand_over(folder, name, request.user, request.group)
        self._nodes[request.node].take(name)
        return self._found(request, folder, name)

    def _make_link(self, request: Request) -> bytes:
        name, folder = request.name(), self._reach(request.node)
        os.symlink(request.text(), name, dir_fd=folder)
        return self._made(request, folder, name)

    def _make_node(self, request: Request) -> bytes:
        (mode,), name, folder = request.take("I12x"), request.name(), self._reach(request.node)
        os.mknod(name, mode, dir_fd=folder)
        return self._made(request, folder, name)

    def _make_folder(self, request: Request) -> bytes:
        (mode,), name, folder = request.take("I4x"), request.name(), self._reach(request.node)
        os.mkdir(name, stat.S_IMODE(mode), dir_fd=folder)
        return self._made(request, folder, name)

    def _remove(self, request: Request, *, is_folder: bool) -> bytes:
        name = request.name()
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=self._reach(request.node))
        self._nodes[request.node].take(name)
        return b""

    def _rename(self, request: Request, to: int, flags: int) -> bytes:
        source, target = self._nodes[request.node], self._nodes[to]
        old, new, folder = request.name(), request.name(), self._reach(to)
        linux.renameat2(self._reach(request.node), old, folder, new, flags)
        moved, displaced = source.take(old), target.take(new)
        if moved and moved.could_be(status := os.lstat(new, dir_fd=folder)):
            target.give(new, moved)
            moved.identity = nodes.identity(status)  # An overlay may have copied it up.
        if displaced and flags & _EXCHANGE:
            source.give(old, displaced)
        return b""

    def _link(self, request: Request) -> bytes:
        """Both names get one node, so that a mapping of either is the same memory."""
        node, name, folder = self._nodes[request.take("Q")[0]], request.name(), self._reach(request.node)
        os.link(_path(self._reach(node.number)), name, dst_dir_fd=folder, follow_symlinks=True)
        self._nodes[request.node].give(name, node)
        node.lookups += 1
        return self._entry(node, os.lstat(name, dir_fd=folder))

    def _opened(self, node: Node, handle: int) -> bytes:
        self._files[handle] = node
        node.handles.add(handle)
        status = os.fstat(handle)
        node.identity = nodes.identity(status)
        before, node.version = node.version, (status.st_ino, status.st_size, status.st_ctime_ns)
        return fuse.opened(handle, fuse.NO_FLUSH | (fuse.KEEP_CACHE if before == node.version else 0))

    def _open(self, request: Request) -> bytes:
        return self._opened(self._nodes[request.node], _reopen(self._reach(request.node), *request.take("I")))

    def _create(self, request: Request) -> bytes:
        (flags, mode), name, folder = request.take("II8x"), request.name(), self._reach(request.node)
        try:
            handle = os.open(name, flags & _PASSED_FLAGS | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode), dir_fd=folder)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise OSError(errno.ESTALE, "the host has just made it, so the guest must look again") from None
        self._reached.append(handle)
        entry = self._made(request, folder, name)
        return entry + self._opened(self._nodes[request.node].children[name], os.dup(handle))

    def _file(self, handle: int) -> int:
        if handle not in self._files:
            raise OSError(errno.EBADF, "the guest has not opened that")
        return handle

    def _read(self, request: Request) -> bytes:
        handle, offset, size = request.take("QQI")
        return os.pread(self._file(handle), min(size, fuse.MOST_DATA), offset)

    def _write(self, request: Request) -> bytes:
        """The host's kernel finds the end of a file, which the guest may not have seen grow."""
        handle, offset, origin, flags = request.take("QQ4xI8xI4x")
        fcntl.fcntl(self._file(handle), fcntl.F_SETFL, 0 if origin & _FROM_A_MAPPING else flags & os.O_APPEND)
        return struct.pack("I4x", os.pwrite(handle, request.rest, offset))

    def _allocate(self, request: Request) -> bytes:
        handle, offset, length, mode = request.take("QQQI")
        if mode:
            raise OSError(errno.EOPNOTSUPP, "only plain allocation is passed on")
        os.posix_fallocate(self._file(handle), offset, length)
        return b""

    def _sync(self, request: Request) -> bytes:
        os.fsync(self._file(request.take("Q")[0]))
        return b""

    def _release(self, request: Request) -> bytes:
        (handle,) = request.take("Q")
        self._files.pop(handle).handles.remove(handle)
        self._listings.pop(handle, None)
        os.close(handle)
        return b""

    def _describe_space(self, request: Request) -> bytes:
        space = os.statvfs(self._reach(request.node))
        counts = (space.f_blocks, space.f_bfree, space.f_bavail, space.f_files, space.f_ffree)
        return struct.pack("5QIII28x", *counts, space.f_bsize, space.f_namemax, space.f_frsize)

    def _check_access(self, request: Request) -> bytes:
        if not os.access(_path(self._reach(request.node)), request.take("I")[0] & 7):
            raise OSError(errno.EACCES, "the host says no")
        return b""

    def _open_folder(self, request: Request) -> bytes:
        handle = os.open(_path(self._reach(request.node)), os.O_RDONLY | os.O_DIRECTORY)
        node = self._files[handle] = self._nodes[request.node]
        node.handles.add(handle)
        return fuse.opened(handle)

    def _list(self, request: Request) -> bytes:
        handle, place, room = request.take("QQI")
        if place == 0 or handle not in self._listings:
            self._listings[handle] = self._listing(self._file(handle))
        page, room = [], min(room, fuse.MOST_DATA)
        for entry in self._listings[handle][place : place + room // 32]:
            if (room := room - len(entry)) < 0:
                break
            page.append(entry)
        return b"".join(page)

    def _listing(self, folder: int) -> list[bytes]:
        status = os.fstat(folder)
        found = [(b".", status.st_ino, stat.S_IFDIR), (b"..", status.st_ino, stat.S_IFDIR)]
        with os.scandir(folder) as entries:
            found += [(os.fsencode(entry.name), entry.inode(), _kind(entry)) for entry in entries]
        return [
            fuse.listed(name, self._inode(status.st_dev, inode), kind, place)
            for place, (name, inode, kind) in enumerate(found, 1)
        ]


def _path(file: int) -> str:
    """It leads to that file and stops there, even if the file is a link."""
    return f"/proc/self/fd/{file}"


def _reopen(file: int, flags: int) -> int:
    """Opening a FIFO would already be felt by whoever holds its other end."""
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise OSError(errno.EACCES, "the guest has devices and pipes of its own")
    return os.open(_path(file), flags & _PASSED_FLAGS & ~os.O_EXCL | os.O_NONBLOCK)


def _kind(entry: os.DirEntry[str]) -> int:
    """0 makes the guest ask."""
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0


def _set_times(file: int, wanted: int, read: int, changed: int, read_part: int, changed_part: int) -> None:
    def part(given: int, asked: int, now: int) -> int:
        return _UTIME_OMIT if not wanted & asked else _UTIME_NOW if wanted & now else given

    parts = (part(read_part, fuse.SET_ATIME, fuse.ATIME_NOW), part(changed_part, fuse.SET_MTIME, fuse.MTIME_NOW))
    linux.utimensat(_path(file), struct.pack("qqqq", read, parts[0], changed, parts[1]))
