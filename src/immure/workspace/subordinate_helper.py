"""The helper process that `subordinate_ids.py` starts. It works in a workload's folders, so it follows no link."""

import contextlib
import os
import signal
import socket
import stat
from collections.abc import Callable
from typing import Any

from immure.images import attributes
from immure.inside.core import linux, wire
from immure.walls.limits import disk
from immure.walls.limits.processes import ProcessTable
from immure.workspace import trees


class _OwnerCopier(trees.Copier):
    def copy_one(self, source: int, name: str, new_name: str) -> int:
        size = super().copy_one(source, name, new_name)
        _copy_owner(self._top, new_name, os.lstat(name, dir_fd=source))
        return size

    def _entry(self, source: int, target: int, name: str, path: str) -> None:
        status = os.lstat(name, dir_fd=source)
        super()._entry(source, target, name, path)
        _copy_owner(target, name, status)


def _copy(name: str, omitted: list[str] | None, source: int, target: int, cgroup: int | None = None) -> object:
    if cgroup is not None:
        os.write(cgroup, b"0")
    return _OwnerCopier(target, omitted).copy_one(source, name, name), omitted


def _copy_owner(folder: int, name: str, like: os.stat_result) -> None:
    os.chown(name, like.st_uid, like.st_gid, dir_fd=folder, follow_symlinks=False)
    if like.st_mode & (stat.S_ISUID | stat.S_ISGID):  # The copy lacks these, and `chown` would clear them.
        trees.set_mode(folder, name, stat.S_IMODE(like.st_mode))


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


def _deleted_file_bytes(proc: int, ignored_devices: list[int]) -> int:
    """Enter a sandbox's user namespace, the only one from which the open files of all its users can be seen."""
    table = ProcessTable(proc, lambda: None)
    for process in table.measure():
        try:
            namespace = os.open(f"{process.folder or process.pid}/ns/user", os.O_RDONLY, dir_fd=proc)
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # It has ended, or has yet to leave init.
            continue
        linux.setns(namespace, linux.CLONE_NEWUSER)
        break
    return table.deleted_file_bytes(ignored_devices)


_OPERATIONS: dict[str, Callable[[dict[str, Any], list[int]], object]] = {
    "size": lambda request, _: disk.KeptFolder(*request["folders"]).walk(),
    "deleted": lambda request, folders: _deleted_file_bytes(folders[0], request["ignored"]),
    "copy": lambda request, folders: _copy(request["name"], request["omitted"], *folders),
    "apply": lambda request, _: attributes.apply(request["root"], request["table"]),
    "take": lambda request, _: attributes.take(request["root"], request["table"]),
    "reclaim": lambda _, folders: _reclaim_all(folders[0]),
    "remove": lambda request, _: trees.remove(request["path"]),
}


def main() -> None:
    """Serve the supervisor's requests, each in its own fork, so that a long copy does not delay a `size` request."""
    supervisor = wire.adopt(0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # A sandbox's user namespace cannot be entered from the helper's own, so a twin stays outside that.
    to_twin, from_helper = wire.pair()
    if (twin := os.fork()) == 0:
        supervisor.close()
        to_twin.close()
        _serve(from_helper)
        os._exit(0)
    from_helper.close()
    with to_twin:
        _answer(supervisor, lambda: linux.unshare(linux.CLONE_NEWUSER))
        _serve(supervisor, to_twin)
        to_twin.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(twin, 0)


def _serve(channel: socket.socket, twin: socket.socket | None = None) -> None:
    while True:
        request, descriptors = wire.read_trusted(channel)
        if request is None:
            return
        if twin and request["op"] == "deleted":
            wire.send(twin, request, descriptors)
        elif os.fork() == 0:
            _serve_request(request, descriptors)
        wire.close_all(descriptors)


def _serve_request(request: dict[str, Any], descriptors: list[int]) -> None:
    try:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        _answer(wire.adopt(descriptors[0]), lambda: _OPERATIONS[request["op"]](request, descriptors[1:]))
    finally:
        os._exit(0)


def _answer(channel: socket.socket, work: Callable[[], object]) -> None:
    try:
        reply = {"value": work()}
    except OSError as error:
        reply = {"error": [error.errno, error.strerror, error.filename if isinstance(error.filename, str) else None]}
    with contextlib.suppress(OSError):  # The supervisor has left.
        wire.send(channel, reply)
