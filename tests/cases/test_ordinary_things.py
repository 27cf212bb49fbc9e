"""What programs take for granted: `fakeroot`, the size of their machine, and their caller's own Python."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import PYTHON, SLOW_VM, need, with_namespaces
from support.machines import behind
from support.processes import inside, python

from immure import Sandbox, Task, prepare_ahead
from immure.policy import Policy
from immure.runtime.features.registry import start_sandbox, start_task
from immure.walls import launcher
from immure.walls.limits.cgroups import SupervisorCgroups

LIMITS = {"memory": "512M", "cpus": 1}
MEMORY = 512 << 20
NODE = "JSON.stringify([v8.getHeapStatistics().heap_size_limit, os.availableParallelism()])"


@with_namespaces
def test_another_id_is_forbidden_and_not_invalid(wall, project):
    with Sandbox({**behind(wall), "workspace": {}}) as box:
        box.run("touch /tmp/file")
        for path in ("README", "/tmp/file"):
            assert inside(box, f"os.chown({path!r}, os.getuid(), -1); os.chown({path!r}, -1, os.getgid())") == "ok"
            assert inside(box, f"os.chown({path!r}, os.getuid() + 1, -1)") == "EPERM"
            assert inside(box, f"os.chown({path!r}, -1, os.getgid() + 1, dir_fd=os.open('.', 0))") == "EPERM"
        assert inside(box, "os.setresuid(-1, os.getuid(), -1); os.setgid(os.getgid())") == "ok"
        assert inside(box, "os.setresgid(-1, -1, os.getgid() + 1)") == "EPERM"


@pytest.mark.parametrize("wall", ["container", "process", SLOW_VM])
def test_fakeroot_pretends_that_others_own_files(wall, project):
    need("fakeroot")
    with Sandbox({**behind(wall), "workspace": {}}) as box:
        script = "install -o 7 -g 8 README packaged && stat -c %u:%g packaged"
        result = box.run(["fakeroot", "sh", "-c", script])
    assert result.text == "7:8\n", result.stderr
    assert (project / "packaged").stat().st_uid == os.getuid()


@pytest.mark.parametrize("has_cgroup", [True, False])
@pytest.mark.parametrize("wall", ["container", "process", SLOW_VM])
def test_runtimes_size_themselves_for_the_limits(wall, has_cgroup, monkeypatch):
    if not has_cgroup:
        monkeypatch.setattr(SupervisorCgroups, "place", lambda *_: None)
    with Sandbox({**behind(wall), "limits": LIMITS}) as box:
        heap, cores = json.loads(box.run([need("node"), "-p", NODE]).text)
        assert (heap < MEMORY, cores) == (True, 1)
        java = box.run([need("java"), "-XX:+PrintFlagsFinal", "-Xlog:gc+init", "-XX:+UseG1GC", "-version"]).text
        assert int(java.partition(" MaxHeapSize ")[2].split()[1]) == MEMORY // 4
        assert ", 1 available" in java
        assert box.run("nproc").text == "1\n"
        assert box.run(python("import os; print(os.cpu_count())")).text == "1\n"
        assert box.run([need("free"), "-b"]).text.split()[7] == str(MEMORY)
        assert box.run([need("node"), "-p", "os.totalmem()"]).text == f"{MEMORY}\n"


def test_without_limits_nothing_is_stood_in_for_and_a_policys_own_options_win():
    with Sandbox() as box:
        assert box.run("nproc; head -1 /proc/meminfo; echo $JAVA_TOOL_OPTIONS").text.split() == [
            str(len(os.sched_getaffinity(0))),
            *Path("/proc/meminfo").read_text().split()[:3],
        ]
    with Sandbox({"limits": LIMITS, "env": {"set": {"JAVA_TOOL_OPTIONS": "-Xmx64m", "GOMEMLIMIT": "9MiB"}}}) as box:
        assert box.run("echo $JAVA_TOOL_OPTIONS $GOMEMLIMIT").text == f"-XX:MaxRAM={MEMORY} -Xmx64m 9MiB\n"


def test_a_prepared_wall_shows_its_limits_too():
    with prepare_ahead(1):
        for _ in range(4):
            with Sandbox({"limits": LIMITS}) as box:
                assert box.run("nproc; cat /sys/fs/cgroup/memory.max").text.split() == ["1", str(MEMORY)]


@pytest.fixture
def callers_python(tmp_path, monkeypatch):
    """This process seems to run from a virtual environment that is not on PATH, at the top of a private project."""
    top = tmp_path / "app"
    subprocess.run([need(PYTHON), "-m", "venv", "--without-pip", top], check=True)
    (packages,) = top.glob("lib/python*/site-packages")
    (packages / "own_package.py").write_text("ANSWER = 42\n")
    for name in (".env", "pip.conf", "notes.txt", "bin/.env", "bin/postactivate"):
        (top / name).write_text("export TOKEN=dummy-private\n")
    launcher.current()  # While `sys.executable` is still the real one.
    monkeypatch.setattr(sys, "executable", str(top / "bin/python"))
    monkeypatch.setattr(sys, "prefix", str(top))
    return top


@pytest.mark.parametrize("wall", ["container", "process"])
def test_cells_have_the_callers_packages_and_none_of_its_private_files(wall, callers_python):
    with Task(behind(wall)) as task, task.delegate(behind(wall)).sandbox() as box:
        assert box.run_code("import own_package; own_package.ANSWER").value == "42"
        names = " ".join(str(path) for path in callers_python.rglob("*") if path.is_file() and not path.is_symlink())
        found = box.run(f"cat {names}").text
    assert ("ANSWER" in found, "dummy-private" in found) == (True, False)


def test_modules_are_preloaded_from_the_callers_python(callers_python):
    with Sandbox({"python": {"preload": ["own_package"]}}) as box:
        assert box.run_code("import sys; sys.modules['own_package'].ANSWER").value == "42"


def test_a_policy_that_names_a_python_and_a_service_see_nothing_of_the_callers(callers_python):
    with Sandbox({"python": {"executable": "python3"}}) as box:
        assert box.run_code("import own_package").error.name == "ModuleNotFoundError"
        assert box.run(["test", "-e", callers_python]).exit_code == 1
    with contextlib.closing(start_task(Policy())) as task:  # As the server and the MCP gateway start theirs.
        sandbox = start_sandbox(task)
        assert not any(str(callers_python) in step.target for step in sandbox.plan.mounts)


def test_where_the_callers_python_is_hidden_cells_run_on_another_and_say_so(callers_python):
    with Sandbox({"files": {"hide": [str(callers_python)]}}) as box:
        assert box.run_code("6 * 7").value == "42"
    assert [notice.resource for notice in box.notices if notice.kind == "python"] == ["run_code"]
