import contextlib
import subprocess
import sys
import textwrap

import pytest

from immure import Sandbox

#: The files whose tests of a `box` also run, in the full run, through a handle from `Sandbox.connect`.
ALSO_CONNECTED = [
    f"test_{name}.py" for name in ("check", "files", "process", "run", "run_code", "terminal", "transfers")
]


def pytest_generate_tests(metafunc):
    if "handle" in metafunc.fixturenames and metafunc.definition.path.name in ALSO_CONNECTED:
        metafunc.parametrize("handle", ["local", pytest.param("connected", marks=pytest.mark.slow)], indirect=True)


@pytest.fixture
def handle(request):
    """Gives the handle that a test is to use for a sandbox: the sandbox itself, or one over its task's socket."""
    is_connected = getattr(request, "param", "local") == "connected"
    return lambda box: Sandbox.connect(box.task.id) if is_connected else contextlib.nullcontext(box)


@pytest.fixture
def box(handle):
    with Sandbox() as own, handle(own) as box:
        yield box


@pytest.fixture
def caller():
    """Run a program that uses immure in an interpreter of its own. Returns what it printed; it must exit cleanly."""

    def run(source):
        command = [sys.executable, "-W", "error::ResourceWarning", "-c", textwrap.dedent(source)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout

    return run
