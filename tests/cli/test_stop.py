import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure, record
from support.processes import Sleeper, cgroups_of

from immure import ImmureError, Task, cli
from immure.record.tasks import is_running, task_ids
from immure.runtime import housekeeping

DAY = 86400


@pytest.fixture
def state():
    return Path(os.environ["IMMURE_HOME"])


@pytest.fixture
def command(capsys):
    """Runs immure in this process. Gives its status, its output and what it said."""
    return lambda *words: (cli.main(list(words)), *capsys.readouterr())


@contextlib.contextmanager
def running(*flags, first="true"):
    """Gives the supervisor, its task and its workload."""
    sleeper = Sleeper()
    words = [*IMMURE, "run", "--workspace", "empty", *flags, "--", "sh", "-c", f"{first}; {sleeper.daemon}; sleep 90"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as supervisor:
        try:
            sleeper.started()
            yield supervisor, task_ids()[-1], sleeper
        finally:
            supervisor.kill()


def test_stop_returns_once_all_has_ended_and_is_sealed(command):
    with running("--ask-hosts", first="(curl -s new.test &)") as (supervisor, task, sleeper):
        eventually(lambda: "new.test" in command("approvals", "--json")[1])
        assert immure("stop", "last").returncode == 0
        assert (sleeper.pids(), command("approvals", "--json")[1], command("verify", task)[0]) == ([], "", 0)
        assert supervisor.wait(20) == 137
        assert "with `immure stop`" in supervisor.stderr.read()
    assert json.loads(command("tasks", "--json")[1])["state"] == "stopped"
    assert [each["decision"] for each in record() if each["operation"] == "network.connect"] == ["ask", "deny"]


def test_a_quarantine_says_where_the_evidence_is(command, state):
    with running(first="echo proof > proof") as (supervisor, task, _):
        status, _, said = command("stop", task, "--quarantine")
        assert (status, f"{state}/tasks/{task}/evidence" in said, supervisor.wait(20)) == (0, True, 137)
    assert (state / "tasks" / task / "evidence/sandbox-1/workspace/proof").read_text() == "proof\n"
    assert (json.loads(command("tasks", "--json")[1])["state"], command("verify", task)[0]) == ("quarantined", 0)


def test_a_child_is_stopped_by_its_own_id_and_its_evidence_is_named_with_its_parents(command, state):
    with Task() as task:
        first, second = task.delegate(), task.delegate()
        with second.sandbox():
            assert command("stop", first.id)[0] == 0
            assert [is_running(each.id) for each in (task, first, second)] == [True, False, True]
            assert f"{state}/tasks/{second.id}/evidence" in command("stop", task.id, "--quarantine")[2]


def test_an_ended_task_is_stopped_already_and_cannot_be_quarantined(command):
    assert command("stop", "last")[0] == 1
    Task().close()
    assert command("stop", "last")[0] == 0
    status, _, said = command("stop", "last", "--quarantine")
    assert (status, "has ended already" in said) == (1, True)


def test_a_quarantine_that_comes_after_the_time_limit_says_that_it_kept_nothing(command):
    with Task({"limits": {"time": "0.01s"}}) as task:
        eventually(lambda: time.monotonic() > task._runtime.deadline)
        task._runtime.expire()
        status, _, said = command("stop", task.id, "--quarantine")
    assert (status, "before it could be quarantined" in said) == (1, True)


def test_a_suspended_supervisor_is_reported_and_obeys_when_it_resumes(command, monkeypatch):
    monkeypatch.setattr("immure.runtime.supervisor._STOP_TIMEOUT", 0.2)
    with running() as (supervisor, task, sleeper):
        supervisor.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, supervisor.pid, os.WSTOPPED)
        status, _, said = command("stop", task)
        assert (status, "does not answer" in said, is_running(task)) == (1, True, True)
        supervisor.send_signal(signal.SIGCONT)
        assert (supervisor.wait(20), sleeper.pids(), record()[-1]["ended"]) == (137, [], "stopped")


def test_run_says_when_its_policy_quarantined_it(tmp_path, state):
    (policy := tmp_path / "policy.toml").write_text('quarantine.denials = 1\nworkspace.mode = "empty"')
    done = immure("run", "-p", policy, "--", "getent", "hosts", "unlisted.test")
    assert "was quarantined by its policy" in done.stderr
    assert (record()[-1]["ended"], len(list(state.glob("tasks/*/evidence/sandbox-1")))) == ("quarantined", 1)


def test_the_next_start_clears_up_after_a_crash_and_spares_the_living(command, state):
    with Task() as living, running("--ask-hosts", first="(curl -s new.test &)") as (supervisor, task, sleeper):
        cgroups = cgroups_of(sleeper.started())
        eventually(lambda: list(state.glob("questions/*.json")))
        supervisor.kill()
        eventually(lambda: not sleeper.pids() and not is_running(task))
        log = (state / "tasks" / task / "log.jsonl").read_bytes()
        assert sorted(os.listdir(state / "running")) == [living.id, task]
        assert immure("run", "--workspace", "empty", "--", "true").returncode == 0
        assert (os.listdir(state / "running"), os.listdir(state / "questions")) == ([living.id], [])
    assert [each["resource"] for each in record() if each["operation"] == "task.recover"] == [task]
    eventually(lambda: not any(folder.exists() for folder in cgroups))
    assert (state / "tasks" / task / "log.jsonl").read_bytes() == log
    assert json.loads(command("verify", task, "--json")[1])["state"] == "crashed"


def aged(task, days):
    then = time.time() - days * DAY
    os.utime(Path(os.environ["IMMURE_HOME"], "tasks", task, "log.jsonl"), (then, then))
    return task


def ended(days):
    (task := Task()).close()
    return aged(task.id, days)


def test_prune_removes_what_is_old_and_ended_and_seals_a_record_of_that(command):
    old, recent = ended(40), ended(20)
    root = json.loads(command("verify", old, "--json")[1])["root"]
    with Task() as living:
        aged(living.id, 40)
        assert command("prune", "--dry-run")[:2] == (0, f"{old}\n")
        assert task_ids() == [old, recent, living.id]
        assert command("prune")[0] == 0
        *left, pruning = task_ids()
        assert (left, command("verify", pruning)[0]) == ([recent, living.id], 0)
        (line,) = [each for each in record(pruning) if each["operation"] == "task.prune"]
        assert (line["resource"], line["state"], line["root"]) == (old, "sealed", root)
        aged(pruning, 400)
        assert json.loads(command("prune", "--older-than", "0", "--json")[1])["task"] == recent
        assert task_ids()[:2] == [living.id, pruning]


def test_prune_with_nothing_to_do_records_nothing(command):
    recent = ended(1)
    assert "no ended task is older than 30d" in command("prune")[2]
    assert (command("prune", "--older-than", "soon")[0], task_ids()) == (1, [recent])


def test_evidence_goes_only_when_it_is_named(command):
    with Task() as task, task.sandbox():
        task.stop(quarantine=True)
    assert "it holds evidence" in command("prune", "--older-than", "0")[2]
    assert task_ids() == [task.id]
    command("prune", "--older-than", "0", "--evidence")
    assert task.id not in task_ids()


def test_prune_says_what_state_each_record_was_in(command, state):
    tampered, emptied = ended(40), ended(40)
    log = state / "tasks" / tampered / "log.jsonl"
    log.write_bytes(log.read_bytes().replace(b'"closed"', b'"stopped"'))
    aged(tampered, 40)
    (state / "tasks" / emptied / "log.jsonl").unlink()
    os.utime(state / "tasks" / emptied, (0, 0))
    assert command("prune")[0] == 0
    states = {each["resource"]: each["state"] for each in record() if each["operation"] == "task.prune"}
    assert (states[tampered], states[emptied] in ("tampered", "unreadable"), len(task_ids())) == ("tampered", True, 1)


def test_prune_follows_no_link(command, state, tmp_path):
    task = ended(40)
    (state / "tasks" / task).rename(archive := tmp_path / task)
    (state / "tasks" / task).symlink_to(archive)
    assert command("prune")[0] == 0
    assert (task in task_ids(), (archive / "log.jsonl").exists()) == (False, True)


def test_a_folder_that_is_swapped_for_a_link_during_removal_is_not_followed(tmp_path, monkeypatch):
    for name in ("doomed/inner", "precious"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "file").touch()
    rename = os.rename

    def swapping(*names, **folders):
        monkeypatch.setattr(os, "rename", rename)
        rename(tmp_path / "doomed/inner", tmp_path / "aside")
        (tmp_path / "doomed/inner").symlink_to(tmp_path / "precious")
        rename(*names, **folders)

    monkeypatch.setattr(os, "rename", swapping)
    with pytest.raises(ImmureError, match="cannot remove"):
        housekeeping.remove_tree(str(tmp_path / "doomed"))
    housekeeping.remove_tree(str(tmp_path / "doomed"))
    assert ((tmp_path / "doomed").exists(), (tmp_path / "precious/file").exists()) == (False, True)
