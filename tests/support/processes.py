"""Try an action on either side of the wall, and watch a sandbox's processes from the host."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from immure.inside.core import descendants
from immure.walls.limits import hierarchies
from support import PYTHON, eventually

#: The command line, on a host that shows it no cgroup.
IMMURE_WITHOUT_CGROUPS = [
    sys.executable,
    "-c",
    "import runpy, immure.walls.limits.hierarchies as found; found.places = lambda *_: {}\n"
    "runpy.run_module('immure', run_name='__main__')",
]

_ATTEMPT = """
import ctypes, errno, fcntl, os, socket, sys, termios
def libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments) < 0:
        raise OSError(ctypes.get_errno(), name)
try:
{}
except OSError as error:
    print(errno.errorcode[error.errno])
else:
    print("ok")
"""


def python(program):
    return [PYTHON, "-I", "-S", "-c", textwrap.dedent(program)]


def attempt(action):
    """A command that runs some Python, and prints "ok" or the name of the errno that stopped it."""
    return python(_ATTEMPT.format(textwrap.indent(textwrap.dedent(action), "    ")))


def inside(box, action):
    result = box.run(attempt(action), timeout=60)
    assert result.exit_code == 0, result
    return result.text.strip()


def unconfined(action, **options):
    return subprocess.run(attempt(action), stdout=subprocess.PIPE, text=True, check=True, **options).stdout.strip()


def finish(*command, timeout=120, **options):
    """Run a command on the host to its end."""
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)


class Sleeper:
    """A `sleep` that no other process resembles. It ends by itself, but not before a test has given up on it."""

    def __init__(self):
        self._seconds = f"90.{int.from_bytes(os.urandom(8))}"
        self.command = f"sleep {self._seconds}"
        #: It leaves its parent, its process group and its session, and ignores the polite signals.
        self.daemon = f"(trap '' HUP INT TERM; setsid {self.command} &)"

    def pids(self):
        wanted, found = f"sleep\0{self._seconds}\0".encode(), []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if Path("/proc", name, "cmdline").read_bytes() == wanted:
                    found.append(int(name))
        return found

    def started(self):
        return eventually(self.pids)[0]

    def kill(self):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def _status(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def is_running(pid):
    try:
        return _status(pid)[0] != "Z"
    except OSError:
        return False


def states_of(name, ancestor):
    """The states of the processes of this name beneath `ancestor`, such as `S` for asleep and `T` for stopped."""
    states = set()
    for pid in descendants.descendants(ancestor):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{pid}/comm").read_text() == f"{name}\n":
                states.add(_status(pid)[0])
    return states


def keepers(pid, supervisor):
    """The processes above a workload's, by role. It fails unless they descend from `supervisor`."""
    line = [pid]
    while line[-1] != supervisor:
        assert line[-1] > 1, f"{pid} does not descend from {supervisor}"
        line.append(int(_status(line[-1])[1]))
    return dict(zip(("init", "launcher", "supervisor"), line[-3:], strict=True))


def cgroups_of(pid):
    """The folders of the cgroups that immure made for a process."""
    return {Path(place.folder) for place in hierarchies.places(pid).values() if "/immure-" in place.folder} - {
        Path(place.folder) for place in hierarchies.places().values()
    }
