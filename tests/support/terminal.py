"""A real pseudo-terminal, with a test at its keyboard."""

import contextlib
import os
import re
import select
import signal
import subprocess
import termios
import time

from support import eventually, need, this_host
from support.processes import states_of


class Terminal:
    """Runs a command as a session leader with this as its controlling terminal, as a terminal emulator does."""

    def __init__(self, command, *, size=(24, 80), env=None):
        self._master, self._slave = os.openpty()
        self._unmatched = b""
        self.resize(*size)
        self.first_modes = self.modes()
        # The test runner may itself have been started with some signals ignored.
        self.process = subprocess.Popen(
            [need("env"), "--default-signal", need("setsid"), "--ctty", *map(str, command)],
            stdin=self._slave,
            stdout=self._slave,
            stderr=self._slave,
            env={**os.environ, "TERM": "dumb", **(env or {})},
        )

    def type(self, keys):
        os.write(self._master, keys.encode())

    def expect(self, pattern, patience=30):
        """Wait for output that matches, and consume it and everything before it."""
        deadline = time.monotonic() + patience
        while not (match := re.search(pattern.encode(), self._unmatched)):
            assert time.monotonic() < deadline, f"no {pattern!r} in {self._unmatched!r}"
            this_host.stop_waiting_if_refused()
            if select.select([self._master], [], [], 0.1)[0]:
                self._unmatched += os.read(self._master, 65536)
        self._unmatched = self._unmatched[match.end() :]
        return match

    def until(self, pattern):
        """Wait for output that matches, and return all that was shown before it."""
        return self.expect(f"(?s)(.*?){pattern}")[1].decode()

    def resize(self, rows, columns):
        termios.tcsetwinsize(self._master, (rows, columns))

    def modes(self):
        return termios.tcgetattr(self._slave)

    def is_raw(self):
        return not self.modes()[3] & termios.ISIG

    def await_sleep(self, program):
        """Wait until a program is blocked. Many miss a signal that comes just before that, as dash and Python do."""
        eventually(lambda: states_of(program, self.process.pid) == {"S"})

    def wait(self):
        """Wait for the command's status. Output is read meanwhile, since a terminal that is full would hold it up."""

        def has_ended():
            while self._master is not None and select.select([self._master], [], [], 0)[0]:
                self._unmatched += os.read(self._master, 65536)
            return self.process.poll() is not None

        eventually(has_ended, patience=30)
        return self.process.returncode

    def hang_up(self):
        if self._master is not None:
            os.close(self._master)
            os.close(self._slave)
            self._master = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
