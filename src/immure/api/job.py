"""One command inside a sandbox, whatever its streams are joined to."""

import contextlib
import errno
import math
import os
import shlex
import signal
import time
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from immure import steps
from immure.api.result import Result, Usage
from immure.api.session import Session
from immure.inside import wire
from immure.text import clipped, harmless
from immure.walls import replies

StrPath = str | os.PathLike[str]
Command = str | Sequence[StrPath]

MAX_COMMAND_BYTES = 2 << 20
#: How long init has to end a command before the supervisor ends the whole sandbox.
KILL_PATIENCE = 5.0

_LIMIT_ORDER = ("memory", "cpus", "processes", "disk", "output", "time")


class Launch(msgspec.Struct, frozen=True):
    """A command and its options, checked."""

    argv: list[str]
    line: str
    env: dict[str, str]
    cwd: str
    timeout: float
    #: Whether init is to say which process it is.
    tells_pid: bool = False
    #: Its input is then /dev/null. Some programs, ripgrep among them, take even an empty pipe for their input.
    has_no_input: bool = False

    @classmethod
    def of(
        cls, command: Command, env: Mapping[str, str] | None, cwd: StrPath | None, timeout: float | None
    ) -> "Launch":
        if isinstance(command, bytes | os.PathLike) or not isinstance(command, str | Sequence):
            raise TypeError("a command is a list of arguments, or a str for the shell")
        argv = ["/bin/sh", "-c", command] if isinstance(command, str) else [as_text(each) for each in command]
        variables, folder = dict(env or {}), as_text("." if cwd is None else cwd)
        if not argv or not argv[0]:
            raise ValueError("the command is empty")
        if not all(isinstance(each, str) for pair in variables.items() for each in pair):
            raise TypeError("the names and values in `env` must be str")
        if any(not name or "=" in name for name in variables):
            raise ValueError("a name in `env` is empty or has `=` in it")
        whole = os.fsencode("".join((*argv, *variables, *variables.values())))
        if b"\0" in whole or len(whole) > MAX_COMMAND_BYTES:
            raise ValueError("a command and its `env` hold no NUL, and at most 2 MiB; pass more as a file or on stdin")
        if timeout is not None and not timeout > 0:
            raise ValueError("`timeout` is a number of seconds above zero, or None")
        line = command if isinstance(command, str) else shlex.join(argv)
        return cls(argv, line, variables, folder, timeout or math.inf)


def as_text(path: StrPath | bytes) -> str:
    text = os.fsdecode(path)
    if b"\0" in os.fsencode(text):
        raise ValueError("a path or argument cannot hold NUL")
    return text


class Job:
    """Its owner waits on `fileno` until `wake_at`, and calls `advance`, until it is `done`."""

    def __init__(
        self,
        session: Session,
        launch: Launch,
        number: int,
        streams: Sequence[int],
        terminal: dict[str, Any] | None = None,
    ) -> None:
        """`number` is from the session's `permit_command`. The interpreter for `run_code` has a fourth stream."""
        self._session, self._cell = session, session.cell
        self._number = number
        self._before = self._cell.meter.read()
        self._denied_before = session.network.judge.denials()
        self._began = time.monotonic()
        self.wake_at = self._began + launch.timeout
        order = {"op": "start", "argv": launch.argv, "env": launch.env, "cwd": launch.cwd, "terminal": terminal}
        kind = {"is_interpreter": len(streams) > 3, "tells_pid": launch.tells_pid, "has_no_input": launch.has_no_input}
        self._channel = self._cell.ask({**order, **kind}, streams)
        self._cell.meter.wake()
        self._wants_terminal = terminal is not None
        self._killed_for: str | None = None
        self._end: replies.Exited | None = None
        self.done = False
        self._wants_pid = launch.tells_pid
        #: As the sandbox numbers it, and only init's word.
        self.pid: int | None = None
        #: Why the command could not start, as a shell would say it.
        self.complaint = b""
        #: The master end of its terminal, which becomes the owner's.
        self.terminal: int | None = None
        #: Set when a command on a terminal stops, for the owner to clear.
        self.paused = False

    def fileno(self) -> int:
        return self._channel.fileno()

    def advance(self, *, readable: bool) -> None:
        if readable:
            self._hear()
        if not self.done and time.monotonic() >= self.wake_at:
            if self._killed_for:
                self._cell.kill("time" if self._killed_for == "time" else "lost")
                self.done = True
            else:
                self.kill("time")

    def _hear(self) -> None:
        reply, descriptors = self._cell.hear(self._channel)
        if isinstance(reply, replies.Terminal) and self._wants_terminal and os.isatty(descriptors[0]):
            self._wants_terminal, self.terminal = False, descriptors[0]
            return
        wire.close_all(descriptors)
        if isinstance(reply, replies.Started) and self._wants_pid:
            self._wants_pid, self.pid = False, reply.pid
            return
        if isinstance(reply, replies.Paused):
            self.paused = True
            return
        self.done = True
        if isinstance(reply, replies.Exited):
            self._end = reply
        elif isinstance(reply, replies.Failed):
            self.complaint = f"immure: {harmless(clipped(reply.detail, 1000))}\n".encode()
            self._end = replies.Exited(127 if reply.errno == errno.ENOENT else 126, 0, 0)
        else:
            self._cell.kill("garbled")

    def signal(self, number: int) -> None:
        """Signal the command's process group."""
        self._send({"op": "signal", "number": int(signal.Signals(number))})

    def kill(self, cause: str) -> None:
        """End the command and everything that it started."""
        if not self._killed_for:
            self._killed_for, self.wake_at = cause, time.monotonic() + KILL_PATIENCE
            self._send({"op": "kill"})

    def _send(self, order: dict[str, Any]) -> None:
        with contextlib.suppress(OSError):  # It has ended, or init is stuck and the patience will run out.
            self._channel.setblocking(False)
            wire.send(self._channel, order)

    def stop(self) -> steps.Steps[None]:
        """For an owner that was interrupted: kill, and wait until that is done."""
        self.kill("stopped")
        while not self.done:
            self.advance(readable=bool((yield steps.Wait([self.fileno()], until=self.wake_at))))
        with contextlib.suppress(Exception):
            self.result()

    def close(self) -> None:
        self._channel.close()

    def result(self, stdout: bytes = b"", stderr: bytes = b"", *, truncated: bool = False) -> Result:
        """Once it is `done`. Raises `SandboxGone` if the sandbox failed under it."""
        seconds = time.monotonic() - self._began
        after = self._cell.meter.read(thorough=True)
        killers = [name for name, count in after.kills.items() if count > self._before.kills[name]]
        exit_code, ended = self._outcome(killers)
        usage = Usage(seconds, self._end.cpu_seconds, self._end.peak_memory) if self._end else Usage(seconds)
        hit = {name for name, count in after.hits.items() if count > self._before.hits[name]}
        hit.update(self._other_limits(after.full if exit_code else None, usage, ended, truncated=truncated))
        limits_hit = tuple(name for name in _LIMIT_ORDER if name in hit)
        denials = self._session.denials_since(self._denied_before, failed=exit_code != 0)
        self._session.record_end(
            self._number,
            # The task records its own time limit.
            [(name, after.hits[name]) for name in limits_hit if name != "time" or self._killed_for == "time"],
            exit_code=exit_code,
            ended=ended,
            usage=msgspec.structs.asdict(usage),
        )
        return Result(exit_code, ended, stdout, stderr + self.complaint, truncated, usage, limits_hit, denials)

    def _outcome(self, killers: list[str]) -> tuple[int, str]:
        if self._end is None:
            if time.monotonic() >= self._session.task.deadline:
                self._session.task.expire()
                return 124, "time"
            cause = "memory" if self._cell.cause == "lost" and "memory" in killers else self._cell.cause
            if cause not in ("time", "stopped", "memory", "disk"):
                raise self._cell.gone()
            return 124 if cause == "time" else 137, cause
        status = self._end.status
        if self._killed_for:
            return 124 if self._killed_for == "time" else 137, self._killed_for
        # A shell reports its killed child as 137.
        if killers and status in (-signal.SIGKILL, 137):
            return 137, killers[0]
        return (status, "exited") if status >= 0 else (128 - status, "signal")

    def _other_limits(self, full: str | None, usage: Usage, ended: str, *, truncated: bool) -> list[str]:
        cores = len(self._cell.plan.cores)
        signs = {
            full or "": full,
            "time": ended == "time",
            "output": truncated,
            "cpus": cores and usage.seconds > 0.1 and usage.cpu_seconds > 0.8 * cores * usage.seconds,
        }
        return [name for name, shown in signs.items() if shown]
