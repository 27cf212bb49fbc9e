import contextlib
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
from support import SYSTEM_PATH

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


@pytest.fixture(scope="module")
def module_home(tmp_path_factory):
    """A HOME, a state folder and an environment for a sandbox that a module's tests share."""
    folders = {name: str(tmp_path_factory.mktemp("module")) for name in ("HOME", "IMMURE_HOME")}
    kept = {name: value for name, value in os.environ.items() if name.startswith("PYTEST_")}
    with mock.patch.dict(os.environ, kept | folders | {"PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}, clear=True):
        yield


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
