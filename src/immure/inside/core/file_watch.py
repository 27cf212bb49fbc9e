"""Watch a folder with inotify, in a sandbox's init process, and report its changes to the supervisor."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
from collections.abc import Iterator

from immure.inside.core import file_api, file_details, linux, wire
from immure.inside.core.wire import Message, Waits

MAX_FOLDERS = 10_000

_KINDS = {
    linux.IN_MODIFY: "write",
    linux.IN_ATTRIB: "chmod",
    linux.IN_MOVED_FROM: "rename",
    linux.IN_MOVED_TO: "create",
    linux.IN_CREATE: "create",
    linux.IN_DELETE: "remove",
}
_MASK = sum(_KINDS) | linux.IN_ONLYDIR | linux.IN_DONT_FOLLOW


def watch(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Reply `done` once the folder is watched, then report each change until the channel is closed."""
    descriptors.append(os.open(request["path"], os.O_RDONLY | os.O_DIRECTORY))
    file_api.require_allowed(descriptors[-1])
    descriptors.append(inotify := linux.inotify_init())
    root = os.path.realpath(request["path"])
    tree = _WatchedTree(inotify, root, is_recursive=request["recursive"])
    for _ in tree.add(""):
        yield channel.fileno(), select.POLLOUT  # This is ready at once, and lets init serve other requests.
    wire.send(channel, {"kind": "done"})
    with select.epoll() as epoll:
        epoll.register(inotify, select.EPOLLIN)
        epoll.register(channel, select.EPOLLIN)
        while True:
            yield epoll.fileno(), select.POLLIN
            if any(descriptor != inotify for descriptor, _ in epoll.poll(0)):
                return
            for name, how in tree.changes():
                yield channel.fileno(), select.POLLOUT
                change: Message = {"kind": "changed", "name": name, "how": how}
                if request["namespace"] and how not in ("remove", "rename"):
                    with contextlib.suppress(OSError):  # It has gone again.
                        change["details"] = file_details.examine(
                            os.path.join(root, name), "", request["namespace"], file_api.forbidden_devices
                        )
                wire.send(channel, change)


class _WatchedTree:
    """The inotify watches of a folder and, if recursive, of each folder beneath it."""

    def __init__(self, inotify: int, root: str, *, is_recursive: bool) -> None:
        self._inotify, self._root, self._is_recursive = inotify, root, is_recursive
        self._folders: dict[int, str] = {}

    def add(self, top: str) -> Iterator[str]:
        """Watch a folder. If the watch is recursive, also yield every name beneath it."""
        pending = [top]
        while pending:
            folder = pending.pop()
            if len(self._folders) >= MAX_FOLDERS:
                raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))
            try:
                path = os.path.join(self._root, folder)
                self._folders[linux.inotify_add_watch(self._inotify, path.rstrip("/") or "/", _MASK)] = folder
                entries = list(os.scandir(path)) if self._is_recursive else []
            except OSError as error:
                if not folder or error.errno == errno.ENOSPC:
                    raise
                continue  # The subfolder has gone, or cannot be read.
            for entry in entries:
                name = os.path.join(folder, entry.name)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(name)
                yield name

    def changes(self) -> Iterator[tuple[str, str]]:
        """Yield the path and the kind of each change that is waiting."""
        for watch, mask, name in linux.inotify_read(self._inotify):
            if mask & linux.IN_Q_OVERFLOW:
                raise OSError(errno.EOVERFLOW, os.strerror(errno.EOVERFLOW))
            kind = _KINDS.get(mask & ~linux.IN_ISDIR)
            if mask & linux.IN_IGNORED:
                self._folders.pop(watch, None)
            elif watch in self._folders and name and kind:
                path = os.path.join(self._folders[watch], name)
                yield path, kind
                if kind == "create" and mask & linux.IN_ISDIR and self._is_recursive:
                    # Files made in the new folder before its watch began have no events of their own.
                    yield from ((each, "create") for each in self.add(path))
