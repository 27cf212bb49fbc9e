"""Start a command on a pseudo-terminal of the sandbox's own.

A child of init leads the session, as a shell would. Otherwise the command's process group would be orphaned, and the
kernel would ignore Ctrl-Z for it.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import socket
import termios
from collections.abc import Callable

from immure.inside.core import linux, wire
from immure.inside.core.wire import Message


def start(
    settings: Message, channel: socket.socket, streams: list[int], execute: Callable[[], object], kept: tuple[int, ...]
) -> tuple[int, int]:
    """Send the supervisor the terminal's master end. Returns the session leader and the command's process group."""
    master, slave = os.openpty()
    pid_reader, pid_writer = os.pipe()
    try:
        termios.tcsetwinsize(slave, settings["size"])
        if settings["modes"]:
            termios.tcsetattr(slave, termios.TCSANOW, settings["modes"])
        wire.send(channel, {"kind": "terminal"}, [master])
        session_leader = os.fork()
        if session_leader == 0:
            try:
                for number, stream in enumerate(streams):
                    os.dup2(slave if number in settings["streams"] else stream, number)
                linux.close_all_but(slave, pid_writer, channel.fileno(), *kept)
                _lead_session(slave, pid_writer, channel, execute, kept)
            finally:
                os._exit(126)
    except BaseException:
        os.close(pid_reader)
        raise
    finally:
        wire.close_all([master, slave, pid_writer])
    group = os.read(pid_reader, 16)
    os.close(pid_reader)
    return session_leader, int(group) if group.isdigit() and int(group) > 1 else session_leader


def _lead_session(
    slave: int, pid_writer: int, channel: socket.socket, execute: Callable[[], object], kept: tuple[int, ...]
) -> None:
    os.setsid()
    fcntl.ioctl(slave, termios.TIOCSCTTY, 0)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    command = os.fork()
    if command == 0:
        _execute_in_foreground(slave, pid_writer, execute)
    wire.close_all([pid_writer, *kept])
    for stream in range(3):  # A pipe's reader must see its end as soon as the command closes it.
        os.dup2(slave, stream)
    while os.WIFSTOPPED(status := os.waitpid(command, os.WUNTRACED)[1]):
        wire.send(channel, {"kind": "paused"})
    with contextlib.suppress(OSError):  # A leader's end hangs up the foreground group, with any jobs that it left.
        os.tcsetpgrp(slave, os.getpid())
    if os.WIFSIGNALED(status):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {os.WTERMSIG(status)})
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def _execute_in_foreground(slave: int, pid_writer: int, execute: Callable[[], object]) -> None:
    os.setpgid(0, 0)
    os.tcsetpgrp(slave, os.getpid())
    os.write(pid_writer, str(os.getpid()).encode())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        execute()
    except OSError as error:
        os.write(2, os.fsencode(f"immure: {error.filename}: {error.strerror}\n"))
        os._exit(127 if error.errno == errno.ENOENT else 126)
