"""Run a command as if it were immure itself: on its streams, with its signals and under its job control."""

import contextlib
import math
import os
import signal
import time
from collections.abc import Iterator

from immure.api.job import Job, Launch
from immure.api.result import Result
from immure.api.screen import screen, takes_lines
from immure.api.session import Session
from immure.cli.relay import Inward, Outward
from immure.cli.terminal import Terminal
from immure.errors import ImmureError
from immure.inside import wire
from immure.steps import Wait, block_on, ready_now

_PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_HANDLED = (*_PASSED_ON, signal.SIGTSTP, signal.SIGCONT, signal.SIGWINCH)
# A command that stops itself suspends immure only just after a key: a suspended supervisor watches nothing.
_KEY_WINDOW = 2.0


def run_in_foreground(session: Session, launch: Launch) -> Result:
    """It closes the session: nothing that the command started outlives it."""
    number = block_on(session.permit_command(launch.line, launch.cwd, launch.env))
    with _signals() as signals:
        return _Foreground(session, signals).run(launch, number)


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """A pipe that gives the number of each signal. One that the caller ignores, as under nohup, stays ignored."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writer)
    wanted = [number for number in _HANDLED if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda *_: None) for number in wanted}
    try:
        yield reader
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(-1)
        wire.close_all([reader, writer])


class _Foreground:
    def __init__(self, session: Session, signals: int) -> None:
        self._session, self._signals = session, signals
        self._terminal = Terminal.if_any()
        self._outward: list[Outward] = []
        self._inward: Inward | None = None
        self._told_to_end = False
        #: The master end of the command's own terminal.
        self._inner: int | None = None

    def is_using_terminal(self) -> bool | None:
        if self._inner is not None and self._terminal and self._terminal.is_raw:
            return not takes_lines(self._inner)
        return None

    def lend_terminal(self) -> contextlib.AbstractContextManager[None]:
        return self._terminal.lent() if self._terminal else contextlib.nullcontext()

    def run(self, launch: Launch, number: int) -> Result:
        streams = self._streams()
        screen.occupant = self
        try:
            job = Job(self._session, launch, number, streams, self._terminal.request() if self._terminal else None)
        finally:
            wire.close_all(list(set(streams)))
        try:
            self._follow(job)
            result = job.result()
        finally:
            job.close()
            self._wind_up()
        if job.complaint:
            os.write(2, job.complaint)
        if error := next((each.error for each in self._outward if each.error), None):
            raise ImmureError(f"some of the command's output was lost: {error.strerror}")
        return result

    def _streams(self) -> list[int]:
        """The command's three, with a relay started for each that is not to be its terminal."""
        on_terminal = self._terminal.streams if self._terminal else []
        streams = []
        for number in range(3):
            if number in on_terminal:
                streams.append(os.open(os.devnull, os.O_RDWR))
            elif number == 2 and os.path.sameopenfile(1, 2):  # One pipe keeps their order.
                streams.append(streams[1])
            elif number == 0:
                reader, writer = os.pipe()
                self._inward = Inward(writer, os.dup(reader))
                streams.append(reader)
            else:
                reader, writer = os.pipe()
                self._outward.append(Outward(reader, number))
                streams.append(writer)
        return streams

    def _follow(self, job: Job) -> None:
        joined = False
        while not job.done:
            ready = ready_now(Wait((job.fileno(), self._signals), until=job.wake_at))
            job.advance(readable=job.fileno() in ready)
            if self._terminal and job.terminal is not None and not joined:
                joined, self._inner = True, job.terminal
                self._terminal.take()
                self._outward.append(Outward(os.dup(job.terminal), self._terminal.screen))
                if self._terminal.takes_keys:
                    self._inward = Inward(os.dup(job.terminal), None)
            if job.paused:
                job.paused = False
                if self.key_was_just_pressed():
                    self._suspend(whole_group=True)
                job.signal(signal.SIGCONT)
            for number in os.read(self._signals, 256) if self._signals in ready else b"":
                self._handle(number, job)

    def key_was_just_pressed(self) -> bool:
        if not (self._terminal and self._terminal.takes_keys and self._inward):
            return False
        return time.monotonic() - self._inward.last_input < _KEY_WINDOW

    def _handle(self, number: int, job: Job) -> None:
        if number in _PASSED_ON:
            self._told_to_end |= number not in (signal.SIGUSR1, signal.SIGUSR2)
            job.signal(number)
        elif number == signal.SIGTSTP:
            self._suspend(whole_group=False)
        elif self._terminal and job.terminal is not None:
            self._terminal.take()
            self._terminal.pass_size(job.terminal)

    def _suspend(self, *, whole_group: bool) -> None:
        """Stop the sandbox and then immure, until the shell says `fg`."""
        self._session.cell.signal_workload(signal.SIGSTOP)
        if self._inward:  # The command may be reported as paused by that signal, which is no reason to stop again.
            self._inward.last_input = -math.inf
        if self._terminal:
            self._terminal.give_back()
        handler = signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        os.kill(-os.getpgrp() if whole_group else os.getpid(), signal.SIGTSTP)  # As the terminal would have.
        signal.signal(signal.SIGTSTP, handler)
        if self._terminal:
            self._terminal.take()
        self._session.cell.signal_workload(signal.SIGCONT)

    def _wind_up(self) -> None:
        try:
            self._session.close()
            self._session.task.gate.stop_asking()
            with screen.turn:
                screen.occupant = None
            if self._inward:
                self._inward.stop()
            self._finish_output()
        finally:
            if self._terminal:
                self._terminal.give_back()

    def _finish_output(self) -> None:
        """Wait for a slow reader, but not for long once immure has been told to end or its time is up."""
        for relay in self._outward:
            while relay.is_alive():
                impatient = self._told_to_end or self._session.cell.cause == "time"
                relay.join(2 if impatient else 0.1)
                if impatient:
                    break
                with contextlib.suppress(BlockingIOError):
                    self._told_to_end = any(number in _PASSED_ON for number in os.read(self._signals, 256))
