"""Start a command on a pseudo-terminal of the sandbox's own.

A keeper leads the session, as a shell would. Without one the command's process group is orphaned, and the kernel
ignores Ctrl-Z for it.
"""

from __future__ import annotations

import errno
import fcntl
import os
import signal
import socket
import termios

from immure.inside import linux, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.wire import Message


def start(
    wanted: Message, channel: socket.socket, streams: list[int], execute: Callable[[], object], kept: tuple[int, ...]
) -> tuple[int, int]:
    """Send the terminal's master end to the supervisor; return the keeper and the command's process group."""
    master, slave = os.openpty()
    news, tell = os.pipe()
    try:
        termios.tcsetwinsize(slave, wanted["size"])
        if wanted["modes"]:
            termios.tcsetattr(slave, termios.TCSANOW, wanted["modes"])
        wire.send(channel, {"kind": "terminal"}, [master])
        keeper = os.fork()
        if keeper == 0:
            try:
                for number, stream in enumerate(streams):
                    os.dup2(slave if number in wanted["streams"] else stream, number)
                _close_all_but(slave, tell, channel.fileno(), *kept)
                _keep(slave, tell, channel, execute)
            finally:
                os._exit(126)
    except BaseException:
        os.close(news)
        raise
    finally:
        wire.close_all([master, slave, tell])
    leader = os.read(news, 16)
    os.close(news)
    return keeper, int(leader) if leader.isdigit() and int(leader) > 1 else keeper


def _close_all_but(*kept: int) -> None:
    low = 3
    for descriptor in (*sorted(kept), 2**31 - 1):
        linux.close_range(low, descriptor - 1)
        low = descriptor + 1


def _keep(slave: int, tell: int, channel: socket.socket, execute: Callable[[], object]) -> None:
    os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    command = os.fork()
    if command == 0:
        _become(slave, tell, execute)
    os.close(tell)
    while os.WIFSTOPPED(status := os.waitpid(command, os.WUNTRACED)[1]):
        wire.send(channel, {"kind": "paused"})
    if os.WIFSIGNALED(status):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {os.WTERMSIG(status)})
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _become(slave: int, tell: int, execute: Callable[[], object]) -> None:
    os.setpgid(0, 0)
    os.tcsetpgrp(slave, os.getpid())
    os.write(tell, str(os.getpid()).encode())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        execute()
    except OSError as error:
        os.write(2, os.fsencode(f"immure: {error.filename}: {error.strerror}\n"))
        os._exit(127 if error.errno == errno.ENOENT else 126)
