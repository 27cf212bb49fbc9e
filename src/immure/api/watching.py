"""Changes in a sandbox's folder, as they happen."""

import errno
import os
import socket

from immure.inside import wire
from immure.inside.watching import MOST_FOLDERS
from immure.steps import Steps, Wait
from immure.walls import replies
from immure.walls.container import Cell

_MEANINGS = {
    errno.E2BIG: f"A watch covers at most {MOST_FOLDERS} folders",
    errno.EOVERFLOW: "Changes came faster than they were read, and some are lost",
}


class Watch:
    def __init__(self, cell: Cell, channel: socket.socket, path: str) -> None:
        self._cell, self._channel, self._path = cell, channel, path

    def begin(self) -> Steps[None]:
        if not isinstance((yield from self._reply()), replies.Done):
            raise self._garbled()

    def next_change(self) -> Steps[replies.Changed]:
        if isinstance(reply := (yield from self._reply()), replies.Changed):
            return reply
        raise self._garbled()

    def _reply(self) -> Steps[replies.Reply | None]:
        while not (yield Wait((self._channel.fileno(),))):
            pass
        reply, descriptors = self._cell.hear(self._channel)
        wire.close_all(descriptors)
        if isinstance(reply, replies.Failed):
            raise OSError(reply.errno, _MEANINGS.get(reply.errno) or os.strerror(reply.errno), self._path)
        return reply

    def _garbled(self) -> Exception:
        self._cell.kill("garbled")
        return self._cell.gone()

    def close(self) -> None:
        self._channel.close()
