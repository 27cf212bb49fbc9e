"""`run_code`: a Python in the sandbox that keeps its state. It is part of the workload, and so is all that it says."""

import functools
import json
import math
import os
import signal
import socket
import threading
import time
from typing import Annotated, NamedTuple, Self

import msgspec

from immure import guest, steps
from immure.api.job import MAX_COMMAND_BYTES, Launch
from immure.api.pipes import BLOCK, Capture, Listener, Pipes, waiting_in
from immure.api.result import Result
from immure.api.session import Session
from immure.errors import HostUnsupported
from immure.gate import Denial
from immure.guest.cells import MOST_RESULTS
from immure.steps import Steps, Wait
from immure.text import clipped, harmless

#: Seconds that an interrupted cell has to stop in, before its interpreter is killed.
GRACE = 2.0
#: Characters in a cell.
LONGEST = 8 * MAX_COMMAND_BYTES

_START_PATIENCE, _INTERRUPT_AGAIN = 60.0, 0.5
_LEAST_ROOM = 64 << 10
# It reads the program from descriptor 3. The workspace is off the path, so no file there stands in for a module.
_BOOTSTRAP = """import os, sys
sys.version_info < (3, 7) and sys.exit("run_code needs Python 3.7 or later")
sys.path[:] = filter(None, sys.path)
text = b""
while len(text) < int(sys.argv[1]): text += os.read(3, int(sys.argv[1]) - len(text)) or sys.exit(1)
names = {}
exec(compile(text, "<immure>", "exec"), names)
names["main"]()"""


class CodeError(str):
    """What a cell raised. As text, it is the traceback."""

    name: str
    message: str

    @classmethod
    def of(cls, name: str, message: str, traceback: str | None = None) -> Self:
        error = cls(traceback or f"{name}: {message}")
        error.name, error.message = name, message
        return error

    @property
    def traceback(self) -> str:
        return str(self)


class Rich(dict[str, str | bytes]):
    """One displayed value, by media type. The workload made it: show its HTML only where a script can do no harm."""

    def _text(self, kind: str) -> str | None:
        return form if isinstance(form := self.get(kind), str) else None

    @property
    def text(self) -> str | None:
        return self._text("text/plain")

    @property
    def html(self) -> str | None:
        return self._text("text/html")

    @property
    def png(self) -> bytes | None:
        return form if isinstance(form := self.get("image/png"), bytes) else None


class CodeResult(msgspec.Struct, frozen=True, repr_omit_defaults=True):
    #: The `repr` of the last expression, unless that is None.
    value: str | None = None
    stdout: str = ""
    stderr: str = ""
    error: CodeError | None = None
    #: Figures, data frames, and whatever was given to `display`.
    results: tuple[Rich, ...] = ()
    #: "exited" if the cell came to its end, even by an exception; "time"; "crashed"; or as for a command.
    ended: str = "exited"
    #: The variables of earlier cells are gone: their interpreter ended during this cell, or since the last.
    state_lost: bool = False
    truncated: bool = False
    denials: tuple[Denial, ...] = ()


class _Raised(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    message: str
    traceback: str


class _Forms(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """With a field that is required, a line of empty ones cannot swell to many times its size."""

    text: str = msgspec.field(name="text/plain")
    html: str | None = msgspec.field(name="text/html", default=None)
    markdown: str | None = msgspec.field(name="text/markdown", default=None)
    latex: str | None = msgspec.field(name="text/latex", default=None)
    svg: str | None = msgspec.field(name="image/svg+xml", default=None)
    png: bytes | None = msgspec.field(name="image/png", default=None)
    jpeg: bytes | None = msgspec.field(name="image/jpeg", default=None)
    #: These two are for a notebook alone, as JSON text.
    plain_data: str | None = msgspec.field(name="application/json", default=None)
    columns: str | None = msgspec.field(name="application/x-columns+json", default=None)


class _Reply(msgspec.Struct, forbid_unknown_fields=True):
    value: str | None = None
    error: _Raised | None = None
    results: Annotated[list[_Forms], msgspec.Meta(max_length=MOST_RESULTS)] = []
    truncated: bool = False


@functools.cache
def _program(name: str = "cells.py") -> bytes:
    with open(os.path.join(os.path.dirname(guest.__file__), name), "rb") as file:
        return file.read()


class _Process:
    """One interpreter, from its start to its end."""

    def __init__(self, session: Session, number: int, launch: Launch, *, is_forked: bool) -> None:
        self.socket, theirs = socket.socketpair()
        try:
            self.pipes = Pipes(session, launch, number, channel=theirs.detach())
        except BaseException:
            self.socket.close()
            raise
        self.pipes.close_stdin()
        self.socket.setblocking(False)
        self.job, self.limit = self.pipes.job, int(session.cell.limits.output.amount)
        self.room = max(self.limit, _LEAST_ROOM)
        self.unsent = memoryview(b"" if is_forked else _program())
        self._heard, self._is_mute = bytearray(), False

    def listen(self, capture: Capture, until: float) -> Steps[bytes | None]:
        """Its next line. None once the time has come, or it has ended."""
        pipes, job, channel = self.pipes, self.job, self.socket.fileno()
        while not job.done and time.monotonic() < until:
            self._send()
            wanted = (job.fileno(), *pipes.outputs, *[channel] * (not self._is_mute))
            ready = yield Wait(wanted, [channel] * bool(self.unsent), min(until, job.wake_at))
            for pipe in pipes.outputs.keys() & ready:
                capture.add(*pipes.read(pipe))
            if channel in ready and (line := self._receive()) is not None:
                for pipe, source in pipes.outputs.items():  # It flushed them before it answered.
                    capture.add(source, os.read(pipe, count) if (count := waiting_in(pipe)) else b"")
                return line
            job.advance(readable=job.fileno() in ready)
        return None

    def _send(self) -> None:
        try:
            self.unsent = (
                self.unsent[self.socket.send(self.unsent, socket.MSG_NOSIGNAL) :] if self.unsent else self.unsent
            )
        except BlockingIOError:
            return
        except OSError:
            self.unsent = self.unsent[:0]

    def _receive(self) -> bytes | None:
        try:
            data = self.socket.recv(4 * BLOCK)
        except BlockingIOError:
            return None
        except OSError:
            data = b""
        self._heard += data
        if data.endswith(b"\n") and len(self._heard) <= self.room + 1:
            line, self._heard = bytes(self._heard), bytearray()
            return line
        if not data or len(self._heard) > self.room:  # Unless it is ending by itself, it must be made to.
            self._is_mute = True
            self.job.wake_at = min(self.job.wake_at, time.monotonic() + (0 if data else GRACE))
        return None

    def interrupt(self, capture: Capture) -> Steps[bytes | None]:
        self.unsent = memoryview(bytes(self.unsent) + b"\n")
        deadline, line = time.monotonic() + GRACE, None
        while line is None and not self.job.done and time.monotonic() < deadline:
            self._send()
            self.job.signal(signal.SIGINT)
            line = yield from self.listen(capture, min(deadline, time.monotonic() + _INTERRUPT_AGAIN))
        return line

    def end(self, capture: Capture) -> Steps[Result]:
        try:
            if not self.job.done:
                self.job.kill("stopped")
            while not self.job.done:
                yield from self.listen(capture, math.inf)
            for piece in self.pipes.rest():
                capture.add(*piece)
            return self.job.result()
        finally:
            self.close()

    def close(self) -> None:
        self.socket.close()
        self.pipes.close_outputs()
        self.job.close()


class Notebook(NamedTuple):
    """For an interpreter that also takes `!command` and `%pip`, and gives values as JSON."""

    cwd: str
    env: dict[str, str]


class Interpreter:
    """Cells take turns. The first starts the process, and so does the first after a crash."""

    def __init__(self, session: Session, *, follows_another: bool, notebook: Notebook | None = None) -> None:
        self._session, self._notebook = session, notebook
        self._process: _Process | None = None
        self._turn, self._bell = threading.Lock(), steps.Bell()
        self._count = 0
        self._has_lost_state = follows_another
        if not notebook:  # Its owner closes it.
            session.at_close(self.close_if_idle)

    def close_if_idle(self) -> None:
        """A cell that is running sees the end for itself."""
        if self._turn.acquire(blocking=False):
            self._drop()
            self._pass_turn()

    def _drop(self) -> None:
        if process := self._process:
            self._process = None
            process.close()

    def _pass_turn(self) -> None:
        self._turn.release()
        self._bell.ring()

    def run(
        self, code: str, timeout: float | None, env: dict[str, str] | None = None, listener: Listener | None = None
    ) -> Steps[CodeResult]:
        """`env` holds for this cell alone."""
        if not isinstance(code, str):
            raise TypeError("code is a str")
        if len(code) > LONGEST:
            raise ValueError(f"a cell has at most {LONGEST >> 20} MiB; pass data as a file")
        if timeout is not None and not timeout > 0:
            raise ValueError("`timeout` is a number of seconds above zero, or None")
        self._session.task.require_ours()
        if not self._turn.acquire(blocking=False):
            with self._bell.listening() as rung:
                while not self._turn.acquire(blocking=False):
                    yield Wait((rung,))
                    self._bell.hush(rung)
        try:
            self._count += 1
            return (yield from self._recorded(code, timeout or math.inf, env or {}, listener))
        finally:
            self._pass_turn()
            if self._session.cell.cause:  # Only now: a close that found the turn taken has left this to us.
                self.close_if_idle()

    def _recorded(self, code: str, timeout: float, env: dict[str, str], listener: Listener | None) -> Steps[CodeResult]:
        session = self._session
        resource = yield from session.permit_code(code, self._count, env)
        outcome = {"ended": "stopped"}
        try:
            result = yield from self._run(code, timeout, env, listener)
            outcome = {"ended": result.ended} | ({"raised": clipped(result.error.name, 200)} if result.error else {})
            return result
        finally:
            session.task.note("code.end", resource[:80], sandbox=session.number, cell=self._count, **outcome)

    def _run(self, code: str, timeout: float, env: dict[str, str], listener: Listener | None) -> Steps[CodeResult]:
        session = self._session
        process = yield from self._started()
        capture, denied_before = Capture(process.limit, listener), session.network.judge.denials()
        order = {
            "code": code,
            "number": self._count,
            "room": process.room,
            "env": env,
            "notebook": self._notebook and _program("notebook.py").decode(),
        }
        process.unsent = memoryview(bytes(process.unsent) + json.dumps(order).encode() + b"\n")
        session.cell.meter.wake()
        try:
            line = yield from process.listen(capture, time.monotonic() + timeout)
        except GeneratorExit:
            self._abandon()
            raise
        except BaseException:
            yield from self._stop(process, capture)
            raise
        is_late = line is None and not process.job.done
        line = (yield from self._stop(process, capture)) if is_late else line
        reply, ended = _parsed(line), "time" if is_late else "exited"
        error = (
            CodeError.of(reply.error.name, reply.error.message, reply.error.traceback)
            if reply and reply.error
            else None
        )
        if reply is None and self._process:
            self._process, self._has_lost_state = None, True
            ended, error = _crash((yield from process.end(capture)), session.cell.cause)
        if is_late:
            said = f"the cell was {'interrupted' if reply else 'killed'} after {timeout:g} s"
            error = CodeError.of(
                "TimeoutError", said, f"{(error or '').rpartition('KeyboardInterrupt')[0]}TimeoutError: {said}"
            )
        state_lost, self._has_lost_state = self._has_lost_state, False
        stdout, stderr = (each.decode(errors="replace") for each in capture.streams())
        return CodeResult(
            value=reply.value if reply else None,
            stdout=stdout,
            stderr=stderr,
            error=error,
            results=tuple(map(_rich, reply.results)) if reply else (),
            ended="time" if is_late else ended,
            state_lost=state_lost,
            truncated=capture.truncated or bool(reply and reply.truncated),
            denials=session.denials_since(denied_before, failed=error is not None),
        )

    def end(self) -> Steps[None]:
        """While no cell is running. The next one starts afresh."""
        if process := self._process:
            self._process = None
            yield from process.end(Capture(0))

    def _abandon(self) -> None:
        self._drop()
        self._has_lost_state = True

    def _stop(self, process: _Process, capture: Capture) -> Steps[bytes | None]:
        """Interrupt the cell, or failing that end the interpreter."""
        try:
            line = yield from process.interrupt(capture)
            if line is None:
                self._process, self._has_lost_state = None, True
                yield from process.end(capture)
        except BaseException:
            self._abandon()
            raise
        return line

    def _started(self) -> Steps[_Process]:
        if (old := self._process) and steps.ready_now(Wait((old.job.fileno(), old.socket.fileno()), until=0)):
            self._process, self._has_lost_state = None, True  # It has ended, or has spoken out of turn.
            yield from old.end(Capture(0))
        if self._process:
            return self._process
        session, python = self._session, self._session.python
        argv = [python.executable, "-c", _BOOTSTRAP, str(len(_program()))]
        cwd, env = self._notebook or (".", {})
        launch = Launch(argv, f"{python.executable} (for run_code)", env, cwd, math.inf)
        number = yield from session.permit_command(launch.line, launch.cwd, launch.env)
        process = self._process = _Process(session, number, launch, is_forked=bool(python.preload))
        capture = Capture(process.limit)
        try:
            if (yield from process.listen(capture, time.monotonic() + _START_PATIENCE)) is not None:
                return process
            result = yield from process.end(capture)
        except BaseException:
            self._drop()
            raise
        self._process = None
        if session.cell.cause:
            raise session.cell.gone()
        said = (capture.streams()[1] + result.stderr).decode(errors="replace").strip().rpartition("\n")[2]
        why = (
            harmless(clipped(said.removeprefix("immure: "), 300))
            or f"it ended with {result.exit_code} ({result.ended})"
        )
        raise HostUnsupported(
            f"cannot start {python.executable} in the sandbox: {why}", fix="set `executable` under [python]"
        )


def _parsed(line: bytes | None) -> _Reply | None:
    try:
        return None if line is None else msgspec.json.decode(line, type=_Reply)
    except ValueError:
        return None


def _rich(forms: _Forms) -> Rich:
    return Rich(msgspec.to_builtins(forms, builtin_types=(bytes,)))


def _crash(result: Result, cause: str | None) -> tuple[str, CodeError]:
    """`cause` is why the whole sandbox has ended, if it has."""
    if cause == "stopped":
        return cause, CodeError.of("Stopped", "the sandbox was closed or rolled back")
    if cause == "time":
        return cause, CodeError.of("TimeoutError", "the task reached its time limit")
    if result.ended in ("memory", "disk", "processes"):
        return result.ended, CodeError.of("Crashed", f"the interpreter was killed at the {result.ended} limit")
    how = f"died of signal {result.exit_code - 128}" if result.ended == "signal" else f"exited with {result.exit_code}"
    is_ours = result.ended in ("time", "stopped")
    return "crashed", CodeError.of("Crashed", f"the interpreter {'was ended' if is_ours else how}")
