"""`sign`: git's commits and tags are signed with keys that stay in real agents, and nothing else is."""

import contextlib
import hashlib
import os
import signal
import subprocess

import pytest
from support import git, immure, need, record, slow_elsewhere
from support.git_keys import gpg_key, new_key, run, ssh_agent
from support.machines import behind
from support.person import Person

from immure import Policy, PolicyError, Sandbox, Task
from immure.network.git import host as on_host
from immure.network.git import objects
from immure.policy.keys import NodeUse, node_uses
from immure.runtime.delegation import Tenant
from immure.runtime.features.registry import start_sandbox, start_task

slow = pytest.mark.slow
SIGNING = {"workspace": {}, "sign": True}
COMMIT = "git commit -q --allow-empty -m Second"
ME = b"Test User <user@example.com> 1700000000 +0000"
ID = b"a" * 40
A_COMMIT = b"tree %b\nparent %b\nauthor Another <a@example.com> 1 +0000\ncommitter %b\n\nSubject\n" % (ID, ID, ME)
A_TAG = b"object %b\ntype commit\ntag v1\ntagger %b\n\nSubject\n" % (ID, ME)


def configure(project, **settings):
    for name, value in settings.items():
        git(project, "config", "--global", name.replace("_", "."), value)


@pytest.fixture
def ssh_key(home, project, monkeypatch):
    public = new_key(home / "key")
    (home / "signers").write_text(f"user@example.com {public}\n")
    configure(project, gpg_format="ssh", user_signingKey="~/key.pub", gpg_ssh_allowedSignersFile="~/signers")
    with ssh_agent(monkeypatch, home / "key") as agent:
        yield agent


@pytest.fixture
def openpgp_key(project, monkeypatch):
    with gpg_key(monkeypatch) as fingerprint:
        yield fingerprint


@pytest.fixture(params=["ssh", "openpgp"])
def key(request):
    request.getfixturevalue(f"{request.param}_key")
    return request.param


def rules(result):
    return [denial.rule for denial in result.denials]


def signature_of_head(project):
    """The host's verdict: G for good, and N for none."""
    return git(project, "log", "-1", "--format=%G?").strip()


def signatures():
    return [each for each in record() if each["operation"] == "git.sign" and each["decision"] == "allow"]


@slow_elsewhere
def test_commits_and_tags_are_signed_and_verify_on_both_sides(key, project, wall):
    with Sandbox(SIGNING | behind(wall)) as box:
        done = box.run(
            f"{COMMIT} && git tag -s v1 -m One && git tag light && git verify-commit HEAD && git verify-tag v1 && "
            "git log -1 --show-signature --format=%G?"
        )
    assert (done.exit_code, done.denials) == (0, ()), done.stderr
    assert b"Good " in done.stdout
    assert done.stdout.endswith(b"\nG\n")
    assert signature_of_head(project) == "G"
    git(project, "verify-tag", "v1")
    assert [each["resource"] for each in signatures()] == ['the commit "Second"', 'the tag "One"']
    unsigned = git(project, "cat-file", "tag", "v1").partition("-----BEGIN")[0]
    assert signatures()[1]["sha256"] == hashlib.sha256(unsigned.encode()).hexdigest()


@slow
def test_rebase_amend_and_the_merge_of_a_signed_tag_are_signed(key, project):
    script = f"""set -e
        git switch -qc topic; touch a; git add a; git commit -qm Theirs --author 'Another <a@example.com>'
        git switch -q main; {COMMIT}; git switch -q topic; git rebase -q main; git tag -s v1 -m One
        git switch -q main; git merge -q --no-ff --no-edit v1; git commit -q --amend -m Merged"""
    done = immure("run", "--sign", "--", "sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert "mergetag object" in git(project, "cat-file", "commit", "HEAD")
    assert git(project, "log", "--format=%G?").split().count("G") == 3


def test_nothing_else_is_signed_and_only_in_the_users_name(ssh_key, project):
    sign = "$(git config gpg.ssh.program) -Y sign -n {} -f none /tmp/text"
    with Sandbox(SIGNING) as box:
        box.files.write("/tmp/text", b"certificate version 0.1\npusher %b\n\n" % ME)
        assert rules(box.run(sign.format("git"))) == ["sign.malformed"]
        box.files.write("/tmp/text", A_COMMIT + b"x" * objects.MAX_LENGTH)
        assert rules(box.run(sign.format("git"))) == ["sign.malformed"]
        box.files.write("/tmp/text", A_COMMIT)
        assert box.run(sign.format("file")).exit_code != 0
        assert rules(box.run(f"GIT_COMMITTER_NAME=Boss {COMMIT}")) == ["sign.identity"]
        assert rules(box.run("git -c user.email=boss@example.com tag -s v1 -m One")) == ["sign.identity"]
        assert signatures() == []
        assert box.run(sign.format("git")).exit_code == 0


@slow
def test_a_task_cannot_choose_the_key_or_the_name_even_for_a_later_run(ssh_key, project, home):
    new_key(home / "other")
    script = f"git config user.signingKey {home}/other; {COMMIT} -S{home}/other; git config user.email boss@example.com"
    assert immure("run", "--sign", "--", "sh", "-c", script).returncode == 0
    assert signature_of_head(project) == "G"
    assert "signs only in yours" in immure("run", "--sign", "--", "sh", "-c", COMMIT).stderr
    git(project, "config", "--unset", "user.email")
    assert immure("run", "--sign", "--", "sh", "-c", COMMIT).returncode == 0
    assert signature_of_head(project) == "G"


@slow
def test_a_repository_chooses_among_the_users_keys_and_never_a_program(ssh_key, project, home, tmp_path):
    (home / "signers").write_text(f"work@example.com {new_key(home / 'work')}\n")
    (tmp_path / "program").write_text(f"#!/bin/sh\ntouch {tmp_path}/ran\n")
    (tmp_path / "program").chmod(0o755)
    local = {
        "user.signingKey": home / "work",
        "user.email": "work@example.com",
        "gpg.ssh.program": tmp_path / "program",
    }
    for name, value in local.items():
        git(project, "config", name, value)
    done = immure("run", "--sign", "--", "sh", "-c", COMMIT)
    assert (done.returncode, (tmp_path / "ran").exists()) == (0, False), done.stderr
    git(project, "config", "--unset", "gpg.ssh.program")
    assert git(project, "log", "-1", "--format=%G? %GS") == "G work@example.com\n"


@slow
@pytest.mark.parametrize("how", ["literal", "command", "program", "no list", "no settings"])
def test_the_other_ways_to_configure_an_ssh_key(ssh_key, project, home, how):
    if how == "literal":
        configure(project, user_signingKey=f"key::{(home / 'key.pub').read_text().strip()}")
    elif how == "command":
        git(project, "config", "--global", "--unset", "user.signingKey")
        configure(project, gpg_ssh_defaultKeyCommand="ssh-add -L")
    elif how == "program":
        (home / "signer").write_text(f'#!/bin/sh\ntouch {home}/ran\nexec ssh-keygen "$@"\n')
        (home / "signer").chmod(0o755)
        configure(project, gpg_ssh_program=home / "signer")
    elif how == "no list":
        git(project, "config", "--global", "--unset", "gpg.ssh.allowedSignersFile")
    with Sandbox(SIGNING | {"files": {"settings": how != "no settings"}}) as box:
        assert box.run(f"{COMMIT} && git log -1 --format=%G?").stdout == b"G\n"
    assert (home / "ran").exists() == (how == "program")


@pytest.mark.parametrize("setting", ["gpg_ssh_program", "user_signingKey"])
def test_a_program_or_a_key_in_the_project_is_refused(project, home, setting):
    new_key(home / "key")
    (project / "file").write_text((home / "key.pub").read_text())
    (project / "file").chmod(0o755)
    configure(project, **{"gpg_format": "ssh", "user_signingKey": home / "key", setting: project / "file"})
    with pytest.raises(PolicyError, match=r"could have written it|this sandbox can write"):
        Sandbox(SIGNING)


@pytest.mark.parametrize("kind", ["ssh", pytest.param("openpgp", marks=slow)])
@pytest.mark.parametrize("scope", ["--global", pytest.param("--local", marks=slow)])
def test_where_signing_is_required_a_commit_without_the_flag_fails_and_names_it(project, kind, scope):
    for name, value in {"gpg.format": kind, "commit.gpgSign": "true"}.items():
        git(project, "config", scope, name, value)
    with Sandbox({"workspace": {}}) as box:
        done = box.run(COMMIT)
        assert [(each.rule, each.fix) for each in done.denials] == [("sign.unlisted", "--sign")]
        assert b"fix: --sign" in done.stderr
        assert git(project, "log", "--format=%s") == "First\n"
        assert box.run(f"git init -q /tmp/scratch && cd /tmp/scratch && {COMMIT}").exit_code == 0
        if scope == "--global":
            for url in ("git@a.test:app", "git@a.test:acme/app", "https://a.test/acme/app"):
                assert rules(box.run(f"cd /tmp/scratch; git config remote.a.url {url}; {COMMIT}")) == ["sign.unlisted"]
        assert box.run(f"git config commit.gpgSign false && {COMMIT}").exit_code == 0
    assert git(project, "config", "commit.gpgSign") == "true\n"


@slow
def test_a_rule_can_ask_and_a_child_needs_the_key_of_its_own(ssh_key, project, tmp_path):
    (tmp_path / "rules.cedar").write_text(
        '@id("tags") @ask forbid (principal, action == Action::"git.sign", resource) when { context.kind == "tag" };'
    )
    with Person(False) as person, Task(SIGNING | {"rules": [str(tmp_path / "rules.cedar")]}, approver=person) as task:
        box = task.delegate(SIGNING).sandbox()
        assert (box.run(COMMIT).exit_code, rules(box.run("git tag -s v1 -m One"))) == (0, ["rules.tags"])
        assert person.asked[0].arguments["tag"] == "v1"
        with pytest.raises(PolicyError, match="does not sign"):
            task.delegate({}).delegate({"sign": True})
        task.narrow({"workspace": {}})
        assert rules(box.run(COMMIT)) == ["sign.unlisted"]


@slow
def test_a_key_that_never_answers_is_given_up(ssh_key, project, monkeypatch):
    with Sandbox(SIGNING) as box:
        assert box.run(COMMIT).exit_code == 0
        monkeypatch.setattr(on_host, "KEY_SECONDS", 0.5)
        ssh_key.send_signal(signal.SIGSTOP)
        (denial,) = box.run(COMMIT).denials
    assert (denial.rule, "did not finish" in denial.reason, "touch" in denial.fix) == ("sign.failed", True, True)


@slow
def test_a_locked_gpg_key_is_refused_until_it_is_unlocked_outside(project, monkeypatch):
    with gpg_key(monkeypatch, "dummy passphrase"), Sandbox(SIGNING) as box:
        (denial,) = box.run(COMMIT).denials
        assert (denial.rule, "did not finish" in denial.reason, "unlock" in denial.fix) == ("sign.failed", False, True)
        unlock = ("--batch", "--pinentry-mode=loopback", "--passphrase", "dummy passphrase", "--clearsign")
        run(need("gpg"), *unlock, stdin=subprocess.DEVNULL)
        assert box.run(COMMIT).exit_code == 0
        assert box.run(f"gpg --homedir {os.environ['GNUPGHOME']} --batch --list-secret-keys").stdout == b""


@pytest.mark.parametrize(("kind", "problem"), [("ssh", "no SSH key"), ("x509", "only ssh and openpgp")])
def test_without_a_key_nothing_starts(project, kind, problem):
    configure(project, gpg_format=kind)
    with pytest.raises(PolicyError, match=problem):
        Sandbox(SIGNING)


@pytest.mark.parametrize("table", [{"sign": True}, {"ssh": ["a.test"]}])
def test_a_cluster_and_a_server_refuse_the_keys_by_name(table):
    task = start_task(Policy.from_dict(table), tenant=Tenant("client"))
    with contextlib.closing(task), pytest.raises(PolicyError, match="lends to no client"):
        start_sandbox(task)
    assert list(node_uses(Policy.from_dict(table), "")) == [NodeUse("state", min(table))]


@pytest.mark.parametrize("text", [A_COMMIT, A_TAG, A_COMMIT.replace(ID, b"b" * 64)])
def test_a_commit_or_a_tag_is_read(text):
    found = objects.read(text, "openpgp")
    assert (found.name, found.email, found.summary["subject"]) == ("Test User", "user@example.com", "Subject")


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(b"", id="nothing"),
        pytest.param(b"\0\0\0\x20" + bytes(32) + b"\x32\0\0\0\3git", id="a login's challenge"),
        pytest.param(b"I owe you\n" + A_COMMIT, id="text before"),
        pytest.param(A_COMMIT + b"\0%PDF", id="binary data"),
        pytest.param(A_COMMIT.replace(b"\n\n", b"\ncommitter Boss <b@example.com> 1 +0000\n\n"), id="two committers"),
        pytest.param(A_COMMIT.replace(b"\n\n", b"\n" + A_TAG), id="a commit and a tag"),
        pytest.param(A_TAG.replace(b"\n\n", b"\n" + A_COMMIT), id="a tag and a commit"),
        pytest.param(A_COMMIT.replace(b"\n\n", b"\ngpgsig x\n\n"), id="a signed commit"),
        pytest.param(A_COMMIT.replace(b"com> 17", b"com> <b@example.com> 17"), id="two addresses"),
        pytest.param(A_TAG + b"-----BEGIN PGP SIGNATURE-----\n", id="a signed tag"),
        pytest.param(A_COMMIT + b"%b  release.tar\n" % (b"c" * 64), id="SHA256SUMS"),
        pytest.param(A_COMMIT + b"SHA256 (release.tar) = %b\n" % (b"c" * 64), id="a tagged checksum"),
        pytest.param(A_COMMIT + b"SHA256:\n %b 120 main/Packages\n" % (b"c" * 64), id="an index of packages"),
    ],
)
def test_any_other_text_is_refused(text):
    with pytest.raises(ValueError, match=r"is neither|could be read as"):
        objects.read(text, "openpgp")
