"""What git may ask of an SSH server, and the flag that a refused connection names."""

import io

import pytest
from support import git, immure

from immure.gate import Denial
from immure.network.git.ssh_requests import MAX_UPDATES, Service, read_updates
from immure.runtime.hints import with_port

OLD, NEW, NONE = "a" * 40, "b" * 40, "0" * 40


def packets(*lines):
    return b"".join(b"%04x%b" % (len(line) + 4, line.encode()) for line in lines) + b"0000"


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


def test_a_pushs_updates_are_read_and_its_pack_is_not():
    sent = packets(f"shallow {OLD}\n", f"{OLD} {NEW} refs/heads/a\0 report-status", f"{OLD} {NONE} refs/tags/b")
    updates, data = read_updates(io.BytesIO(sent + b"PACK").read)
    assert ([*map(str, updates)], data) == ([f"refs/heads/a {OLD}..{NEW}", "delete refs/tags/b"], sent)


@pytest.mark.parametrize(
    "sent",
    [
        pytest.param(b"0001", id="a delimiter"),
        pytest.param(b"+05a", id="no length"),
        pytest.param(packets("push-cert\0 report-status"), id="a certificate"),
        pytest.param(packets(f"{OLD} {NEW} main"), id="a short ref"),
        pytest.param(packets(f"{OLD} {NEW} refs/heads/a\n{OLD} {NEW} refs/heads/main"), id="two in one"),
        pytest.param(packets(*[f"{OLD} {NEW} refs/heads/a"] * (MAX_UPDATES + 1)), id="too many"),
    ],
)
def test_a_push_whose_updates_cannot_be_told_is_refused(sent):
    with pytest.raises(ValueError, match="push"):
        read_updates(io.BytesIO(sent).read)


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("git clone git@a.test:project", "--ssh a.test"),
        ("git clone ssh://git@a.test:2222/project", "--ssh a.test:2222"),
        ("git clone https://a.test/project", "--allow a.test"),
    ],
)
def test_the_hint_for_git_over_ssh_is_the_ssh_flag(line, fix):
    assert with_port(Denial("a.test", "network.unlisted", "", "--allow a.test"), line).fix == fix


@pytest.mark.parametrize(
    ("flags", "allow"), [((), "a.test"), pytest.param(("--allow", "a.test"), "a.test:2222", marks=pytest.mark.slow)]
)
def test_an_ssh_remote_is_named_whatever_started_git(project, flags, allow):
    git(project, "remote", "add", "origin", "ssh://git@a.test:2222/project")
    done = immure("run", *flags, "--", "sh", "-c", "git fetch")
    assert f"fix: --allow {allow}, or for git over SSH, --ssh a.test:2222\n" in done.stderr
