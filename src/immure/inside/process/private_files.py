"""Make the commonest calls on the sandbox's private folders, such as its /tmp, on the workload's behalf.

That is several times quicker than having the workload repeat the call with another path (see `tracing`). init has
rights that commands lack, so it follows no link, and opens or changes only what is in a private folder.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import select
import stat

from immure.inside.core import linux
from immure.inside.core.calls import CONTINUE, Descriptor
from immure.inside.process import kernel
from immure.inside.process.path_calls import open_flags
from immure.inside.process.reads import has_had_writer
from immure.inside.process.tracing import RESTART_OR_EINTR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.core.calls import SystemCall
    from immure.inside.core.wire import Waits

#: `open` ignores the flags that it does not know, and `openat2` refuses them.
_KNOWN = (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND | os.O_SYNC | os.O_DIRECT) | (
    os.O_DIRECTORY | os.O_NOFOLLOW | os.O_NOATIME | os.O_TMPFILE
)
#: Seconds between two looks for the other end of a named pipe.
_TICK = 0.005


@contextlib.contextmanager
def callers_umask(call: SystemCall) -> Iterator[None]:
    usual = os.umask(int(call.status_line(b"Umask"), 8))
    try:
        yield
    finally:
        os.umask(usual)


class PrivateFiles:
    def __init__(self) -> None:
        self._timer = linux.timerfd_create()
        #: The opens of a named pipe that wait for its other end, each with its path.
        self._waiting: list[tuple[SystemCall, str]] = []
        #: The read end that each waiting call has already opened, by call id.
        self._readers: dict[int, int] = {}

    def change(self, call: SystemCall, paths: list[str]) -> int:
        """Make a call that adds, removes or moves a name in the private folders. Returns CONTINUE for any other."""
        name = call.name
        if name in ("mkdir", "mkdirat"):
            folder, entry = _entry(call, paths[0])
            with callers_umask(call):
                os.mkdir(entry, call.arguments[2 if name == "mkdirat" else 1] & 0o7777, dir_fd=folder)
        elif name in ("unlink", "rmdir") or (name == "unlinkat" and call.integer(2) in (0, kernel.AT_REMOVEDIR)):
            folder, entry = _entry(call, paths[0])
            is_folder = name == "rmdir" or (name == "unlinkat" and call.integer(2))
            (os.rmdir if is_folder else os.unlink)(entry, dir_fd=folder)
        elif name in ("symlink", "symlinkat"):
            folder, entry = _entry(call, paths[0])
            os.symlink(call.text(call.arguments[0]), entry, dir_fd=folder)
        elif name in ("rename", "renameat", "renameat2"):
            flags = call.integer(4) if name == "renameat2" else 0
            linux.renameat2(*_entry(call, paths[0]), *_entry(call, paths[1]), flags)
        else:
            return CONTINUE
        return 0

    def open(self, call: SystemCall, real: str) -> int | Descriptor | None:
        """Open a file in the private folders. Returns None while a named pipe waits for its other end."""
        flags, mode = open_flags(call)
        try:
            file = self._readers.pop(call.id) if call.id in self._readers else _open_at_once(call, real, flags, mode)
        except OSError as error:
            if error.errno == errno.ENXIO and not flags & os.O_NONBLOCK and stat.S_ISFIFO(os.stat(real).st_mode):
                return self._wait(call, real)
            raise
        if not flags & os.O_NONBLOCK:
            if not flags & os.O_ACCMODE and stat.S_ISFIFO(os.fstat(file).st_mode) and not has_had_writer(file):
                self._readers[call.id] = file
                return self._wait(call, real)
            os.set_blocking(file, True)
        return Descriptor(file, closes_on_exec=bool(flags & os.O_CLOEXEC))

    def _wait(self, call: SystemCall, real: str) -> int | None:
        if _is_signalled(call):
            return RESTART_OR_EINTR
        if not self._waiting:
            linux.timerfd_settime(self._timer, _TICK)
        self._waiting.append((call, real))
        return None

    def retry_pipes(self) -> Waits:
        """Try the waiting opens again at each tick."""
        while True:
            yield self._timer, select.POLLIN
            with contextlib.suppress(BlockingIOError):
                os.read(self._timer, 8)
            waiting, self._waiting = self._waiting, []
            for call, real in waiting:
                with contextlib.suppress(OSError, ValueError):  # Its caller has gone.
                    call.listener.require_waiting(call)
                    call.listener.answer(call, functools.partial(self.open, real=real))
            for ended in self._readers.keys() - {call.id for call, _ in self._waiting}:
                os.close(self._readers.pop(ended))


def _open_at_once(call: SystemCall, real: str, flags: int, mode: int) -> int:
    unblocked = flags & _KNOWN | os.O_NONBLOCK | os.O_NOCTTY
    if not flags & os.O_CREAT and flags & os.O_TMPFILE != os.O_TMPFILE:
        return kernel.open_real(real, unblocked, 0)
    with callers_umask(call):
        return kernel.open_real(real, unblocked, mode)


def _entry(call: SystemCall, real: str) -> tuple[int, bytes]:
    """Return a path's open folder and its last name, with any slash after it."""
    parent = real.rstrip("/").rpartition("/")[0]
    return call.keep(linux.open_real_folder(parent)), os.fsencode(real[len(parent) + 1 :])


def _is_signalled(call: SystemCall) -> bool:
    """Return whether a signal that only this thread can take is waiting for the call to end."""
    pending = int(call.status_line(b"SigPnd"), 16)
    if call.status_line(b"Threads") == b"1":
        pending |= int(call.status_line(b"ShdPnd"), 16)
    return bool(pending & ~int(call.status_line(b"SigBlk"), 16))
