"""init's side of watching a folder for changes."""

from __future__ import annotations

import errno
import os
import select
import socket
import struct

from immure.inside import files, linux, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.wire import Message

    Waits = Iterator[tuple[int, int]]

MOST_FOLDERS = 10_000

_KINDS = {0x2: "write", 0x4: "chmod", 0x40: "rename", 0x80: "create", 0x100: "create", 0x200: "remove"}
_OVERFLOW, _IGNORED, _ONLY_FOLDER, _NO_FOLLOW, _IS_FOLDER = 0x4000, 0x8000, 0x1000000, 0x2000000, 0x40000000
_HEAD = struct.Struct("iIII")


def watch(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Says `done` once it is watching, then reports each change until the channel is closed."""
    descriptors.append(os.open(order["path"], os.O_RDONLY | os.O_DIRECTORY))
    files.require_allowed(descriptors[-1])
    descriptors.append(source := linux.inotify_init())
    tree = _Tree(source, os.path.realpath(order["path"]), is_recursive=order["recursive"])
    for _ in tree.add(""):
        yield channel.fileno(), select.POLLOUT  # Ready at once; it lets other orders in.
    wire.send(channel, {"kind": "done"})
    with select.epoll() as either:
        either.register(source, select.EPOLLIN)
        either.register(channel, select.EPOLLIN)
        while True:
            yield either.fileno(), select.POLLIN
            if any(descriptor != source for descriptor, _ in either.poll(0)):
                return
            for name, how in tree.changes():
                yield channel.fileno(), select.POLLOUT
                wire.send(channel, {"kind": "changed", "name": name, "how": how})


class _Tree:
    def __init__(self, source: int, root: str, *, is_recursive: bool) -> None:
        self._source, self._root, self._is_recursive = source, root, is_recursive
        self._folders: dict[int, str] = {}

    def add(self, top: str) -> Iterator[str]:
        """Watch a folder. Gives every name beneath it, if the watch is recursive."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if len(self._folders) >= MOST_FOLDERS:
                raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
            try:
                path, wanted = os.path.join(self._root, folder), sum(_KINDS) | _ONLY_FOLDER | _NO_FOLLOW
                self._folders[linux.inotify_add_watch(self._source, path.rstrip("/") or "/", wanted)] = folder
                entries = list(os.scandir(path)) if self._is_recursive else []
            except OSError as error:
                if not folder or error.errno == errno.ENOSPC:
                    raise
                continue  # It has gone, or is closed.
            for entry in entries:
                pending += [os.path.join(folder, entry.name)] * entry.is_dir(follow_symlinks=False)
                yield os.path.join(folder, entry.name)

    def changes(self) -> Iterator[tuple[str, str]]:
        data, place = os.read(self._source, 65536), 0
        while place < len(data):
            number, mask, _, length = _HEAD.unpack_from(data, place)
            place += _HEAD.size + length
            if mask & _OVERFLOW:
                raise OSError(errno.EOVERFLOW, os.strerror(errno.EOVERFLOW))
            if mask & _IGNORED:
                self._folders.pop(number, None)
            elif number in self._folders and length and (kind := _KINDS.get(mask & ~_IS_FOLDER)):
                name = os.path.join(self._folders[number], os.fsdecode(data[place - length : place].rstrip(b"\0")))
                yield name, kind
                if kind == "create" and mask & _IS_FOLDER and self._is_recursive:
                    # What was made in it before its watch began has no event of its own.
                    yield from ((each, "create") for each in self.add(name))
