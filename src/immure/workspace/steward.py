"""Count, copy and remove files that belong to subordinate ids, which the caller alone cannot open.

The steward is a process in a user namespace with those ids. It obeys its supervisor alone, and ends with it.
"""

import atexit
import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from immure.inside import wire
from immure.walls import ids
from immure.walls.launcher import IMPORT_ROOT
from immure.workspace import trees

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); from immure.workspace.chores import main; main()"


class Steward:
    def __init__(self, granted: ids.Range) -> None:
        """Raises OSError if the host does not really give those ids."""
        self.range, self.owner = granted, os.getpid()
        self._socket, theirs = wire.pair()
        command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _PROGRAM, IMPORT_ROOT]
        environment = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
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

    def copy(self, source: int, name: str, target: int) -> None:
        """As `trees.Copier` does, and with each owner."""
        self._ask({"op": "copy", "name": name}, [source, target])

    def reclaim(self, folder: int) -> None:
        """Give all that is in it to the caller."""
        self._ask({"op": "reclaim"}, [folder])

    def remove(self, path: str) -> None:
        self._ask({"op": "remove", "path": path})

    def _ask(self, order: dict[str, object], descriptors: Sequence[int] = ()) -> Any:
        ours, theirs = wire.pair()
        with ours:
            with theirs:
                wire.send(self._socket, order, [theirs.fileno(), *descriptors])
            return _reply(ours)


def _reply(channel: socket.socket) -> Any:
    reply = json.loads(wire.receive(channel)[0] or '{"error": [0, "the steward of subordinate ids has died"]}')
    if "error" in reply:
        raise OSError(*reply["error"])
    return reply["value"]


_current: Steward | None = None
_lock = threading.Lock()


def find() -> Steward | None:
    """This process's, started on first use. None where the host gives the caller no subordinate ids."""
    global _current
    with _lock:
        if not (_current and _current.is_alive):
            try:
                _current = Steward(granted) if (granted := ids.find()) else None
            except OSError:
                _current = None
        return _current


def current() -> Steward:
    if steward := find():
        return steward
    raise PermissionError(0, "the subordinate ids that own these files are no longer available")


def remove(path: str) -> None:
    """As `trees.remove` does, whoever owns what is in it."""
    try:
        trees.remove(path)
    except PermissionError:
        if not (steward := find()):
            raise
        steward.remove(path)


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
