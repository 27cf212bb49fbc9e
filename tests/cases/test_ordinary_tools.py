"""No ordinary tool stops halfway at a guard, and what it leaves is what it would leave unconfined."""

# ruff: noqa: E501  Each line of shell is one job.

import json
import os
import shutil
import subprocess
import tarfile

import pytest
from support import git, need, slow_elsewhere
from support.machines import behind
from support.reviewing import do, names, outside

from immure import Sandbox

HISTORY = """
mkdir .vscode .claude .husky; echo 1 > .pre-commit-config.yaml; echo 1 > .vscode/tasks.json; echo {} > .claude/settings.json
echo true > .husky/pre-commit; chmod +x .husky/pre-commit; git add -A; git commit -qm Guarded
git switch -qc other; echo 2 > .pre-commit-config.yaml; echo 2 > .envrc; git add -A; git commit -qm Two
echo 3 > .pre-commit-config.yaml; git rm -qr .vscode; ln -s ../README .claude/NOTES.md; git add -A; git commit -qm Three
git switch -q main; echo more >> README; git commit -qam More
git init -q library; cd library; echo 1 > .envrc; git add -A; git commit -qm Library; cd ..; echo library > .git/info/exclude
"""
SUBMODULE = "git -c protocol.file.allow=always submodule"
EVERYDAY = {
    "switch": "git switch -q other; git status --short; git switch -q main; git switch -q other",
    "merge": "git merge -q --no-edit other",
    "rebase": "git rebase -q main other; GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -qi main",
    "rebase with commands": "git rebase -q --exec 'echo ran >> .git/ran' main other 2> /dev/null; cat .git/ran",
    "cherry-pick": "git cherry-pick main..other > /dev/null; git reset -q --hard HEAD~2",
    "stash": "git stash -q; git switch -q other; git switch -q -; git stash pop -q",
    "worktrees": (
        "git worktree add -qb task .claude/worktrees/task; echo x > .claude/worktrees/task/new; git worktree add -q two other;"
        "git worktree lock two; git worktree unlock two; git worktree move two three; git worktree repair;"
        "git -C three status --short; git worktree remove three; git worktree prune"
    ),
    "submodules": (
        f"{SUBMODULE} add -q $PWD/library libs/part; git commit -qm Add; git mv libs/part libs/moved; git commit -qm Move;"
        f"{SUBMODULE} deinit -q libs/moved; {SUBMODULE} update -q --init; {SUBMODULE} sync -q; git -C libs/moved status -s"
    ),
    "settings": (
        "git remote add up https://git.test/a.git; git remote set-url up https://git.test/b.git; git remote rename up down;"
        "git config user.email work@example.test; git branch -q --track new main; git branch -m new newer; git gc -q;"
        "git sparse-checkout set .claude; git sparse-checkout disable"
    ),
    "init and clone": "git init -q one; git init -q --bare two.git; git clone -q . three; git -C three status --short",
    "a rewrite that changes nothing": "cp .pre-commit-config.yaml same; mv same .pre-commit-config.yaml; touch .husky/*",
}


def state(folder):
    """Its files and git's settings, without what differs between two copies."""
    files = {}
    for path in sorted(folder.rglob("*")):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            files[name] = os.readlink(path)
        elif (
            path.is_file()
            and (".git/" not in name or path.name in ("config", "HEAD", "gitdir"))
            and "logs/" not in name
        ):
            files[name] = path.read_text().replace(str(folder), ""), path.stat().st_mode
    return files, git(folder, "status", "--short"), sorted(git(folder, "log", "--format=%s", "--branches").split())


@pytest.mark.parametrize("job", EVERYDAY)
@slow_elsewhere
def test_git_does_what_it_does_unconfined_and_nothing_is_held(project, tmp_path, wall, job):
    outside(HISTORY + ("echo mine >> .pre-commit-config.yaml" if job == "stash" else ""))
    twin = shutil.copytree(project, tmp_path / "twin", symlinks=True)
    git(twin, "status")
    with Sandbox({**behind(wall), "workspace": {"path": project}}) as box:
        result = box.run(["sh", "-ec", EVERYDAY[job]], timeout=600)
    assert (result.exit_code, result.denials) == (0, ()), result.stderr
    assert result.text == outside(EVERYDAY[job], twin)
    assert names(each for each in box.changes() if not each.live) == []
    assert state(project) == state(twin)


def test_a_commit_that_the_run_made_vouches_for_nothing(project):
    plant = "echo planted > .envrc; git add .envrc; git commit -qm Planted; rm .envrc; git checkout -q .envrc"
    with Sandbox({"workspace": {"path": project}}) as box:
        assert do(box, f"{plant}; git status --short; cat .envrc") == "planted\n"
    assert not os.path.lexists(project / ".envrc")


@slow_elsewhere
def test_huskys_set_up_works_inside_and_waits_for_a_yes_outside(project, wall):
    """These are the writes of its `init`."""
    install = """git config core.hooksPath .husky/_; mkdir -p .husky/_; rm -f .husky/_/husky.sh; echo '*' > .husky/_/.gitignore
        printf '#!/bin/sh\\nsh .husky/pre-commit\\n' > .husky/_/pre-commit; chmod 755 .husky/_/pre-commit
        echo 'echo checked' > .husky/pre-commit; git config core.hooksPath"""
    with Sandbox({**behind(wall), "workspace": {"path": project}}) as box:
        assert do(box, install) == ".husky/_\n"
        if wall != "process":
            assert do(box, "git add -A; git commit -qm Hooks 2>&1") == "checked\n"
    commit = ["git", "commit", "-q", "--allow-empty", "-m", "Outside"]
    assert subprocess.run(commit, capture_output=True, check=True).stderr == b""
    box.apply(guarded=True)
    assert subprocess.run(commit, capture_output=True, check=True).stderr == b"checked\n"
    with Sandbox({**behind(wall), "workspace": {"path": project}}) as again:
        do(again, install)
    assert not [each for each in again.changes() if not each.live]


def test_npm_installs_and_replaces_a_package_that_carries_editor_settings(project, tmp_path):
    need("npm")
    for version in ("1.0.0", "2.0.0"):
        (source := tmp_path / version / "package/.vscode").mkdir(parents=True)
        (source / "settings.json").write_text("{}")
        (source.parent / "index.js").write_text(f"console.log('{version}')")
        (source.parent / "package.json").write_text(json.dumps({"name": "sample", "version": version}))
        with tarfile.open(project / f"{version}.tgz", "w:gz") as archive:
            archive.add(source.parent, "package")
    install = (
        "npm install --offline --no-audit --no-fund --silent ./{}.tgz; node -r sample -e ''; ls -A node_modules/sample"
    )
    with Sandbox({"workspace": {"path": project}}) as box:
        do(box, "echo {} > package.json")
        for version in ("1.0.0", "2.0.0"):
            assert do(box, install.format(version)).split() == [version, ".vscode", "index.js", "package.json"]
    assert names(each for each in box.changes() if each.guarded) == ["node_modules/sample/.vscode/settings.json"]
