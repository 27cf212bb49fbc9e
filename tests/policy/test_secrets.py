import pickle

import pytest

from immure import Policy, PolicyError

VALUE = "dummy/Value+0123"
CLIENT = {"token_url": "https://login.test/token", "client_id": "robot", "client_secret": "env:CLIENT_SECRET"}
AWS = "AWS_SECRET_ACCESS_KEY"


def policy(secret, name="TOKEN", **sections):
    data = {"network": [{"host": "api.test", "secret": name}], "secrets": {name: secret}, **sections}
    return Policy.from_dict(data, base="/project")


@pytest.mark.parametrize(
    ("secret", "said"),
    [
        (VALUE, "expected a table"),
        ({}, "needs the key `from`"),
        ({"value": VALUE}, "unknown key"),
        ({"from": VALUE}, "never holds the value"),
        ({"from": f"vault:{VALUE}"}, "never holds the value"),
        ({"from": f"env:{VALUE}"}, "variable's name"),
        ({"from": f"env:TOKEN={VALUE}"}, "variable's name"),
        ({"from": "env:"}, "variable's name"),
        ({"from": "file:"}, "a path has"),
        ({"from": "dotenv:"}, "a path has"),
        ({"from": CLIENT | {"client_secret": "dotenv:.env"}}, "own name"),
        ({"from": [VALUE]}, "never holds the value"),
        ({"from": {}}, "`command`, `token_url` or `broker`"),
        ({"from": {"command": []}}, "`command`, `token_url` or `broker`"),
        ({"from": {"command": f"echo {VALUE}"}}, "expected a list"),
        ({"from": {"command": ["echo", f"{VALUE}\0"]}}, "command[1]"),
        ({"from": {"command": ["mint"], "scopes": ["read"]}}, "`scopes` does not go with `command`"),
        ({"from": {"token_url": "https://login.test/"}}, "needs `client_id` and `client_secret`"),
        ({"from": CLIENT | {"client_secret": VALUE}}, "never holds the value"),
        ({"from": CLIENT | {"token_url": "http://login.test/token"}}, "must be https"),
        ({"from": CLIENT | {"revocation_url": "http://login.test/revoke"}}, "must be https"),
        ({"from": CLIENT | {"token_url": "https://robot:dummy@login.test/"}}, "without a user or password"),
        ({"from": CLIENT | {"token_url": f"https://robot:{VALUE}@login.test/"}}, "without a user or password"),
        ({"from": CLIENT | {"scopes": ["read write"]}}, "scopes[0]"),
        ({"from": CLIENT | {"resource": "api.test"}}, "absolute URI"),
        ({"from": CLIENT | {"resource": ["https://api.test/#part"]}}, "absolute URI"),
        ({"from": {"command": ["mint"], "audience": "api"}}, "`audience` does not go with `command`"),
        ({"from": CLIENT | {"client_auth": "jwt"}}, "basic or post"),
        ({"from": "env:TOKEN", "ttl": 0}, "out of range"),
        ({"from": "env:TOKEN", "ttl": "soon"}, "not a duration"),
        ({"from": "env:TOKEN", "tll": "1h"}, "did you mean `ttl`"),
        ({"from": "env:TOKEN", "header": f"X-Token: {VALUE}"}, "header"),
        ({"from": "env:TOKEN", "username": f"me; echo {VALUE}"}, "username"),
        ({"from": "env:TOKEN", "access_key_id": "env:ID"}, f"belong to [secrets.{AWS}]"),
    ],
)
def test_a_bad_secret_is_refused_by_name_and_no_value_is_repeated(secret, said):
    with pytest.raises(PolicyError, match=r"secrets\.TOKEN") as refusal:
        policy(secret)
    assert said in str(refusal.value)
    assert "dummy" not in str(refusal.value).lower()


@pytest.mark.parametrize(
    ("network", "said"),
    [
        ([], "it has no destination"),
        ([{"host": "api.test"}], "it has no destination"),
        ([{"host": "*", "secret": "TOKEN"}], "would send TOKEN to any host"),
        ([{"host": "api.test", "secret": "TOKN"}], "did you mean `TOKEN`"),
    ],
)
def test_a_secret_needs_a_named_destination(network, said):
    with pytest.raises(PolicyError, match=said):
        policy({"from": "env:TOKEN"}, network=network)


@pytest.mark.parametrize(
    ("name", "secret", "passed"),
    [
        ("TOKEN", {"from": "env:TOKEN"}, "TOKEN"),
        ("TOKEN", {"from": "env:ORIGIN"}, "ORIGIN"),
        ("TOKEN", {"from": "file:token"}, "TOKEN"),
        ("TOKEN", {"from": CLIENT}, "CLIENT_SECRET"),
        (AWS, {"from": f"env:{AWS}"}, "AWS_ACCESS_KEY_ID"),
        (AWS, {"from": f"env:{AWS}"}, "AWS_SESSION_TOKEN"),
        (AWS, {"from": "file:key", "session_token": "env:SESSION"}, "SESSION"),
    ],
)
def test_passing_a_secrets_variable_inside_is_an_error(name, secret, passed):
    assert policy(secret, name, env={"pass": ["EDITOR"]}).env.passed == ("EDITOR",)
    with pytest.raises(PolicyError, match=f"{passed} (is where|belongs to) the secret {name}"):
        policy(secret, name, env={"pass": [passed]})


def test_a_secrets_variable_cannot_be_set_too():
    with pytest.raises(PolicyError, match="cannot be passed, set") as refusal:
        policy({"from": "env:TOKEN"}, env={"set": {"TOKEN": VALUE}})
    assert VALUE not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("TOKEN", {"from": "env:ORIGIN", "ttl": "15m", "header": "X-Token", "username": "oauth2"}),
        ("TOKEN", {"from": "file:keys/token"}),
        ("TOKEN", {"from": "dotenv:.env"}),
        ("TOKEN", {"from": {"command": ["./mint", "--short"], "revoke": ["./revoke"]}}),
        ("TOKEN", {"from": CLIENT | {"scopes": ["read"], "client_auth": "post", "ca": "ca.pem"}}),
        (AWS, {"from": "file:key", "access_key_id": "file:id", "session_token": "env:SESSION"}),
    ],
)
def test_a_policy_with_secrets_survives_to_dict_and_pickle(name, secret):
    original = policy(secret, name)
    assert original.to_dict()["secrets"][name].keys() == secret.keys()
    for copy in (Policy.from_dict(original.to_dict(), base="/elsewhere"), pickle.loads(pickle.dumps(original))):
        assert (copy, hash(copy)) == (original, hash(original))


def test_a_sources_paths_are_relative_to_the_policy_or_to_home(home):
    secret = {"from": "file:keys/secret", "access_key_id": " File: ~/id "}
    assert policy(secret, AWS).secret_files() == ["/project/keys/secret", f"{home}/id"]


def test_a_broken_file_does_not_repeat_the_line_with_a_value(tmp_path):
    (tmp_path / "policy.toml").write_text(f"[secrets.TOKEN]\nfrom = {VALUE}\n")
    with pytest.raises(PolicyError, match="line 2") as refusal:
        Policy.load(tmp_path / "policy.toml")
    assert VALUE not in str(refusal.value)


def test_a_dotenv_file_is_listed_once_and_is_not_hidden_whole():
    lending = policy({"from": "dotenv:.env"}, AWS)
    assert (lending.dotenv_files(), lending.secret_files()) == (["/project/.env"], [])
