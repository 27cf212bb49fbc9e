"""The broker's connection to the supervisor."""

from __future__ import annotations

import contextlib
import errno
import socket

from immure.inside.core import wire
from immure.inside.core.wire import Message


class SupervisorConnection:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def notify(self, message: Message) -> None:
        """Send a report, which has no answer. If nobody listens, the sandbox is ending anyway."""
        with contextlib.suppress(OSError):
            wire.send(self._channel, message)

    def ask(self, question: Message) -> Message:
        """Return the supervisor's answer. Raises the error that it answers with, or EIO if it has gone."""
        self.notify(question)
        answer, _ = wire.read_trusted(self._channel)
        if answer is None:
            raise OSError(errno.EIO, "the supervisor has gone")
        if code := answer.get("errno"):
            raise OSError(code, "the supervisor has refused")
        return answer
