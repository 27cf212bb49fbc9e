"""Held changes resume as held, and `diff` and `apply` stay right for both tasks."""

import pytest
from support import git, with_namespaces
from support.machines import behind

from immure import Conflict, ImmureError, Sandbox
from immure.workspace.held import Held

REVIEW = {"workspace": {"mode": "review"}}
SECRET = "dummy-secret-value-0123456789"


def changed(box):
    return {each.path: (each.action, each.conflict) for each in box.changes() if not each.path.startswith(".git/")}


@with_namespaces
def test_each_task_holds_its_own_copy(wall, project, save_after, sh):
    (project / "old").write_text("old\n")
    first = save_after("echo more >> README; rm old; echo new > new", {**REVIEW, **behind(wall)})
    both = {"README": ("modified", False), "old": ("deleted", False), "new": ("added", False)}
    with Sandbox.resume("kept") as again:
        assert sh(again, "cat README new; test ! -e old; echo later > later") == "hello\nmore\nnew\n"
    assert (changed(first), changed(again)) == (both, both | {"later": ("added", False)})
    assert (project / "README").read_text() == "hello\n"
    first.discard()
    again.apply()
    assert sorted(path.name for path in project.iterdir()) == [".git", "README", "later", "new"]


@pytest.mark.parametrize(
    "when", ["while saved", *(pytest.param(each, marks=pytest.mark.slow) for each in ("before the save", "after"))]
)
def test_what_changed_outside_is_a_conflict(project, sh, when):
    def change_outside():
        (project / "README").write_text("the user's\n")
        (project / "gone").unlink()
        (project / "new").write_text("the user's\n")

    (project / "gone").write_text("old\n")
    with Sandbox(REVIEW) as box:
        sh(box, "echo more >> README; echo more > .next; mv .next gone; echo new > new; echo fine > fine")
        if when == "before the save":
            change_outside()
        box.save("kept")
    if when == "while saved":
        change_outside()
    with Sandbox.resume("kept") as again:
        if when == "after":
            change_outside()
        again.save("kept")
    with Sandbox.resume("kept") as third:
        pass
    for each in (again, third):
        assert [path for path, (_, conflict) in changed(each).items() if conflict] == ["README", "gone", "new"]
    with pytest.raises(Conflict):
        third.apply()
    assert (project / "README").read_text() == "the user's\n" and not (project / "fine").exists()


def test_work_goes_on_without_conflict_after_the_earlier_task_was_applied(project, save_after, sh):
    (project / "other").write_text("one\n")
    first = save_after("echo more >> README; git add -A; git commit -qm Second", REVIEW)
    first.apply()
    (project / "other").write_text("the user's\n")
    with Sandbox.resume("kept") as again:
        assert changed(again) == {}
        sh(again, "echo again >> README; echo again >> other; git commit -qam Third")
        git(project, "status")
    again.apply()
    assert git(project, "log", "--format=%s").split() == ["Third", "Second", "First"]
    assert (project / "other").read_text() == "the user's\nagain\n" and not git(project, "status", "-s")


@pytest.mark.parametrize("wall", ["container", pytest.param("process", marks=pytest.mark.slow)])
def test_a_guarded_file_of_a_live_workspace_stays_held(wall, project, save_after):
    save_after("echo 'run this' > .envrc", {"workspace": {}, **behind(wall)}).discard()
    with Sandbox.resume("kept") as again:
        pass
    assert [(each.path, each.guarded) for each in again.changes()] == [(".envrc", True)]
    assert not again.apply().applied and not (project / ".envrc").exists()
    again.apply(guarded=True)
    assert (project / ".envrc").read_text() == "run this\n"


@pytest.mark.parametrize("name", [".env", pytest.param(".env.local", marks=pytest.mark.slow)])
def test_a_held_credential_file_is_saved_without_its_secrets(project, save_after, sh, store, name):
    (project / ".env").write_text(f"API_KEY={SECRET}\n")
    save_after(f"echo OWN_KEY=made-inside-0123456789 >> .env; test -e {name} || mv .env {name}", REVIEW)
    stored = b"".join(path.read_bytes() for path in store.rglob("*") if path.is_file())
    assert SECRET.encode() not in stored and b"made-inside" not in stored
    with Sandbox.resume("kept") as again:
        assert "API_KEY=immure_stand_in_API_KEY" in sh(again, f"cat {name}")
        again.save("kept")
    with Sandbox.resume("kept") as third:
        pass
    third.apply(guarded=True)
    assert (project / name).read_text() == f"API_KEY={SECRET}\nOWN_KEY=made-inside-0123456789\n"


@pytest.mark.slow
def test_a_secret_that_the_host_has_dropped_does_not_come_back(project, save_after):
    (project / ".env").write_text(f"API_KEY={SECRET}\n")
    save_after("echo MODE=test >> .env", REVIEW)
    (project / ".env").write_text("API_KEY=dummy-rotated-0123456789\n")
    with Sandbox.resume("kept") as again:
        assert any(each.kind == "saved" and "stand-in" in each.message for each in again.notices)
    assert changed(again) == {".env": ("modified", True)}
    again.apply(guarded=True, overwrite=True)
    assert SECRET not in (project / ".env").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["live", "readonly", "empty"])
def test_held_changes_are_never_dropped_or_made_for_another_mode(project, save_after, mode):
    first = save_after("echo new > new", REVIEW)
    with pytest.raises(ImmureError, match="holds changes to"):
        Sandbox.resume("kept", {"workspace": {"mode": mode}})
    assert not (project / "new").exists() and Held(first.task.id, 1).later() == []


@pytest.mark.slow
def test_a_resumed_sandbox_rolls_back_and_forks(project, save_after, sh):
    save_after("echo new > new", REVIEW)
    with Sandbox.resume("kept") as again:
        mark = again.checkpoint()
        sh(again, "rm new")
        again.rollback(mark)
        with again.fork() as twin:
            assert changed(twin) == changed(again) == {"new": ("added", False)}
