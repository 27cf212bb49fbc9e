"""The commands of the OpenAI Agents SDK's shell tool, which keep running between the model's calls."""

import asyncio
import codecs
import contextlib

from agents.sandbox.errors import PtySessionNotFoundError
from agents.sandbox.session import pty_types

from immure import AsyncProcess
from immure.integrations.remarks import with_remarks
from immure.runtime.capture import Capture

#: The most bytes of output that one call returns.
_MAX_OUTPUT = 1 << 20
#: How long each call waits for output if the SDK names no time, in seconds.
_START_WAIT, _WRITE_WAIT = 10, 0.25


class _Command:
    def __init__(self, process: AsyncProcess, *, has_terminal: bool) -> None:
        self.process = process
        self.has_terminal = has_terminal
        self._is_silent = True
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # A character may span two calls.

    async def read(self, seconds: float) -> tuple[str, int | None]:
        """Return the output until the command ends or the time is up, and its exit code if it has ended."""
        capture, result = Capture(_MAX_OUTPUT), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), contextlib.aclosing(self.process.stream()) as stream:  # type: ignore[type-var]
                async for chunk in stream:
                    capture.add("stdout", chunk)
                    await asyncio.sleep(0)  # Under a flood, nothing else would let the time-out fire.
                result = self.process.poll()
        text = self._decoder.decode(capture.finish()[0], final=result is not None)
        self._is_silent = self._is_silent and not text
        if result is None:
            return text, None
        if self._is_silent:  # Only the result says why a program could not be executed.
            text = result.stderr.decode(errors="replace")
        return with_remarks(text, result), result.exit_code


class RunningCommands:
    """One session's commands, by the numbers under which the model knows them."""

    def __init__(self) -> None:
        #: The one that has been unused for longest comes first.
        self._commands: dict[int, _Command] = {}

    async def add(
        self, process: AsyncProcess, *, has_terminal: bool, seconds: float | None, tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        """Take over a command that has just started, and return its first output."""
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = _Command(process, has_terminal=has_terminal)
        if len(self._commands) > pty_types.PTY_PROCESSES_MAX:
            ended = (each for each, command in self._commands.items() if each != number and command.process.poll())
            await self._commands.pop(next(ended, next(iter(self._commands)))).process.kill()
        if not has_terminal:
            await process.close_stdin()
        wait = pty_types.clamp_pty_yield_time_ms(int(1000 * (_START_WAIT if seconds is None else seconds)))
        return await self._update(number, wait, tokens)

    async def write(
        self, number: int, text: str, *, seconds: float | None, tokens: int | None
    ) -> pty_types.PtyExecUpdate:
        """Type `text`, which may be empty, and return the output since the last call."""
        if number not in self._commands:
            raise PtySessionNotFoundError(session_id=number)
        command = self._commands[number] = self._commands.pop(number)
        wait = pty_types.resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (_WRITE_WAIT if seconds is None else seconds)), input_empty=not text
        )
        if text and not command.has_terminal:
            raise RuntimeError("stdin is not available for this process")  # The SDK looks for these very words.
        if text:
            with contextlib.suppress(BrokenPipeError):  # The update says that it has ended.
                await asyncio.wait_for(command.process.write(text), pty_types.PTY_YIELD_TIME_MS_MAX / 1000)
        return await self._update(number, wait, tokens)

    async def _update(self, number: int, milliseconds: int, tokens: int | None) -> pty_types.PtyExecUpdate:
        if number not in self._commands:
            raise PtySessionNotFoundError(session_id=number)
        text, exit_code = await self._commands[number].read(milliseconds / 1000)
        if exit_code is not None:
            self._commands.pop(number, None)
        text, all_tokens = pty_types.truncate_text_by_tokens(text, tokens)
        return pty_types.PtyExecUpdate(number if exit_code is None else None, text.encode(), exit_code, all_tokens)

    async def kill_all(self) -> None:
        while self._commands:
            process = self._commands.popitem()[1].process
            await process.kill()
            await process.wait()
