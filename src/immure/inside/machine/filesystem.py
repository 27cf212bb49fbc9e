"""Serve this process's root to a guest.

It runs inside the policy's container, with a workload's rights and no more. So it decides nothing: the host's kernel
allows or refuses each call, and a guest that has taken over its own kernel gains no file by it.
"""

from __future__ import annotations

import errno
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
_PASSED_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_SYNC | os.O_EXCL
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_EXCHANGE, _NOT_FOLLOWED = 2, 0x100


class Filesystem:
    def __init__(self, shared: Sequence[str], ids: Ids) -> None:
        self._nodes = nodes.Nodes({os.fsencode(path) for path in shared})
        self._ids = ids
        self._files: dict[int, Node] = {}
        self._listings: dict[int, list[bytes]] = {}
        self._opened_folders = 0
        self._devices: dict[int, int] = {}
        self._proc = os.stat("/proc").st_dev

    def operations(self) -> dict[int, Operation]:
        """Without the others, locks stay in the guest, and there are no extended attributes."""
        return {
            1: self._look_up,
            2: self._forget,
            3: self._get_attributes,
            4: self._set_attributes,
            5: lambda request: os.readlink(self._nodes[request.node].path()),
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
            29: self._release_folder,
            30: self._sync_folder,
            34: self._check_access,
            35: self._create,
            36: lambda request: None,  # An interruption. Every call ends soon without one.
            42: self._forget_many,
            43: self._allocate,
            45: lambda request: self._rename(request, *request.take("QI4x")),
        }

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

    def _found(self, folder: Node, name: bytes) -> bytes:
        status = os.lstat(folder.path(name))
        return self._entry(self._nodes.found(folder, name, status), status)

    def _look_up(self, request: Request) -> bytes:
        folder, name = self._nodes[request.node], request.name()
        try:
            return self._found(folder, name)
        except FileNotFoundError:
            folder.take(name)
            return fuse.entry(0, 0 if folder.is_shared else _QUIET, 0)

    def _forget(self, request: Request) -> None:
        self._nodes.forget(request.node, *request.take("Q"))

    def _forget_many(self, request: Request) -> None:
        for number, times in struct.iter_unpack("QQ", request.rest[8:]):
            self._nodes.forget(number, times)

    def _get_attributes(self, request: Request) -> bytes:
        node = self._nodes[request.node]
        try:
            status = _status(node.path_or_handle())
        except FileNotFoundError:  # The host has removed it.
            if not node.handles:
                raise
            status = os.fstat(next(iter(node.handles)))
        if node.handles and node.identity != nodes.identity(status):  # The host has replaced it.
            status = os.fstat(next(iter(node.handles)))
        return fuse.lasting(_SHARED_ATTRIBUTES if node.is_shared else _QUIET, self._attributes(node, status))

    def _set_attributes(self, request: Request) -> bytes:
        wanted, handle, size, *times, mode, user, group = request.take("I4xQQ8xqq8xII4xI4xII")
        node = self._nodes[request.node]
        file = self._file(handle) if wanted & fuse.SET_HANDLE else node.path_or_handle()
        if wanted & (fuse.SET_UID | fuse.SET_GID):
            user, group = self._ids.on_host(user, group)
            owners = (user if wanted & fuse.SET_UID else -1, group if wanted & fuse.SET_GID else -1)
            os.chown(file, *owners, follow_symlinks=isinstance(file, int))
        if wanted & fuse.SET_MODE:
            os.chmod(file, stat.S_IMODE(mode))
        if wanted & fuse.SET_SIZE:
            os.truncate(file, size)
        if wanted & (fuse.SET_ATIME | fuse.SET_MTIME):
            _set_times(file, wanted, *times)
        return fuse.lasting(_SHARED_ATTRIBUTES if node.is_shared else _QUIET, self._attributes(node, _status(file)))

    def _made(self, request: Request, name: bytes) -> bytes:
        folder = self._nodes[request.node]
        self._ids.hand_over(folder.path(name), request.user, request.group)
        folder.take(name)
        return self._found(folder, name)

    def _make_link(self, request: Request) -> bytes:
        name = request.name()
        os.symlink(request.text(), self._nodes[request.node].path(name))
        return self._made(request, name)

    def _make_node(self, request: Request) -> bytes:
        (mode,), name = request.take("I12x"), request.name()
        os.mknod(self._nodes[request.node].path(name), mode)
        return self._made(request, name)

    def _make_folder(self, request: Request) -> bytes:
        (mode,), name = request.take("I4x"), request.name()
        os.mkdir(self._nodes[request.node].path(name), stat.S_IMODE(mode))
        return self._made(request, name)

    def _remove(self, request: Request, *, is_folder: bool) -> bytes:
        folder, name = self._nodes[request.node], request.name()
        (os.rmdir if is_folder else os.unlink)(folder.path(name))
        folder.take(name)
        return b""

    def _rename(self, request: Request, to: int, flags: int) -> bytes:
        source, target = self._nodes[request.node], self._nodes[to]
        old, new = request.name(), request.name()
        linux.renameat2(source.path(old), target.path(new), flags)
        moved, displaced = source.take(old), target.take(new)
        if moved:
            target.give(new, moved)
            moved.identity = nodes.identity(os.lstat(target.path(new)))  # An overlay may have copied it up.
        if displaced and flags & _EXCHANGE:
            source.give(old, displaced)
        return b""

    def _link(self, request: Request) -> bytes:
        """Both names get one node, so that a mapping of either is the same memory."""
        node, folder, name = self._nodes[request.take("Q")[0]], self._nodes[request.node], request.name()
        os.link(node.path(), folder.path(name), follow_symlinks=False)
        status = os.lstat(folder.path(name))
        folder.give(name, node)
        node.lookups += 1
        return self._entry(node, status)

    def _open_regular(self, path: bytes, flags: int, more: int, mode: int = 0) -> tuple[int, os.stat_result]:
        # The guest writes a mapping back through any handle that can read and write, so that kind must not append.
        passed = flags & (_PASSED_FLAGS | (os.O_APPEND if flags & os.O_ACCMODE == os.O_WRONLY else 0))
        handle = os.open(path, passed | more | os.O_NONBLOCK | os.O_NOCTTY, mode)
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode) or status.st_dev == self._proc:
            os.close(handle)
            raise OSError(errno.EACCES, "the guest has devices and processes of its own")
        return handle, status

    def _opened(self, node: Node, handle: int, status: os.stat_result) -> bytes:
        self._files[handle] = node
        node.handles.add(handle)
        node.identity = nodes.identity(status)
        before, node.version = node.version, (status.st_ino, status.st_size, status.st_ctime_ns)
        return fuse.opened(handle, fuse.NO_FLUSH | (fuse.KEEP_CACHE if before == node.version else 0))

    def _open(self, request: Request) -> bytes:
        node, (flags,) = self._nodes[request.node], request.take("I")
        file = node.path_or_handle()
        path, more = (b"/proc/self/fd/%d" % file, 0) if isinstance(file, int) else (file, os.O_NOFOLLOW)
        return self._opened(node, *self._open_regular(path, flags, more))

    def _create(self, request: Request) -> bytes:
        (flags, mode), name = request.take("II8x"), request.name()
        folder = self._nodes[request.node]
        handle, _ = self._open_regular(folder.path(name), flags, os.O_CREAT | os.O_NOFOLLOW, stat.S_IMODE(mode))
        try:
            entry = self._made(request, name)
        except OSError:
            os.close(handle)
            raise
        return entry + self._opened(folder.children[name], handle, os.fstat(handle))

    def _file(self, handle: int) -> int:
        if handle not in self._files:
            raise OSError(errno.EBADF, "the guest has not opened that")
        return handle

    def _read(self, request: Request) -> bytes:
        handle, offset, size = request.take("QQI")
        return os.pread(self._file(handle), min(size, fuse.MOST_DATA), offset)

    def _write(self, request: Request) -> bytes:
        handle, offset = request.take("QQ24x")
        return struct.pack("I4x", os.pwrite(self._file(handle), request.rest, offset))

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
        os.close(handle)
        return b""

    def _describe_space(self, request: Request) -> bytes:
        space = os.statvfs(self._nodes[request.node].path_or_handle())
        counts = (space.f_blocks, space.f_bfree, space.f_bavail, space.f_files, space.f_ffree)
        return struct.pack("5QIII28x", *counts, space.f_bsize, space.f_namemax, space.f_frsize)

    def _check_access(self, request: Request) -> bytes:
        file = self._nodes[request.node].path_or_handle()
        if isinstance(file, bytes) and not os.access(file, request.take("I")[0] & 7):
            raise OSError(errno.EACCES, "the host says no")
        return b""

    def _open_folder(self, request: Request) -> bytes:
        os.close(os.open(self._nodes[request.node].path(), os.O_RDONLY | os.O_DIRECTORY))
        self._opened_folders += 1
        return fuse.opened(self._opened_folders)

    def _list(self, request: Request) -> bytes:
        handle, place, room = request.take("QQI")
        if place == 0 or handle not in self._listings:
            self._listings[handle] = self._listing(self._nodes[request.node].path())
        page, room = [], min(room, fuse.MOST_DATA)
        for entry in self._listings[handle][place : place + room // 32]:
            if (room := room - len(entry)) < 0:
                break
            page.append(entry)
        return b"".join(page)

    def _listing(self, path: bytes) -> list[bytes]:
        status = os.lstat(path)
        found = [(b".", status.st_ino, stat.S_IFDIR), (b"..", status.st_ino, stat.S_IFDIR)]
        with os.scandir(path) as entries:
            found += [(entry.name, entry.inode(), _kind(entry)) for entry in entries]
        return [
            fuse.listed(name, self._inode(status.st_dev, inode), kind, place)
            for place, (name, inode, kind) in enumerate(found, 1)
        ]

    def _release_folder(self, request: Request) -> bytes:
        self._listings.pop(request.take("Q")[0], None)
        return b""

    def _sync_folder(self, request: Request) -> bytes:
        folder = os.open(self._nodes[request.node].path(), os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        return b""


def _status(file: bytes | int) -> os.stat_result:
    return os.fstat(file) if isinstance(file, int) else os.lstat(file)


def _kind(entry: os.DirEntry[bytes]) -> int:
    """0 makes the guest ask."""
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0


def _set_times(file: bytes | int, wanted: int, read: int, changed: int, read_part: int, changed_part: int) -> None:
    def part(given: int, asked: int, now: int) -> int:
        return _UTIME_OMIT if not wanted & asked else _UTIME_NOW if wanted & now else given

    parts = (part(read_part, fuse.SET_ATIME, fuse.ATIME_NOW), part(changed_part, fuse.SET_MTIME, fuse.MTIME_NOW))
    times = struct.pack("qqqq", read, parts[0], changed, parts[1])
    if isinstance(file, int):
        linux.utimensat(f"/proc/self/fd/{file}", times)
    else:
        linux.utimensat(os.fsdecode(file), times, _NOT_FOLLOWED)
