"""Run a command to its end, or leave it running in the background."""

import collections
import contextlib
import errno
import math
import threading
import time
from collections.abc import Callable, Iterator

import msgspec

from immure import steps
from immure.api.job import Launch
from immure.api.pipes import BLOCK, Capture, Data, Pipes, Size, Source, as_bytes
from immure.api.result import Chunk, Result
from immure.api.session import Session
from immure.errors import OutOfDescriptors
from immure.steps import Steps, Wait

#: How far a command may run ahead of a reader of its stream before it has to wait.
_STREAM_WINDOW = 16 * BLOCK


def run(session: Session, launch: Launch, stdin: memoryview) -> Steps[Result]:
    number = yield from session.permit_command(launch.line, launch.cwd, launch.env, stdin)
    pipes = Pipes(session, launch if stdin else msgspec.structs.replace(launch, has_no_input=True), number)
    job, capture = pipes.job, Capture(session.cell.limits.output.amount)
    try:
        try:
            while not job.done:
                stdin = _fed(pipes, stdin)
                writing = () if pipes.stdin is None else (pipes.stdin,)
                ready = yield Wait((job.fileno(), *pipes.outputs), writing, job.wake_at)
                for pipe in pipes.outputs.keys() & ready:
                    capture.add(*pipes.read(pipe))
                job.advance(readable=job.fileno() in ready)
        except GeneratorExit:
            raise
        except BaseException:
            yield from job.stop()
            raise
        for piece in pipes.rest():
            capture.add(*piece)
        return job.result(*capture.streams(), truncated=capture.truncated)
    finally:
        pipes.close_stdin()
        pipes.close_outputs()
        job.close()


def _fed(pipes: Pipes, data: memoryview) -> memoryview:
    try:
        data = pipes.feed(data) if data else data
    except BrokenPipeError:  # A command need not read its input.
        data = data[:0]
    if not data:
        pipes.close_stdin()
    return data


class Spawned:
    """A command whose output immure's own thread collects, so that it never blocks for want of a reader."""

    def __init__(
        self, session: Session, launch: Launch, number: int, size: Size | None = None, *, captures: bool = True
    ) -> None:
        """With a `size`, it runs on a terminal. Unless it `captures`, its output is only streamed."""
        self._session, self._captures = session, captures
        self._limit = session.cell.limits.output.amount
        self._pipes = Pipes(session, launch, number, size=size)
        self._capture = Capture(self._limit)
        self._lock = threading.RLock()
        self._unread: collections.deque[tuple[Source, bytes]] = collections.deque()
        self._unread_bytes = 0
        self._readers = 0
        self._writing = False
        self._outcome: Result | Exception | None = None
        self._news, self._nudge = steps.Bell(), steps.Bell()
        steps.in_background(self._collect())

    def _collect(self) -> Steps[None]:
        pipes, job = self._pipes, self._pipes.job
        outcome: Result | Exception
        try:
            with self._nudge.listening() as nudge:
                while not job.done:
                    held_back = self._readers and self._unread_bytes >= _STREAM_WINDOW
                    ready = yield Wait((job.fileno(), nudge, *(() if held_back else pipes.outputs)), (), job.wake_at)
                    if nudge in ready:
                        self._nudge.hush(nudge)
                    with self._lock:
                        for pipe in pipes.outputs.keys() & ready:
                            self._keep(*pipes.read(pipe))
                        job.advance(readable=job.fileno() in ready)
                        pipes.join_terminal()
                    if job.pid and job.fileno() in ready:
                        self._news.ring()
            with self._lock:
                for piece in pipes.rest():
                    self._keep(*piece)
            outcome = job.result(*self._capture.streams(), truncated=self._capture.truncated)
        except Exception as error:
            number = getattr(error, "errno", 0)
            outcome = OutOfDescriptors(number) if number in (errno.EMFILE, errno.ENFILE) else error
        with self._lock:
            self._outcome = outcome
            pipes.close_outputs()
            job.close()
            if not self._writing:
                pipes.close_stdin()
        self._news.ring()

    def _keep(self, source: Source, data: bytes) -> None:
        self._capture.add(source, data if self._captures else b"")
        if data and (self._readers or self._unread_bytes < 2 * self._limit):
            if self._unread and self._unread[-1][0] == source and len(self._unread[-1][1]) < 4096:
                self._unread[-1] = source, self._unread[-1][1] + data
            else:
                self._unread.append((source, data))
            self._unread_bytes += len(data)
            self._news.ring()

    def _require_ours(self) -> None:
        if not self._session.task.is_ours:
            raise self._session.cell.gone()

    def _until(self, condition: Callable[[], object], deadline: float = math.inf) -> Steps[None]:
        self._require_ours()
        if condition():
            return
        with self._news.listening() as news:
            while not condition():
                if time.monotonic() >= deadline:
                    raise TimeoutError("the command is still running")
                yield Wait((news,), until=deadline)
                self._news.hush(news)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """While anybody reads the stream, nothing is dropped from it."""
        self._require_ours()
        with self._lock:
            self._readers += 1
        try:
            yield
        finally:
            with self._lock:
                self._readers -= 1
            self._nudge.ring()

    def next_chunk(self) -> Steps[Chunk | None]:
        while True:
            yield from self._until(lambda: self._unread or self._outcome)
            with self._lock:
                if self._unread:
                    source, data = self._unread.popleft()
                    self._unread_bytes -= len(data)
                    if self._unread_bytes < _STREAM_WINDOW <= self._unread_bytes + len(data):
                        self._nudge.ring()
                    return Chunk.of(source, data)
            if self.poll():
                return None

    def pid(self) -> Steps[int | None]:
        """For a launch that `tells_pid`. None if it could not start."""
        yield from self._until(lambda: self._pipes.job.pid or self._outcome)
        return self._pipes.job.pid

    def resize(self, size: Size) -> None:
        with self._lock:
            self._pipes.resize(size)

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    def poll(self) -> Result | None:
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome

    def wait(self, timeout: float | None) -> Steps[Result]:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("`timeout` is a number of seconds, or None")
        while (result := self.poll()) is None:
            yield from self._until(lambda: self._outcome, math.inf if timeout is None else time.monotonic() + timeout)
        return result

    def write(self, content: Data, *, then_close: bool = False) -> Steps[None]:
        data = as_bytes(content)
        self._require_ours()
        while not self._claim_input():
            yield from self._until(lambda: not self._writing)
        try:
            with self._news.listening() as news:
                while data and (data := self._pipes.feed(data)):
                    if self._outcome:
                        raise BrokenPipeError("the command has ended")
                    yield Wait((news,), (self._pipes.stdin or 0,))
                    self._news.hush(news)
        finally:
            with self._lock:
                self._writing = False
                if then_close or self._outcome:
                    self._pipes.close_stdin()
            self._news.ring()

    def _claim_input(self) -> bool:
        with self._lock:
            claimed, self._writing = not self._writing, True
            return claimed

    def signal(self, number: int) -> None:
        if self._session.task.is_ours:  # Before the lock, which a fork may have copied while it was held.
            with self._lock:
                if not self._outcome:
                    self._pipes.job.signal(number)

    def kill(self) -> None:
        if self._session.task.is_ours:
            with self._lock:
                if not self._outcome:
                    self._pipes.job.kill("stopped")
            self._nudge.ring()
