"""The client of `immure-covers`, the helper that keeps mounts ("covers") over single paths of a running sandbox."""

import contextlib
import os
import socket
from typing import Any

from immure.inside.core import wire
from immure.walls import replies
from immure.walls.init import Init, await_ready

_HANDLES = ("users", "mounts", "root", "broker")


class CoversClient:
    def __init__(self, init: Init, config: dict[str, Any]) -> None:
        """Start the process, but wait for it only when it is first needed."""
        #: The socket on which the process reports which paths the host has saved.
        self.events, theirs = wire.pair()
        with theirs:
            self._socket: socket.socket = init.start_helper("covers", config, _HANDLES, {"events": theirs.fileno()})
        self._is_ready = False

    def wait_until_ready(self) -> None:
        if not self._is_ready:
            await_ready(self._socket, "the keeper of the mounts")
            self._is_ready = True

    def cover(self, path: str, source: str) -> None:
        """Show the host's `source` at a path, now and whenever the host replaces what is there."""
        self._request({"op": "cover", "path": path, "source": source})

    def blank(self, path: str) -> None:
        """Make a path unreadable, now and whenever the host puts something there."""
        self.cover(path, "")

    def uncover(self, path: str) -> None:
        self._request({"op": "uncover", "path": path})

    def moved(self, old: str, new: str) -> None:
        self._request({"op": "moved", "path": old, "to": new})

    def _request(self, request: dict[str, str]) -> None:
        self.wait_until_ready()
        wire.send(self._socket, request)
        reply, _ = replies.receive(self._socket)
        if isinstance(reply, replies.Failed):
            raise OSError(reply.errno, os.strerror(reply.errno), request["path"])
        if not isinstance(reply, replies.Done):
            raise ConnectionError("the keeper of the mounts has gone")

    def close(self) -> None:
        """End the covering process, and wait until it has let go of the sandbox's mounts."""
        self._socket.shutdown(socket.SHUT_WR)
        self._socket.settimeout(10)
        with contextlib.suppress(OSError):
            while wire.receive(self._socket)[0]:
                continue
        self._socket.close()
        self.events.close()
