"""A server's process: in a sandbox of its own task, with its three streams on the event loop."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

from immure.api.job import Launch
from immure.api.lifetime import Lifetime
from immure.api.pipes import Pipes
from immure.api.session import Session
from immure.errors import ImmureError
from immure.mcp.rpc import LONGEST
from immure.steps import Wait, block_on, ready_now
from immure.text import clipped

#: Bytes of its standard error that are passed on, in all.
_MOST_SAID = 64 << 10


class ServerProcess:
    def __init__(self, gateway: Lifetime, name: str) -> None:
        """It blocks until the command has been started."""
        self.task = gateway.for_server(name)
        try:
            session, launch = Session.open(self.task), Launch.of(gateway.policy.mcp[name].command, None, None, None)
            self._pipes = Pipes(session, launch, block_on(session.permit_command(launch.line, launch.cwd, launch.env)))
        except BaseException:
            self.task.close()
            raise
        self._session = session
        self._unwritten = bytearray()
        self._said, self._last_line = 0, ""
        self._is_over = False

    def attach(self, feed: Callable[[bytes], None], say: Callable[[str], None], ended: Callable[[str], None]) -> None:
        self._loop, self._feed, self._say, self._ended = asyncio.get_running_loop(), feed, say, ended
        for pipe in self._pipes.outputs:
            self._loop.add_reader(pipe, self._read, pipe)
        self._loop.add_reader(self._pipes.job.fileno(), self._advance)

    def denials(self) -> list[str]:
        return [f"{each.resource}: {each.reason}" for each in self._session.network.judge.denials()]

    def write(self, data: bytes) -> None:
        was_waiting = bool(self._unwritten)
        self._unwritten += data
        if len(self._unwritten) > 2 * LONGEST:
            self.end("it does not read its input")
        elif not was_waiting:
            self._flush()

    def _flush(self, is_awaited: bool = False) -> None:
        if (pipe := self._pipes.stdin) is None:
            return
        try:
            del self._unwritten[: os.write(pipe, self._unwritten)]
        except BlockingIOError:
            pass
        except BrokenPipeError:  # Its exit, which says more, is normally about to be heard.
            self._unwritten.clear()
            self._loop.call_later(1, self.end, "it closed its input")
        if self._unwritten:
            self._loop.add_writer(pipe, self._flush, True)
        elif is_awaited:
            self._loop.remove_writer(pipe)

    def _read(self, pipe: int) -> None:
        try:
            data = os.read(pipe, 1 << 16)
        except BlockingIOError:
            return
        source = self._pipes.outputs[pipe]
        if data:
            self._take(source, data)
            return
        self._loop.remove_reader(pipe)
        if source == "stdout":
            self._loop.call_later(1, self.end, "it closed its output")

    def _take(self, source: str, data: bytes) -> None:
        if source == "stdout":
            self._feed(data)
            return
        for line in filter(str.strip, data.decode(errors="replace").splitlines()):
            self._last_line, self._said = clipped(line, 500), self._said + len(line)
            if self._said <= _MOST_SAID:
                self._say(self._last_line)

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
        said = job.complaint.decode().removeprefix("immure: ").strip() or self._last_line
        self.end(reason, said)

    def end(self, reason: str, last_words: str = "") -> None:
        """Its last words are its own text, so they go to the person alone."""
        if self._is_over:
            return
        self._is_over = True
        for pipe in (*self._pipes.outputs, self._pipes.job.fileno()):
            self._loop.remove_reader(pipe)
        if self._pipes.stdin is not None:
            self._loop.remove_writer(self._pipes.stdin)
        self._pipes.close_stdin()
        if last_words and last_words != self._last_line:
            self._say(last_words)
        self._ended(reason)
        self.closed = self._loop.run_in_executor(None, self._close)

    def _close(self) -> None:
        """It has a moment to end by itself, now that its input is closed."""
        job = self._pipes.job
        with contextlib.closing(self.task), contextlib.closing(job), contextlib.suppress(ImmureError):
            if not job.done and ready_now(Wait([job.fileno()], until=time.monotonic() + 0.5)):
                job.advance(readable=True)
                job.result()
        self._pipes.close_outputs()
