import subprocess
import sys
import textwrap

import pytest

from immure import Sandbox


@pytest.fixture
def box():
    with Sandbox() as box:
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
