"""`immure exec` without a terminal. The supervisor is the test's own process, or else an `immure run`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import IMMURE, SLOW_PROCESS, eventually, immure, record, slow_elsewhere
from support.machines import behind
from support.processes import Sleeper, python

from immure import Sandbox, Task, cli
from immure.cli import parser
from immure.record.tasks import task_ids
from immure.runtime import delegation

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


@pytest.fixture
def box():
    with Sandbox() as box:
        yield box


def execute(*command, flags=(), **options):
    return immure("exec", "last", *flags, "--", *command, **options)


@contextlib.contextmanager
def started(*words):
    with subprocess.Popen([*IMMURE, *words], **PIPES) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def ready(*words, then):
    """Start `immure WORDS` with a shell script, and wait until that runs."""
    with started(*words, "--", "sh", "-c", f"echo ready; {then}") as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def entries(operation):
    return [each for each in record() if each["operation"] == operation]


def ruled(folder, rule):
    (folder / "rules.cedar").write_text(rule)
    return {"rules": [str(folder / "rules.cedar")], "approvals": {}}


@pytest.fixture
def refusal(capsys):
    """Runs `immure exec` in this process, where it must be refused. Gives what it said."""

    def run(*words):
        assert cli.main(["exec", *words]) == 125
        return capsys.readouterr().err

    return run


@slow_elsewhere
def test_a_command_shares_the_sandbox_and_has_its_streams_and_status(wall):
    with Sandbox(behind(wall)) as box:
        box.run("echo earlier > note")
        done = execute("sh", "-c", "cat note -; echo oops >&2; exit 3", input="typed\n")
        assert (done.returncode, done.stdout, done.stderr) == (3, "earlier\ntyped\n", "oops\n")
    assert entries("command.start")[-1]["by"].endswith(f"(uid {os.geteuid()}), with `immure exec`")
    assert entries("command.end")[-1]["exit_code"] == 3


def test_a_missing_program_is_127(box):
    done = execute("no-such-program")
    assert (done.returncode, done.stderr) == (127, "immure: no-such-program: command not found\n")


def test_the_command_gets_pipes_and_never_the_callers_descriptors(box, tmp_path):
    (tmp_path / "in").write_text("secret\n")
    with open(tmp_path / "in") as given, open(tmp_path / "in") as further, open(tmp_path / "out", "w") as out:
        script = f"cat /dev/fd/{further.fileno()}; stat -L -c %F /dev/fd/[012] /dev/fd/{further.fileno()}"
        words = [*IMMURE, "exec", "last", "--", "sh", "-c", script]
        subprocess.run(words, stdin=given, stdout=out, stderr=out, pass_fds=[further.fileno()], check=True)
    assert (tmp_path / "out").read_text().split() == ["secret", *["fifo"] * 4]


def test_it_starts_in_the_callers_folder_within_the_workspace_and_takes_cwd_and_env(project, monkeypatch):
    (project / "a/b").mkdir(parents=True)
    monkeypatch.setenv("PASSED", "p")
    monkeypatch.setenv("KEPT", "k")
    with Sandbox({"workspace": {}}):
        flags = ["--cwd", "b", "--env", "PASSED", "--env", "SET=s=t", "--report", project.parent / "report"]
        done = execute("sh", "-c", "echo $PWD $PASSED $SET $KEPT", flags=flags, cwd="a")
        assert done.stdout == f"{project}/a/b p s=t\n"
        assert execute("pwd", cwd="/").stdout == f"{project}\n"
    assert json.loads((project.parent / "report").read_text())["ended"] == "exited"


@pytest.mark.parametrize("flag", ["AWS_*", "A,B", "a b=1"])
def test_env_takes_only_a_variables_name(box, refusal, flag):
    assert "is not a variable's name" in refusal("last", "--env", flag, "--", "true")


def test_a_ceiling_bounds_what_is_passed_in(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr(delegation, "CEILING", str(ceiling := tmp_path / "ceiling.toml"))
    ceiling.write_text('env.pass = ["LISTED"]')
    with Sandbox():
        assert "does not pass OTHER" in refusal("last", "--env", "OTHER", "--", "true")
        assert execute("true", flags=["--env", "LISTED"]).returncode == 0


@pytest.mark.parametrize(
    "line",
    [
        "dev --cwd x -- ls -l -- y",
        "--cwd x dev -- ls -l -- y",
        "--cwd x dev ls -l -- y",
        "--fd 3 dev --cwd x -- ls -l -- y",
    ],
)
def test_options_go_before_or_after_the_task(line):
    options = parser.parse(["exec", *line.split()])
    assert (options.task, options.cwd, options.command) == ("dev", "x", ["ls", "-l", "--", "y"])


@pytest.mark.parametrize("line", ["dev", "dev --", "dev --cwd x ls", "dev --cdw x -- ls"])
def test_a_malformed_line_is_125(line):
    with pytest.raises(SystemExit, match="125"):
        cli.main(["exec", *line.split()])


def test_the_plain_form_is_read_as_the_parser_reads_it():
    line = ["exec", "dev", "--", "ls", "-l"]
    assert vars(cli._parse(line)) == vars(parser.parse(line))


@pytest.mark.slow
def test_a_long_command_line_arrives_whole_and_a_longer_one_is_refused(box, refusal):
    words = ["é" * 50_000] * 15
    assert execute("sh", "-c", 'printf %s "$@" | wc -c', "sh", *words).stdout == "1500000\n"
    assert "at most 2 MiB" in refusal("last", "--", "echo", *words, *words)


def test_a_task_with_no_sandbox_or_several_says_so(refusal):
    with Task() as task:
        assert "has no sandbox" in refusal("last", "--", "true")
        task.sandbox(), (second := task.sandbox()).run("echo second > note")
        assert "has the sandboxes 1, 2\n  fix: choose one, as with --sandbox 1" in refusal("last", "--", "true")
        assert "has no sandbox 3" in refusal("last", "--sandbox", "3", "--", "true")
        assert execute("cat", "note", flags=["--sandbox", "2"]).stdout == second.files.read("note").decode()
    assert "has ended" in refusal("last", "--", "true")


def test_two_clients_run_at_once_and_a_signal_reaches_only_its_own_command(box):
    with ready("exec", "last", then="exec cat") as first, ready("exec", "last", then="exec cat") as second:
        first.terminate()
        assert first.wait() == 128 + signal.SIGTERM
        assert (second.communicate("still here")[0], second.returncode) == ("still here", 0)


@pytest.mark.parametrize("wall", ["container", SLOW_PROCESS])
def test_a_killed_client_takes_its_command_with_it_and_nothing_else(wall):
    own, other = Sleeper(), Sleeper()
    with Sandbox(behind(wall)) as box:
        box.run(other.daemon)
        with ready("exec", "last", then=f"{own.daemon}; sleep 90") as client:
            own.started(), other.started()
            client.kill()
            eventually(lambda: len(entries("command.end")) == 2)
        assert (own.pids(), len(other.pids()), box.run("true").exit_code) == ([], 1, 0)
    assert entries("command.end")[1]["ended"] == "stopped"


@slow_elsewhere
def test_a_background_job_stays_and_can_still_write_and_does_not_hold_the_client(wall):
    job = "until [ -e go ]; do sleep 0.02; done; head -c 1000000 /dev/zero && touch wrote"
    with Sandbox(behind(wall)) as box:
        done = execute("sh", "-c", f"({job}) & seq 30000")
        assert (done.returncode, done.stdout.split()[-1]) == (0, "30000")
        assert box.run("touch go; until [ -e wrote ]; do sleep 0.02; done", timeout=60).exit_code == 0


def test_denials_and_limits_are_said_at_the_end():
    with Sandbox({"limits": {"memory": "64M"}, "network": [{"host": "granted.test"}]}):
        hog = "import os, time; os.system('getent hosts new.test'); held = b'x' * (200 << 20); time.sleep(20)"
        done = execute(*python(hog))
    assert done.returncode == 137
    assert re.search(r"denied new.test.*\n  fix: .*immure allow \S+ new.test", done.stderr)
    assert "killed at the memory limit of 64M\n  fix: raise it with --memory 128M, when the sandbox" in done.stderr


def test_the_gate_decides_and_a_question_is_announced_or_withdrawn_with_its_client(tmp_path, refusal):
    rules = """
        @id("never") forbid(principal, action == Action::"command.start", resource) when { context.command == "id" };
        @ask forbid(principal, action == Action::"command.start", resource) when { context.command like "echo *" };
    """
    questions = Path(os.environ["IMMURE_HOME"], "questions")
    with Sandbox(ruled(tmp_path, rules)):
        assert "never" in refusal("last", "--", "id")
        with started("exec", "last", "--", "echo", "allowed") as client:
            assert client.stderr.readline() == "immure: waiting for approval: command.start echo allowed\n"
            assert cli.main(["approve", re.search(r"`immure approve (\w+)`", client.stderr.readline())[1]]) == 0
            assert (client.stdout.read(), client.wait()) == ("allowed\n", 0)
        with started("exec", "last", "--", "echo", "abandoned") as client:
            assert client.stderr.readline()
        eventually(lambda: not list(questions.glob("*.json")))
    assert [each["resource"] for each in entries("command.end")] == ["echo allowed"]


@pytest.mark.parametrize("ending", ["its command ends", pytest.param("it is killed", marks=pytest.mark.slow)])
def test_it_joins_a_run_and_says_when_that_has_ended(ending):
    with ready("run", "--workspace", "empty", then="read line") as run, ready("exec", "last", then="cat") as client:
        run.kill() if ending == "it is killed" else run.stdin.close()
        assert client.wait() == 137
        assert f"the sandbox ended while the command ran; `immure log {task_ids()[-1]}`" in client.stderr.read()


@pytest.mark.slow
def test_the_tasks_time_limit_is_124():
    with ready("run", "--workspace", "empty", "--time", "8s", then="cat"), ready("exec", "last", then="cat") as client:
        assert (client.wait(), "time limit of 8s" in client.stderr.read()) == (124, True)


def test_a_suspended_supervisor_is_named_and_runs_nothing_later(refusal):
    with ready("run", "--workspace", "empty", then="cat") as run, ready("exec", "last", then="cat") as client:
        run.send_signal(signal.SIGSTOP)
        assert "is suspended" in client.stderr.readline()
        client.terminate()
        assert client.wait() == 125
        assert f"kill -CONT {run.pid}" in refusal("last", "--", "touch", "late")
        run.send_signal(signal.SIGCONT)
        assert (run.communicate()[0], run.returncode) == ("", 0)
    assert len(entries("command.start")) == 2


def test_a_plain_exec_imports_almost_nothing(box):
    source = """if True:
        import sys
        from immure.cli import main
        assert main(["exec", "last", "--", "true"]) == 0
        print(*sys.modules)
    """
    environment = os.environ | {"PYTHONPATH": str(Path(cli.__file__).parents[2])}
    options = {"stdin": subprocess.DEVNULL, "env": environment, "start_new_session": True, "text": True}
    loaded = set(subprocess.check_output([sys.executable, "-S", "-c", source], **options).split())
    assert "immure.cli.terminal.foreground" in loaded
    assert not loaded & {"argparse", "ctypes", "msgspec", "socket", "typing"}
    assert not loaded & {"immure.policy", "immure.cli.terminal.user_terminal"}
    assert len([name for name in loaded if name.startswith("immure")]) <= 30
