"""A FUSE server that serves this process's root to a micro-VM's guest.

It runs in a container under the sandbox's policy, with a workload's rights and no more. So it makes no access
decisions: the host's kernel allows or refuses each call, and even a compromised guest kernel reaches no more files.
"""

from __future__ import annotations

import errno
import fcntl
import functools
import os
import stat
import struct
from collections.abc import Sequence

from immure.inside.core import linux
from immure.inside.vm import fuse, nodes
from immure.inside.vm.fuse import FuseRequest, Operation
from immure.inside.vm.ids import Ids
from immure.inside.vm.nodes import Node

# Seconds for which the guest may cache an answer. In a folder shared with the host, it looks a file up every time.
_PRIVATE_TTL, _SHARED_FOLDER_TTL, _SHARED_ATTRIBUTES_TTL = 30, 0.1, 1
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
        #: The descriptors to close when the current request has been answered.
        self._call_descriptors: list[int] = []

    def operations(self) -> dict[int, Operation]:
        """Return the handler for each FUSE opcode. Locks are left to the guest, and xattrs are not supported."""
        table: dict[int, Operation] = {
            1: self._look_up,
            2: self._forget,
            3: self._get_attributes,
            4: self._set_attributes,
            5: lambda request: os.readlink(b"", dir_fd=self._open_node(request.node)),
            6: self._make_link,
            8: self._make_node,
            9: self._make_folder,
            10: lambda request: self._remove(request, is_folder=False),
            11: lambda request: self._remove(request, is_folder=True),
            12: lambda request: self._rename(request, request.unpack("Q")[0], 0),
            13: self._link,
            14: self._open,
            15: self._read,
            16: self._write,
            17: self._describe_space,
            18: self._release,
            20: self._sync,
            26: fuse.init_reply,
            27: self._open_folder,
            28: self._list,
            29: self._release,
            30: self._sync,
            34: self._check_access,
            35: self._create,
            36: lambda request: None,  # FUSE_INTERRUPT is ignored, since every call ends soon anyway.
            42: self._forget_many,
            43: self._allocate,
            45: lambda request: self._rename(request, *request.unpack("QI4x")),
        }
        return {code: functools.partial(self._call, operation) for code, operation in table.items()}

    def _call(self, operation: Operation, request: FuseRequest) -> bytes | None:
        try:
            return operation(request)
        finally:
            while self._call_descriptors:
                os.close(self._call_descriptors.pop())

    def _open_node(self, number: int) -> int:
        self._call_descriptors.append(self._nodes.open_node(self._nodes[number]))
        return self._call_descriptors[-1]

    def _inode(self, device: int, inode: int) -> int:
        """Return an inode number that is unique across the host's devices, since the guest sees only one device."""
        return inode ^ (self._devices.setdefault(device, len(self._devices)) & 0xFFFF) << 48

    def _attributes(self, node: Node, status: os.stat_result) -> bytes:
        node.identity = nodes.identity(status)
        owners = self._ids.in_guest(status.st_uid, status.st_gid)
        mode = status.st_mode
        # The guest has one mount for everything, and only the image's overlay may have set-id programs.
        if self._ids.has_many and stat.S_ISREG(mode) and (node.is_shared or node.is_stable):
            mode &= ~(stat.S_ISUID | stat.S_ISGID)
        return fuse.attributes(status, self._inode(status.st_dev, status.st_ino), mode, *owners)

    def _entry(self, node: Node, status: os.stat_result) -> bytes:
        described = self._attributes(node, status)
        if not node.is_shared:
            return fuse.entry(node.number, _PRIVATE_TTL, _PRIVATE_TTL, described)
        name_ttl = _SHARED_FOLDER_TTL if stat.S_ISDIR(status.st_mode) else 0
        return fuse.entry(node.number, name_ttl, _SHARED_ATTRIBUTES_TTL, described)

    def _found(self, request: FuseRequest, folder: int, name: bytes) -> bytes:
        status = os.lstat(name, dir_fd=folder)
        return self._entry(self._nodes.look_up(self._nodes[request.node], name, status), status)

    def _look_up(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        folder = self._open_node(request.node)
        name = request.name()
        try:
            return self._found(request, folder, name)
        except FileNotFoundError:
            node.remove_child(name)
            return fuse.entry(0, 0 if node.is_shared else _PRIVATE_TTL, 0)

    def _forget(self, request: FuseRequest) -> None:
        self._nodes.forget(request.node, *request.unpack("Q"))

    def _forget_many(self, request: FuseRequest) -> None:
        for number, times in struct.iter_unpack("QQ", request.rest[8:]):
            self._nodes.forget(number, times)

    def _get_attributes(self, request: FuseRequest) -> bytes:
        return self._described(self._nodes[request.node], self._open_node(request.node))

    def _described(self, node: Node, file: int) -> bytes:
        ttl = _SHARED_ATTRIBUTES_TTL if node.is_shared else _PRIVATE_TTL
        return fuse.attributes_reply(ttl, self._attributes(node, os.fstat(file)))

    def _set_attributes(self, request: FuseRequest) -> bytes:
        wanted, handle, size, *times, mode, user, group = request.unpack("I4xQQ8xqq8xII4xI4xII")
        file = self._file(handle) if wanted & fuse.SET_HANDLE else self._open_node(request.node)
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

    def _made(self, request: FuseRequest, folder: int, name: bytes) -> bytes:
        self._ids.hand_over(folder, name, request.user, request.group)
        self._nodes[request.node].remove_child(name)
        return self._found(request, folder, name)

    def _make_link(self, request: FuseRequest) -> bytes:
        name = request.name()
        folder = self._open_node(request.node)
        os.symlink(request.text(), name, dir_fd=folder)
        return self._made(request, folder, name)

    def _make_node(self, request: FuseRequest) -> bytes:
        (mode,), name, folder = request.unpack("I12x"), request.name(), self._open_node(request.node)
        os.mknod(name, mode, dir_fd=folder)
        return self._made(request, folder, name)

    def _make_folder(self, request: FuseRequest) -> bytes:
        (mode,), name, folder = request.unpack("I4x"), request.name(), self._open_node(request.node)
        os.mkdir(name, stat.S_IMODE(mode), dir_fd=folder)
        return self._made(request, folder, name)

    def _remove(self, request: FuseRequest, *, is_folder: bool) -> bytes:
        name = request.name()
        (os.rmdir if is_folder else os.unlink)(name, dir_fd=self._open_node(request.node))
        self._nodes[request.node].remove_child(name)
        return b""

    def _rename(self, request: FuseRequest, to: int, flags: int) -> bytes:
        source, target = self._nodes[request.node], self._nodes[to]
        old = request.name()
        new = request.name()
        folder = self._open_node(to)
        linux.renameat2(self._open_node(request.node), old, folder, new, flags)
        moved = source.remove_child(old)
        displaced = target.remove_child(new)
        if moved and moved.matches(status := os.lstat(new, dir_fd=folder)):
            target.add_child(new, moved)
            moved.identity = nodes.identity(status)  # An overlay may have copied it up.
        if displaced and flags & _EXCHANGE:
            source.add_child(old, displaced)
        return b""

    def _link(self, request: FuseRequest) -> bytes:
        """Make a hard link. Both names get one node, so that mappings of either share the same memory."""
        node = self._nodes[request.unpack("Q")[0]]
        name = request.name()
        folder = self._open_node(request.node)
        os.link(_path(self._open_node(node.number)), name, dst_dir_fd=folder, follow_symlinks=True)
        self._nodes[request.node].add_child(name, node)
        node.lookups += 1
        return self._entry(node, os.lstat(name, dir_fd=folder))

    def _opened(self, node: Node, handle: int) -> bytes:
        self._files[handle] = node
        node.handles.add(handle)
        status = os.fstat(handle)
        node.identity = nodes.identity(status)
        before, node.version = node.version, (status.st_ino, status.st_size, status.st_ctime_ns)
        return fuse.opened(handle, fuse.NO_FLUSH | (fuse.KEEP_CACHE if before == node.version else 0))

    def _open(self, request: FuseRequest) -> bytes:
        return self._opened(self._nodes[request.node], _reopen(self._open_node(request.node), *request.unpack("I")))

    def _create(self, request: FuseRequest) -> bytes:
        (flags, mode), name, folder = request.unpack("II8x"), request.name(), self._open_node(request.node)
        try:
            handle = os.open(name, flags & _PASSED_FLAGS | os.O_CREAT | os.O_EXCL, stat.S_IMODE(mode), dir_fd=folder)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            raise OSError(errno.ESTALE, "the host has just made it, so the guest must look again") from None
        self._call_descriptors.append(handle)
        entry = self._made(request, folder, name)
        return entry + self._opened(self._nodes[request.node].children[name], os.dup(handle))

    def _file(self, handle: int) -> int:
        if handle not in self._files:
            raise OSError(errno.EBADF, "the guest has not opened that")
        return handle

    def _read(self, request: FuseRequest) -> bytes:
        handle, offset, size = request.unpack("QQI")
        return os.pread(self._file(handle), min(size, fuse.MAX_DATA), offset)

    def _write(self, request: FuseRequest) -> bytes:
        """Write to a file. An append uses the host's O_APPEND, since the guest's idea of the size may be stale."""
        handle, offset, origin, flags = request.unpack("QQ4xI8xI4x")
        fcntl.fcntl(self._file(handle), fcntl.F_SETFL, 0 if origin & _FROM_A_MAPPING else flags & os.O_APPEND)
        return struct.pack("I4x", os.pwrite(handle, request.rest, offset))

    def _allocate(self, request: FuseRequest) -> bytes:
        handle, offset, length, mode = request.unpack("QQQI")
        if mode:
            raise OSError(errno.EOPNOTSUPP, "only plain allocation is passed on")
        os.posix_fallocate(self._file(handle), offset, length)
        return b""

    def _sync(self, request: FuseRequest) -> bytes:
        os.fsync(self._file(request.unpack("Q")[0]))
        return b""

    def _release(self, request: FuseRequest) -> bytes:
        (handle,) = request.unpack("Q")
        self._files.pop(handle).handles.remove(handle)
        self._listings.pop(handle, None)
        os.close(handle)
        return b""

    def _describe_space(self, request: FuseRequest) -> bytes:
        space = os.statvfs(self._open_node(request.node))
        counts = (space.f_blocks, space.f_bfree, space.f_bavail, space.f_files, space.f_ffree)
        return struct.pack("5QIII28x", *counts, space.f_bsize, space.f_namemax, space.f_frsize)

    def _check_access(self, request: FuseRequest) -> bytes:
        if not os.access(_path(self._open_node(request.node)), request.unpack("I")[0] & 7):
            raise OSError(errno.EACCES, "the host says no")
        return b""

    def _open_folder(self, request: FuseRequest) -> bytes:
        handle = os.open(_path(self._open_node(request.node)), os.O_RDONLY | os.O_DIRECTORY)
        node = self._files[handle] = self._nodes[request.node]
        node.handles.add(handle)
        return fuse.opened(handle)

    def _list(self, request: FuseRequest) -> bytes:
        handle, offset, room = request.unpack("QQI")
        if offset == 0 or handle not in self._listings:
            self._listings[handle] = self._listing(self._file(handle))
        page = []
        room = min(room, fuse.MAX_DATA)
        for entry in self._listings[handle][offset : offset + room // 32]:
            if (room := room - len(entry)) < 0:
                break
            page.append(entry)
        return b"".join(page)

    def _listing(self, folder: int) -> list[bytes]:
        status = os.fstat(folder)
        look_up = [(b".", status.st_ino, stat.S_IFDIR), (b"..", status.st_ino, stat.S_IFDIR)]
        with os.scandir(folder) as entries:
            look_up += [(os.fsencode(entry.name), entry.inode(), _kind(entry)) for entry in entries]
        return [
            fuse.directory_entry(name, self._inode(status.st_dev, inode), kind, offset)
            for offset, (name, inode, kind) in enumerate(look_up, 1)
        ]


def _path(file: int) -> str:
    """Return a path that leads to an open file and stops there, even if the file is a link."""
    return f"/proc/self/fd/{file}"


def _reopen(file: int, flags: int) -> int:
    """Reopen a regular file, and refuse any other kind. Even opening a FIFO would affect its other end."""
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise OSError(errno.EACCES, "the guest has devices and pipes of its own")
    return os.open(_path(file), flags & _PASSED_FLAGS & ~os.O_EXCL | os.O_NONBLOCK)


def _kind(entry: os.DirEntry[str]) -> int:
    """Return an entry's file type, or 0, which makes the guest ask."""
    if entry.is_symlink():
        return stat.S_IFLNK
    if entry.is_dir():
        return stat.S_IFDIR
    return stat.S_IFREG if entry.is_file() else 0


def _set_times(file: int, wanted: int, atime: int, mtime: int, atime_ns: int, mtime_ns: int) -> None:
    def nanoseconds(given: int, asked: int, now: int) -> int:
        if not wanted & asked:
            return _UTIME_OMIT
        return _UTIME_NOW if wanted & now else given

    atime_ns = nanoseconds(atime_ns, fuse.SET_ATIME, fuse.ATIME_NOW)
    mtime_ns = nanoseconds(mtime_ns, fuse.SET_MTIME, fuse.MTIME_NOW)
    linux.utimensat(_path(file), struct.pack("qqqq", atime, atime_ns, mtime, mtime_ns))
