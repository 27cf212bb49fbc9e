"""What git may ask of an SSH server, and the flag that a refused connection names."""

import pytest
from support import git, immure

from immure.gate import Denial
from immure.network.git.ssh_requests import Service
from immure.runtime.hints import with_port


@pytest.mark.parametrize("path", ["acme/app.git", "/srv/my app", "~git/app.git/", "v3/größe/app"])
def test_a_path_is_passed_on_as_it_is(path):
    assert Service.read(f"git-upload-pack '{path}'").command == f"git-upload-pack '{path}'"


@pytest.mark.parametrize(
    "words",
    ["", "--help", "--strict app", "app extra", "'a'\\''; id'", "'$(id)'", "'`id`'", "'a\nid'", "a/../b", "a//b", "'a"],
)
def test_nothing_but_one_plain_path_follows_a_service(words):
    with pytest.raises(ValueError, match=r"only git's|unusual character|quotation"):
        Service.read(f"git-upload-pack {words}")


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("git clone git@a.test:project", "--ssh a.test"),
        ("git clone ssh://git@a.test:2222/project", "--ssh a.test:2222"),
        ("git clone https://a.test/project", "--allow a.test"),
        ("claude", "--allow a.test"),
        ("claude", "--allow git.a.test, or for git over SSH, --ssh git.a.test"),
        ("curl https://git.a.test/", "--allow git.a.test"),
    ],
)
def test_the_hint_for_git_over_ssh_is_the_ssh_flag(line, fix):
    host = fix.split()[-1].partition(":")[0]
    assert with_port(Denial(host, "network.unlisted", "", f"--allow {host}"), line).fix == fix


@pytest.mark.parametrize(
    ("flags", "allow"), [((), "a.test"), pytest.param(("--allow", "a.test"), "a.test:2222", marks=pytest.mark.slow)]
)
def test_an_ssh_remote_is_named_whatever_started_git(project, flags, allow):
    git(project, "remote", "add", "origin", "ssh://git@a.test:2222/project")
    done = immure("run", *flags, "--", "sh", "-c", "git fetch")
    assert f"fix: --allow {allow}, or for git over SSH, --ssh a.test:2222\n" in done.stderr
