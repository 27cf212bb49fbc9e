"""The container on the host that acts for a micro-VM's guest. It runs two processes: the file server and the bridge."""

from __future__ import annotations

import json
import os
import resource
import select
import signal
import socket

from immure.inside.core import commands, init, linux
from immure.inside.core.wire import Message, Waits
from immure.inside.vm import channels, descriptors, fuse
from immure.inside.vm.bridge import Bridge
from immure.inside.vm.filesystem import Filesystem
from immure.inside.vm.ids import Ids

_NOTE_BYTES = 256


def main(control: socket.socket, user: int, group: int) -> None:
    init.main(control, user, group, extra_handlers={"serve_guest": _serve_guest})


def main_with_image(control: socket.socket, user: int, group: int) -> None:
    init.main_with_id_map(control, user, group, extra_handlers={"serve_guest": _serve_guest})


def _serve_guest(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Start the file server and the bridge, and exit when either does. `channel` is bridged to the guest's init."""
    files, stream, notes = descriptors
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = commands.fork(lambda: _serve_files(request["shared"], has_many=request["has_many_ids"]), {}, [files])
    bridge = commands.fork(_run_bridge, {}, [stream, channel.fileno(), notes])
    with select.epoll() as epoll:
        for child in (server, bridge):
            descriptors.append(linux.pidfd_open(child))
            epoll.register(descriptors[-1], select.EPOLLIN)
        yield epoll.fileno(), select.POLLIN
    raise SystemExit


def _serve_files(shared: list[str], *, has_many: bool) -> None:
    _set_up_process(b"immure-files")
    os.umask(0)
    fuse.serve(0, Filesystem(shared, Ids(has_many=has_many)).operations())


def _run_bridge() -> None:
    _set_up_process(b"immure-bridge")
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    _HostEnd(0, 1, 2).run()


def _set_up_process(name: bytes) -> None:
    linux.set_name(name)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGPIPE, signal.SIGXFSZ})
    os.chdir("/")


class _HostEnd(Bridge):
    def __init__(self, stream: int, control: int, notes: int) -> None:
        super().__init__(stream, control)
        self._notes = notes

    def receive_from_guest(self, kind: int, number: int, body: bytes) -> None:
        if kind == channels.NOTE:
            os.pwrite(self._notes, body[:_NOTE_BYTES].ljust(_NOTE_BYTES), 0)
            return
        if kind == channels.FINISH:
            self._is_finishing = True
            return
        address, carried_as = json.loads(body)
        try:
            self.join(number, descriptors.dial(address, datagrams=carried_as == "packets"), carried_as)
        except OSError:
            self.multiplexer.send(channels.CLOSE, number)

    def forget(self, channel: channels.Channel) -> None:
        super().forget(channel)
        if channel is self.control:
            raise SystemExit
