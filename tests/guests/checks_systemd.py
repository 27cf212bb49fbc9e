"""In a login session of systemd's, on cgroup v2. `make test-guest-systemd` runs these."""

import os
import subprocess
from pathlib import Path

import pytest
from support import PYTHON, eventually, immure, record

MANAGER = {"XDG_RUNTIME_DIR": f"/run/user/{os.getuid()}"}


def scopes():
    command = ["systemctl", "--user", "list-units", "--all", "--plain", "--no-legend", "run-*.scope"]
    return subprocess.run(command, env=os.environ | MANAGER, check=True, capture_output=True, text=True).stdout


def test_this_is_a_session_whose_cgroup_the_user_cannot_write():
    cgroup = Path("/proc/self/cgroup").read_text().strip().removeprefix("0::")
    assert "/session-" in cgroup and not os.access(f"/sys/fs/cgroup{cgroup}", os.W_OK)


@pytest.mark.parametrize("isolation", ["container", "process"])
def test_limits_are_held_in_a_scope_that_goes_with_the_run(project, isolation):
    done = immure("run", "--isolation", isolation, "--cpus", "0.5", "--", "true", timeout=300)
    assert done.returncode == 0, done.stderr
    limits = next(entry["limits"] for entry in record() if "limits" in entry)
    assert {limits[name]["mechanism"] for name in ("memory", "processes", "cpus")} == {"cgroup v2"}
    eventually(lambda: not scopes())


def test_systemd_does_not_end_the_sandbox_when_one_process_is_killed_for_memory(project):
    hog = f"{PYTHON} -c 'b\"x\" * (400 << 20)'; echo status $?; sleep 3; echo alive"
    assert immure("run", "--memory", "128M", "--", "sh", "-c", hog).stdout == "status 137\nalive\n"
    assert immure("run", "--memory", "1G", "--", "sh", "-c", hog).stdout == "status 0\nalive\n"
