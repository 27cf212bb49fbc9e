"""`immure start`, the names of sandboxes, and their idle time."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure, machines, record, slow_elsewhere
from support.processes import Sleeper, cgroups_of, is_running

from immure import ImmureError, Policy, cli
from immure.inside.core import descendants
from immure.record import tasks
from immure.runtime import idle, names
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.pruning import removal
from immure.walls.limits import hierarchies

EMPTY = ("--workspace", "empty")


pytestmark = pytest.mark.usefixtures("no_supervisor_is_left")


@pytest.fixture
def command(capsys):
    """Runs immure in this process, which `start` cannot be. Gives its status, its output and what it said."""
    return lambda *words: (cli.main(list(words)), *capsys.readouterr())


@pytest.fixture
def behind_wall(wall, home):
    """The flags that choose the wall."""
    (policy := home / "wall.toml").write_text(machines.as_toml(wall))
    return "-p", policy


def start(*arguments, **options):
    """Start a sandbox, and return its task's id and its supervisor's pid."""
    done = immure("start", *arguments, **options)
    assert done.returncode == 0, done.stderr
    task = done.stdout.strip()
    return task, record(task)[0]["pid"]


def shell(name, script):
    return immure("exec", name, "--", "sh", "-c", script)


def operations(task):
    return {entry["operation"]: entry for entry in record(task)}


@slow_elsewhere
def test_a_sandbox_outlasts_its_commands_and_stop_says_what_run_would_have(wall, behind_wall, project, command):
    done = immure("start", "dev", *behind_wall, "--report", project.parent / "report.json")
    assert done.returncode == 0, done.stderr
    task, sleeper = done.stdout.strip(), Sleeper()
    assert (record(task)[0]["name"], tasks.find_task("dev")) == ("dev", task)
    assert "until it has been idle for 1h" in done.stderr
    shell(
        "dev", f"echo kept > ~/note; echo new > file; echo x > .envrc; curl -s refused.test; {sleeper.daemon} >&- 2>&-"
    )
    assert shell("dev", "cat ~/note").stdout == "kept\n"
    assert wall == "microvm" or sleeper.started()
    assert not (project.parent / "report.json").exists()

    status, _, said = command("stop", "dev")
    assert (status, sleeper.pids(), command("verify", "dev")[0]) == (0, [], 0)
    assert "denied refused.test" in said
    assert "changes are held for review: .envrc" in said
    report = json.loads((project.parent / "report.json").read_text())
    assert (report["task"], report["name"], report["ended"]) == (task, "dev", "stopped")
    assert "+new" in command("diff", "dev")[1]
    assert command("undo", "dev")[0] == 0
    assert not (project / "file").exists()


@pytest.mark.slow
def test_the_supervisor_keeps_nothing_of_its_callers_and_sigterm_stops_it(project, command):
    line = shlex.join([*IMMURE, "start", "dev", *EMPTY])
    with subprocess.Popen(
        ["sh", "-c", f"task=$({line} 2>/dev/null 7>&1); echo $task"], stdout=subprocess.PIPE, start_new_session=True
    ) as caller:
        task = caller.communicate(timeout=60)[0].decode().strip()
    pid = record(task)[0]["pid"]
    assert caller.pid not in {os.getsid(each) for each in (pid, *descendants.descendants(pid))}
    os.kill(pid, signal.SIGHUP)
    assert shell("dev", "echo alive").stdout == "alive\n"

    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(pid))
    assert (operations(task)["task.stop"]["by"], command("verify", "dev")[0]) == ("SIGTERM", 0)
    assert "was stopped by SIGTERM" in command("stop", "dev")[2]


@slow_elsewhere
@pytest.mark.parametrize(
    "whom", ["all", *(pytest.param(each, marks=pytest.mark.slow) for each in ("the supervisor", "the others"))]
)
def test_the_sigterm_of_a_reboot_loses_no_file(wall, behind_wall, project, whom):
    _, pid = start("dev", *behind_wall)
    shell("dev", "echo work > ~/note; echo new > file")
    others = list(descendants.descendants(pid))
    for each in {"all": [*others, pid], "the supervisor": [pid], "the others": others}[whom]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGTERM)
    eventually(lambda: not is_running(pid), patience=60)
    advice = "immure start dev --from dev-idle"
    assert advice in shell("dev", "true").stderr
    start(*advice.split()[2:])
    assert shell("dev", "cat ~/note file").stdout == "work\nnew\n"


@pytest.mark.slow
def test_a_renamed_credential_file_is_held_though_the_broker_was_killed(project, command):
    (project / ".env").write_text(content := "API_KEY=dummy-secret-value-0123456789\n")
    _, pid = start("dev", "--workspace", "review")
    assert shell("dev", "mv .env .env.local").returncode == 0
    for each in reversed(list(descendants.descendants(pid))):
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    assert command("apply", "dev")[0] == 0
    assert (project / ".env.local").read_text() == content


@pytest.mark.slow
def test_sigterm_ends_a_sandbox_that_cannot_be_saved(command):
    _, pid = start("dev", *EMPTY)
    Path(os.environ["IMMURE_HOME"], "saved").write_text("")
    os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(pid))
    assert "could not be saved as it ended" in command("stop", "dev")[2]
    assert command("verify", "dev")[0] == 0


@slow_elsewhere
def test_nothing_outlives_a_killed_supervisor_and_its_name_is_free(wall, behind_wall, command):
    task, pid = start("dev", *EMPTY, *behind_wall)
    sleeper = Sleeper()
    shell("dev", f"{sleeper.daemon} >&- 2>&-")
    groups = set() if wall == "microvm" else cgroups_of(sleeper.started())
    family = list(descendants.descendants(pid))
    assert family
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not (any(map(is_running, family)) or sleeper.pids() or any(map(Path.exists, groups))))
    assert "its supervisor was killed" in command("stop", "dev")[2]
    assert start("dev", *EMPTY, *behind_wall)[0] == tasks.find_task("dev") != task
    assert command("stop", "dev")[0] == 0


def test_of_two_starts_at_once_one_wins():
    words = [*IMMURE, "start", "dev", *EMPTY]
    both = [subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    (won, _), (_, lost) = sorted((each.communicate(timeout=60) for each in both), reverse=True)
    assert sorted(each.returncode for each in both) == [0, 125]
    assert tasks.task_ids() == [won.strip()] == [tasks.find_running("dev")]
    assert f"is running already, as task {won.strip()}" in lost
    assert "immure stop dev" in lost


@pytest.mark.slow
def test_a_start_that_fails_says_so_as_run_does_and_leaves_the_name_alone(command):
    task, _ = start("dev", *EMPTY)
    command("stop", "dev")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags in (["--publish", taken.getsockname()[1]], ["--secret", "UNSET=api.test"], ["--memory", "much"]):
            ours, runs = immure("start", "dev", *EMPTY, *flags), immure("run", *EMPTY, *flags, "--", "true")
            assert (ours.returncode, ours.stdout, ours.stderr) == (125, "", runs.stderr)
    assert (tasks.find_task("dev"), tasks.running_ids()) == (task, [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["--fd", "3"], "`--fd`"),
        (["--", "true"], "immure exec"),
        (["--idle", "soon"], "--idle"),
        (["--idle", "0"], "--idle"),
        (["--report", "/dev/stdout"], "--report"),
    ],
)
def test_an_option_that_makes_no_sense_is_refused_by_name(arguments, named):
    done = immure("start", "dev", *arguments)
    assert (done.returncode, tasks.task_ids()) == (125, [])
    assert named in done.stderr


@pytest.mark.parametrize(
    "name", ["", "last", "-x", ".x", "..", "a/b", "a b", "a\n", "dév", "x" * 49, "0123456789abcdef"]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ImmureError) as refusal:
        names.check(name)
    assert refusal.value.fix


def test_a_name_is_never_the_start_of_an_id_and_is_forgotten_with_its_task():
    task = start_task(Policy(), name="my-box_1.0")
    task.close()
    names.check("my-box_1.0")
    names.check(task.record.task[:3])
    for length in (4, 8, 16):
        with pytest.raises(ImmureError, match="mistaken for a task's id"):
            names.check(task.record.task[:length])
    names.assign("my-box_1.0", task.record.task)
    names.forget("my-box_1.0")
    assert tasks.find_task("my-box_1.0") == task.record.task
    removal.prune([task.record.task])
    assert os.listdir(Path(tasks.name_path("any")).parent) == []


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}', '{"format": 1, "task": "../x"}', '{"format": 2}'])
def test_a_damaged_name_is_reported(content):
    names.assign("dev", "x")
    Path(tasks.name_path("dev")).write_text(content)
    with pytest.raises(ImmureError, match=r"dev\.json"):
        tasks.find_task("dev")


def test_the_command_that_waits_for_a_start_does_not_make_its_cgroup_a_shared_one(tmp_path, monkeypatch):
    for name, content in {"cgroup.type": "domain", "cgroup.procs": "10\n11\n", "cgroup.subtree_control": ""}.items():
        (tmp_path / name).write_text(content)
    place = hierarchies.Hierarchy(str(tmp_path), 2)
    assert hierarchies.parent_for(place, {11}) is None
    monkeypatch.setattr(hierarchies, "companions", {10})
    assert hierarchies.parent_for(place, {11}) == str(tmp_path)


@pytest.mark.slow
def test_an_interrupted_start_leaves_nothing_running(tmp_path):
    sleeper = Sleeper()
    policy = tmp_path / "policy.toml"
    policy.write_text(
        f"[secrets.TOKEN.from]\ncommand = {json.dumps(['sh', '-c', 'exec ' + sleeper.command])}\n"
        '[[network]]\nhost = "api.test"\nsecret = "TOKEN"\n'
    )
    with subprocess.Popen([*IMMURE, "start", "dev", *EMPTY, "-p", policy]) as caller:
        sleeper.started()
        caller.terminate()
        assert caller.wait(60) == 143
    assert (sleeper.pids(), tasks.running_ids(), tasks.read_name("dev")) == ([], [], {})


@pytest.mark.slow
def test_a_secret_comes_from_the_callers_environment_and_stays_outside():
    start("dev", *EMPTY, "--secret", "TOKEN=api.test", env=os.environ | {"TOKEN": "dummy-value-of-the-token"})
    seen = shell("dev", "echo $TOKEN").stdout.strip()
    assert seen
    assert "dummy-value" not in seen


@pytest.mark.slow
def test_a_sandbox_outlasts_the_folder_that_it_was_started_in(tmp_path, command):
    (folder := tmp_path / "gone").mkdir()
    state = os.path.relpath(os.environ["IMMURE_HOME"], folder)
    start("dev", *EMPTY, cwd=folder, env=os.environ | {"IMMURE_HOME": state})
    shutil.rmtree(folder)
    assert shell("dev", "echo alive").stdout == "alive\n"
    assert (command("stop", "dev")[0], command("verify", "dev")[0]) == (0, 0)


@pytest.mark.slow
def test_a_command_is_told_that_the_workspace_has_been_removed(project, monkeypatch, command):
    start("dev")
    monkeypatch.chdir(project.parent)
    assert shell("dev", "true").returncode == 0
    shutil.rmtree(project)
    assert "cannot start in this folder" in shell("dev", "true").stderr
    assert (command("stop", "dev")[0], command("verify", "dev")[0]) == (0, 0)


@pytest.mark.slow
def test_the_supervisor_ends_with_a_sandbox_that_reaches_its_time_limit(tmp_path, command):
    _, pid = start("dev", *EMPTY, "--time", "10s", "--report", tmp_path / "report.json")
    eventually(lambda: not is_running(pid), patience=60)
    assert "the sandbox was killed at the time limit of 10s" in command("stop", "dev")[2]
    assert (json.loads((tmp_path / "report.json").read_text())["exit_code"], command("verify", "dev")[0]) == (124, 0)


@pytest.mark.slow
def test_the_supervisor_ends_with_a_sandbox_that_is_lost(behind_wall, command):
    _, pid = start("dev", *EMPTY, *behind_wall)
    for each in descendants.descendants(pid):
        with contextlib.suppress(ProcessLookupError):
            os.kill(each, signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    assert "the sandbox has ended" in command("stop", "dev")[2]
    assert command("verify", "dev")[0] == 0


@pytest.mark.slow
def test_an_unused_sandbox_ends_by_itself(behind_wall, command):
    task, pid = start("dev", *EMPTY, *behind_wall, "--idle", "0.05s")
    eventually(lambda: not is_running(pid))
    assert (operations(task)["task.idle"]["seconds"], command("verify", "dev")[0]) == (0.05, 0)
    assert "was stopped by its idle time" in command("stop", "dev")[2]


def has_no_client(sandbox):
    return not sandbox.task._endpoint._threads


@contextlib.contextmanager
def timed(**policy):
    """Gives a sandbox named dev in this process, and a function that has it end if it is idle at this moment."""
    with contextlib.closing(start_task(Policy.from_dict(policy), name="dev")) as task:
        sandbox = start_sandbox(task)
        names.assign("dev", task.record.task)
        timer = idle.IdleTimer(sandbox, "dev", 0)

        def ends():
            timer.end_if_due()
            return not task.is_running

        yield sandbox, ends


def test_a_running_command_keeps_a_sandbox_and_an_idle_end_loses_no_file():
    with timed() as (_, ends):
        words = [*IMMURE, "exec", "dev", "--", "sh", "-c", "echo work > ~/note; echo begun; cat"]
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
            assert client.stdout.readline() == b"begun\n"
            assert not ends()
        eventually(ends)
    advice = "immure start dev --from dev-idle"
    assert advice in shell("dev", "true").stderr
    assert immure(*advice.split()[1:]).returncode == 0
    assert shell("dev", "cat ~/note").stdout == "work\n"


def test_a_waiting_question_keeps_a_sandbox_and_is_listed_with_no_approvals_section(command):
    with timed(network=[{"host": "asks.test", "ask": ["GET /**"]}]) as (sandbox, ends):
        shell("dev", "curl -s https://asks.test >&- 2>&- &")
        question = json.loads(eventually(lambda: command("approvals", "--json")[1]))
        eventually(lambda: has_no_client(sandbox))
        assert not ends()
        assert command("deny", question["id"])[0] == 0
        eventually(ends)


def test_a_connection_through_a_published_port_keeps_a_sandbox():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = "import os, socket; s = socket.create_server(('', 8000)); os.fork() and exit(); os.close(1); os.close(2)"
    server += "; c = s.accept()[0]; c.send(b'!'); c.recv(1)"
    with timed(publish=[{"port": 8000, "host_port": port}]) as (sandbox, ends):
        shell("dev", shlex.join(["/usr/bin/python3", "-c", server]))
        with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
            assert connection.recv(1) == b"!"
            eventually(lambda: has_no_client(sandbox))
            assert not ends()
        eventually(ends)


@pytest.mark.slow
def test_an_idle_sandbox_that_cannot_be_saved_goes_on_running():
    with timed() as (sandbox, ends):
        shell("dev", "echo work > ~/note")
        (obstacle := Path(os.environ["IMMURE_HOME"], "saved")).write_text("")
        eventually(lambda: ends() or (sandbox.task.notices and sandbox.task.notices[-1].kind == "idle"))
        assert shell("dev", "cat ~/note").stdout == "work\n"
        obstacle.unlink()
        eventually(ends)
    assert "an earlier dev is saved as `dev-idle`" in immure("start", "dev", *EMPTY).stderr
