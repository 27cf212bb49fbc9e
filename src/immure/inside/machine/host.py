"""The container that stands for a guest on the host. It runs two processes: the file server and the bridge."""

from __future__ import annotations

import json
import os
import resource
import select
import signal
import socket

from immure.inside import commands, init, linux
from immure.inside.machine import fuse, lanes, shapes
from immure.inside.machine.bridge import Bridge
from immure.inside.machine.filesystem import Filesystem
from immure.inside.machine.ids import Ids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.wire import Message

_NOTE_BYTES = 256


def main(control: socket.socket, user: int, group: int) -> None:
    init.main(control, user, group, more={"serve_guest": _serve_guest})


def main_with_image(control: socket.socket, user: int, group: int) -> None:
    init.main_as_asked(control, user, group, more={"serve_guest": _serve_guest})


def _serve_guest(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """Its channel becomes the control socket of the guest's init. When either process ends, so does the sandbox."""
    files, trunk, notes = descriptors
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = commands.fork(lambda: _serve_files(order["shared"], has_many=order["has_many_ids"]), {}, [files])
    bridge = commands.fork(_carry, {}, [trunk, channel.fileno(), notes])
    with select.epoll() as either:
        for child in (server, bridge):
            descriptors.append(linux.pidfd_open(child))
            either.register(descriptors[-1], select.EPOLLIN)
        yield either.fileno(), select.POLLIN
    raise SystemExit


def _serve_files(shared: list[str], *, has_many: bool) -> None:
    _become(b"immure-files")
    os.umask(0)
    fuse.serve(0, Filesystem(shared, Ids(has_many=has_many)).operations())


def _carry() -> None:
    _become(b"immure-bridge")
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    _HostEnd(0, 1, 2).run()


def _become(name: bytes) -> None:
    linux.set_name(name)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGPIPE, signal.SIGXFSZ})
    os.chdir("/")


class _HostEnd(Bridge):
    def __init__(self, stream: int, control: int, notes: int) -> None:
        super().__init__(stream, control)
        self._notes = notes

    def take_from_guest(self, kind: int, number: int, body: bytes) -> None:
        if kind == lanes.NOTE:
            os.pwrite(self._notes, body[:_NOTE_BYTES].ljust(_NOTE_BYTES), 0)
            return
        if kind == lanes.FINISH:
            self._is_finishing = True
            return
        address, carried_as = json.loads(body)
        try:
            self.join(number, shapes.dial(address, datagrams=carried_as == "packets"), carried_as)
        except OSError:
            self.trunk.send(lanes.CLOSE, number)

    def forget(self, lane: lanes.Lane) -> None:
        super().forget(lane)
        if lane is self.control:
            raise SystemExit
