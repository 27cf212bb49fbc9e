"""G12: every change that a task makes to a host folder is listed and can be taken back, even after a SIGKILL."""

import contextlib
import json
import os
import signal
import subprocess

import pytest
from support import eventually, git, immure, on_the_hosts_kernel, record, slow_elsewhere
from support.processes import inside
from support.reviewing import do, names, outside, snapshot

from immure import Conflict
from immure.inside.core import descendants

EVERY_KIND = """echo more >> a; echo new > src/new; rm b; mv src/c docs/moved; chmod 700 docs/e; ln -sfn docs link
    mv src lib; mkdir -p empty/deep; rmdir unused; echo x > unused; truncate -s 2 docs/long; ln docs/e twin
    echo y >> pair1; chmod 500 lib/deep; touch -d 2001-01-01 old"""


@pytest.fixture
def tree(tmp_path):
    (top := tmp_path / "tree").mkdir()
    files = "for name in a b old src/c src/deep/d docs/e docs/long pair1; do echo $name > $name; done"
    outside(f"mkdir -p src/deep docs unused; {files}; ln -s a link; ln pair1 docs/pair2", top)
    return top


@pytest.fixture
def live(sandbox, tree):
    return lambda **sections: sandbox(workspace={"path": str(tree)}, **sections)


def without_times(tree):
    return {name: each[:2] + each[3:] if name == "old" else each for name, each in snapshot(tree, exact=True).items()}


def test_an_undo_restores_everything_and_an_apply_makes_it_again(live, tree):
    before = without_times(tree)
    with live() as box:
        do(box, EVERY_KIND)
    after = snapshot(tree)
    assert (tree / "docs/pair2").read_text() == "pair1\ny\n"
    assert {"a", "b", "lib/deep/d", "docs/pair2", "link", "empty/deep"} <= set(names(box.changes()))
    assert "+more" in box.diff()
    for _ in range(2):
        box.undo()
        assert without_times(tree) == before
        assert not [each for each in box.changes() if each.live]
        assert box.apply().held == ()
        assert snapshot(tree) == after


@slow_elsewhere
def test_a_deleted_project_comes_back_with_its_history_and_the_summary_says_how(run, project):
    (project / "notes").write_text("a day's work\n")
    before = snapshot(project, exact=True)
    done = immure(*run, "--", "sh", "-c", "rm -rf ./* .git")
    assert os.listdir(project) == []
    assert f"deleted 2 files and the repository {project}/.git; `immure undo {record()[0]['task']}`" in done.stderr
    assert {"notes", ".git/HEAD"} <= {
        json.loads(line)["path"] for line in immure("diff", "last", "--json").stdout.splitlines()
    }
    assert immure("undo", "last").returncode == 0
    assert snapshot(project, exact=True) == before
    assert (project / "notes").stat().st_nlink == 1
    git(project, "fsck")


def test_every_writable_grant_is_covered(sandbox, tree, tmp_path):
    (single := tmp_path / "single").write_text("one\n")
    before = snapshot(tmp_path)
    with sandbox(files={"write": [str(tree / "src"), str(tree / "docs"), str(single)]}) as box:
        do(box, f"rm -r {tree}/src/*; echo x > {tree}/docs/e; echo two > {single}")
    assert snapshot(tmp_path) != before
    box.undo()
    assert snapshot(tmp_path) == before


def test_a_deleted_hard_link_comes_back_as_one(live, tree):
    with live() as box:
        do(box, "rm pair1")
    box.undo()
    assert (tree / "pair1").samefile(tree / "docs/pair2")
    assert (tree / "pair1").stat().st_nlink == 2


@pytest.mark.parametrize(("victims", "runs_again"), [("the supervisor", False), ("everything", True)])
@on_the_hosts_kernel
def test_it_can_be_undone_after_a_sigkill(supervise, tree, monkeypatch, victims, runs_again):
    monkeypatch.chdir(tree)
    before = without_times(tree)
    process = supervise(f"{EVERY_KIND}; echo x > .envrc; exec 3>> docs/e; echo open >&3; touch ready; sleep 60")
    eventually((tree / "ready").exists)
    doomed = [process.pid, *(descendants.descendants(process.pid) if victims == "everything" else ())]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in doomed:
            with contextlib.suppress(ProcessLookupError):  # It went with its parent.
                os.kill(pid, number)
    process.wait()
    task = record()[0]["task"]
    if runs_again:
        assert f"see `immure diff {task}`" in immure("run", "--isolation", "process", "--", "true").stderr
        assert "guarded" in immure("diff", task, "--stat").stdout
    undone = immure("undo", task)
    assert undone.returncode == 0, undone.stderr
    assert without_times(tree) == before


def test_a_later_edit_is_a_conflict_and_is_never_destroyed(live, tree):
    with live() as box:
        do(box, "echo sandbox > a; echo sandbox > new; rm b")
    outside("echo mine > a; echo mine > b", tree)
    with pytest.raises(Conflict) as raised:
        box.undo()
    assert raised.value.paths == ("a", "b")
    assert names(box.undo("new")) == ["new"]
    assert (tree / "a").read_text() == "mine\n"
    box.undo(overwrite=True)
    assert (tree / "a").read_text() == "a\n"
    box.discard()
    kept = subprocess.run(["grep", "-rlx", "mine", os.environ["IMMURE_HOME"]], capture_output=True, text=True).stdout
    assert sorted(os.path.basename(path) for path in kept.split()) == ["a.1", "b.1"]


@on_the_hosts_kernel
def test_a_save_during_the_run_that_the_sandbox_then_destroys_is_kept_too(live, tree):
    with live() as box:
        do(box, "echo sandbox > a")
        outside("echo mine > a; echo mine > unseen", tree)
        do(box, "rm a unseen")
    assert [each.path for each in box.changes() if each.conflict] == ["a"]
    box.undo(overwrite=True)
    assert [(tree / name).read_text() for name in ("a", "unseen")] == ["a\n", "mine\n"]
    assert subprocess.run(["grep", "-rqx", "mine", os.environ["IMMURE_HOME"], "--include=a.1"]).returncode == 0


@pytest.mark.parametrize("change", ["open('a', 'a').write('x')", "os.truncate('a', 0)", "os.chmod('a', 0o600)"])
def test_a_write_never_goes_through_a_hard_link_to_a_file_outside(live, tree, tmp_path, change):
    os.link(tree / "a", cached := tmp_path / "cached")
    before = (cached.read_text(), cached.stat().st_mode)
    with live() as box:
        assert inside(box, change) == "ok"
    assert (
        (cached.read_text(), cached.stat().st_mode) == before != ((tree / "a").read_text(), (tree / "a").stat().st_mode)
    )
    box.undo()
    assert (tree / "a").samefile(cached)


def test_a_hidden_file_is_hidden_under_its_other_names(live, tree, unless_refused):
    assert inside(live(), "open('docs/pair2').read()") == "ok"
    with unless_refused:
        assert inside(live(files={"hide": [str(tree / "pair1")]}), "open('docs/pair2').read()") == "EACCES"


@slow_elsewhere
def test_what_a_live_workspace_gains_counts_towards_the_disk_limit(live, tree):
    box = live(limits={"disk": "8M"})
    assert box.run("for n in 1 2 3 4; do head -c 4M /dev/zero > big; rm big; done", timeout=120).limits_hit == ()
    assert "disk" in box.run("head -c 32M /dev/zero > big; sleep 5", timeout=120).limits_hit
