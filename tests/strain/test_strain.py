"""A supervisor under strain fails clearly and closed, leaves nothing behind, and keeps its records whole.

`make soak` runs the long form.
"""

import contextlib
import glob
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from support import eventually, need
from support.processes import Sleeper

from immure import Sandbox
from immure.record import keys, verify
from immure.walls.limits import hierarchies

SUPERVISORS = [sys.executable, "-W", "ignore::DeprecationWarning", str(Path(__file__).with_name("supervisors.py"))]


def rounds(short, long):
    return pytest.mark.parametrize("rounds", [short, pytest.param(long, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def _apart(project, tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))


def supervise(name, rounds, prefix=()):
    done = subprocess.run([*prefix, *SUPERVISORS, name, str(rounds)], capture_output=True, text=True, timeout=1800)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr[-6000:]
    print(name, rounds, done.stdout)


def states():
    """Of the records that have begun."""
    trusted = [key for path in keys.public_files() for key in keys.read_public(path)]
    logs = [log for log in Path(os.environ["IMMURE_HOME"]).glob("tasks/*/log.jsonl") if log.stat().st_size]
    return Counter(verify.verify(str(log.parent), trusted).state for log in logs)


@rounds(150, 10_000)
def test_lifetimes_from_many_threads_leave_only_their_records(rounds):
    supervise("lifetimes", rounds)
    assert (list(states()), states()["sealed"] >= rounds) == (["sealed"], True)
    assert {each.name for each in Path(os.environ["IMMURE_HOME"]).glob("tasks/*/*")} == {"log.jsonl", "checkpoint"}


@rounds(18, 600)
def test_a_killed_launcher_or_init_gives_a_clear_error(rounds):
    supervise("kills", rounds)
    assert list(states()) == ["sealed"]


@rounds(4, 150)
def test_a_killed_supervisor_takes_everything_with_it(rounds):
    sleeper, chance, nests = Sleeper(), random.Random(0), set()
    for _ in range(rounds):
        command = [*SUPERVISORS, "until_killed", "0", sleeper.daemon]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as supervisor:
            try:
                assert supervisor.stdout.readline() == b"\n"
                for descriptor in glob.glob(f"/proc/{supervisor.pid}/fd/*"):
                    with contextlib.suppress(FileNotFoundError):
                        nests.update(re.findall(r"^/sys/fs/cgroup/.*immure-\w+$", os.readlink(descriptor)))
                time.sleep(chance.random() / 10)
            finally:
                supervisor.kill()
        eventually(lambda: not sleeper.pids())
    eventually(lambda: not any(map(os.path.exists, nests)))
    Sandbox().close()
    assert (states().keys(), os.listdir(Path(os.environ["IMMURE_HOME"], "running"))) == ({"sealed", "crashed"}, [])
    assert nests or not os.access(hierarchies.places()["memory"].folder, os.W_OK)


@rounds(20, 200)
def test_on_a_full_state_disk_nothing_happens_unrecorded(rounds, monkeypatch):
    supervise("full_disk", rounds, [need("unshare"), "--mount", *["--map-root-user"] * bool(os.geteuid())])
    monkeypatch.setenv("IMMURE_HOME", os.environ["TMPDIR"])
    assert {"sealed"} <= states().keys() <= {"sealed", "crashed"}


@rounds(40, 400)
def test_without_descriptors_each_call_works_or_says_why(rounds):
    supervise("no_descriptors", rounds)
    assert {"sealed"} <= states().keys() <= {"sealed", "crashed"}


@rounds(2, 20)
def test_a_clock_that_jumps_lengthens_no_limit(rounds, tmp_path):
    library = next(iter(glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")), None) or pytest.skip("needs libfaketime")
    (tmp_path / "clock").write_text("+0")
    settings = {"TIMESTAMP_FILE": tmp_path / "clock", "NO_CACHE": 1, "DONT_FAKE_MONOTONIC": 1}
    settings["FORCE_MONOTONIC_FIX"] = 0  # With it, Python's threads spin, and a start can outlast the time limit.
    variables = [f"FAKETIME_{name}={value}" for name, value in settings.items()]
    supervise("jumping_clock", rounds, ["env", f"LD_PRELOAD={library}", "NO_FAKE_STAT=1", *variables])
    assert list(states()) == ["sealed"]


@rounds(10, 400)
def test_a_caller_that_forks_at_any_moment_disturbs_nothing(rounds):
    supervise("forks", rounds)
    assert list(states()) == ["sealed"]
