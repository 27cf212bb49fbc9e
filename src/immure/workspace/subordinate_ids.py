"""Measure, copy and remove files that belong to subordinate ids (/etc/subuid), which the caller cannot open itself.

A helper process does that, in a user namespace with those ids. It serves only its supervisor, and ends with it.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from immure.inside.core import wire
from immure.walls import launcher
from immure.walls.rootfs import ids
from immure.workspace import trees

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from immure.workspace.subordinate_helper import main; main()"


class SubordinateIdHelper:
    def __init__(self, granted: ids.Range) -> None:
        """Start the helper. Raises OSError if the host refuses to map the `granted` ids."""
        self.range = granted
        self.owner = os.getpid()
        self._socket, theirs = wire.pair()
        command, environment = launcher.command_for(_PROGRAM, "subordinate-ids")
        quiet = subprocess.DEVNULL
        with theirs:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd="/",
                stdin=theirs.fileno(),
                stdout=quiet,
                stderr=quiet,
                start_new_session=True,
            )
        try:
            _reply(self._socket)
            ids.map_into(self._process.pid, granted)
        except BaseException:
            self.close()
            raise

    @property
    def is_alive(self) -> bool:
        return self.owner == os.getpid() and self._process.poll() is None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self._process.wait()

    def size(self, folders: Sequence[str]) -> float:
        return float(self._ask({"op": "size", "folders": list(folders)}))

    def deleted_file_bytes(self, proc: int, ignored_devices: Sequence[int]) -> int:
        """Measure the files without a name that any user has open, given a sandbox's own /proc."""
        return int(self._ask({"op": "deleted", "ignored": list(ignored_devices)}, [proc]))

    def copy(
        self, source: int, name: str, target: int, omitted: list[str] | None = None, cgroup: int | None = None
    ) -> int:
        """Copy a folder as `trees.Copier` does, and keep each file's owner. `cgroup` is as in `charged_copy`."""
        descriptors = [source, target] if cgroup is None else [source, target, cgroup]
        size, now_omitted = self._ask({"op": "copy", "name": name, "omitted": omitted}, descriptors)
        if omitted is not None:
            omitted[:] = now_omitted
        return int(size)

    def apply_attributes(self, root: str, table: str) -> None:
        """Give the files beneath `root` the owners and modes that the file `table` lists."""
        self._ask({"op": "apply", "root": root, "table": table})

    def take_attributes(self, root: str, table: str) -> None:
        """List the owners and modes beneath `root` in the file `table`, and make those files the caller's."""
        self._ask({"op": "take", "root": root, "table": table})

    def reclaim(self, folder: int) -> None:
        """Make the caller the owner of everything in a folder."""
        self._ask({"op": "reclaim"}, [folder])

    def reclaim_path(self, folder: str) -> None:
        with trees.open_real(folder) as opened:
            self.reclaim(opened)

    def remove(self, path: str) -> None:
        self._ask({"op": "remove", "path": path})

    def _ask(self, request: dict[str, object], descriptors: Sequence[int] = ()) -> Any:
        ours, theirs = wire.pair()
        with ours:
            with theirs:
                wire.send(self._socket, request, [theirs.fileno(), *descriptors])
            return _reply(ours)


def _reply(channel: socket.socket) -> Any:
    reply = json.loads(wire.receive(channel)[0] or '{"error": [0, "the helper for subordinate ids has died"]}')
    if "error" in reply:
        raise OSError(*reply["error"])
    return reply["value"]


_current: SubordinateIdHelper | None = None
_lock = threading.Lock()


def find() -> SubordinateIdHelper | None:
    """Return this process's helper, started on first use, or None if the caller has no subordinate ids."""
    global _current
    with _lock:
        if not (_current and _current.is_alive):
            try:
                _current = SubordinateIdHelper(granted) if (granted := ids.find()) else None
            except OSError:
                _current = None
        return _current


def current() -> SubordinateIdHelper:
    if helper := find():
        return helper
    raise PermissionError(0, "the subordinate ids that own these files are no longer available")


def remove(path: str) -> None:
    """Remove a folder as `trees.remove` does, whoever owns what is in it."""
    try:
        trees.remove(path)
    except PermissionError:
        if not (helper := find()):
            raise
        helper.remove(path)


def _stop() -> None:
    if _current and _current.is_alive:
        _current.close()


def _forget_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    if _current:
        _current._socket.close()


atexit.register(_stop)
os.register_at_fork(after_in_child=_forget_after_fork)
