"""`record.forward`: pipe each line and checkpoint of a task tree's records to a command that keeps a copy elsewhere."""

import contextlib
import os
import signal
import subprocess
import threading
import time
import weakref

from immure.credentials import sources
from immure.errors import PolicyError
from immure.policy import Policy
from immure.steps import Wait, ready_now

#: Seconds for which the command may leave its input unread once the pipe is full, and seconds that it has to finish.
WRITE_TIMEOUT, EXIT_TIMEOUT = 5.0, 15.0

_running: "weakref.WeakSet[Forwarder]" = weakref.WeakSet()


class Forwarder:
    def __init__(self, policy: Policy, search_path: str) -> None:
        argv, folder = policy.record.forward, policy.record.folder or "/"
        self.fault: str | None = None
        self._lock = threading.RLock()
        try:
            sources.require_script(argv, folder)
            located = sources.locate(argv, folder, search_path)
            # In a session of its own, so that Ctrl-C does not end it before the last lines.
            self._child = sources.start(
                located, folder, search_path, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
        except sources.Unavailable as error:
            raise PolicyError(f"{policy.source or 'policy'}: record.forward: {error.message}", fix=error.fix) from None
        self._command = located, folder
        self._pipe = self._child.stdin.fileno() if self._child.stdin else -1
        os.set_blocking(self._pipe, False)
        _running.add(self)

    @property
    def programs(self) -> list[str]:
        """The files that the command executes, which no sandbox may change. Any file that an argument names counts."""
        return sources.files_of(*self._command)

    def send(self, line: bytes) -> None:
        """Write a line to the command. Once a line is lost, `fault` is set and stays set."""
        with self._lock:
            rest = memoryview(line)
            try:
                while rest and not self.fault:
                    rest = rest[self._write(rest) :]
            finally:
                if rest and not self.fault:
                    self.fault = "a line for the `forward` command was interrupted"

    def _write(self, data: memoryview) -> int:
        try:
            return os.write(self._pipe, data)
        except BlockingIOError:
            if not ready_now(Wait(write=(self._pipe,), until=time.monotonic() + WRITE_TIMEOUT)):
                self.fault = f"the `forward` command has read nothing for {WRITE_TIMEOUT:g} s"
        except OSError:
            self.fault = "the `forward` command has ended"
        return 0

    def _hang_up(self) -> None:
        self._pipe = -1
        if self._child.stdin:
            self._child.stdin.close()

    def close(self) -> str | None:
        """Let the command finish, and return why the copy may be incomplete, if it may."""
        with self._lock:
            self._hang_up()
        try:
            status = self._child.wait(0 if self.fault else EXIT_TIMEOUT)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(self._child.pid, signal.SIGKILL)
            self._child.wait()
            return self.fault or f"the `forward` command did not finish in {EXIT_TIMEOUT:g} s"
        return f"the `forward` command exited with {status}" if status else self.fault


def _close_after_fork() -> None:
    """Close the pipes in a forked child, or the commands would never see the end of their input."""
    for forwarder in list(_running):
        forwarder._hang_up()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_after_fork)
