import os
import shutil
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from support import IMMURE, SLOW_VM, SYSTEM_PATH, eventually, git, record, suites, this_host
from support.filters import NO_USER_NAMESPACES
from support.processes import IMMURE_WITHOUT_CGROUPS, is_running

from immure import state
from immure.record import tasks
from immure.walls import launcher
from immure.walls.limits import hierarchies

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
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)
    state = tmp_path_factory.mktemp("state")
    for name, value in {"HOME": folder, "IMMURE_HOME": state, "PATH": SYSTEM_PATH, "LANG": "C.UTF-8"}.items():
        monkeypatch.setenv(name, str(value))
    yield folder
    for owned in state.glob("images/*/*/*/owned-*"):  # pytest cannot remove what subordinate ids own.
        from immure.workspace import subordinate_ids

        monkeypatch.undo()
        subordinate_ids.remove(str(owned))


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


@pytest.fixture
def no_supervisor_is_left(home):
    """Kills, after the test, the supervisors of any named sandboxes that still run."""
    yield
    for task in tasks.running_ids():
        if (pid := record(task)[0]["pid"]) != os.getpid():
            os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: not is_running(pid))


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


def pytest_addoption(parser):
    parser.addoption(
        "--suite",
        action="append",
        default=[],
        choices=list(suites.SUITES),
        help="run only this suite of tests/support/suites.py, unless paths are given; may be repeated",
    )
    parser.addoption(
        "--skip-suite", action="append", choices=list(suites.SUITES), help="leave out this suite; may be repeated"
    )


def _chosen_suites(config):
    """Return the names of the suites to run. Paths on the command line run whatever suite they are in."""
    if config.args_source is pytest.Config.ArgsSource.ARGS:
        return set(suites.SUITES)
    return set(config.getoption("suite") or suites.SUITES) - set(config.getoption("skip_suite") or ())


def pytest_ignore_collect(collection_path, config):
    """Keep the quick suite from importing the files of the others, whose packages may not be installed."""
    if collection_path.is_dir():
        return None
    chosen = _chosen_suites(config)
    # Any file may hold a test that boots a micro-VM, and a quick file may hold a test that is marked for any suite.
    if "vm" not in chosen and suites.of_file(collection_path) not in {suites.QUICK, *chosen}:
        return True
    return None


def pytest_collection_modifyitems(config, items):
    chosen = _chosen_suites(config)
    config.hook.pytest_deselected(items=[item for item in items if suites.of_test(item) not in chosen])
    items[:] = [item for item in items if suites.of_test(item) in chosen]


def pytest_sessionstart(session):
    """Before a whole suite, stop with the fix if no wall can start, as when libseccomp is missing."""
    if session.config.getoption("suite") and "PYTEST_XDIST_WORKER" not in os.environ:
        error = this_host.start_error()
        if error and not this_host.forbids_namespaces():
            pytest.exit("{}\n  fix: {}".format(*error), returncode=1)


def _skipping_if_refused_namespaces(item):
    """Where the host forbids the container wall, a test that fails after it was refused one is skipped."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        if this_host.forbids_namespaces():
            this_host.skip_if_refused_namespaces([item.funcargs.get(name) for name in ("home", "tmp_path")], error)
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from _skipping_if_refused_namespaces(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from _skipping_if_refused_namespaces(item))


def _fail_if_skips_are_forbidden(report):
    """`.ci/run` sets this variable. It is not CI, which hosted runners set whatever they lack."""
    if os.environ.get("PYTEST_NO_SKIPS") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"PYTEST_NO_SKIPS makes a skip a failure: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_if_skips_are_forbidden((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skips_are_forbidden((yield))
