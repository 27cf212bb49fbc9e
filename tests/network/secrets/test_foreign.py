"""At a secret's destination, somebody else's credential would let data go to somebody else's account."""

import pytest
from support import record
from support.protocols import HOST
from support.servers import Authority, Http

from immure import Sandbox

SECRET, THEIRS = "dummy-token-4f9a1c7e2b8d6035aa17", "dummy-token-of-another-account-0123456789"
OURS = '-H "Authorization: Bearer $TOKEN"'
FOREIGN = {
    "bearer": f"-H 'Authorization: Bearer {THEIRS}'",
    "api-key": f"-H 'X-Api-Key: {THEIRS}'",
    "cookie": f"-b session={THEIRS}",
    "query": f"-G -d access_token={THEIRS}",
    "beside-ours": f"{OURS} -H 'Private-Token: {THEIRS}'",
    "repeated-header": f"{OURS} -H 'Authorization: Bearer {THEIRS}'",
}


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def server(authority):
    with Http(lambda _: (200, {"Set-Cookie": "session=dummy"}, b"done"), tls=authority.context(HOST)) as server:
        yield server


@pytest.fixture
def curl(server, authority, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)

    def run(options, **grant):
        grant = server.grant(HOST, ca=authority.path, secret="TOKEN", **grant)
        with Sandbox({"network": [grant], "secrets": {"TOKEN": {"from": "env:TOKEN"}}}) as box:
            box.files.write("script", f"curl -sSi {options} {server.url(HOST)}".encode())
            return box.run(["sh", "script"], timeout=60)

    return run


@pytest.mark.parametrize("way", FOREIGN)
def test_a_foreign_credential_is_denied_and_never_quoted(curl, server, way):
    result = curl(FOREIGN[way])
    assert (result.text.split()[1], server.requests) == ("403", [])
    (denial,) = result.denials
    assert denial.rule == "secret.foreign"
    assert "allow_foreign_credentials" in denial.fix
    assert THEIRS not in repr([result.text, denial, record()])


@pytest.mark.parametrize("way", FOREIGN)
def test_a_grant_can_let_foreign_credentials_through(curl, server, way):
    assert curl(FOREIGN[way], allow_foreign_credentials=True).text.endswith("done")
    assert THEIRS in repr(server.requests)


def test_the_placeholder_is_still_swapped_under_the_opt_out(curl, server):
    curl(FOREIGN["beside-ours"], allow_foreign_credentials=True)
    assert server.requests[0].headers["authorization"] == f"Bearer {SECRET}"


def test_a_request_with_no_credential_passes_and_is_given_none(curl, server):
    assert curl("").text.endswith("done")
    assert SECRET not in repr(server.requests)


@pytest.mark.parametrize("opted_out", [False, True])
def test_a_session_cookie_comes_inside_only_under_the_opt_out(curl, opted_out):
    assert ("session=dummy" in curl(OURS, allow_foreign_credentials=opted_out).text) == opted_out


def test_a_real_value_that_the_caller_put_in_a_path_is_not_recorded(curl, server):
    curl(f"--request-target /bot{SECRET}/send")
    assert server.requests[0].target == f"/bot{SECRET}/send"
    assert "/bot[the secret TOKEN]/send" in str(record())
    assert SECRET not in str(record())


def test_another_secrets_placeholder_is_not_blamed_on_a_stranger(server, authority, monkeypatch):
    for name in ("TOKEN", "OTHER"):
        monkeypatch.setenv(name, f"{SECRET}-{name}")
    grants = [server.grant(HOST, ca=authority.path, secret="TOKEN"), server.grant("other.test", secret="OTHER")]
    with Sandbox({"network": grants, "secrets": {name: {"from": f"env:{name}"} for name in ("TOKEN", "OTHER")}}) as box:
        (denial,) = box.run(f'curl -s -H "Authorization: Bearer $OTHER" {server.url(HOST)}').denials
    assert (denial.reason, denial.fix) == ("this is not a destination of the secret OTHER", None)
