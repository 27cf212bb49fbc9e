"""A command's three pipes, from the supervisor's side."""

import contextlib
import errno
import fcntl
import os
import struct
import termios
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from immure.api.job import Job, Launch
from immure.api.session import Session
from immure.errors import SandboxGone
from immure.inside import wire

Source = Literal["stdout", "stderr"]
Data = bytes | bytearray | memoryview | str
Listener = Callable[[Source, bytes], None]

BLOCK = 1 << 16

_open_pipes: "weakref.WeakSet[Pipes]" = weakref.WeakSet()


class Size(NamedTuple):
    rows: int
    columns: int


def waiting_in(pipe: int) -> int:
    count: int = struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0]
    return count


def as_bytes(data: Data) -> memoryview:
    if not isinstance(data, bytes | bytearray | memoryview | str):
        raise TypeError(f"expected bytes or str, not {type(data).__name__}")
    view = memoryview(data.encode() if isinstance(data, str) else data)
    return view.cast("B") if view.c_contiguous else memoryview(view.tobytes())


def last_of(pipe: int, session: Session) -> Iterator[bytes]:
    """What a finished command left in a pipe. init takes the pipe over if a background job can still write to it."""
    with contextlib.suppress(BlockingIOError):
        if count := waiting_in(pipe):
            yield os.read(pipe, count)
        if not os.read(pipe, 1):
            return
    with contextlib.suppress(SandboxGone):
        session.cell.ask({"op": "drain"}, [pipe]).close()


class Pipes:
    def __init__(
        self,
        session: Session,
        launch: Launch,
        number: int,
        channel: int | None = None,
        size: Size | None = None,
    ) -> None:
        """It takes `channel`, which the command gets as descriptor 3. With a `size`, the command has a terminal."""
        self._session = session
        self._terminal: int | None = None
        terminal = {"size": size, "modes": None, "streams": [0, 1, 2]} if size else None
        self.stdin: int | None = None
        self.outputs: dict[int, Source] = {}
        theirs: list[int] = []
        extra = [] if channel is None else [channel]
        _open_pipes.add(self)
        try:
            reader, self.stdin = os.pipe()
            theirs.append(reader)
            source: Source
            for source in ("stdout", "stderr"):
                reader, writer = os.pipe()
                self.outputs[reader] = source
                theirs.append(writer)
            for ours in (self.stdin, *self.outputs):
                os.set_blocking(ours, False)
            self.job = Job(session, launch, number, theirs + extra, terminal)
        except BaseException:
            self.close_stdin()
            self.close_outputs()
            raise
        finally:
            wire.close_all(theirs + extra)

    def join_terminal(self) -> None:
        """Once the job has its terminal, that is its input and its output."""
        if (master := self.job.terminal) is not None:
            self.job.terminal, self._terminal = None, master
            os.set_blocking(master, False)
            self.outputs[master] = "stdout"
            self.close_stdin()
            self.stdin = os.dup(master)

    def resize(self, size: Size) -> None:
        if self._terminal is not None and self._terminal in self.outputs:
            termios.tcsetwinsize(self._terminal, size)

    def feed(self, data: memoryview) -> memoryview:
        """Write what fits, and return the rest. Raises BrokenPipeError once nothing reads it."""
        if self.stdin is None:
            raise BrokenPipeError("the command's input is closed")
        try:
            return data[os.write(self.stdin, data[: 16 * BLOCK]) :]
        except BlockingIOError:
            return data

    def read(self, pipe: int) -> tuple[Source, bytes]:
        source = self.outputs[pipe]
        try:
            data = os.read(pipe, BLOCK)
        except BlockingIOError:
            return source, b""
        except OSError as error:
            if error.errno != errno.EIO:  # That is how a terminal ends.
                raise
            data = b""
        if not data:
            del self.outputs[pipe]
            os.close(pipe)
        return source, data

    def rest(self) -> Iterator[tuple[Source, bytes]]:
        for pipe, source in list(self.outputs.items()):
            for data in self._last_on_screen(pipe) if pipe == self._terminal else last_of(pipe, self._session):
                yield source, data

    def _last_on_screen(self, master: int) -> Iterator[bytes]:
        """A terminal gives a page at a time, and a background job could go on filling it."""
        for _ in range(64):
            if not (data := self.read(master)[1]):
                return
            yield data

    def close_stdin(self) -> None:
        stdin, self.stdin = self.stdin, None
        if stdin is not None:
            os.close(stdin)

    def close_outputs(self) -> None:
        while self.outputs:
            os.close(self.outputs.popitem()[0])


def _let_go_after_fork() -> None:
    """A command would not see the end of its input for as long as a forked child held the pipe."""
    for pipes in list(_open_pipes):
        pipes.close_stdin()


os.register_at_fork(after_in_child=_let_go_after_fork)


class Capture:
    """The start of each stream, up to the output limit."""

    def __init__(self, limit: float, listener: Listener | None = None) -> None:
        """`listener` is given each piece that is kept, as it comes."""
        self._limit, self._listener = int(limit), listener
        self._kept: dict[Source, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self.truncated = False

    def add(self, source: Source, data: bytes) -> None:
        room = self._limit - len(self._kept[source])
        self._kept[source] += data[:room]
        self.truncated |= len(data) > room
        if self._listener and data and room:
            self._listener(source, data[:room])

    def streams(self) -> tuple[bytes, bytes]:
        return bytes(self._kept["stdout"]), bytes(self._kept["stderr"])
