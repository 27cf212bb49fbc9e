"""The steward's own side. The folders that it is given are a workload's, so it follows no link in them."""

import contextlib
import os
import signal
import socket
import stat
from collections.abc import Callable
from typing import Any

from immure.inside import linux, wire
from immure.walls import disk
from immure.workspace import trees


class _OwnerCopier(trees.Copier):
    def copy_one(self, source: int, name: str, new_name: str) -> None:
        super().copy_one(source, name, new_name)
        _give(self._top, new_name, os.lstat(name, dir_fd=source))

    def _entry(self, source: int, target: int, name: str, path: str) -> None:
        status = os.lstat(name, dir_fd=source)
        super()._entry(source, target, name, path)
        _give(target, name, status)


def _give(folder: int, name: str, like: os.stat_result) -> None:
    os.chown(name, like.st_uid, like.st_gid, dir_fd=folder, follow_symlinks=False)


def _reclaim(folder: int, depth: int = 0) -> None:
    for name in os.listdir(folder) if depth <= trees.DEEPEST else ():
        os.chown(name, 0, 0, dir_fd=folder, follow_symlinks=False)
        if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode):
            with trees.open_folder(folder, name) as inner:
                _reclaim(inner, depth + 1)


def _reclaim_all(folder: int) -> None:
    with trees.open_folder(folder, ".") as readable:
        os.fchown(readable, 0, 0)
        _reclaim(readable)


_CHORES: dict[str, Callable[[dict[str, Any], list[int]], object]] = {
    "size": lambda order, _: disk.KeptFolder(*order["folders"]).walk(),
    "copy": lambda order, ends: _OwnerCopier(ends[1]).copy_one(ends[0], order["name"], order["name"]),
    "reclaim": lambda _, folders: _reclaim_all(folders[0]),
    "remove": lambda order, _: trees.remove(order["path"]),
}


def main() -> None:
    """Each order has a fork of its own, so that a long copy does not hold up the count."""
    supervisor = wire.adopt(0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    _answer(supervisor, lambda: linux.unshare(linux.CLONE_NEWUSER))
    while True:
        order, descriptors = wire.read_order(supervisor)
        if order is None:
            return
        if os.fork() == 0:
            _obey(order, descriptors)
        wire.close_all(descriptors)


def _obey(order: dict[str, Any], descriptors: list[int]) -> None:
    try:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        _answer(wire.adopt(descriptors[0]), lambda: _CHORES[order["op"]](order, descriptors[1:]))
    finally:
        os._exit(0)


def _answer(channel: socket.socket, work: Callable[[], object]) -> None:
    try:
        reply = {"value": work()}
    except OSError as error:
        reply = {"error": [error.errno, error.strerror]}
    with contextlib.suppress(OSError):  # The supervisor has left.
        wire.send(channel, reply)
