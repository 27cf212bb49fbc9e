"""A server's process: in a sandbox of its own task, with its three streams on the event loop."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Sequence

from immure.api.job import Launch
from immure.api.lifetime import Lifetime
from immure.api.pipes import Pipes
from immure.api.session import Session
from immure.errors import ImmureError
from immure.mcp.outlet import Outlet
from immure.mcp.rpc import LONGEST
from immure.steps import Wait, block_on, ready_now
from immure.text import clipped

#: Seconds of the loop's time after which a server must let the others have a turn, four times as long.
_COSTLY = 0.002
_LARGE_READ, _SMALL_READ = 1 << 16, 1 << 12


class ServerProcess:
    def __init__(self, task: Lifetime, command: Sequence[str]) -> None:
        """It blocks until the command has been started."""
        self._session = session = Session.open(task)
        try:
            launch = Launch.of(command, None, None, None)
            self._pipes = Pipes(session, launch, block_on(session.permit_command(launch.line, launch.cwd, launch.env)))
        except BaseException:
            session.close()
            raise
        self._read_size = _LARGE_READ
        self._is_over = False

    def attach(self, feed: Callable[[bytes], None], say: Callable[[str], None], ended: Callable[[str], None]) -> None:
        self._loop, self._feed, self._say, self._ended = asyncio.get_running_loop(), feed, say, ended
        # Its exit, which says more, is normally about to be heard.
        self._input = Outlet(self._pipes.stdin or -1, lambda: self._end_soon("it closed its input"))
        for pipe in self._pipes.outputs:
            self._listen(pipe)
        self._loop.add_reader(self._pipes.job.fileno(), self._advance)

    def denials(self) -> list[str]:
        return [f"{each.resource}: {each.reason}" for each in self._session.network.judge.denials()]

    def write(self, data: bytes) -> None:
        self._input.write(data)
        if len(self._input.unwritten) > 2 * LONGEST:
            self.end("it does not read its input")

    def _end_soon(self, reason: str) -> None:
        self._loop.call_later(1, self.end, reason)

    def _listen(self, pipe: int) -> None:
        if not self._is_over:
            self._loop.add_reader(pipe, self._read, pipe)

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, self._read_size)
        except BlockingIOError:
            return
        source, began = self._pipes.outputs[pipe], time.thread_time()
        if not data:
            self._loop.remove_reader(pipe)
            if source == "stdout":
                self._end_soon("it closed its output")
            return
        self._take(source, data)
        cost = time.thread_time() - began
        self._read_size = _SMALL_READ if data.count(b"\n") > 16 else _LARGE_READ
        if cost > _COSTLY and not self._is_over:
            self._loop.remove_reader(pipe)
            self._loop.call_later(4 * cost, self._listen, pipe)

    def _take(self, source: str, data: bytes) -> None:
        if source == "stdout":
            self._feed(data)
            return
        for line in filter(str.strip, data.decode(errors="replace").splitlines()):
            self._say(clipped(line, 500))

    def _advance(self) -> None:
        job = self._pipes.job
        job.advance(readable=True)
        if not job.done:
            return
        for piece in list(self._pipes.rest()):
            self._take(*piece)
        try:
            result = job.result()
            how = f"with status {result.exit_code}" if result.ended == "exited" else f"by {result.ended}"
            reason = f"it ended {how}"
        except ImmureError as error:
            reason = error.message
        self._take("stderr", job.complaint.removeprefix(b"immure: "))
        self.end(reason)

    def end(self, reason: str) -> None:
        if self._is_over:
            return
        self._is_over = True
        for pipe in (*self._pipes.outputs, self._pipes.job.fileno()):
            self._loop.remove_reader(pipe)
        self._input.close()
        self._pipes.close_stdin()
        self._ended(reason)
        self.closed = self._loop.run_in_executor(None, self._close)

    def _close(self) -> None:
        """It has a moment to end by itself, now that its input is closed."""
        job = self._pipes.job
        with contextlib.closing(self._session), contextlib.closing(job), contextlib.suppress(ImmureError):
            if not job.done and ready_now(Wait([job.fileno()], until=time.monotonic() + 0.5)):
                job.advance(readable=True)
                job.result()
        self._pipes.close_outputs()
