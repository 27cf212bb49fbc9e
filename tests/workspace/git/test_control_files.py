"""Control files that would make the host's git run a command, or write outside the project, are not harmless."""

import subprocess

import pytest
from support import git

from immure.workspace.git.control_files import Surroundings, is_harmless


@pytest.fixture
def judge(project, tmp_path):
    """The project is guarded, the workload can write `.git` above it unseen, and `outside` is the user's."""
    (tmp_path / "outside").mkdir()
    (project / "sub").mkdir()
    (project / "link").symlink_to(tmp_path / "outside")
    (project / ".git/link").symlink_to(tmp_path / "outside")
    around = Surroundings(
        lambda path: path.startswith(f"{project}/"),
        lambda path: path.startswith(f"{tmp_path}/.git"),
        [f"{project}/.git"],
    )

    def judge(name, text, folder=".git"):
        return is_harmless(f"{project}/{folder}/{name}", name, text.format(top=tmp_path).encode(), around)

    return judge


@pytest.mark.parametrize("line", ["exec touch ran", "x touch ran", " \tx\ttouch ran", "noop\r\nexec touch ran #\r"])
def test_a_todo_that_git_would_run_is_not_harmless(project, judge, line):
    git(project, "-c", "sequence.editor=echo break >", "rebase", "-i", "HEAD")
    (project / ".git/rebase-merge/git-rebase-todo").write_text(f"{line}\n")
    git(project, "rebase", "--continue")
    assert (project / "ran").exists()
    assert not judge("rebase-merge/git-rebase-todo", f"{line}\n")
    assert not judge("sequencer/todo", f"{line}\n")


def test_a_todo_may_mention_exec(judge):
    assert judge("rebase-merge/git-rebase-todo", "pick abc exec a\n# x, exec <command>\n; exec a\n")


def test_a_back_pointer_to_a_folder_that_git_would_write_in_is_not_harmless(project, tmp_path, judge):
    git(project, "worktree", "add", "tree")
    (project / ".git/worktrees/tree/gitdir").write_text(f"{tmp_path}/outside/.git\n")
    git(project, "worktree", "repair")
    assert (tmp_path / "outside/.git").exists()
    (tmp_path / "outside/.git").unlink()
    assert not judge("gitdir", "{top}/outside/.git\n", ".git/worktrees/tree")
    assert judge("gitdir", "{top}/missing/.git\n", ".git/worktrees/tree")


def test_patch_options_that_git_would_write_a_file_for_are_not_harmless(project, tmp_path, judge):
    for text in ("one\n", "two\n"):
        (project / "README").write_text(text)
        git(project, "commit", "-am", text)
    patches = git(project, "format-patch", "-2", "-o", tmp_path).split()
    git(project, "reset", "--hard", "HEAD~")
    subprocess.run(["git", "am", *patches], capture_output=True)
    options = f" '--build-fake-ancestor={tmp_path}/outside/written'\n"
    (project / ".git/rebase-apply/apply-opt").write_text(options)
    subprocess.run(["git", "am", "--skip"], capture_output=True)
    assert (tmp_path / "outside/written").exists()
    assert not judge("rebase-apply/apply-opt", options)


@pytest.mark.parametrize(
    ("folder", "name", "text"),
    [
        ("sub", ".git", "gitdir: ../planted\n"),
        ("sub", ".git", "gitdir: ../other/.git\n"),
        ("sub", ".git", "gitdir: ../.git/modules/../../planted\n"),
        ("sub", ".git", "gitdir: ../.git/modules/../modules/a\n"),
        ("sub", ".git", "gitdir: ../.git/link\n"),
        ("sub", ".git", "gitdir: ../../.git/modules/a\n"),
        ("sub", ".git", "gitdir: ../.git \n"),
        ("sub", ".git", "gitdir: ../.git\n/../planted\n"),
        (".git", "commondir", "../..\n"),
        (".git/worktrees/a", "commondir", "../../../planted\n"),
        (".git/worktrees/a/b", "commondir", "../..\n"),
        (".git/worktrees/a", "gitdir", "{top}/project/link/.git\n"),
        (".git/worktrees/a", "gitdir", "{top}/project/sub\n"),
        (".git/worktrees/a", "gitdir", "/proc/self/cwd/missing/.git\n"),
        (".git/worktrees/a", "gitdir", "../missing/.git\n"),
        (".git", "rebase-merge/strategy", "planted\n"),
        (".git", "sequencer/opts", "[options]\n\tstrategy = planted\n"),
        (".git", "sequencer/opts", "[options]\n\tstrategy = ort\\\n\tedit = true\n"),
        (".git", "objects/info/alternates", "{top}/project/a\n{top}/outside\n"),
        (".git", "objects/info/alternates", "../../link\n"),
        (".git", "objects/info/alternates", '"\\057outside"\n'),
        (".git", "hooks/pre-commit", "touch ran\n"),
        (".git", "remotes/origin", "URL: ext::a\n"),
        (".git", "branches/origin", "ext::a\n"),
        (".git", "unknown", ""),
    ],
)
def test_content_that_leads_git_astray_is_not_harmless(judge, folder, name, text):
    assert not judge(name, text, folder)


@pytest.mark.parametrize(
    "name", [".git", "commondir", "gitdir", "sequencer/opts", "rebase-merge/strategy", "objects/info/alternates"]
)
def test_an_empty_file_is_harmless(judge, name):
    assert judge(name, "", ".git/worktrees/a")


def test_an_empty_hook_is_harmless_unless_it_replaces_the_users(project, judge):
    assert judge("hooks/pre-commit", "")
    (project / ".git/hooks/pre-commit").write_text("check\n")
    assert not judge("hooks/pre-commit", "")
