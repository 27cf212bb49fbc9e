"""What has been done outside is never overwritten unasked."""

import pytest
from support import immure
from support.reviewing import REVIEW, do, held, names, outside, snapshot

from immure import Conflict, Sandbox

#: What is done inside, what is done outside, and a path at which they clash.
CLASHES = {
    "both change it": ("echo in >> a", "echo out >> a", "a"),
    "its time is put back": ("echo in >> a", "touch -r a ../time; echo z > a; touch -r ../time a", "a"),
    "it is deleted outside": ("echo in >> a", "rm a", "a"),
    "its folder is deleted outside": ("echo in >> src/deep/d", "rm -r src", "src/deep/d"),
    "it is deleted inside": ("rm a", "echo out >> a", "a"),
    "both add it": ("echo in > new", "echo out > new", "new"),
    "it is added to a deleted folder": ("rm -r src", "echo out > src/deep/new", "src/deep/new"),
    "a folder is moved into a deleted one": ("rm -r src", "mv docs src/docs", "src/docs/e"),
    "its folder is swapped for another": ("echo in >> src/c", "mv src old; mv spare src", "src/c"),
    "its mode changes outside": ("echo in >> a", "chmod 600 a", "a"),
    "its folder's mode changes outside": ("echo in > src/new", "chmod 700 src", "src"),
    "its folder becomes a link": ("echo in > docs/new", "mv docs ../away; ln -s ../away docs", "docs"),
}


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(("inner", "outer", "path"), CLASHES.values(), ids=CLASHES)
def test_a_clash_stops_the_whole_apply(folder, inner, outer, path, when):
    outside("mkdir spare; echo spare > spare/c")
    box = held(f"{inner}; echo in > docs.txt", meanwhile=outer if when == "during" else None)
    if when == "after":
        assert not any(each.conflict for each in box.changes())
        outside(outer)
    theirs = snapshot(folder.parent, exact=True)
    with pytest.raises(Conflict) as raised:
        box.apply()
    assert path in raised.value.paths
    assert snapshot(folder.parent, exact=True) == theirs

    box.apply("docs.txt")
    assert path in names(each for each in box.changes() if each.conflict)
    box.apply(overwrite=True)
    assert box.changes() == []
    box.undo()
    with pytest.raises(Conflict):
        box.apply()
    box.undo()
    assert snapshot(folder.parent, exact=True) == theirs


def test_changes_to_other_files_and_equal_changes_are_no_clash(folder):
    box = held("echo in >> a; echo same > b; echo in > src/new", meanwhile="echo same > b; echo out >> src/c; : > x")
    outside("rm -r docs; : > src/later")
    assert names(box.apply().applied) == ["a", "src/new"]
    assert outside("cat src/c") == "src/c\nout\n"


def test_moving_ones_own_file_aside_settles_a_clash(folder):
    box = held("echo in > new", meanwhile="echo out > new")
    assert "changes made outside to new" in immure("apply", "last").stderr
    outside("mv new mine")
    assert names(box.apply().applied) == ["new"]


@pytest.mark.parametrize("when", ["during", "after"])
@pytest.mark.parametrize(("outer", "stages"), [("git status", False), ("echo x > x; git add x", True)])
def test_only_staging_outside_keeps_a_commit_off_the_branch(project, when, outer, stages):
    outside("echo x > other; git add other; git commit -qm Other")
    outer = f"touch -d 2001-01-01 other; {outer}"
    index = (project / ".git/index").read_bytes()
    box = held("echo more >> README; git commit -qam More", meanwhile=outer if when == "during" else None)
    if when == "after":
        outside(outer)
    assert (project / ".git/index").read_bytes() != index
    assert len(box.apply().branches) == stages
    assert outside("git status --short; git log -1 --format=%s") == (" M README\nA  x\nOther\n" if stages else "More\n")
    box.undo()
    assert outside("git status --short; git log -1 --format=%s") == ("A  x\nOther\n" if stages else "Other\n")


@pytest.mark.parametrize("path", ["a", "new"])
def test_a_change_made_while_the_question_waits_is_a_clash(folder, path):
    def slow_person(_):
        outside(f"echo mine > {path}")
        return True

    box = held("echo in > a; echo in > new; : > .envrc", approver=slow_person)
    with pytest.raises(Conflict) as raised:
        box.apply()
    assert (raised.value.paths, (folder / path).read_text()) == ((path,), "mine\n")


@pytest.mark.parametrize("outer", ["echo mine >> a", "rm a", "echo mine >> new", "echo mine > b"])
def test_undo_stops_at_what_has_changed_since_the_apply(folder, outer):
    original = snapshot(folder)
    box = held("echo in > a; echo in > new; rm b")
    box.apply()
    outside(outer)
    theirs = snapshot(folder)
    with pytest.raises(Conflict):
        box.undo()
    assert snapshot(folder) == theirs
    box.undo(overwrite=True)
    assert snapshot(folder) == original


def test_undo_leaves_a_new_folder_that_now_has_other_files(folder):
    box = held("mkdir new; echo in > new/x")
    box.apply()
    outside("echo mine > new/mine")
    box.undo()
    assert outside("ls new") == "mine\n"


def test_what_was_applied_is_not_applied_again_over_later_work(folder):
    with Sandbox(REVIEW) as box:
        do(box, "echo in > a; rm -r src")
        box.apply()
        outside("echo mine > a; mkdir src; echo mine > src/c")
        assert box.changes() == []
        do(box, "echo again >> a")
        with pytest.raises(Conflict):
            box.apply()
        assert do(box, "cat a") == "in\nagain\n"
