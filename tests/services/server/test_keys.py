import json
import os
import re
from pathlib import Path

import pytest
from support import eventually, immure
from support.leaks import no_descriptor_free
from support.processes import Sleeper
from support.serving import KEY, OPERATOR_KEY, new_key

from immure.errors import OutOfDescriptors
from immure.services.hosting import keys
from immure.state import store


def test_without_a_key_it_makes_and_prints_one_for_each_role(serve):
    server = serve(IMMURE_API_KEY="", IMMURE_OPERATOR_KEY="")
    tenant, operator = re.search("E2B_API_KEY=(e2b_[0-9a-f]{40})\n.*(immure_[0-9a-f]{40})", server.said).groups()
    assert server.url.startswith("http://127.0.0.1:")
    assert [server.api("GET", "/sandboxes", key=each).status for each in (tenant, operator, "", KEY)] == [
        200,
        403,
        401,
        401,
    ]
    assert [server.operator("tasks", key=each).status for each in (operator, tenant, "")] == [200, 403, 401]


def test_a_key_is_stored_hashed_and_works_without_a_restart(serve):
    server, key = serve(), new_key("ci", "--sandboxes", "3", "--memory", "1G")
    assert KEY not in server.said
    box = server.create(key, memoryMB=64)
    assert server.record(box.id)[0]["key"] == "ci"
    stored = b"".join(path.read_bytes() for path in Path(os.environ["IMMURE_HOME"]).rglob("*") if path.is_file())
    assert b'"ci"' in stored
    assert not any(text[-40:].encode() in stored for text in (key, KEY, OPERATOR_KEY))
    listed = json.loads(immure("serve", "keys", "list", "--json").stdout)
    assert (listed["id"], listed["format"], listed["quotas"]["memory"], "digest" in listed) == ("ci", 1, 1 << 30, False)


def test_revoking_a_key_ends_its_sandboxes_and_logins_and_no_other(serve):
    tenant, operator, server, sleeper = new_key("ci"), new_key("ada", "--role", "operator"), serve(), Sleeper()
    box, other = server.create(tenant), server.create()
    token = server.operator("login", {}, operator).json["token"]
    box.run(sleeper.daemon)
    sleeper.started()
    assert server.operator("tasks", key=token).status == 200
    assert [immure("serve", "keys", "revoke", name).returncode for name in ("ci", "ada", "nobody")] == [0, 0, 1]
    eventually(lambda: not sleeper.pids())
    assert (server.api("GET", "/sandboxes", key=tenant).status, server.operator("tasks", key=token).status) == (
        401,
        401,
    )
    assert (box.run("true").error["code"], other.run("true").exit_code) == ("unavailable", 0)
    eventually(lambda: server.record(box.id)[-1].get("ended") == "stopped")
    assert server.api("GET", "/sandboxes", key=new_key("ci")).json == []


def test_a_revocation_is_not_missed_for_want_of_descriptors():
    revoked, kept, keyring = keys.digest_of(new_key("ci")), keys.digest_of(new_key("ada")), keys.Keyring([])
    assert keyring.find(revoked)
    assert immure("serve", "keys", "revoke", "ci").returncode == 0
    for _ in range(2):
        with pytest.raises(OSError, match=r"(?i)too many open files"), no_descriptor_free():
            keyring.find(revoked)
    assert not keyring.find(revoked) and keyring.find(kept)


def test_while_the_keys_cannot_be_read_requests_are_refused_and_a_time_out_holds(serve):
    server, sleeper = serve(), Sleeper()
    box, folder = server.create(), Path(os.environ["IMMURE_HOME"], keys.FOLDER)
    box.run(sleeper.daemon)
    sleeper.started()
    assert server.api("POST", f"/sandboxes/{box.id}/timeout", {"timeout": 2}).status == 204
    folder.symlink_to(folder.name)
    assert box.run("true").error and server.api("GET", "/sandboxes").status >= 400
    eventually(lambda: not sleeper.pids())
    assert "cannot read the keys" in server.stop()
    assert "its time-out" in [line.get("why") for line in server.record(box.id)]


def test_a_key_that_cannot_be_opened_for_want_of_descriptors_is_not_left_out():
    new_key("ada"), new_key("ci")
    found = store.load_all(keys.FOLDER, keys.Key, [])
    assert next(found).id == "ada"
    with pytest.raises(OutOfDescriptors), no_descriptor_free():
        next(found)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["ci"], "already"),
        (["../ci"], "cannot be named"),
        (["default"], "cannot be named"),
        (["b", "--ceiling", "missing.toml"], "missing.toml"),
        (["b", "--sandboxes", "0"], "--sandboxes"),
        (["b", "--rate", "nan"], "--rate"),
        (["b", "--memory", "lots"], "--memory"),
    ],
)
def test_a_bad_key_is_refused_and_changes_nothing(arguments, said):
    new_key("ci")
    before = {path: path.read_bytes() for path in Path(os.environ["IMMURE_HOME"], "server-keys").iterdir()}
    done = immure("serve", "keys", "add", *arguments)
    assert (done.returncode, done.stdout, said in done.stderr) == (1, "", True), done.stderr
    assert {path: path.read_bytes() for path in Path(os.environ["IMMURE_HOME"], "server-keys").iterdir()} == before


def test_one_key_cannot_have_both_roles():
    pytest.importorskip("uvicorn")
    done = immure("serve", "--port", "0", env=os.environ | {"IMMURE_API_KEY": KEY, "IMMURE_OPERATOR_KEY": KEY})
    assert (done.returncode, "one role" in done.stderr) == (1, True)


def test_each_quota_holds_and_is_given_back(serve):
    server = serve()
    few, small = new_key("few", "--sandboxes", "1", "--timeout", "1m"), new_key("small", "--memory", "100M")
    for key in (few, small):
        first = server.create(key, memoryMB=64)
        assert server.api("POST", "/sandboxes", {"memoryMB": 64}, key).status == 429
        assert server.api("DELETE", f"/sandboxes/{first.id}", key=key).status == 204
        assert server.api("POST", "/sandboxes", {"timeout": 61, "memoryMB": 64}, key).status == (
            400 if key == few else 201
        )
    slow = new_key("slow", "--rate", "0.01")
    assert [server.api("GET", "/sandboxes", key=key).status for key in (slow, slow, few)] == [200, 429, 200]
