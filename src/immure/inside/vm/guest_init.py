"""The sandbox's init within a guest: the usual one, with the requests that differ there."""

from __future__ import annotations

import errno
import os
import select
import signal
import socket

from immure.inside.core import init, linux, wire
from immure.inside.core.wire import Message, Waits


def main(control: socket.socket) -> None:
    """Run init in a guest. It is cloned before the snapshot, and waits here until the agent has mapped its ids."""
    request, _ = wire.read_trusted(control)
    if request is None:
        return
    user, group = request["ids"]
    os.setresgid(group, group, group)
    os.setresuid(user, user, user)
    linux.prctl(linux.PR_SET_DUMPABLE, 1)
    init.main(control, user, group, inner_ids=[], extra_handlers={"socket": _connect, "sync": _sync, "finish": _finish})


def _connect(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Connect to a published port for the supervisor, since only a connected socket can be carried to the host."""
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with socket.socket(family) as sock:
            sock.setblocking(False)
            if (code := sock.connect_ex((address, request["port"]))) == errno.EINPROGRESS:
                yield sock.fileno(), select.POLLOUT
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code:
                wire.send(channel, {"kind": "socket"}, [sock.fileno()])
                return
    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))


def _sync(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Write out memory mappings, which hold the only changes that the host may not have yet."""
    os.sync()
    wire.send(channel, {"kind": "done"})
    return iter(())


def _finish(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """End every process, so that the kernel writes out its mappings and closes its connections."""
    try:
        os.kill(-1, signal.SIGKILL)
        while True:
            os.wait()
    except (ProcessLookupError, ChildProcessError):
        os.sync()
    wire.send(channel, {"kind": "finished"})
    return iter(())
