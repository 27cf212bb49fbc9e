"""Rules on the ref updates of a push."""

import contextlib
import itertools
import os
import subprocess
import zlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import git, need
from support.mock_github import TOKEN, Github, succeeds
from support.person import Person

from immure import Policy, PolicyError, Task
from immure.network import limits
from immure.network.bodies import git_push, packs
from immure.policy.discovery import github_rules
from immure.policy.requests import RequestRule
from immure.radius.widening import widenings

NONE, ONE, TWO = "0" * 40, "1" * 40, "2" * 40
PUSH = "POST /acme/app.git/git-receive-pack"


def body(*lines, pack=b""):
    return b"".join(b"%04x%s" % (len(line) + 4, line.encode()) for line in lines) + b"0000" + pack


def actions(data):
    return [str(action) for action in git_push.read(packs.Reader(data)).actions]


@pytest.mark.slow
def test_real_pushes_ask_only_when_they_destroy(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", TOKEN)
    git(tmp_path, "init", "-q", "project")
    monkeypatch.chdir(tmp_path / "project")
    Path("large").write_bytes(os.urandom(limits.HELD_BODY + 1))  # git probes first, and then sends it in chunks.
    person = Person(False)
    with Github(tmp_path / "github") as github:
        git(".", "remote", "add", "origin", github.url("127.0.0.1", "/acme/app.git"))
        grant = github.grant("127.0.0.1", secret="TOKEN", **github_rules.for_git("acme/app", None, ["live"]))
        policy = {"workspace": {"path": "."}, "network": [grant], "secrets": {"TOKEN": {"from": "env:TOKEN"}}}
        with Task(policy, approver=person) as task:
            box = task.sandbox()
            succeeds(
                box,
                "git add . && git commit -qm 1 && git push -q origin HEAD:fix && echo more >> large && "
                "git commit -qam 2 && git commit -q --allow-empty -m 3 && git push -q origin HEAD:fix",
            )
            succeeds(
                box,
                "git switch -qc base HEAD~2 && git commit -q --allow-empty -m Theirs && git push -q origin base && "
                "git switch -q - && git merge -q --no-edit base && git push -q origin HEAD:fix",
            )
            before = github.refs()
            assert before["refs/heads/fix"] == git(".", "rev-parse", "HEAD").strip() and not person.asked
            succeeds(box, "git commit -q --amend --allow-empty -m 4 && git tag v1")
            assert box.run("git push origin +HEAD:fix HEAD:new HEAD:live v1 || git push origin :fix").exit_code
            assert [question.reason.removeprefix("the policy asks about ") for question in person.asked] == [
                "git:force/refs/heads/fix, git:create/refs/heads/live, git:create/refs/tags/v1",
                "git:delete/refs/heads/fix",
            ]
            assert "git:create/refs/notes/a" in box.run("git push origin HEAD:refs/notes/a").denials[-1].fix
            assert github.refs() == before
            person.says = True
            succeeds(box, "git push -f origin HEAD:fix")
    assert github.refs()["refs/heads/fix"] == git(".", "rev-parse", "HEAD").strip() != before["refs/heads/fix"]


@pytest.mark.parametrize(("algorithm", "options"), [("sha1", []), ("sha256", ["--delta-base-offset"])])
def test_history_is_followed_through_deltas_and_merges(tmp_path, algorithm, options):
    git(tmp_path, "init", "-q", f"--object-format={algorithm}")
    tree, message = git(tmp_path, "write-tree").strip(), os.urandom(2000).hex()

    def commit(*parents):
        return git(tmp_path, "commit-tree", tree, "-m", message, *(f"-p{each}" for each in parents)).strip()

    old = commit(root := commit())
    new = commit(commit(commit(root, commit(old))))
    command = [need("git"), "-C", tmp_path, "pack-objects", "--revs", "--stdout", *options]
    pack = subprocess.run(command, input=f"{new}\n^{old}\n".encode(), capture_output=True, check=True).stdout
    assert len(pack) < 2 * len(zlib.compress(message.encode())), "the commits should be deltas"
    assert actions(body(f"{old} {new} refs/heads/a", pack=pack)) == ["git:update/refs/heads/a"]
    unsent = (bytes([each]) for each in body(f"{old} {new} refs/heads/a", pack=pack))  # It raises if git would wait.
    assert git_push.read(packs.Reader(more=lambda: next(unsent))).actions[0].segments[0] == b"update"
    assert actions(body(f"{new} {old} refs/heads/a", pack=pack)) == ["git:force/refs/heads/a"]
    assert actions(body(f"{old} {new} refs/heads/a", pack=pack[:100])) == ["git:force/refs/heads/a"]


def test_a_commit_that_claims_another_id_or_is_vast_proves_nothing():
    content = f"tree {ONE}\nparent {ONE}\n".encode()
    for entry in (b"\x9e\x05" + zlib.compress(content), b"\x91\x00" + zlib.compress(bytes(1 << 24))):
        pack = b"PACK\0\0\0\2\0\0\0\1" + entry
        assert actions(body(f"{ONE} {TWO} refs/heads/a", pack=pack)) == ["git:force/refs/heads/a"]


def test_shallow_lines_and_options_are_read():
    data = body(f"shallow {ONE}", f"{NONE} {ONE} refs/heads/a\0 push-options\n") + body("merge/now")
    assert actions(data) == ["git:create/refs/heads/a", "git:option/merge%2Fnow"]


@pytest.mark.parametrize(
    "data",
    [
        *(body(f"{NONE} {ONE} {ref}") for ref in ("HEAD", "refs/heads/../tags/a", "refs/heads//main", "refs/a\nb")),
        body("push-cert\0 x", f"{ONE} {NONE} refs/heads/main"),
        body() + body(f"{ONE} {NONE} refs/heads/main"),
        body(*[f"{NONE} {ONE} refs/heads/a"] * 1001),
        body(*[f"{NONE} {ONE} refs/heads/a\0{'x' * 60_000}"] * 40),
        b"0001",
        b"",
    ],
    ids=range(10),
)
def test_what_is_not_plainly_a_push_is_refused(data):
    with pytest.raises(ValueError, match=r"^(it|what) "):
        actions(data)


@given(st.binary(max_size=40), st.lists(st.tuples(st.binary(min_size=1, max_size=3), st.binary(max_size=30))))
def test_no_pack_raises_or_passes_for_a_fast_forward(noise, objects):
    pack = b"PACK\0\0\0\2\0\0\0\x09" + b"".join(head + zlib.compress(data) for head, data in objects) + noise
    assert actions(body(f"{ONE} {TWO} refs/heads/a", pack=pack)) == ["git:force/refs/heads/a"]
    with contextlib.suppress(ValueError):
        actions(noise)


def test_rules_with_actions_compare_and_are_checked():
    def policy(rule):
        return Policy.from_dict({"network": [{"host": "a.test", "allow": [rule]}]})

    ladder = [f"{PUSH} git:update/refs/heads/a", f"{PUSH} git:*/refs/**", PUSH]
    for narrow, wide in itertools.pairwise(ladder):
        assert widenings(policy(wide), policy(narrow)) and not widenings(policy(narrow), policy(wide))
    for word in ("svn:update/a", "git:push/refs/**", "git:", "git:update/a**"):
        with pytest.raises(PolicyError, match=r"allow\[0\]"):
            policy(f"{PUSH} {word}")
    assert RequestRule.read("post  /a   git:update/**") == "POST /a git:update/**"


def test_a_child_cannot_drop_its_parents_rules_on_actions():
    with Github(os.environ["HOME"], ()) as github:
        grant = github.grant("127.0.0.1", allow=[f"{PUSH} git:create/refs/heads/*"])
        with Task({"network": [grant]}) as task:
            box = task.delegate({"network": [{"host": "127.0.0.1", "ports": [github.port]}]}).sandbox()
            for old, new in ((NONE, ONE), (ONE, NONE)):
                data = body(f"{old} {new} refs/heads/a").decode()
                box.run(["curl", "-s", "-d", data, github.url("127.0.0.1", PUSH.split()[1])])
    assert [request.body[4:44].decode() for request in github.requests] == [NONE]
