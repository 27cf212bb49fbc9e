"""The sandbox's init within a guest: the usual one, with the orders that differ there."""

from __future__ import annotations

import errno
import os
import select
import signal
import socket

from immure.inside import init, linux, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.wire import Message


def main(control: socket.socket) -> None:
    """It is cloned before the snapshot, and waits here until the agent has mapped its ids."""
    order, _ = wire.read_order(control)
    if order is None:
        return
    user, group = order["ids"]
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    init.main(control, user, group, shown=[], more={"socket": _connect, "sync": _sync, "finish": _finish})


def _connect(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """Only a connection can be carried to the host, so init makes it."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with socket.socket(family) as line:
            line.setblocking(False)
            if (code := line.connect_ex((address, order["port"]))) == errno.EINPROGRESS:
                yield line.fileno(), select.POLLOUT
                code = line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code:
                wire.send(channel, {"kind": "socket"}, [line.fileno()])
                return
    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def _sync(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """What was written through a mapping is the only thing that the host may not have yet."""
    os.sync()
    wire.send(channel, {"kind": "done"})
    return iter(())


def _finish(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """End every process, so that the kernel writes out its mappings and closes its connections."""
    try:
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        os.sync()
    wire.send(channel, {"kind": "finished"})
    return iter(())
