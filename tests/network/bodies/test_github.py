"""The `github` profile, with real git and gh against a mock, on a host that has only loopback."""

import contextlib
import os
from pathlib import Path

import pytest
import tomli_w
from support import git, immure, need, record
from support.island import on_an_island
from support.mock_github import TOKEN, Github, succeeds
from support.person import Person
from support.servers import Authority

from immure import Task


@contextlib.contextmanager
def project(folder, remote, hosts=("github.com", "api.github.com"), repositories=("acme/app", "acme/other")):
    """Make a project with one commit, which the mock has too. Yields the mock, and the policy that leads there."""
    need("gh")
    authority = Authority(folder)
    with Github(folder / "github", repositories, tls=authority.context(*hosts), port=443) as github:
        git(folder, "init", "-q", "project")
        os.chdir(folder / "project")
        git(".", "commit", "-q", "--allow-empty", "-m", "Begin")
        for name in repositories:
            git(".", "push", "-q", github.folder / f"{name}.git", "main")
        git(".", "remote", "add", "origin", remote)
        network = [github.grant(host, ca=authority.path) for host in hosts]
        yield github, {"profiles": ["github"], "workspace": {"path": "."}, "network": network}


def refusal(box, command):
    result = box.run(command, timeout=100)
    assert result.exit_code != 0 and result.denials, (result.stdout, result.stderr)
    return result.denials[-1].reason


BRANCH = "git fetch -q origin && git switch -qc fix && git commit -q --allow-empty -m Fix && git push -qu origin fix"


@on_an_island
def test_a_branch_becomes_a_pull_request_and_nothing_else_is_lent(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", TOKEN)
    person = Person(False)
    remote = "ssh://git@ssh.github.com:443/acme/app.git"
    with project(tmp_path, remote) as (github, policy), Task(policy, approver=person) as task:
        box = task.sandbox()
        assert "acme/app/pull/1" in succeeds(box, f"{BRANCH} && gh pr create --fill --label bug")
        assert "refs/heads/fix" in github.refs() and TOKEN not in succeeds(box, "env; git config -l")
        assert [name for name, _ in github.mutations] == ["createPullRequest", "updatePullRequest"]
        assert "no `allow` rule" in refusal(box, "git ls-remote https://github.com/acme/other.git")
        assert "no `allow` rule" in refusal(box, "gh api repos/acme/other")
        assert "github:read/acme/other" in refusal(box, "gh pr list -R acme/other")
        assert not person.asked
        assert "github:closePullRequest/acme/app" in refusal(box, "gh pr close 1")
        before = github.refs()
        succeeds(box, "git switch -q main && git commit -q --allow-empty -m Direct")
        assert "git:update/refs/heads/main" in refusal(box, "git push origin main")
        assert len(github.mutations) == 2 and github.refs() == before
        person.says = True
        succeeds(box, "gh pr close 1")
    assert github.mutations[-1][0] == "closePullRequest" and not any("other" in it.target for it in github.requests)
    assert ["git:create/refs/heads/fix"] in [entry.get("actions") for entry in record(task.id)]


@pytest.mark.slow
@on_an_island
def test_everyday_commands_work_from_a_fork_with_the_token_of_gh(tmp_path, home):
    (home / ".config/gh").mkdir(parents=True)
    (home / ".config/gh/hosts.yml").write_text(f"github.com:\n    user: me\n    oauth_token: {TOKEN}\n")
    person = Person(False)
    with project(tmp_path, "https://github.com/me/app", repositories=("me/app", "acme/app")) as (github, policy):
        git(".", "remote", "add", "upstream", "https://github.com/acme/app.git")
        with Task(policy, approver=person) as task:
            box = task.sandbox()
            succeeds(box, f"{BRANCH} && git fetch -q upstream && gh repo set-default acme/app")
            assert "acme/app/pull/1" in succeeds(box, "gh pr create --fill --draft")
            assert github.mutations[0][1]["headRefName"] == "me:fix"
            for command in ("list", "view 1", "view 1 --comments", "checks 1", "diff 1", "comment 1 -b Hello"):
                succeeds(box, f"gh pr {command}")
            assert TOKEN not in succeeds(box, "gh auth status; gh auth token; cat ~/.config/gh/*; true")
            assert "no `allow` rule" in refusal(box, "git push upstream fix")
            for command in ("user", "repos/me/app/hooks", "repos/me/app/keys -f key=k", "repos/me/app/transfer -f a=b"):
                assert "no `allow` rule" in refusal(box, f"gh api {command}")
            assert "other/viewer/email" in refusal(box, "gh api graphql -f query='{viewer{email}}'")
            assert "a query" in refusal(box, "gh api 'graphql?query=x' -f query='{viewer{login}}'")
            assert not person.asked
            assert "mergePullRequest" in refusal(box, "gh pr merge 1 --merge")
            for command in (
                *("-X DELETE repos/me/app", "-X PUT repos/me/app/actions/secrets/A", "repos/me/app/releases -f a=b"),
                *("-X PATCH repos/me/app/git/refs/heads/fix", "repos/me/app/actions/workflows/1/dispatches -f a=b"),
            ):
                assert "the policy asks" in refusal(box, f"gh api {command}")
    assert [name for name, _ in github.mutations] == ["createPullRequest", "addComment"]
    assert {each.method for each in github.requests if "/repos/" in each.target} == {"GET"}


@pytest.mark.slow
@on_an_island
def test_an_enterprise_server_from_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setenv("GH_HOST", "git.corp.test")
    monkeypatch.setenv("GH_ENTERPRISE_TOKEN", TOKEN)
    with project(tmp_path, "ssh://git@git.corp.test/acme/app.git", ["git.corp.test"]) as (github, policy):
        Path("../mock.toml").write_text(tomli_w.dumps({"network": policy["network"]}))
        script = f"{BRANCH} && gh pr create --fill && gh api repos/acme/app"
        done = immure("run", "--profile", "github", "-p", "../mock.toml", "--", "sh", "-c", script)
    assert done.returncode == 0 and "pull/1" in done.stdout, done.stderr
    assert {"/api/graphql", "/api/v3/repos/acme/app"} < {each.target for each in github.requests}
