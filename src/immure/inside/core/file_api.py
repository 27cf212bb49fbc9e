"""init's side of the files API. Paths are followed here, inside the wall, with the workload's own rights."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import stat
from collections.abc import Iterator

from immure.inside.core import file_details, tree_stream, wire
from immure.inside.core.wire import Message, Waits

_BLOCK = 65536
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# A name takes at most 255 * 6 bytes as JSON, so this many always fit in a packet.
_NAMES_PER_PACKET = 32
# A batch of details is sent once it is this long, so that the longest further file would still have fitted.
_DETAILS_PER_PACKET = 8192

#: The devices of file systems that init can read and the workload cannot.
forbidden_devices: set[int] = set()


def require_allowed(file: int) -> None:
    if forbidden_devices and os.fstat(file).st_dev in forbidden_devices:
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def read(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    pipe = descriptors[0]
    file = _open_regular(request["path"], os.O_RDONLY, descriptors)
    if os.fstat(file).st_size > request["limit"]:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    yield from _send_blocks(iter(lambda: os.read(file, _BLOCK), b""), pipe, channel)


def download(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    def admits(_: str, file: int) -> bool:
        require_allowed(file)
        return True

    with contextlib.closing(tree_stream.pack(request["path"], admits)) as blocks:
        yield from _send_blocks(blocks, descriptors[0], channel)


def _send_blocks(blocks: Iterator[bytes], pipe: int, channel: socket.socket) -> Waits:
    os.set_blocking(pipe, False)
    for block in blocks:
        while block:
            yield pipe, select.POLLOUT
            block = block[os.write(pipe, block) :]
    wire.send(channel, {"kind": "done"})


def write(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    pipe = descriptors[0]
    _make_parents(request["path"])
    is_new = not os.path.lexists(request["path"])
    file = _open_regular(request["path"], os.O_WRONLY | os.O_CREAT, descriptors)
    if "namespace" in request:  # Before the content, so that a file that cannot take the attributes stays as it was.
        try:
            file_details.replace_attributes(file, request["namespace"], request["attributes"])
        except OSError:
            if is_new:
                os.unlink(request["path"])
            raise
    os.ftruncate(file, 0)
    if request["mode"] is not None:
        os.fchmod(file, request["mode"])
    while True:
        yield pipe, select.POLLIN
        if not (block := os.read(pipe, _BLOCK)):
            break
        while block:
            block = block[os.write(file, block) :]
    # Before the reply: a file that is open for writing cannot be executed.
    os.close(descriptors.pop())
    wire.send(channel, {"kind": "done"})


def upload(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    with contextlib.closing(_Unpacker(request["path"])) as unpacker:
        parser = tree_stream.Parser()
        while not parser.has_ended:
            yield descriptors[0], select.POLLIN
            if not (block := os.read(descriptors[0], _BLOCK)):
                raise OSError(errno.EPROTO, "The stream of files was cut short")
            for item in parser.feed(block):
                unpacker.add(item)
    wire.send(channel, {"kind": "done"})


class _Unpacker:
    """Writes an upload. A file replaces another only once it is whole, and an unfinished one is removed."""

    def __init__(self, path: str) -> None:
        self._named = self._latest = path.rstrip("/")
        self._top = path
        self._folders = tree_stream.Folders(None, self._top)
        self._file: tree_stream.NewFile | None = None
        self._replaced: str | None = None

    def add(self, item: tree_stream.Entry | bytes | None) -> None:
        with tree_stream.naming(self._latest):
            if isinstance(item, bytes):
                if self._file:
                    self._file.write(item)
                return
            self._complete_file()
            self._folders.complete(item.depth if item else 0)
        if item and not item.is_special:
            self._latest = self._named + item.path
            with tree_stream.naming(self._latest):
                self._begin(item)

    def _begin(self, entry: tree_stream.Entry) -> None:
        if entry.kind != stat.S_IFDIR and not entry.depth and self._top.endswith("/"):
            raise OSError(errno.EISDIR, tree_stream.IS_A_FOLDER)
        if not entry.depth:
            _make_parents(self._top.rstrip("/"))
        if entry.kind == stat.S_IFDIR:
            self._folders.enter(entry)
            return
        folder, name = self._folders.place_of(entry)
        try:
            if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
                raise OSError(errno.EISDIR, tree_stream.IS_A_FOLDER)
            self._replaced = name
            name = os.path.join(os.path.dirname(name), tree_stream.TEMPORARY + os.urandom(8).hex())
        except FileNotFoundError:
            self._replaced = None
        self._file = tree_stream.NewFile(entry, folder, name)

    def _complete_file(self) -> None:
        if file := self._file:
            file.complete()
            if self._replaced:
                os.rename(file.name, self._replaced, src_dir_fd=file.folder, dst_dir_fd=file.folder)
            self._file = None

    def close(self) -> None:
        with contextlib.closing(self._folders), contextlib.suppress(OSError):
            if self._file:
                os.unlink(self._file.name, dir_fd=self._file.folder)
        if self._file:
            self._file.close()


def _make_parents(path: str) -> None:
    """Make the missing folders above a path. `os.makedirs` recurses, so a deep path would end init."""
    missing = []
    while (path := os.path.dirname(path)) and not os.path.lexists(path):
        missing.append(path)
    for folder in reversed(missing):
        try:
            os.mkdir(folder)
        except FileExistsError:
            continue


def describe(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    path = request["path"]
    wire.send(channel, {"kind": "entries", "entries": [_entry(os.path.basename(path.rstrip("/")), os.lstat(path))]})
    wire.send(channel, {"kind": "done"})
    return iter(())


def examine(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    path = request["path"]
    details = file_details.examine(path, os.path.basename(path.rstrip("/")), request["namespace"], forbidden_devices)
    wire.send(channel, {"kind": "examined", "files": [details]})
    wire.send(channel, {"kind": "done"})
    return iter(())


def examine_folder(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    descriptors.append(os.open(request["path"], os.O_RDONLY | os.O_DIRECTORY))
    require_allowed(descriptors[-1])
    batch, length = [], 0
    with os.scandir(descriptors[-1]) as entries:
        for entry in entries:
            path = os.path.join(request["path"], entry.name)
            with contextlib.suppress(FileNotFoundError):
                batch.append(file_details.examine(path, entry.name, request["namespace"], forbidden_devices))
                length += len(ascii(batch[-1]))
            if length > _DETAILS_PER_PACKET:
                yield channel.fileno(), select.POLLOUT
                wire.send(channel, {"kind": "examined", "files": batch})
                batch, length = [], 0
    yield channel.fileno(), select.POLLOUT
    wire.send(channel, {"kind": "examined", "files": batch})
    wire.send(channel, {"kind": "done"})


def make_folder(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    _make_parents(path := request["path"].rstrip("/") or request["path"])
    os.mkdir(path)
    wire.send(channel, {"kind": "done"})
    return iter(())


def move(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    os.lstat(request["path"])  # Fail on a missing source before making the destination's folders.
    _make_parents(request["to"].rstrip("/"))
    os.rename(request["path"], request["to"])
    wire.send(channel, {"kind": "done"})
    return iter(())


def list_folder(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    folder = os.open(request["path"], os.O_RDONLY | os.O_DIRECTORY)
    descriptors.append(folder)
    require_allowed(folder)
    batch = []
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                batch.append(_entry(entry.name, entry.stat(follow_symlinks=False)))
            except FileNotFoundError:
                continue
            if len(batch) == _NAMES_PER_PACKET:
                yield channel.fileno(), select.POLLOUT
                wire.send(channel, {"kind": "entries", "entries": batch})
                batch = []
    wire.send(channel, {"kind": "entries", "entries": batch})
    wire.send(channel, {"kind": "done"})


def remove(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    path = request["path"].rstrip("/")
    # rmdir refuses these too, but only after the folder has been emptied.
    if request["path"] and os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    else:
        if request["recursive"]:
            path = os.path.realpath(path)  # Other requests change the current folder meanwhile.
            yield from _remove_contents(path, channel, descriptors)
        os.rmdir(path)
    wire.send(channel, {"kind": "done"})


def _remove_contents(path: str, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Remove everything beneath a folder. `descriptors` is the stack of open folders, so an error closes them."""
    descriptors.append(os.open(path, _FOLDER))
    pending = [os.listdir(descriptors[-1])]
    while pending:
        yield channel.fileno(), select.POLLOUT  # This is ready at once, and lets init serve other requests.
        if not pending[-1]:
            pending.pop()
            os.close(descriptors.pop())
            if pending:
                os.rmdir(pending[-1].pop(), dir_fd=descriptors[-1])
        elif stat.S_ISDIR(os.lstat(pending[-1][-1], dir_fd=descriptors[-1]).st_mode):
            descriptors.append(os.open(pending[-1][-1], _FOLDER, dir_fd=descriptors[-1]))
            pending.append(os.listdir(descriptors[-1]))
        else:
            os.unlink(pending[-1].pop(), dir_fd=descriptors[-1])


def _open_regular(path: str, flags: int, descriptors: list[int]) -> int:
    # O_NONBLOCK, or a FIFO under this name would hang init.
    file = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    descriptors.append(file)
    require_allowed(file)
    mode = os.fstat(file).st_mode
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISREG(mode):
        raise OSError(errno.EINVAL, "not a regular file")
    return file


def _entry(name: str, status: os.stat_result) -> tuple[str, int, int, float]:
    return name, status.st_mode, status.st_size, status.st_mtime


#: The requests that write, and whose system calls must therefore go through the file broker.
WRITING = ("write", "upload", "mkdir", "move", "remove")

HANDLERS = {
    "read": read,
    "write": write,
    "upload": upload,
    "download": download,
    "stat": describe,
    "examine": examine,
    "examine_folder": examine_folder,
    "list": list_folder,
    "mkdir": make_folder,
    "move": move,
    "remove": remove,
}
