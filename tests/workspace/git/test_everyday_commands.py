"""Whatever everyday git commands write is harmless, and reaches the host as git wrote it."""

import subprocess

import pytest
from support import git

from immure.workspace.git import control_files, settings

CONTROL_FILES = (
    *("commondir", "gitdir", "objects/info/alternates", "hooks/*", "sequencer/todo", "sequencer/opts"),
    *("rebase-merge/git-rebase-todo", "rebase-merge/strategy", "rebase-merge/strategy_opts", "rebase-apply/apply-opt"),
)
ADD_SUBMODULE = "git submodule add ../upstream lib && git commit -m lib"
#: Two branches whose commits conflict, so that a command stops halfway and leaves its files.
DIVERGE = (
    "git switch -c topic && echo a > README && git commit -am a && echo b > README && git commit -a --fixup @ && "
    "git switch main && echo c > README && git commit -am c"
)
SCENARIOS = {
    "init": ["git init new", "git init --bare bare.git", "git init --object-format=sha256 modern", "git init"],
    "clone": [
        "git clone . local",
        "git clone --shared . shared",
        "git clone --depth 1 file://$PWD/../upstream shallow",
        "git tag v1 && git clone --depth 1 --branch v1 --no-tags file://$PWD tagged",
        "git clone --filter=blob:none --sparse file://$PWD/../upstream partial",
        "git clone --mirror ../upstream mirror.git",
    ],
    "worktree": [
        "git worktree add trees/one",
        "git worktree add ../beside",
        "git worktree lock trees/one && git worktree unlock trees/one && git worktree move trees/one trees/two",
        "mv trees/two trees/three && git worktree repair trees/three",
        "git -C trees/three sparse-checkout set docs",
        "git worktree remove trees/three",
    ],
    "submodule": [
        ADD_SUBMODULE,
        "git clone --recurse-submodules $PWD copy",
        "git submodule deinit lib",
        "git submodule init",
        "git submodule update",
        "git submodule set-url lib https://example.com/lib.git && git submodule sync",
        "git add .gitmodules && mkdir vendor && git mv lib vendor/lib",
        "git -C vendor/lib sparse-checkout set docs",
        "git clone ../upstream other && git submodule add ../upstream other",
        "git submodule absorbgitdirs",
    ],
    "nested-submodule": [
        "git clone ../upstream ../middle",
        "cd ../middle && git submodule add ../upstream inner && git commit -m inner",
        "git submodule add ../middle lib && git commit -m lib",
        "git submodule update --init --recursive",
        "git worktree add tree && git -C tree submodule update --init --recursive",
    ],
    "remote": [
        "git remote add fork git@example.com:me/fork.git",
        "git remote set-url fork https://example.com/me/fork.git",
        "git remote set-url --add --push fork ssh://git@example.com:2222/fork",
        "git remote set-branches --add fork 'release/*'",
        "git remote set-branches fork main next",
        "git remote rename origin source",
        "git config remote.source.gh-resolved base",
        "git remote remove fork",
        "git remote remove source",
    ],
    "branch": [
        "git switch -c feature/é#1 && git push -u origin HEAD",
        "git branch second && git branch --set-upstream-to main second",
        "git config branch.feature/é#1.vscode-merge-base origin/main",
        'GIT_EDITOR=\'printf "One; \\"two\\"\\n\\tthree\\n" >\' git branch --edit-description',
        "git branch -m renamed",
        "git branch --unset-upstream",
        "git branch -d second",
    ],
    "preferences": [
        "printf '\\n# Mine.\\n[pull] # Why.\\n\\tff = only ; Note.\\n\\n[gc]\\n\\tauto = 1\\n' >> .git/config",
        "git config user.email me@example.com && git config user.name 'A Person'",
        "git config pull.rebase true",
        "git config pull.ff false",
        "git config --unset pull.ff && git config --unset pull.rebase",
        "git config --unset gc.auto",
        "git config core.autocrlf input && git config core.commentchar ';'",
        "git sparse-checkout set --sparse-index docs",
        "git sparse-checkout disable",
        "git gc && git maintenance run && git maintenance register",
        "git config filter.lfs.clean 'git-lfs clean -- %f' && git config filter.lfs.required true",
        "git config lfs.repositoryformatversion 0 && git config lfs.https://example.com/a.git/info/lfs.access basic",
    ],
    "rebase": [
        DIVERGE,
        "! git rebase -i --autosquash -s ort -X patience -X find-renames=50% main topic",
        "git rebase --abort && ! git rebase --rebase-merges main",
        "git rebase --abort && ! git rebase --apply --whitespace=fix -C1 main",
    ],
    "cherry-pick": [DIVERGE, "! git cherry-pick -x -s --allow-empty --strategy ort -X patience main..topic"],
}


def obeyed_files(top):
    """Return the name and the content of each file that git obeys, by its path."""
    found = {path: ".git" for path in top.rglob(".git") if path.is_file()}
    for head in top.rglob("HEAD"):
        for pattern in ("config", "config.worktree", *CONTROL_FILES):
            found |= {path: str(path.relative_to(head.parent)) for path in head.parent.glob(pattern)}
    return {path: (name, path.read_bytes()) for path, name in found.items()}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_nothing_is_held_and_the_host_gets_what_git_wrote(project, tmp_path, scenario):
    git(project, "config", "--global", "protocol.file.allow", "always")
    git(project, "config", "--global", "core.editor", "true")
    git(tmp_path, "clone", "--bare", project, "upstream")
    git(project, "remote", "add", "origin", tmp_path / "upstream")
    git(project, "fetch")
    git(project, "branch", "--set-upstream-to", "origin/main")
    around = control_files.Surroundings(
        lambda path: path.startswith(f"{tmp_path}/"), lambda path: False, [f"{project}/.git"]
    )
    for command in SCENARIOS[scenario]:
        before = obeyed_files(tmp_path)
        subprocess.run(command, shell=True, check=True, stdin=subprocess.DEVNULL)
        for path, (name, content) in obeyed_files(tmp_path).items() - before.items():
            if not name.startswith("config"):
                assert control_files.is_harmless(str(path), name, content, around), (command, path, content)
                continue
            real = before[path][1].decode() if path in before else ""
            harmless, held = settings.split(settings.difference(real, content.decode(), real), real, str(path), around)
            assert held == {}, command
            if command.startswith("git"):
                assert settings.merged(real, harmless) == content.decode(), command


def test_a_mirror_gets_its_settings_before_its_first_ref(project, tmp_path):
    """A clone's settings are judged one at a time, so they must come while the repository still counts as new."""
    hook = tmp_path / "template/hooks/reference-transaction"
    hook.parent.mkdir(parents=True)
    hook.write_text(f"#!/bin/sh\ntest -e {tmp_path}/early.git || cp -r {tmp_path}/mirror.git {tmp_path}/early.git\n")
    hook.chmod(0o755)
    git(tmp_path, "clone", "--mirror", "--template=template", project, "mirror.git")
    config = tmp_path / "early.git/config"
    real = config.read_text()
    assert "mirror = true" in real
    around = control_files.Surroundings(lambda path: True, lambda path: False, [])
    changes = {("remote", "other", "mirror"): ["true"], ("remote", "other", "fetch"): ["+refs/*:refs/*"]}
    assert settings.split(changes, real, str(config), around) == (changes, {})
