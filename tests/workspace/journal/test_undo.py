"""Undoing a part of a run, undoing beside git's own later work, and how long originals are kept."""

import os
import time
from pathlib import Path

import pytest
from support import git, immure
from support.reviewing import do, names, outside, snapshot

from immure import Conflict, ImmureError, Sandbox
from immure.workspace.journal import retention

LIVE = {"workspace": {"path": "."}}


def ran(script):
    with Sandbox(LIVE) as box:
        do(box, script)
    return box


def test_paths_can_be_undone_one_at_a_time_in_any_order(project):
    outside("mkdir -p src/deep; echo a > src/a; echo b > src/deep/b; echo c > c")
    before = snapshot(project, exact=True)
    box = ran("rm -r src; mv c d")
    after = snapshot(project)
    assert names(box.undo("d")) == ["d"]
    assert immure("undo", box.task.id, "deep/b", cwd=project).returncode == 1
    assert immure("undo", box.task.id, "src/deep/b").returncode == 0
    assert os.listdir(project / "src") == ["deep"]
    box.undo()
    assert snapshot(project, exact=True) == before
    box.apply()
    assert snapshot(project) == after
    assert names(box.undo("src/a")) == ["src", "src/a"]
    box.undo()
    assert snapshot(project, exact=True) == before


def test_an_open_sandbox_goes_on_after_an_undo(project):
    with Sandbox(LIVE) as box:
        do(box, "echo private > ~/kept; mv README moved")
        box.undo()
        assert do(box, "cat README ~/kept; echo again > README") == "hello\nprivate\n"
    assert [each.path for each in box.changes() if each.live] == ["README"]
    box.undo()
    assert sorted(os.listdir(project)) == [".git", "README"] and (project / "README").read_text() == "hello\n"


def test_runs_are_undone_in_turn(project):
    first, second = ran("mv README moved"), ran("echo more >> moved")
    with pytest.raises(Conflict):
        first.undo()
    second.undo()
    first.undo()
    assert (project / "README").read_text() == "hello\n"


def test_a_git_status_outside_changes_nothing_and_what_was_staged_outside_stays(project):
    box = ran("echo x > new; git add -A; git commit -qm Inside")
    outside("touch README; git status")
    assert not [each for each in box.changes() if each.conflict or each.left_out]
    outside("echo y > mine; git add mine")
    assert ".git/index" in [each.path for each in box.undo(overwrite=True) if each.left_out]
    assert git(project, "status", "--short").splitlines() == ["A  mine", " D new"]


def test_objects_that_a_later_commit_needs_stay(project):
    box = ran("echo x > new; git add new")
    outside("git commit -qm Mine")
    box.undo()
    git(project, "fsck")
    assert git(project, "show", "HEAD:new") == "x\n"


def test_a_run_that_changes_nothing_keeps_nothing(project):
    box = ran("touch temporary; rm temporary; cat README")
    assert box.changes() == [] and os.listdir(f"{os.environ['IMMURE_HOME']}/held") == []


def test_originals_go_after_their_time_and_past_their_size_oldest_first(project, monkeypatch):
    outside("for name in a b c d; do head -c 100K /dev/urandom > $name; done")
    boxes = [ran("rm a; echo x > .envrc")]
    (entry,) = Path(os.environ["IMMURE_HOME"], "originals").iterdir()
    os.utime(entry, (time.time() - retention.KEPT_DAYS * 86400 - 60,) * 2)
    monkeypatch.setattr(retention, "KEPT_BYTES", 250 << 10)
    boxes += [ran(f"rm {name}") for name in "bcd"]
    for box in boxes[:2]:
        with pytest.raises(ImmureError, match="has nothing to undo"):
            box.undo()
    for box in boxes[2:]:
        box.undo()
    assert names(boxes[0].changes()) == [".envrc"]
    assert sorted(os.listdir(project)) == [".git", "README", "c", "d"]
