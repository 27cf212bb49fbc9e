import contextlib
import subprocess

import pytest
from support import IMMURE
from support.machines import GuestSleeper, as_toml, behind
from support.processes import Sleeper

from immure import HostUnsupported, Sandbox
from immure.walls.limits.cgroups import SupervisorCgroups


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sandbox(wall):
    """Opens a sandbox behind the wall under test, from the sections of a policy."""
    with contextlib.ExitStack() as stack:
        yield lambda **sections: stack.enter_context(Sandbox({**behind(wall), **sections}))


@pytest.fixture
def absent(wall):
    """The error for a path that is not granted."""
    return "ENOENT" if wall != "process" else "EACCES"


@pytest.fixture
def unless_refused(wall):
    """Around the use of a grant with something taken out of it, which the process wall must refuse to start."""
    if wall != "process":
        return contextlib.nullcontext()
    return pytest.raises(HostUnsupported, match="the process wall cannot")


@pytest.fixture
def run(wall, tmp_path_factory):
    """The arguments of `immure run` behind the wall under test, up to its other options."""
    if wall != "microvm":
        return ["run", "--isolation", wall]
    (policy := tmp_path_factory.mktemp("wall") / "policy.toml").write_text(as_toml(wall))
    return ["run", "--policy", str(policy)]


@pytest.fixture
def move_state(wall, request, monkeypatch):
    def move(folder):
        monkeypatch.setenv("IMMURE_HOME", str(folder))
        if wall == "microvm":
            request.getfixturevalue("give_guest")()

    return move


@pytest.fixture(params=["as-found", "no-cgroup"])
def either_mechanism(request, monkeypatch):
    """Limits must hold with whatever cgroups this user has, and with none."""
    if request.param == "no-cgroup":
        request.getfixturevalue("no_cgroup")


@pytest.fixture
def no_cgroup(monkeypatch):
    monkeypatch.setattr(SupervisorCgroups, "place", lambda *_: None)


@pytest.fixture
def sleeper(wall):
    sleeper = GuestSleeper() if wall == "microvm" else Sleeper()
    yield sleeper
    sleeper.kill()


@pytest.fixture
def supervise(run):
    """Starts `immure run` on a shell script, and does not wait for it."""
    with contextlib.ExitStack() as stack:

        def start(script, *options):
            command = [*IMMURE, *run, *options, "--", "sh", "-c", script]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        yield start
