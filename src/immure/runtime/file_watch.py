"""Watch a folder in a sandbox, and receive its changes from init as they happen."""

import errno
import os
import socket

from immure.inside.core import wire
from immure.inside.core.file_watch import MAX_FOLDERS
from immure.steps import Steps, Wait
from immure.walls import replies
from immure.walls.init import Init

_MEANINGS = {
    errno.E2BIG: f"A watch covers at most {MAX_FOLDERS} folders",
    errno.EOVERFLOW: "Changes came faster than they were read, and some are lost",
}


class Watch:
    def __init__(self, init: Init, channel: socket.socket, path: str) -> None:
        self._init, self._channel, self._path = init, channel, path

    def begin(self) -> Steps[None]:
        if not isinstance((yield from self._reply()), replies.Done):
            raise self._init.fail("garbled")

    def next_change(self) -> Steps[replies.Changed]:
        if isinstance(reply := (yield from self._reply()), replies.Changed):
            return reply
        raise self._init.fail("garbled")

    def _reply(self) -> Steps[replies.Reply | None]:
        while not (yield Wait((self._channel.fileno(),))):
            pass
        reply, descriptors = self._init.receive(self._channel)
        wire.close_all(descriptors)
        if isinstance(reply, replies.Failed):
            raise OSError(reply.errno, _MEANINGS.get(reply.errno) or os.strerror(reply.errno), self._path)
        return reply

    def close(self) -> None:
        self._channel.close()
