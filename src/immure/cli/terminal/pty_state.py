"""Find out what the sandboxed command is doing with its pseudo-terminal, from the master end."""

import contextlib
import fcntl
import os
import sys
import termios
import tty

from immure.inside.core import descendants, wire

_TIOCGPTPEER = 0x5441
_TIOCGSID = 0x5429


def has_blocked_reader(terminal: int) -> bool:
    """Whether some process is waiting in `read` on this terminal, which must be open without blocking.

    A waiting reader holds the terminal's read lock. An empty read takes no input, and fails only for lack of that lock.
    """
    try:
        os.read(terminal, 0)
    except BlockingIOError:
        return True
    return False


def is_being_read(master: int) -> bool:
    """Whether a process inside is waiting in `read`."""
    slave = fcntl.ioctl(master, _TIOCGPTPEER, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC)
    try:
        return has_blocked_reader(slave)
    finally:
        os.close(slave)


def may_be_polled(master: int) -> bool:
    """Whether a process inside has opened /dev/tty, and so may be waiting for it in `poll`, which leaves no sign."""
    # A micro-VM sets this flag, since its processes cannot be inspected from the host.
    if termios.tcgetattr(master)[tty.LFLAG] == wire.READS_LINES:
        return True
    leader = _foreground_job(master)[1]
    return leader > 0 and any(_has_dev_tty_open(pid) for pid in descendants.descendants(leader))


def has_own_jobs(master: int) -> bool:
    """Whether a shell inside has put one of its jobs in the foreground."""
    group, leader = _foreground_job(master)
    if group <= 0 or leader <= 0 or group == leader:
        return False
    parent = descendants.stat_fields(group)[1:2]
    return parent != [str(leader).encode()]


def _foreground_job(master: int) -> tuple[int, int]:
    """Return the foreground process group and the leader of its session, or zeros if there is none."""
    try:
        session = fcntl.ioctl(master, _TIOCGSID, bytes(4))
        return os.tcgetpgrp(master), int.from_bytes(session, sys.byteorder)
    except OSError:
        return 0, 0


def _has_dev_tty_open(pid: int) -> bool:
    with contextlib.suppress(OSError):  # It has ended, or has made itself undumpable.
        for number in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(f"/proc/{pid}/fd/{number}") == "/dev/tty":
                    return True
    return False
