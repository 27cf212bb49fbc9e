"""Which repository the `github` profile lends a token for. Nothing here makes a connection."""

import re
from pathlib import Path

import pytest
from support import git
from support.mock_github import succeeds
from support.profiles import call

from immure import Policy, PolicyError, Task

APP, OTHER = "https://github.com/acme/app.git", "https://github.com/acme/other.git"


@pytest.fixture(autouse=True)
def project(home, tmp_path, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "dummy")
    git(tmp_path, "init", "-q")
    git(tmp_path, "remote", "add", "origin", APP)
    monkeypatch.chdir(tmp_path)


def load():
    return Policy.from_dict({"profiles": ["github"]})


def lent():
    """The repositories that may be pushed to, and those that may be read."""
    rules = " ".join(rule for grant in load().network for rule in grant.allow)
    return [set(re.findall(rf"/(\S+)\.git/git-{verb}-pack", rules)) for verb in ("receive", "upload")]


def workload(script):
    with Task({"workspace": {"path": "."}}) as task:
        succeeds(task.sandbox(), script)


@pytest.mark.parametrize(
    "url",
    [
        *(
            "git@github.com:acme/app.git",
            "ssh://git@ssh.github.com:443/acme/app",
            "https://me:dummy@GitHub.com/acme/app/",
        ),
        "work:acme/app",
    ],
)
def test_each_spelling_of_a_remote_is_understood_from_a_subfolder(url, monkeypatch):
    git(".", "config", "url.git@github.com:.insteadOf", "work:")
    git(".", "remote", "set-url", "origin", url)
    git(".", "remote", "add", "upstream", OTHER)
    git(".", "remote", "add", "friend", "https://github.com/friend/app")
    Path("sub").mkdir()
    monkeypatch.chdir("sub")
    assert lent() == [{"acme/app"}, {"acme/app", "acme/other"}]


@pytest.mark.parametrize("command", ["radius --profile github", "init", "trust"])
def test_showing_a_policy_pins_no_remote(command, capfd):
    if command == "trust":
        Path("immure.toml").write_text('profiles = ["github"]')
    assert "github" in "".join(call(capfd, *command.split())[1:])
    git(".", "remote", "set-url", "origin", OTHER)
    assert lent()[0] == {"acme/other"}
    git(".", "remote", "set-url", "origin", APP)
    with pytest.raises(PolicyError, match="last time"):
        load()


def test_a_linked_worktree_has_its_repositorys_remote(monkeypatch):
    git(".", "commit", "-q", "--allow-empty", "-m", "1")
    git(".", "worktree", "add", "-q", "linked")
    monkeypatch.chdir("linked")
    assert lent()[0] == {"acme/app"}


@pytest.mark.parametrize(
    "url", ["https://github.com.evil.test/a/b", "https://a.ghe.com/a/b", "git@github.com:a/*", "."]
)
def test_no_other_host_gets_a_token(url, monkeypatch):
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", "dummy")
    git(".", "remote", "set-url", "origin", url)
    with pytest.raises(PolicyError, match="no remote `origin` on GitHub"):
        load()
    monkeypatch.setenv("GH_REPO", "acme/app")
    assert lent() == [{"acme/app"}] * 2


def test_without_a_token_or_a_login_the_refusal_says_how_to_log_in(monkeypatch):
    monkeypatch.delenv("GH_TOKEN")
    with pytest.raises(PolicyError, match="no token for github") as refusal:
        load()
    assert "gh auth login" in refusal.value.fix


def test_an_enterprise_host_that_gh_knows_never_gets_the_token_for_github(home, monkeypatch):
    (home / ".config/gh").mkdir(parents=True)
    (home / ".config/gh/hosts.yml").write_text("git.corp.test:\n    user: me\n")
    git(".", "remote", "set-url", "origin", "git@git.corp.test:acme/app.git")
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(PolicyError, match=r"no token for git\.corp\.test"):
        load()
    monkeypatch.setenv("GITHUB_ENTERPRISE_TOKEN", "dummy")
    assert [str(each.source) for each in load().secrets.values()] == ["env:GITHUB_ENTERPRISE_TOKEN"]


@pytest.mark.parametrize(
    "script",
    [
        f"git remote set-url origin {OTHER}",
        "git remote remove origin && git remote rename upstream origin",
        *(
            pytest.param(script, marks=pytest.mark.slow)
            for script in (
                f"git init -q new && git -C new remote add origin {OTHER} && mv .git old && mv new/.git .git",
                "mv .git old && mv vendor/.git .git",
            )
        ),
    ],
    ids=["set", "rename", "replace", "move"],
)
def test_a_workload_cannot_choose_the_repository_even_before_the_first_use(script, monkeypatch):
    git(".", "remote", "add", "upstream", OTHER)
    git(".", "init", "-q", "vendor")
    git("vendor", "remote", "add", "origin", OTHER)
    workload(script)
    assert git(".", "remote", "get-url", "origin").strip() == OTHER
    with pytest.raises(PolicyError, match="a task has given a remote that URL") as refusal:
        load()
    monkeypatch.setenv(*refusal.value.fix.split()[-1].split("="))
    assert lent()[0] == {"acme/other"}
    monkeypatch.delenv("GH_REPO")
    assert lent()[0] == {"acme/other"}


@pytest.mark.parametrize("pointer", [".git", ".git/commondir"])
def test_a_pointer_to_another_repository_in_the_project_is_not_followed(pointer):
    git(".", "init", "-q", "vendor")
    git("vendor", "remote", "add", "origin", OTHER)
    if pointer == ".git":
        Path(".git").rename("old")
    Path(pointer).write_text("gitdir: vendor/.git" if pointer == ".git" else "../vendor/.git")
    assert git(".", "remote", "get-url", "origin").strip() == OTHER
    with pytest.raises(PolicyError, match="no remote `origin`"):
        load()


def test_a_workload_adds_no_upstream_and_unguards_no_default_branch():
    git(".", "symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/live")
    assert lent() == [{"acme/app"}] * 2
    workload(f"git remote add upstream {OTHER} && git symbolic-ref refs/remotes/origin/HEAD refs/remotes/origin/x")
    assert lent() == [{"acme/app"}] * 2
    assert any(rule.endswith("git:*/refs/heads/live") for grant in load().network for rule in grant.ask)
    git(".", "remote", "set-url", "origin", "https://github.com/acme/third")
    with pytest.raises(PolicyError, match=r"it was github\.com/acme/app last time"):
        load()
