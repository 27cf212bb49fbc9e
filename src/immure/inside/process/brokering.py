"""Run the file broker inside init, for the process wall, which has no namespaces.

A process can have only one seccomp listener, and only an ancestor can read its calls' arguments. So the broker runs in
init, whose Landlock rules let it write to the writable grants and the task's store. Commands get stricter rules.
"""

from __future__ import annotations

import os
import select
import signal
import socket

from immure.inside.core import linux, wire
from immure.inside.core.calls import CONTINUE
from immure.inside.files import mover
from immure.inside.files.broker import Broker
from immure.inside.files.rules import Root
from immure.inside.process.reads import Reads

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Descriptor, Handler, SystemCall
    from immure.inside.core.init import Init
    from immure.inside.core.wire import Message, Waits
    from immure.inside.process.sockets import Sockets
    from immure.inside.process.tracing import Tracer
    from immure.inside.process.view import View


class InitBroker:
    def __init__(self, init: Init, handlers: dict[str, Handler], sockets: Sockets, view: View, tracer: Tracer) -> None:
        """The broker's handlers are added to `handlers` once it starts."""
        self._init, self._handlers, self._sockets, self._view = init, handlers, sockets, view
        self._tracer = tracer
        self._broker: Broker | None = None

    def start(self, config: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGIO})
        roots = []
        for root in config["roots"]:
            folder = os.path.dirname(root["path"]) if root["is_file"] else root["path"]
            roots.append(Root(root["path"], linux.open_real_folder(folder), is_live=True, is_file=root["is_file"]))
        paths = {"view": "/", "store": config["store"], "shadows": config["shadows"]}
        folders = {name: linux.open_real_folder(path) for name, path in paths.items()}
        broker = Broker(config, roots, wire.adopt(descriptors.pop()), folders)
        self._broker = self._sockets.broker = self._tracer.broker = broker
        if descriptors:
            mover.connect(descriptors.pop())
        for name, handler in broker.handlers().items():
            self._handlers[name] = _with_fallback(handler, self._handlers[name]) if name in self._handlers else handler
        reads = Reads(config, broker)
        self._handlers |= reads.handlers()
        self._view.shadow_of = reads.shadow_of
        self._handlers["bind"] = broker.supervised(self._handlers["bind"])
        self._init.begin(_ticking(broker))
        wire.send(channel, {"kind": "ready", "handles": []})
        while True:
            yield channel.fileno(), select.POLLIN
            if not broker.handle_request(channel):
                return

    def finish(self) -> None:
        if self._broker:
            self._broker.finish()


def _with_fallback(first: Handler, second: Handler) -> Handler:
    """Give `second` each call that `first` would leave to the kernel, since Landlock does not cover these calls."""

    def handle(call: SystemCall) -> int | Descriptor | None:
        result = first(call)
        return second(call) if result == CONTINUE else result

    return handle


def _ticking(broker: Broker) -> Waits:
    while True:
        yield broker.timer, select.POLLIN
        broker.tick()
