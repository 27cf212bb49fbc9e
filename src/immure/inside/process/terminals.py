"""Open pseudo-terminals for the workload.

They share /dev/pts with the host's terminals, so Landlock refuses them all. init opens only those that it made.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import termios

from immure.inside.core import descendants
from immure.inside.core.calls import CONTINUE, Descriptor, refuse
from immure.inside.process import kernel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import SystemCall
    from immure.inside.process.tracing import Tracer

#: The most terminals that a sandbox may have at once, as in a container. The host has only a few thousand.
MAX_TERMINALS = 256

_TIOCGPTN = 0x80045430


class Terminals:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        #: An O_PATH descriptor for each slave, by path. It is dead once the master closes, even if the number is
        #: reused.
        self._slaves: dict[str, int] = {}

    def open(self, call: SystemCall, real: str, flags: int) -> int | Descriptor | None:
        """Open a new master, or the slave of one of the workload's. Returns CONTINUE for anything else."""
        how = flags & (os.O_ACCMODE | os.O_NONBLOCK | os.O_DIRECTORY) | os.O_NOCTTY
        closes_on_exec = bool(flags & os.O_CLOEXEC)
        if real in ("/dev/ptmx", "/dev/pts/ptmx"):
            return Descriptor(self._open_master(how), closes_on_exec=closes_on_exec)
        if real not in self._slaves or not os.fstat(self._slaves[real]).st_nlink:
            return CONTINUE
        slave = os.open(f"/proc/self/fd/{self._slaves[real]}", how)
        if flags & os.O_NOCTTY or flags & os.O_ACCMODE == os.O_WRONLY or not _leads_a_bare_session(call.pid):
            return Descriptor(slave, closes_on_exec=closes_on_exec)
        number = call.listener.add_descriptor(call, call.keep(slave), closes_on_exec=closes_on_exec)

        def take_control() -> int:
            """Make the slave the caller's controlling terminal if it is free, as the kernel's own `open` would."""
            self._tracer.run(kernel.NUMBERS["ioctl"], (number, termios.TIOCSCTTY, 0))
            return number

        self._tracer.substitute(call, take_control)
        return None

    def _open_master(self, flags: int) -> int:
        master = os.open("/dev/ptmx", flags)
        try:
            (number,) = struct.unpack("I", fcntl.ioctl(master, _TIOCGPTN, bytes(4)))
            if self._count_in_use(number) >= MAX_TERMINALS:
                raise refuse(errno.ENOSPC)
            self._slaves[f"/dev/pts/{number}"] = os.open(f"/dev/pts/{number}", os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            os.close(master)
            raise
        return master

    def _count_in_use(self, lowest_free: int) -> int:
        """Count the terminals that have either end open, given the number that the kernel has just handed out.

        A terminal loses its path when its master closes, but keeps its number until its slave closes too.
        """
        count = 0
        for path, handle in list(self._slaves.items()):
            if os.fstat(handle).st_nlink:
                count += 1
            elif os.path.exists(path):  # Its number has passed to another terminal.
                os.close(self._slaves.pop(path))
            elif int(os.path.basename(path)) < lowest_free:
                count += 1
        return count


def _leads_a_bare_session(pid: int) -> bool:
    """Return whether a process leads a session that has no controlling terminal."""
    return descendants.stat_fields(pid)[3:5] == [b"%d" % pid, b"0"]
