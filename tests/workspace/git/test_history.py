"""Only what was committed before the snapshot counts as history, whatever is done to the repository afterwards."""

import os
import zlib

import pytest
from support import git

from immure.workspace.git import history, objects, program

FILE, PROGRAM, LINK = 0o100644, 0o100755, 0o120000


@pytest.fixture
def snapshot():
    made = []

    def snapshot(*work_trees):
        made.append(history.History(f"{folder}/.git" for folder in work_trees))
        return made[-1]

    yield snapshot
    for each in made:
        each.close()


def commit(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "Change")


def loose_object(folder, revision):
    name = git(folder, "rev-parse", revision).strip()
    return folder / ".git/objects" / name[:2] / name[2:]


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_a_file_is_found_by_its_path_content_and_mode(tmp_path, snapshot, algorithm):
    git(tmp_path, "init", f"--object-format={algorithm}")
    (tmp_path / "link").symlink_to("tools")
    commit(tmp_path, "tools/run", "one\ntwo\n")
    commit(tmp_path, "tools/run", "new\n")
    git(tmp_path, "reflog", "expire", "--expire=all", "--all")
    git(tmp_path, "gc")
    past = snapshot(tmp_path / "missing", tmp_path)
    assert past.has("tools/run", b"new\n", FILE)
    assert past.has("tools/run", b"one\ntwo\n", FILE)
    assert past.has("tools/run", b"one\r\ntwo\r\n", FILE)
    assert past.has("link", b"tools", LINK)
    assert not past.has("tools/run", b"one\r\ntwo\n", FILE)
    assert not past.has("tools/run", b"new\n", PROGRAM)
    assert not past.has("run", b"new\n", FILE)
    assert not past.has("tools/run", b"never\n", FILE)
    past.close()
    assert not past.has("tools/run", b"new\n", FILE)


def test_tags_stashes_reflogs_and_other_worktrees_count(project, tmp_path, snapshot):
    commit(project, "README", "tagged")
    git(project, "tag", "-am", "Tag", "v1")
    git(project, "reset", "--hard", "HEAD~")
    git(project, "reflog", "expire", "--expire=all", "--all")
    commit(project, "README", "undone")
    git(project, "reset", "--hard", "HEAD~")
    for text in ("stashed", "stashed later"):
        (project / "README").write_text(text)
        git(project, "stash")
    git(project, "worktree", "add", "--detach", tmp_path / "tree")
    commit(tmp_path / "tree", "README", "detached")
    past = snapshot(project)
    for content in (b"tagged", b"undone", b"stashed", b"detached"):
        assert past.has("README", content, FILE), content


def test_a_shallow_clone_has_what_it_fetched(project, tmp_path, snapshot):
    commit(project, "README", "new")
    git(tmp_path, "clone", "--depth=1", f"file://{project}", "shallow")
    past = snapshot(tmp_path / "shallow")
    assert not past.has("other", b"new", FILE)
    assert past.has("README", b"new", FILE)


def test_a_later_commit_does_not_count_even_as_a_replacement(project, snapshot):
    past = snapshot(project)
    commit(project, "README", "planted")
    assert snapshot(project).has("README", b"planted", FILE)
    git(project, "replace", "HEAD~", "HEAD")
    assert not past.has("README", b"planted", FILE)


@pytest.mark.parametrize("suffix", ["", "^{tree}", ":tools"])
def test_a_forged_object_does_not_count(project, snapshot, suffix):
    commit(project, "tools/run", "honest")
    past = snapshot(project)
    commit(project, "tools/run", "planted")
    original, forgery = loose_object(project, f"HEAD~{suffix}"), loose_object(project, f"HEAD{suffix}")
    original.unlink()
    original.write_bytes(forgery.read_bytes())
    assert not past.has("tools/run", b"planted", FILE)


def test_an_object_that_claims_a_vast_size_is_skipped(project, snapshot):
    commit(project, "README", "new")
    past = snapshot(project)
    (head := loose_object(project, "HEAD")).unlink()
    head.write_bytes(zlib.compress(b"commit %d\0" % (objects.MAX_OBJECT_BYTES + 1) + bytes(100)))
    assert not past.has("README", b"new", FILE)
    assert past.has("README", b"hello\n", FILE)


def test_neither_the_repositorys_settings_nor_a_git_on_the_path_is_obeyed(project, snapshot, monkeypatch):
    past = snapshot(project)
    git(project, "config", "remote.origin.url", ".")
    git(project, "config", "remote.origin.promisor", "true")
    git(project, "config", "remote.origin.uploadpack", f"touch {project}/ran #")
    (project / "git").write_text(f"#!/bin/sh\n: > {project}/ran\n")
    (project / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{project}:{os.environ['PATH']}")
    assert not past.has("README", b"missing", FILE)
    assert past.has("README", b"hello\n", FILE)
    assert not (project / "ran").exists()


def test_fifos_hang_nothing_and_use_up_the_total_budget(project, snapshot, monkeypatch):
    monkeypatch.setattr(history, "SECONDS_IN_ALL", 0.3)
    os.mkfifo(project / ".git/packed-refs")
    os.mkfifo(fifo := project / ".git/objects/info/alternates")
    past = snapshot(project)
    assert not past.has("README", b"hello\n", FILE)
    fifo.unlink()
    assert not past.has("README", b"hello\n", FILE)


def test_refs_behind_a_link_are_not_read(project, tmp_path, snapshot):
    for name in ("refs", "logs"):
        (project / ".git" / name).rename(tmp_path / name)
        (project / ".git" / name).symlink_to(tmp_path / name)
    assert not snapshot(project).has("README", b"hello\n", FILE)


def test_without_git_the_answer_is_no(project, snapshot, monkeypatch):
    monkeypatch.setattr(program, "system_git", lambda: None)
    assert not snapshot(project).has("README", b"hello\n", FILE)
