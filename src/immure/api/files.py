"""Read and write a sandbox's files. init follows the paths, inside the wall; the supervisor never does."""

import contextlib
import errno
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from immure.api.job import StrPath, as_text
from immure.api.pipes import BLOCK, Data, as_bytes
from immure.api.result import FileInfo
from immure.api.session import Session
from immure.steps import Steps, Wait
from immure.walls import replies

if TYPE_CHECKING:
    from immure.api.watching import Watch

MAX_ENTRIES = 1_000_000

_PATIENCE = 60.0
_MEANINGS = {
    **{(op, code): "Not a regular file" for op in ("read", "write") for code in (errno.EINVAL, errno.ENXIO)},
    ("read", errno.EFBIG): "File is larger than `limit`",
    ("remove", errno.EINVAL): "`/`, `.` and `..` cannot be removed",
}


class FileOperations:
    def __init__(self, session: Session) -> None:
        self._session = session

    def read(self, path: StrPath, limit: int) -> Steps[bytes]:
        content = bytearray()
        yield from self.read_into(content.extend, path, limit)
        return bytes(content)

    def read_into(self, keep: Callable[[bytes], object], path: StrPath, limit: int) -> Steps[None]:
        if not isinstance(limit, int) or limit < 0:
            raise ValueError("`limit` is a number of bytes")
        order = yield from self._permitted("read", path, limit=limit)
        with _pipe(ours=0) as (reader, writer), _Errand(self._session, order, writer) as errand:
            while True:
                yield from errand.wait(Wait((reader[0],)))
                if not (block := os.read(reader[0], 16 * BLOCK)):
                    break
                if (limit := limit - len(block)) < 0:
                    raise errand.error(errno.EFBIG)
                keep(block)
            yield from errand.finish()

    def write(self, path: StrPath, content: Data, mode: int | None) -> Steps[None]:
        data = as_bytes(content)
        if mode is not None and not (isinstance(mode, int) and 0 <= mode <= 0o777):
            raise ValueError("`mode` is permission bits, from 0 to 0o777")
        data = memoryview(bytes(data)) if self._session.task.scope.has_rules else data  # What is approved is written.
        order = yield from self._permitted("write", path, data, mode=mode)
        with _pipe(ours=1) as (reader, writer), _Errand(self._session, order, reader) as errand:
            with contextlib.suppress(BrokenPipeError):  # init has refused, and its reply says why.
                while data:
                    self._session.cell.meter.wake()
                    yield from errand.wait(Wait((), writer))
                    with contextlib.suppress(BlockingIOError):
                        data = data[os.write(writer[0], data[: 16 * BLOCK]) :]
            os.close(writer.pop())
            yield from errand.finish()

    def list_folder(self, path: StrPath, most: int | None = None) -> Steps[list[FileInfo]]:
        with _Errand(self._session, (yield from self._permitted("list", path))) as errand:
            return sorted((yield from errand.finish(most)), key=lambda entry: entry.name)

    def stat(self, path: StrPath) -> Steps[FileInfo]:
        return (yield from self._one_entry((yield from self._permitted("stat", path))))

    def follow(self, link: StrPath) -> Steps[FileInfo]:
        """What a link leads to, with the link's text as its name. Its kind is "other" if there is nothing there."""
        return (yield from self._one_entry({**(yield from self._permitted("stat", link)), "op": "follow"}))

    def _one_entry(self, order: dict[str, Any]) -> Steps[FileInfo]:
        with _Errand(self._session, order) as errand:
            entries = yield from errand.finish()
        if len(entries) != 1:
            self._session.cell.kill("garbled")
            raise self._session.cell.gone()
        return entries[0]

    def exists(self, path: StrPath) -> Steps[bool]:
        try:
            yield from self.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def remove(self, path: StrPath, *, recursive: bool) -> Steps[None]:
        order = yield from self._permitted("remove", path, recursive=bool(recursive))
        with _Errand(self._session, order) as errand:
            yield from errand.finish()

    def make_folder(self, path: StrPath) -> Steps[None]:
        """And any that are missing above it. To the gate, that is a write."""
        with _Errand(self._session, {**(yield from self._permitted("write", path)), "op": "mkdir"}) as errand:
            yield from errand.finish()

    def move(self, source: StrPath, target: StrPath) -> Steps[None]:
        """To the gate, that is a read, a write and a removal."""
        order = yield from self._permitted("read", source)
        to = (yield from self._permitted("write", target, moved_from=order["path"]))["path"]
        yield from self._permitted("remove", source, recursive=True)
        with _Errand(self._session, {**order, "op": "move", "to": to}) as errand:
            yield from errand.finish()

    def watch(self, path: StrPath, *, recursive: bool) -> "Steps[Watch]":
        """To the gate, that is a listing."""
        from immure.api.watching import Watch

        order, cell = (yield from self._permitted("list", path, recursive=recursive)), self._session.cell
        watch = Watch(cell, cell.ask({**order, "op": "watch"}), order["path"])
        try:
            yield from watch.begin()
        except BaseException:
            watch.close()
            raise
        return watch

    def _permitted(
        self, op: str, path: StrPath, data: bytes | memoryview = b"", **options: object
    ) -> Steps[dict[str, Any]]:
        """The order for init, once the gate has allowed it."""
        if len(text := as_text(path)) > 4096:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        yield from self._session.permit_file(op, text, options, data)
        return {"op": op, "path": text, **options}


@contextlib.contextmanager
def _pipe(*, ours: int) -> Iterator[tuple[list[int], list[int]]]:
    """Each end is in a list, from which whoever closes it takes it."""
    ends = os.pipe()
    os.set_blocking(ends[ours], False)
    reader, writer = [ends[0]], [ends[1]]
    try:
        yield reader, writer
    finally:
        for end in (*reader, *writer):
            os.close(end)


class _Errand(contextlib.AbstractContextManager["_Errand"]):
    """One order to init."""

    def __init__(self, session: Session, order: dict[str, Any], end: list[int] | None = None) -> None:
        self._cell, self._op, self._path = session.cell, order["op"], order["path"]
        self._channel: socket.socket = self._cell.ask(order, end or ())
        if end:
            os.close(end.pop())

    def __exit__(self, *_: object) -> None:
        self._channel.close()

    def wait(self, wait: Wait) -> Steps[None]:
        deadline = time.monotonic() + _PATIENCE
        while not (yield wait._replace(until=deadline)):
            if time.monotonic() >= deadline:
                self._cell.kill("lost")
                raise self._cell.gone()

    def finish(self, most: int | None = None) -> Steps[list[FileInfo]]:
        most = most or MAX_ENTRIES
        entries: list[FileInfo] = []
        while True:
            yield from self.wait(Wait((self._channel.fileno(),)))
            reply, descriptors = self._cell.hear(self._channel)
            for descriptor in descriptors:
                os.close(descriptor)
            if isinstance(reply, replies.Done):
                return entries
            if isinstance(reply, replies.Failed):
                raise self.error(reply.errno)
            if not isinstance(reply, replies.Entries):
                self._cell.kill("garbled")
                raise self._cell.gone()
            entries += [FileInfo.of(*entry) for entry in reply.entries]
            if len(entries) > most:
                raise OSError(errno.EFBIG, f"a listing has at most {most} entries", self._path)

    def error(self, code: int) -> OSError:
        return OSError(code, _MEANINGS.get((self._op, code)) or os.strerror(code), self._path)
