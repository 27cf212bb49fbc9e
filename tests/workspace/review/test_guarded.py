"""What this machine runs or trusts needs a yes of its own."""

import os

import pytest
from support import immure, record
from support.person import Person
from support.reviewing import REVIEW, do, held, names, outside, snapshot

from immure import Sandbox

BARE = "git init -q --bare up.git"
NESTED = "git init -q sub"

#: What is there already, what is done inside, and the path that must wait.
PLANTS = {
    "a hook": (":", "echo x > .git/hooks/pre-commit", ".git/hooks/pre-commit"),
    "a deleted hook": ("echo x > .git/hooks/pre-push", "rm .git/hooks/pre-push", ".git/hooks/pre-push"),
    "a command in the configuration": (":", "git config core.fsmonitor x", ".git/config"),
    "an include": (":", "git config include.path ../x", ".git/config"),
    "a remote's helper": (":", "git remote add up ext::x", ".git/config"),
    "a configuration that is not one": (":", "echo '[' >> .git/config", ".git/config"),
    "an included file": ("git config include.path ../more", "echo '#' > more", "more"),
    "a commondir": (":", "echo ../x > .git/commondir", ".git/commondir"),
    "a rebase's commands": (":", "cd .git; mkdir rebase-merge; : > rebase-merge/git-rebase-todo", "git-rebase-todo"),
    "a git folder opened to all": (":", "chmod 777 .git", ".git"),
    ".envrc": (":", "echo x > .envrc", ".envrc"),
    "another case": (":", "echo x > .ENVRC", ".ENVRC"),
    "an editor's tasks": (":", "mkdir .vscode; echo x > .vscode/tasks.json", ".vscode/tasks.json"),
    "hooksPath": ("git config core.hooksPath ci", "mkdir ci; echo x > ci/pre-commit", "ci/pre-commit"),
    "the user's hooksPath in a new repository": (
        "git config --global core.hooksPath ci",
        f"{NESTED}; mkdir sub/ci; echo x > sub/ci/pre-commit",
        "sub/ci/pre-commit",
    ),
    "a new nested repository": (":", f"{NESTED}; git -C sub config core.fsmonitor x", "sub/.git/config"),
    "an old nested repository": (NESTED, "echo x > sub/.git/hooks/pre-commit", "sub/.git/hooks/pre-commit"),
    "its hooksPath": (f"{NESTED}; git -C sub config core.hooksPath ci", "mkdir sub/ci; : > sub/ci/x", "sub/ci/x"),
    "a .git file": (":", "mkdir sub; echo 'gitdir: ../x' > sub/.git", "sub/.git"),
    "a new bare repository": (":", f"{BARE}; echo x > up.git/hooks/update", "up.git/hooks/update"),
    "an old bare repository": (BARE, "echo x > up.git/hooks/update", "up.git/hooks/update"),
    "a bare one's first half": (":", "mkdir x; : > x/HEAD; git config -f x/config core.pager x", "x/config"),
    "its second half": ("mkdir x; git config -f x/config core.pager x", "mkdir x/objects x/refs; : > x/HEAD", "x/HEAD"),
    "a link for the hooks": (":", "rm -r .git/hooks; ln -s ../ci .git/hooks", ".git/hooks"),
    "a link for .git": (":", "mkdir sub; ln -s ../x sub/.git", "sub/.git"),
    "a link for a guarded folder": (":", "ln -s x .vscode", ".vscode"),
    "a link above a guarded file": (":", "ln -s x .hg", ".hg"),
    "a linked hook's script": (": > check; ln -s ../../check .git/hooks/pre-commit", "echo x > check", "check"),
    "a dangling link's target": ("ln -s later .envrc", "echo x > later", "later"),
    "a link on the way to a hook": (
        "mkdir one; : > one/x; ln -s one now; ln -s ../../now/x .git/hooks/pre-commit",
        "ln -sfn two now",
        "now",
    ),
}


@pytest.mark.parametrize(("there", "plant", "path"), PLANTS.values(), ids=PLANTS)
def test_it_stays_held_without_its_own_yes(project, there, plant, path):
    outside(there)
    box = held(f"echo new > README; {plant}")
    path = next(name for name in names(box.changes()) if name == path or name.endswith(f"merge/{path}"))
    before = snapshot(project).get(path)
    assert path in names(box.apply().held)
    assert ((project / "README").read_text(), snapshot(project).get(path)) == ("new\n", before)
    assert box.apply(guarded=True).held == ()
    assert snapshot(project).get(path) != before


@pytest.mark.parametrize(
    "script",
    [
        "git remote add up https://a.test/x; git config branch.x.remote up; git config branch.x.merge refs/heads/x",
        "git checkout -qb config; git branch hooks/x; git commit -qm Empty --allow-empty; git tag v1; git gc -q",
        NESTED,
        "mkdir -p app/hooks; : > app/config; : > app/hooks/use.js; : > app/head",
    ],
)
def test_everyday_work_needs_no_second_yes(project, script):
    outcome = held(script).apply()
    assert (bool(outcome.applied), outcome.held) == (True, ())


@pytest.mark.parametrize("says", [True, False])
def test_the_question_shows_the_guarded_changes_alone(folder, says):
    person = Person(says)
    held("echo plain > a; echo planted > .envrc", approver=person).apply()
    (question,) = person.asked
    assert (question.rule, question.arguments["changes"]) == ("workspace.guarded", ["added .envrc"])
    assert "+planted" in question.arguments["diff"]
    assert ((folder / "a").read_text(), (folder / ".envrc").exists()) == ("plain\n", says)


def test_naming_a_guarded_path_is_not_a_yes_and_the_flag_is_recorded(folder):
    held("echo x > .envrc")
    assert "--guarded" in immure("apply", "last", ".envrc").stderr
    assert not (folder / ".envrc").exists()
    immure("apply", "last", "--guarded")
    assert (folder / ".envrc").exists()
    (line,) = (each for each in record() if each["operation"] == "workspace.apply")
    assert (line["decision"], line["rule"], "`--guarded`" in line["reason"]) == ("allow", "workspace.guarded", True)


def test_a_guarded_file_gets_no_unguarded_name(folder):
    held("echo x > .exrc; ln .exrc notes; ln .exrc more").apply(guarded=True)
    assert (os.path.samefile("notes", "more"), os.path.samefile("notes", ".exrc")) == (True, False)


def test_a_folder_stays_while_a_guarded_file_in_it_does(project):
    outside(NESTED)
    box = held("rm -rf sub; echo x > sub")
    assert {"sub", "sub/.git/config"} <= {*names(box.apply().held)}
    box.apply(guarded=True)
    assert (project / "sub").read_text() == "x\n"


def test_hidden_read_only_and_policy_files_stay_as_they_are(folder):
    (folder / "policy.toml").write_text('[workspace]\nmode = "review"\n[files]\nhide = ["a", "later"]\nread = ["docs"]')
    attempts = ["cat a", "echo x > a", "rm a", "echo x > docs/e", "echo '#' >> policy.toml", "mv policy.toml x"]
    with Sandbox(folder / "policy.toml") as box:
        assert [each for each in attempts if box.run(each).exit_code == 0] == []
        assert box.run("rm -rf ./*; echo x > later").denials[-1].rule == "files.hidden"
    assert box.apply().held == ()
    assert outside("cat a docs/e; ls") == "a\ndocs/e\na\ndocs\npolicy.toml\n"
    with Sandbox(REVIEW) as box:
        assert [each for each in attempts if box.run(each).exit_code] == []


def test_a_configuration_with_credentials_is_neither_shown_nor_lost(project):
    outside("git remote add origin https://me:dummy-token@a.test/x")
    with Sandbox(REVIEW) as box:
        assert "dummy-token" not in do(box, "cat .git/config; git remote add up https://a.test/y; echo x > x")
    assert names(box.apply().applied) == [".git/config", "x"]
    assert outside("git remote") == "origin\nup\n"
    assert "dummy-token" in (project / ".git/config").read_text()


def test_a_linked_worktrees_git_folder_is_held_too(project, tmp_path, monkeypatch):
    outside("git worktree add -q ../linked")
    monkeypatch.chdir(tmp_path / "linked")
    original = snapshot(tmp_path, exact=True)
    box = held(f"echo new > README; git commit -qam New; echo x > {project}/.git/hooks/pre-commit")
    assert snapshot(tmp_path, exact=True) == original
    assert names(box.apply().held) == [f"{project}/.git/hooks/pre-commit"]
    assert outside("git status --short; git log -1 --format=%s linked") == "New\n"
    box.undo()
    assert snapshot(tmp_path, exact=True) == original
