"""`immure init` drafts a policy that loads."""

import re
import tomllib

import pytest
from support import git
from support.profiles import call

from immure import Policy
from immure.cli.project_draft import draft


def uncommented(text):
    return re.sub(r"(?m)^# (?=\[|\w+ = )", "", text)


def test_a_bare_project_gets_a_file_that_grants_nothing_at_its_top(project, monkeypatch, capfd):
    (project / "src").mkdir()
    monkeypatch.chdir(project / "src")
    done = call(capfd, "init")
    assert (done.status, done.out) == (0, (project / "immure.toml").read_text())
    assert Policy.load(project / "immure.toml").to_dict() == Policy().to_dict()
    assert call(capfd, "trust", "--list").out == ""


def test_it_follows_the_lock_files_the_remote_and_the_agents(project, monkeypatch):
    monkeypatch.setenv("GH_TOKEN", "dummy")
    for name in ("uv.lock", "web/package-lock.json", "go.mod", "GEMINI.md"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    git(project, "remote", "add", "origin", "git@github.com:acme/app.git")
    text = draft(str(project))
    assert tomllib.loads(text)["profiles"] == ["packages", "github"]
    for expected in ("Python (uv.lock), JavaScript (package-lock.json)", "for Go", "`immure agent gemini`"):
        assert expected in text
    assert "claude" not in text


def test_a_profile_that_would_not_load_is_left_as_a_comment(project, monkeypatch):
    git(project, "remote", "add", "origin", "https://github.com/acme/app")
    monkeypatch.setenv("PATH", "")
    text = draft(str(project))
    assert (tomllib.loads(text)["profiles"], "set GH_TOKEN" in text) == ([], True)
    monkeypatch.setenv("GH_TOKEN", "dummy")
    assert "GH_TOKEN" in Policy.from_dict(tomllib.loads(draft(str(project)))).secrets


@pytest.mark.parametrize(
    ("url", "ssh", "web"),
    [
        ("git@git.test:acme/app.git", ["git.test"], []),
        ("ssh://git@git.test:2222/acme/app", ["git.test:2222"], []),
        ("https://user:hunter2@git.test:8443/acme/app", [], [("git.test", 8443)]),
        ("https://user:hunter2/x@git.test/acme/app", [], []),
        ('https://x"\n[files]\nwrite=["~"]#/app', [], []),
        ("https://github.com.git.test/acme/app", [], [("github.com.git.test", 443)]),
        ("../local", [], []),
    ],
)
def test_a_remote_is_only_suggested_and_each_suggestion_loads(project, url, ssh, web):
    git(project, "remote", "add", "upstream", url)
    text = draft(str(project))
    assert (tomllib.loads(text), "hunter2" in text) == ({"version": 1, "profiles": []}, False)
    policy = Policy.from_dict(tomllib.loads(uncommented(text)))
    assert [each.destination for each in policy.ssh] == ssh
    assert [(each.host, *each.ports) for each in policy.network[:-1]] == web


def test_it_never_overwrites_nor_writes_through_a_link(project, tmp_path, capfd):
    (file := project / "immure.toml").write_text("# Mine.")
    assert (call(capfd, "init").status, file.read_text()) == (1, "# Mine.")
    file.unlink()
    file.symlink_to(tmp_path / "elsewhere")
    assert "already exists" in call(capfd, "init").err
    assert not (tmp_path / "elsewhere").exists()


def test_home_is_not_a_project(home, monkeypatch, capfd):
    monkeypatch.chdir(home)
    assert (call(capfd, "init").status, (home / "immure.toml").exists()) == (1, False)
