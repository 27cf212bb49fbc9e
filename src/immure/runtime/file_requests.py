"""Send one file request to init, and take its replies. Asking the gate is the caller's job."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from immure.inside.core import wire
from immure.runtime.command import Sandbox
from immure.runtime.results import FileInfo
from immure.steps import BLOCK, Steps, Wait
from immure.text import clipped, escape_controls
from immure.walls import replies

R = TypeVar("R", bound=replies.Reply)

MAX_ENTRIES = 1_000_000

_TIMEOUT = 60.0
_MEANINGS = {
    **{(op, code): "Not a regular file" for op in ("read", "write") for code in (errno.EINVAL, errno.ENXIO)},
    ("read", errno.EFBIG): "File is larger than `limit`",
    ("remove", errno.EINVAL): "`/`, `.` and `..` cannot be removed",
}


def read_file(sandbox: Sandbox, request: dict[str, Any], keep: Callable[[bytes], object]) -> Steps[None]:
    limit = request["limit"]
    with open_pipe(ours=0) as (reader, writer), FileRequest(sandbox, request, writer) as sent:
        while True:
            yield from sent.wait(Wait((reader[0],)))
            if not (block := os.read(reader[0], 16 * BLOCK)):
                break
            if (limit := limit - len(block)) < 0:
                raise sent.error(errno.EFBIG)
            keep(block)
        yield from sent.finish()


@contextlib.contextmanager
def open_pipe(*, ours: int) -> Iterator[tuple[list[int], list[int]]]:
    """Give a pipe's two ends, each in a list. Whoever closes an end early takes it out of its list."""
    ends = os.pipe()
    os.set_blocking(ends[ours], False)
    reader, writer = [ends[0]], [ends[1]]
    try:
        yield reader, writer
    finally:
        wire.close_all([*reader, *writer])


class FileRequest(contextlib.AbstractContextManager["FileRequest"]):
    """One file request to init. If there is a pipe `end`, it is sent with the request and closed here."""

    def __init__(self, sandbox: Sandbox, request: dict[str, Any], end: list[int] | None = None) -> None:
        self._init, self._op, self._path = sandbox.init, request["op"], request["path"]
        self._meter = sandbox.meter
        self._channel: socket.socket = self._init.ask(request, end or ())
        if end:
            os.close(end.pop())

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def wait(self, wait: Wait) -> Steps[None]:
        deadline = time.monotonic() + _TIMEOUT
        while not (yield wait._replace(until=deadline)):
            if time.monotonic() >= deadline:
                raise self._init.fail("lost")

    def feed(self, pipe: int, data: memoryview) -> Steps[None]:
        while data:
            self._meter.wake()
            yield from self.wait(Wait((), (pipe,)))
            with contextlib.suppress(BlockingIOError):
                data = data[os.write(pipe, data[: 16 * BLOCK]) :]

    def finish(self) -> Steps[list[FileInfo]]:
        entries: list[FileInfo] = []
        while reply := (yield from self._next(replies.Entries)):
            entries += [FileInfo.of(*entry) for entry in reply.entries]
            if len(entries) > MAX_ENTRIES:
                raise OSError(errno.EFBIG, f"a listing has at most {MAX_ENTRIES} entries", self._path)
        return entries

    def examined(self, most: int, longest: int) -> Steps[list[replies.FileDetails]]:
        """Take the details of at most `most` files, whose lengths add up to at most `longest`."""
        files: list[replies.FileDetails] = []
        while reply := (yield from self._next(replies.Examined)):
            files += reply.files
            longest -= sum(file.length for file in reply.files)
            if len(files) > most or longest < 0:
                raise OSError(errno.EFBIG, f"a listing has at most {most} entries, of a limited length", self._path)
        return files

    def _next(self, kind: type[R]) -> Steps[R | None]:
        """Return init's next reply, which must be of this kind, or None once it is done."""
        yield from self.wait(Wait((self._channel.fileno(),)))
        reply, descriptors = self._init.receive(self._channel)
        wire.close_all(descriptors)
        if isinstance(reply, replies.Done):
            return None
        if isinstance(reply, replies.Failed) and self._op in ("upload", "download"):
            path, _, reason = reply.detail.rpartition(": ")  # Only init knows which entry it was.
            raise OSError(reply.errno, escape_controls(clipped(reason, 200)), path or self._path)
        if isinstance(reply, replies.Failed):
            raise self.error(reply.errno)
        if not isinstance(reply, kind):
            raise self._init.fail("garbled")
        return reply

    def error(self, code: int) -> OSError:
        return OSError(code, _MEANINGS.get((self._op, code)) or os.strerror(code), self._path)
