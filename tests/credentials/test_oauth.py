import os
import urllib.parse

import pytest
from support import eventually, record
from support.servers import Http

from immure import PolicyError, Sandbox, Task


@pytest.mark.parametrize("client_auth", ["basic", "post"])
def test_a_token_has_the_scopes_asked_for_and_is_revoked_at_the_end(issuer, client_auth):
    issuer.client_auth = f"client_secret_{client_auth}"
    with Sandbox(issuer.policy(scopes=["read", "write"], client_auth=client_auth)) as box:
        assert [issuer.api.status(box, path) for path in ("/", "/write", "/admin")] == [200, 200, 403]
        (token,) = issuer.live()
        assert "dummy" not in box.run("env").text
    assert (token.scope, token.revoked) == ("read write", True)


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ({}, {}),
        ({"audience": "my api&scope=admin"}, {"audience": ["my api&scope=admin"]}),
        ({"resource": "https://a.test/?v=1"}, {"resource": ["https://a.test/?v=1"]}),
        ({"resource": ["https://a.test/", "urn:b"]}, {"resource": ["https://a.test/", "urn:b"]}),
    ],
)
def test_a_token_is_asked_for_its_audience_and_resources(issuer, keys, sent):
    with Task(issuer.policy(**keys)):
        assert issuer.live()
    form = urllib.parse.parse_qs(issuer.login.requests[0].body.decode(), keep_blank_values=True)
    assert form == {"grant_type": ["client_credentials"], "scope": ["read"], **sent}
    assert not issuer.live()


def test_each_task_has_a_token_of_its_own(issuer):
    with Sandbox(issuer.policy()) as first:
        with Sandbox(issuer.policy()) as second:
            assert issuer.api.status(second) == 200
        assert issuer.api.status(first) == 200
        assert [token.revoked for token in issuer.tokens.values()] == [False, True]


def test_a_token_is_renewed_behind_the_same_placeholder_and_every_one_is_revoked(issuer, state):
    issuer.seconds = 2
    with Sandbox(issuer.policy()) as box:
        issuer.seconds = 3600
        first = next(iter(issuer.tokens.values()))
        eventually(lambda: first.is_expired() and any(each["operation"] == "secret.renew" for each in record()))
        assert issuer.api.status(box) == 200
    assert len(issuer.tokens) >= 2
    assert all(token.revoked for token in issuer.tokens.values())
    assert not list((state / "owed").iterdir())


def test_a_token_that_cannot_be_renewed_is_not_sent_and_works_again_after_the_outage(issuer):
    issuer.seconds = 2
    with Sandbox(issuer.policy()) as box:
        issuer.is_down = True
        eventually(lambda: not issuer.live())
        (denial,) = box.run(issuer.api.curl()).denials
        assert ("could not be renewed" in denial.reason, issuer.api.requests) == (True, [])
        issuer.seconds, issuer.is_down = 3600, False
        eventually(lambda: issuer.api.status(box) == 200)
    assert any("503" in entry.get("failed", "") for entry in record())


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"client_secret": "env:WRONG"}, "invalid_client"),
        ({"client_secret": "env:UNSET"}, "the variable UNSET is not set"),
        ({"client_id": "stranger"}, "invalid_client"),
        ({"client_auth": "post"}, "invalid_client"),
        ({"scopes": ["everything"]}, "invalid_scope"),
    ],
)
def test_a_refusal_stops_the_task_and_gives_the_servers_reason(issuer, monkeypatch, stored, changes, said):
    monkeypatch.setenv("WRONG", "dummy-wrong-secret")
    with pytest.raises(PolicyError, match=said) as refusal:
        Task(issuer.policy(**changes))
    assert "dummy" not in f"{refusal.value}{stored()}"


def test_the_clients_secret_goes_to_no_server_that_is_not_trusted(issuer):
    with pytest.raises(PolicyError, match="could not reach its server"):
        Task(issuer.policy(ca=None))
    assert (issuer.login.connections, issuer.login.requests) == (1, [])


def test_a_redirect_is_not_followed(issuer):
    with Http() as elsewhere:
        issuer.login.answer = lambda _: (302, {"Location": elsewhere.url("127.0.0.1")}, b"")
        with pytest.raises(PolicyError, match="302"):
            Task(issuer.policy())
        assert not elsewhere.connections


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, '{"error": "SECRET", "error_description": "SECRET is wrong"}'),
        (200, "<html>SECRET</html>"),
        (200, '["SECRET"]'),
        (200, '{"access_token": 5}'),
        (200, '{"access_token": ""}'),
        (200, r'{"access_token": "SECRET\r\nX-Other: 1"}'),
    ],
)
def test_a_bad_answer_is_refused_and_not_repeated(issuer, status, body):
    issuer.login.answer = lambda _: (status, {}, body.replace("SECRET", os.environ["CLIENT_SECRET"]).encode())
    with pytest.raises(PolicyError, match="the OAuth client robot") as refusal:
        Task(issuer.policy())
    assert "dummy" not in str(refusal.value)
