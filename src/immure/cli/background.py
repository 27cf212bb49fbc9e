"""Run a function in a process that outlasts this command, and keep the caller waiting until it is ready.

The process is a fork, made while the command line has one thread and holds no secret. Until it detaches it has the
caller's standard error, so whatever goes wrong is reported, and gives its exit status, as in the foreground.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TextIO

from immure.errors import HostUnsupported
from immure.walls.limits import hierarchies

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT)


class Background:
    """The forked process's ties to its caller, which it cuts one by one."""

    def __init__(self, to_caller: int) -> None:
        self._to_caller = to_caller
        self._is_interruptible = True
        #: The signal that has asked this process to end, if any. `signalled` is readable from then on.
        self.signal: signal.Signals | None = None
        self.signalled = os.eventfd(0, os.EFD_CLOEXEC)
        for number in _ENDING:
            signal.signal(number, self._on_signal)
        signal.signal(signal.SIGHUP, lambda *_: None)  # Not SIG_IGN, which every command would inherit.
        self._inherited = _inherited_descriptors()
        for descriptor in self._inherited:
            os.set_inheritable(descriptor, False)

    def _on_signal(self, number: int, _: object) -> None:
        self.signal = self.signal or signal.Signals(number)
        os.eventfd_write(self.signalled, 1)
        if self._is_interruptible:  # Only once: Ctrl-C comes both from the terminal and by way of the caller.
            self._is_interruptible = False
            raise KeyboardInterrupt

    def leave_session(self) -> None:
        """Give up the controlling terminal. What is started afterwards does not belong to the caller's session."""
        os.setsid()

    def detach(self, result: str, messages: TextIO) -> bool:
        """Let go of the caller's streams, and have it print `result` and return. False if it is no longer waiting.

        From now on, `sys.stderr` is `messages`, and a signal only sets `signal`.
        """
        self._is_interruptible = False
        sys.stderr = messages
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(nothing, descriptor)
        for descriptor in (nothing, *self._inherited):
            os.close(descriptor)
        try:
            os.write(self._to_caller, f"{result}\n".encode())
        except BrokenPipeError:
            return False
        finally:
            os.close(self._to_caller)
        return True


def _inherited_descriptors() -> list[int]:
    """Return the descriptors above 2 that the caller passed. Python's own are not inheritable."""
    found = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # One was the listing's own.
            if descriptor > 2 and os.get_inheritable(descriptor):
                found.append(descriptor)
    return found


def run(work: Callable[[Background], int]) -> int:
    """Fork, and return each process's exit status: in the child, that is what `work` returns."""
    reader, writer = os.pipe()
    caller = os.getpid()
    try:
        child = os.fork()
    except OSError as error:
        raise HostUnsupported(f"cannot start a supervisor: {error.strerror}", fix="run `immure doctor`") from None
    os.close(writer if child else reader)
    if child:
        return _wait_for(child, reader)
    hierarchies.companions.add(caller)
    return work(Background(writer))


def _wait_for(child: int, reader: int) -> int:
    """Wait until the child has detached or ended. A signal that would end this process is passed on to it."""
    received = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        os.kill(child, signal.SIGTERM)

    for number in (*_ENDING, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If the caller ignores it, the child's status would be lost.
    with open(reader) as pipe:
        result = pipe.read()
    if result and not received:
        print(result, end="")
        return 0
    # WNOWAIT keeps the pid from being reused while a signal can still be passed on.
    ended = os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
    if received or ended is None:
        return 128 + received[0]
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status
