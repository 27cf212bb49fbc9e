"""On a kernel that was started without Landlock. `make test-guest-no-landlock` runs these."""

import json

import pytest
from support import immure


@pytest.mark.parametrize("isolation", ["container", "process"])
def test_nothing_runs_and_the_error_names_the_boot_option(project, isolation):
    done = immure("run", "--isolation", isolation, "--", "touch", "started")
    assert done.returncode == 125 and not (project / "started").exists()
    assert "was started without it" in done.stderr and "lsm=" in done.stderr


def test_doctor_gives_the_same_fix():
    done = immure("doctor", "--json")
    checks = {check["layer"]: check for check in map(json.loads, done.stdout.splitlines())}
    assert (done.returncode, checks["landlock"]["status"], checks["seccomp"]["status"]) == (1, "failed", "ok")
    assert "lsm=" in checks["landlock"]["fix"]
