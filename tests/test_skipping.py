"""The suite itself, on a host that forbids namespaces."""

import os
import sys

import pytest
from support.filters import NO_USER_NAMESPACES
from support.processes import finish
from support.suites import TESTS

NEEDS_A_CONTAINER = f"{TESTS}/contract/test_g11_fail_closed.py::test_a_hide_that_would_not_hide_is_refused[container]"


@pytest.mark.parametrize(("variable", "status"), [("CI", 0), ("PYTEST_NO_SKIPS", 1)])
def test_a_test_that_is_refused_its_wall_skips_with_the_reason_unless_skips_are_forbidden(variable, status, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {variable: "true", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"--basetemp={tmp_path}", NEEDS_A_CONTAINER]
    done = finish(*NO_USER_NAMESPACES, *command, env=environment)
    assert done.returncode == status, done.stdout
    assert "needs user namespaces, which this host forbids" in done.stdout
