"""A commit that a task made does not vouch for a guarded file in a later run."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import IMMURE, eventually, immure
from support.reviewing import do, outside

from immure import Sandbox
from immure.workspace.git import provenance

LIVE = {"workspace": {"path": "."}}
#: It never writes the guarded file itself, so nothing is held.
COMMIT = (
    "git update-index --add --cacheinfo 100644,$(echo payload | git hash-object -w --stdin),.envrc; git commit -qm x"
)
ELSEWHERE = "git init -q nested; cd nested; git config user.name A; git config user.email a@example.com"


def run(script):
    with Sandbox(LIVE) as box:
        do(box, script)
    return box


def passes(project, text="payload"):
    run(f"echo {text} > .envrc")
    return (project / ".envrc").exists() and (project / ".envrc").read_text() == f"{text}\n"


@pytest.mark.parametrize(
    "script",
    [
        COMMIT,
        f"{COMMIT}; git rm -q --cached .envrc; git commit -qm y; git reflog expire --expire=now --all",
        f"{COMMIT}; git tag -am x kept; git reset -q HEAD~; git gc -q",
        f"{ELSEWHERE}; {COMMIT}",
    ],
    ids=["the tip", "an ancestor", "a tag", "another repository"],
)
@pytest.mark.parametrize("author", ["task", "user"])
def test_only_the_users_commit_vouches(project, script, author):
    (run if author == "task" else outside)(script)
    assert passes(project) == (author == "user")


def test_a_commit_of_the_users_on_top_does_not_vouch_for_what_it_inherits(project):
    run(COMMIT)
    outside("git commit -q --allow-empty -m mine")
    assert not passes(project)
    outside(COMMIT.replace("payload", "mine"))
    assert passes(project, "mine")


def test_nor_does_one_that_an_amended_commit_builds_on(project):
    tree = "printf '100644 blob %s\\t.envrc\\n' $(echo payload | git hash-object -w --stdin) | git mktree"
    run(f"git reset -q $(git commit-tree -m y -p $(git commit-tree -m x -p HEAD $({tree})) HEAD^{{tree}})")
    outside("git commit -q --amend --allow-empty -m mine")
    assert not passes(project)


def test_nor_does_one_in_a_git_folder_that_the_task_closed(project):
    run(f"{COMMIT}; chmod 000 .git")
    (project / ".git").chmod(0o755)
    assert not passes(project)


@pytest.mark.parametrize("script", ["mv project moved", "git clone -qn project moved"])
def test_nor_does_one_in_a_project_that_has_moved(project, monkeypatch, script):
    run(COMMIT)
    outside(script, project.parent)
    monkeypatch.chdir(project.parent / "moved")
    assert not passes(project.parent / "moved")


def test_the_users_earlier_commits_vouch_beneath_a_tasks(project):
    outside(f"{COMMIT}; git commit -q --allow-empty -m more")
    run("git commit -q --allow-empty -m task; git reflog expire --expire=now --all")
    assert passes(project)


def test_after_a_yes_later_runs_switch_to_and_fro(project):
    run("git switch -qc feature; echo payload > .envrc; git add .envrc; git commit -qm x").apply(guarded=True)
    run("git switch -q -")
    assert not (project / ".envrc").exists()
    run("git switch -q feature")
    assert (project / ".envrc").read_text() == "payload\n"


def test_nor_does_the_commit_of_a_task_that_is_still_running(project):
    with Sandbox(LIVE) as first:
        do(first, COMMIT)
        assert not passes(project)


def test_nor_does_that_of_a_task_that_crashed(project):
    with subprocess.Popen([*IMMURE, "run", "--", "sh", "-c", f"{COMMIT}; touch done; sleep 30"]) as crashing:
        eventually((project / "done").exists)
        crashing.send_signal(signal.SIGKILL)
    assert immure("run", "--", "true").returncode == 0
    assert not list(Path(os.environ["IMMURE_HOME"], "commit-writers").iterdir())
    assert not passes(project)


def test_a_tasks_commits_are_forgotten_in_the_end(project, monkeypatch):
    run(COMMIT)
    later = time.time() + (provenance.REMEMBERED_DAYS + 1) * 86400
    with monkeypatch.context() as patched:
        patched.setattr(provenance, "time", type("Clock", (), {"time": staticmethod(lambda: later)}))
        run("git commit -q --allow-empty -m later")
    assert passes(project)
