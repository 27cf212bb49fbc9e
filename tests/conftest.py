import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import IMMURE, SLOW_VM, SYSTEM_PATH, git
from support.filters import NO_USER_NAMESPACES
from support.processes import IMMURE_WITHOUT_CGROUPS

from immure.record import state
from immure.walls import hierarchies, launcher

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test has a HOME, a state folder and an environment of its own."""
    folder = tmp_path_factory.mktemp("home")
    (folder / ".gitconfig").write_text(
        "[user]\n\tname = Test User\n\temail = user@example.com\n[init]\n\tdefaultBranch = main\n"
    )
    for name in list(os.environ):
        if not name.startswith("PYTEST_") and name != "CI":
            monkeypatch.delenv(name)
    state = tmp_path_factory.mktemp("state")
    for name, value in {"HOME": folder, "IMMURE_HOME": state, "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}.items():
        monkeypatch.setenv(name, str(value))
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A git repository with one commit, as the current folder."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "README").write_text("hello\n")
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "First")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def _filtered_launcher():
    """A list of the one that has no user namespaces, once that has started."""
    yield (kept := [None])
    if kept[0]:
        kept[0].stop()


@pytest.fixture
def no_user_namespaces(_filtered_launcher, home, monkeypatch):
    """Neither the command line nor this process's launcher can make one."""
    commands = IMMURE, IMMURE_WITHOUT_CGROUPS
    for command in commands:
        command[:0] = NO_USER_NAMESPACES
    monkeypatch.setattr(hierarchies, "scope_command", lambda: NO_USER_NAMESPACES)
    usual, launcher._current = launcher._current, _filtered_launcher[0]
    yield
    _filtered_launcher[0], launcher._current = launcher._current, usual
    for command in commands:
        del command[: len(NO_USER_NAMESPACES)]
    # A killed supervisor leaves its private folders to the next run, and no other test has this state folder.
    for note in Path(state.folder(), state.PRIVATE).glob("*"):
        shutil.rmtree(note.readlink(), ignore_errors=True)


@pytest.fixture(params=["container", "process", SLOW_VM])
def wall(request):
    """The contract suite runs once for each wall."""
    return request.param


@pytest.fixture
def give_guest(home, tmp_path_factory):
    """Prepares the state folder for micro-VMs. A test that moves that folder calls it again."""
    from support import machines

    run = tmp_path_factory.getbasetemp()
    shared = (run.parent if "PYTEST_XDIST_WORKER" in os.environ else run) / "snapshots"
    machines.give_guest(shared)
    return lambda: machines.give_guest(shared)


@pytest.fixture(autouse=True)
def _a_host_for_the_wall(request):
    wall = request.getfixturevalue("wall") if "wall" in request.fixturenames else "container"
    if wall != "container":
        request.getfixturevalue("no_user_namespaces" if wall == "process" else "give_guest")


def _no_skips_in_ci(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"a skip is a failure in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))
