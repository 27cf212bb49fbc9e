import os
from pathlib import Path

import pytest

from immure import Sandbox


@pytest.fixture
def sh():
    """Runs a script that must succeed, and gives its output."""

    def run(box, script):
        result = box.run(script, timeout=120)
        assert result.exit_code == 0, result
        return result.text

    return run


@pytest.fixture
def save_after(sh):
    """Runs a script in a new sandbox, saves that as `kept`, closes it, and gives it."""

    def run(script, policy=None):
        with Sandbox(policy) as box:
            sh(box, script)
            box.save("kept")
        return box

    return run


@pytest.fixture
def store(home):
    """The folder of the saved states."""
    return Path(os.environ["IMMURE_HOME"], "saved")
