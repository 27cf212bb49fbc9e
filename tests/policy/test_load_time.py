"""`url_from` and `optional` become ordinary grants when a policy is loaded."""

import pytest
from support import need
from support.profiles import write_profile
from support.servers import Http

from immure import Policy, Sandbox
from immure.errors import PolicyError

MODEL = """
[[network]]
host = "usual.test"
ports = [443]
url_from = ["URL", "OLD_URL"]
secret = "KEY"

[secrets.KEY]
from = "env:KEY"
optional = true
header = "X-Key"
"""


def load(*grants, **secrets):
    return Policy.from_dict({"network": list(grants), "secrets": secrets})


def reach(policy):
    return {(grant.host, *grant.ports): grant.secret for grant in policy.network}


@pytest.fixture
def model(monkeypatch):
    write_profile("model", MODEL)
    monkeypatch.setenv("KEY", "dummy-secret-value")


@pytest.mark.parametrize(
    ("url", "place", "may_be_private"),
    [
        ("https://Other.Test/v1", ("other.test", 443), False),
        (" HTTPS://other.test.:8443\n", ("other.test", 8443), False),
        ("http://localhost:4000", ("localhost", 4000), False),
        ("http://127.0.0.1", ("127.0.0.1", 80), False),
        ("http://[::1]:4000/", ("::1", 4000), False),
        ("https://10.0.0.7", ("10.0.0.7", 443), False),
        ("https://gateway.corp.internal", ("gateway.corp.internal", 443), True),
    ],
)
def test_the_url_replaces_the_host_and_is_passed_in(model, monkeypatch, url, place, may_be_private):
    monkeypatch.setenv("URL", url)
    policy = Policy.load(profiles=["model"])
    assert (reach(policy), policy.env.passed) == ({place: ("KEY",)}, ("URL",))
    assert policy.network[0].private_addresses == may_be_private
    assert Policy.from_dict(policy.to_dict()).network == policy.network


def test_the_first_variable_with_a_value_counts(model, monkeypatch):
    monkeypatch.setenv("URL", "")
    assert reach(Policy.load(profiles=["model"])) == {("usual.test", 443): ("KEY",)}
    monkeypatch.setenv("OLD_URL", "https://old.test")
    assert Policy.load(profiles=["model"]).env.passed == ("OLD_URL",)
    monkeypatch.setenv("URL", "https://new.test")
    assert reach(Policy.load(profiles=["model"])) == {("new.test", 443): ("KEY",)}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("https://user:hunter2@other.test", "a password"),
        ("https://user:hunter2/x@other.test", "a password"),
        ("https://other.test/?key=hunter2", "a query"),
        ("https://other.test:hunter2", "a port is a number"),
        ("hunter2", "not an http or https URL"),
        ("ftp://other.test", "not an http or https URL"),
        ("https://other.test\\.usual.test", "not an http or https URL"),
        ("https://*", "not a host name"),
        ("https://*.other.test", "not a host name"),
        ("https://2130706433", "four decimal numbers"),
        ("http://other.test", "KEY would cross the network unencrypted"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_without_being_quoted(model, monkeypatch, url, message):
    monkeypatch.setenv("URL", url)
    with pytest.raises(PolicyError, match=message) as refusal:
        Policy.load(profiles=["model"])
    assert "URL" in refusal.value.message
    assert "hunter2" not in f"{refusal.value} {refusal.value.fix}"


def test_an_entry_without_a_host_exists_only_with_its_variable(monkeypatch):
    grants = [{"url_from": "A", "secret": "KEY", "address": "192.0.2.1"}, {"url_from": "B", "allow": ["GET /**"]}]
    assert load(*grants, KEY={"from": "env:KEY"}).to_dict() == Policy().to_dict()
    monkeypatch.setenv("A", "https://both.test")
    monkeypatch.setenv("B", "https://both.test/v1")
    [joined] = load(*grants, KEY={"from": "env:KEY"}).network
    assert (joined.host, joined.secret, joined.allow, joined.address) == ("both.test", ("KEY",), ("GET /**",), None)


@pytest.mark.parametrize("source", ["env:KEY", "file:key", "dotenv:.env", {"command": ["./key"]}])
def test_an_optional_secret_goes_with_its_source(source, project, monkeypatch):
    grants = [{"host": "a.test", "secret": "KEY"}, {"host": "b.test", "secret": "KEY", "optional": True}]
    monkeypatch.setenv("KEY", "")
    (project / ".env").write_text("OTHER=1\n")
    absent = load(*grants, KEY={"from": source, "optional": True})
    assert (reach(absent), absent.secrets) == ({("a.test", 80, 443): ()}, {})
    assert "KEY is left out" in absent.resolved[0]
    monkeypatch.setenv("KEY", "dummy")
    (project / ".env").write_text("KEY=dummy\n")
    (project / "key").touch(0o700)
    assert [*reach(load(*grants, KEY={"from": source, "optional": True})).values()] == [("KEY",), ("KEY",)]


def test_a_file_can_give_a_profiles_secret_another_source(model):
    policy = Policy.from_dict({"profiles": ["model"], "secrets": {"KEY": {"from": "file:/key"}}})
    assert (policy.secrets["KEY"].source.stored, policy.secrets["KEY"].header) == ("file:/key", "X-Key")
    assert reach(policy) == {("usual.test", 443): ("KEY",)}


@pytest.mark.parametrize(
    ("secret", "expected"),
    [({"from": "file:/key"}, [(), ("KEY",)]), ({"from": "env:UNSET", "optional": True}, [("KEY",), ()])],
)
def test_a_value_never_goes_to_the_host_of_a_namesake_in_another_file(model, secret, expected):
    own = {"network": [{"host": "own.test", "secret": "KEY"}], "secrets": {"KEY": secret}}
    assert [*reach(Policy.from_dict({"profiles": ["model"], **own})).values()] == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"network": [{"url_from": "https://a.test"}]}, r"network\[0\]: url_from.*not a variable's name"),
        ({"network": [{"url_from": 1}]}, "url_from: expected a list"),
        ({"network": [{"url_from": []}]}, "needs the key `host`"),
        ({"network": [{"host": "a.test", "url_form": "A"}]}, "did you mean `url_from`"),
        ({"network": [{"host": "a.test", "optional": True}]}, "for an entry that has a `secret`"),
        ({"network": [{"url_from": "A"}, "a.test"]}, r"network\[1\]: expected a table"),
        ({"network": [{"url_from": "A", "secret": "KYE"}, {"host": "a.test", "secret": "KYE"}]}, "there is no"),
        ({"secrets": {"KEY": {"from": "env:KEY", "optional": "yes"}}}, "expected true or false"),
        ({"mcp": {"a": {"command": ["x"], "network": [{"url_from": "A"}]}}}, "not in those of an MCP server"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(PolicyError, match=message):
        Policy.from_dict(data)


def test_a_sandbox_reaches_the_url_with_the_key_and_never_holds_it(model, monkeypatch):
    with Http() as server:
        monkeypatch.setenv("URL", server.url("127.0.0.1", "/v1"))
        with Sandbox({"profiles": ["model"]}) as box:
            done = box.run(f'echo "$KEY"; {need("curl")} -s -H "X-Key: $KEY" "$URL"')
    assert (done.stdout.endswith(b"hello\n"), b"dummy-secret-value" in done.stdout) == (True, False)
    assert [(each.target, each.headers["x-key"]) for each in server.requests] == [("/v1", "dummy-secret-value")]
