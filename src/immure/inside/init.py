"""init: PID 1 of a sandbox. It confines itself, then serves one socket, and takes everything with it when it exits.

Each order brings a channel of its own for the replies. An order's handler is a generator that yields the descriptor
and the event that it waits for, so a slow one never holds up another.
"""

from __future__ import annotations

import os
import select
import signal
import socket
import time

from immure.inside import commands, confine, files, linux, network, watching, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Mapping

    from immure.inside.wire import Message

    Waits = Iterator[tuple[int, int]]
    Handler = Callable[[Message, socket.socket, list[int]], Waits]


def main_as_asked(control: socket.socket, user: int, group: int, more: Mapping[str, Handler] | None = None) -> None:
    """The first order says under which numbers the caller's ids are shown, or with none, that a range is mapped."""
    wire.send(control, {"kind": "process", "pid": int(os.readlink("/proc/self"))})
    order, _ = wire.read_order(control)
    if order is not None:
        main(control, user, group, shown=order["ids"], more=more)


def main(
    control: socket.socket,
    user: int,
    group: int,
    interpreter: Callable[[], object] | None = None,
    *,
    shown: list[int] | None = None,
    more: Mapping[str, Handler] | None = None,
) -> None:
    """`interpreter` runs cells, in a fork, if init is a warm parent's. `more` are orders that only some inits take."""
    confinement = confine.Confinement()
    try:
        confinement.prepare(user, group, is_forked=interpreter is not None, shown=shown)
        plan, _ = wire.read_order(control)
        if plan is None:
            return
        confinement.apply(plan, control)
    except OSError as error:
        confine.report_failure(control, confinement.layer, error)
        return
    init = Init(control, plan, commands.Commands(plan["environment"], confinement.oom_score, interpreter))
    init.handlers.update(more or {})
    init.serve(confinement.handles)


class Init:
    def __init__(self, control: socket.socket, plan: Message, runner: commands.Commands) -> None:
        self._control = control
        self._folder: str = plan["folder"]
        self._keep_time(plan["seconds"])
        self._commands = runner
        self.handlers: dict[str, Handler] = {
            "start": self._commands.start,
            "signal_all": self._commands.signal_all,
            "settle": self._settle,
            "drain": _drain,
            "socket": network.lend_socket,
            "listen": network.lend_listener,
            "watch": watching.watch,
            **files.HANDLERS,
        }
        self._poll = select.poll()
        self._waiting: dict[int, Waits] = {}

    def _keep_time(self, seconds: float | None) -> None:
        """The supervisor keeps the time limit. This copy of it holds while the supervisor is suspended."""
        self._deadline = None if seconds is None else time.monotonic() + seconds

    def _settle(self, order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        """What a wall that was built ahead could not know."""
        self._commands.environment = order["environment"]
        self._keep_time(order["seconds"])
        return iter(())

    def serve(self, handles: dict[str, int]) -> None:
        """Say that it is ready, and give the supervisor these."""
        wire.send(self._control, {"kind": "ready", "handles": list(handles)}, list(handles.values()))
        wire.close_all(list(handles.values()))
        self.begin(self._reap())
        self.begin(self._take_orders())
        while self._deadline is None or time.monotonic() < self._deadline:
            patience = None if self._deadline is None else min(max(self._deadline - time.monotonic(), 0), 3600) * 1000
            for descriptor, _ in self._poll.poll(patience):
                self._poll.unregister(descriptor)
                self.begin(self._waiting.pop(descriptor))

    def begin(self, work: Waits) -> None:
        if wait := next(work, None):
            self._waiting[wait[0]] = work
            self._poll.register(*wait)

    def _reap(self) -> Waits:
        children = linux.signalfd(signal.SIGCHLD)
        while True:
            yield children, select.POLLIN
            os.read(children, 4096)
            self._commands.reap()

    def _take_orders(self) -> Waits:
        while True:
            yield self._control.fileno(), select.POLLIN
            order, descriptors = wire.read_order(self._control)
            if order is None:
                raise SystemExit
            self.begin(self._obey(order, wire.adopt(descriptors[0]), descriptors[1:]))

    def _obey(self, order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        try:
            self._enter_folder(order.get("cwd") or order.get("path") or "/")
            yield from self.handlers[order["op"]](order, channel, descriptors)
        except OSError as error:
            confine.report_failure(channel, order["op"], error)
        finally:
            wire.close_all(descriptors)
            channel.close()

    def _enter_folder(self, path: str) -> None:
        """The workload can remove or close the folder. Then a path that is relative to it fails, and others work."""
        try:
            os.chdir(self._folder)
        except OSError as error:
            if not path.startswith("/"):
                raise OSError(error.errno, f"cannot start in this folder: {error.strerror}", self._folder) from None


def _drain(order: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Discard what a background job goes on writing to a finished command's output, at the sandbox's own expense."""
    while True:
        yield descriptors[0], select.POLLIN
        if not os.read(descriptors[0], 65536):
            return
