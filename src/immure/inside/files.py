"""init's side of the files API. Paths are followed here, inside the wall, with the workload's own rights."""

from __future__ import annotations

import errno
import os
import select
import socket
import stat

from immure.inside import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.wire import Message

    Waits = Iterator[tuple[int, int]]

_BLOCK = 65536
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
# A name takes at most 255 * 6 bytes as JSON, so this many always fit in a packet.
_NAMES_PER_PACKET = 32

#: The devices of file systems that init can read and the workload cannot.
off_limits: set[int] = set()


def require_allowed(file: int) -> None:
    if off_limits and os.fstat(file).st_dev in off_limits:
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def read(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    pipe = descriptors[0]
    file = _open_regular(order["path"], os.O_RDONLY, descriptors)
    if os.fstat(file).st_size > order["limit"]:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    os.set_blocking(pipe, False)
    while block := os.read(file, _BLOCK):
        while block:
            yield pipe, select.POLLOUT
            block = block[os.write(pipe, block) :]
    wire.send(channel, {"kind": "done"})


def write(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    pipe = descriptors[0]
    _make_parents(order["path"])
    file = _open_regular(order["path"], os.O_WRONLY | os.O_CREAT, descriptors)
    os.ftruncate(file, 0)
    if order["mode"] is not None:
        os.fchmod(file, order["mode"])
    while True:
        yield pipe, select.POLLIN
        if not (block := os.read(pipe, _BLOCK)):
            break
        while block:
            block = block[os.write(file, block) :]
    # Before the reply: a file that is open for writing cannot be executed.
    os.close(descriptors.pop())
    wire.send(channel, {"kind": "done"})


def _make_parents(path: str) -> None:
    """Not `os.makedirs`, which recurses: a deep path would end init."""
    missing = []
    while (path := os.path.dirname(path)) and not os.path.lexists(path):
        missing.append(path)
    for folder in reversed(missing):
        try:
            os.mkdir(folder)
        except FileExistsError:
            continue


def describe(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    path = order["path"]
    wire.send(channel, {"kind": "entries", "entries": [_entry(os.path.basename(path.rstrip("/")), os.lstat(path))]})
    wire.send(channel, {"kind": "done"})
    return iter(())


def follow(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """A link's text, as the name of what it leads to. That has no mode if there is nothing there."""
    descriptors.append(os.open(order["path"], os.O_PATH | os.O_NOFOLLOW))
    require_allowed(descriptors[-1])
    text = os.readlink("", dir_fd=descriptors[-1])
    entry = _entry(text, os.stat(order["path"])) if os.path.exists(order["path"]) else (text, 0, 0, 0.0)
    wire.send(channel, {"kind": "entries", "entries": [entry]})
    wire.send(channel, {"kind": "done"})
    return iter(())


def make_folder(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    _make_parents(path := order["path"].rstrip("/") or order["path"])
    os.mkdir(path)
    wire.send(channel, {"kind": "done"})
    return iter(())


def move(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    os.lstat(order["path"])  # Before any folder is made for it.
    _make_parents(order["to"].rstrip("/"))
    os.rename(order["path"], order["to"])
    wire.send(channel, {"kind": "done"})
    return iter(())


def list_folder(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    folder = os.open(order["path"], os.O_RDONLY | os.O_DIRECTORY)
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


def remove(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    path = order["path"].rstrip("/")
    if order["path"] and os.path.basename(path) in (
        "",
        ".",
        "..",
    ):  # rmdir refuses these, but only once it is too late.
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    else:
        if order["recursive"]:
            path = os.path.realpath(path)  # Other orders change the current folder meanwhile.
            yield from _empty(path, channel, descriptors)
        os.rmdir(path)
    wire.send(channel, {"kind": "done"})


def _empty(path: str, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Remove everything beneath a folder. `descriptors` is the stack of open folders, so an error closes them."""
    descriptors.append(os.open(path, _FOLDER))
    pending = [os.listdir(descriptors[-1])]
    while pending:
        yield channel.fileno(), select.POLLOUT  # Ready at once; it lets other orders in.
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


HANDLERS = {
    "read": read,
    "write": write,
    "stat": describe,
    "follow": follow,
    "list": list_folder,
    "mkdir": make_folder,
    "move": move,
    "remove": remove,
}
