"""Several policy files add up: grants join, later settings win, and no restriction is lost."""

import itertools
import json
from pathlib import Path

import pytest
from support import immure
from support.gateways import scripted
from support.servers import Http

from immure import Policy, PolicyError
from immure.attest import digests
from immure.policy.sections.network import deciding

ROOT = Path(__file__).parents[2]


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(each)}" for key, each in value.items()) + "}"
    return f"[{', '.join(map(_toml, value))}]" if isinstance(value, list) else json.dumps(value)


@pytest.fixture
def added(project):
    """Writes each policy as a file in the project, and loads them together."""

    def load(*policies):
        for number, policy in enumerate(policies):
            Path(f"{number}.toml").write_text("".join(f"{key} = {_toml(value)}\n" for key, value in policy.items()))
        return Policy.load(*(f"{number}.toml" for number in range(len(policies))))

    return load


def host(name="api.test", **keys):
    return {"network": [{"host": name, **keys}]}


def tool(**keys):
    return {"tools": {"pay": {"operation": "write", **keys}}}


def test_lists_join_and_a_later_setting_wins_even_if_it_is_the_default(added):
    first = {"agent": "one", "isolation": "microvm", "limits": {"memory": "1G", "cpus": 1}, "env": {"pass": ["A"]}}
    second = {"isolation": "container", "limits": {"memory": "2G"}, "env": {"pass": ["B", "A"]}, "trusted": ["x"]}
    policy = added(first | {"workspace": {"mode": "review", "labels": ["private"]}}, second, {"workspace": {}})
    assert (policy.agent, policy.isolation, policy.env.passed) == ("one", "container", ("A", "B"))
    assert (policy.limits.memory, policy.limits.cpus, policy.trusted) == (2 << 30, 1, ("x",))
    assert (policy.workspace.mode, policy.workspace.labels) == ("review", ("private",))


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/policy.toml")), ids=lambda path: path.parent.name)
def test_a_policy_is_unchanged_by_an_empty_one_or_by_itself(path, tmp_path):
    (empty := tmp_path / "empty.toml").touch()
    for files in ((path, empty), (empty, path), (path, path)):
        assert Policy.load(*files).to_dict() == Policy.load(path).to_dict()


def test_one_file_may_use_what_another_defines(added):
    policy = added(host(secret="TOKEN"), {"secrets": {"TOKEN": {"from": "env:TOKEN"}}})
    assert policy.network[0].secret == ("TOKEN",)


@pytest.mark.parametrize("other", [host(), host(ports=[80]), host("*.test"), host("*"), host(allow=["GET /b"])])
@pytest.mark.parametrize("ruled", ["api.test", "*.test"])
def test_no_grant_of_a_host_gets_round_another_files_rules_or_labels(added, ruled, other):
    restricted = host(ruled, ports=[443], allow=["GET /a"], ask=["PUT /a"], labels=["untrusted"])
    for order in itertools.permutations((restricted, other)):
        grants = added(*order).network
        for port in other["network"][0].get("ports", (80, 443)):
            grant = deciding(grants, "api.test", port)
            assert set(grant.allow) == {"GET /a", *other["network"][0].get("allow", ())}
            assert (grant.ask, grant.labels) == (("PUT /a",), ("untrusted",))


def test_other_hosts_and_services_keep_their_own_terms(added):
    grants = added(host("localhost", ports=[8080], allow=["GET /"]), host("localhost", ports=[5432]), host("*")).network
    assert [(each.host, each.ports, each.has_rules) for each in grants] == [
        ("localhost", (8080,), True),
        ("localhost", (5432,), False),
        ("*", (80, 443), False),
    ]
    assert [each.ports for each in added(host("10.0.0.5", ports=[22]), host("*")).network] == [(22,), (80, 443)]


def test_a_secrets_host_takes_nobodys_credentials_on_its_other_web_port(added):
    lent = host(ports=[443], secret="TOKEN") | {"secrets": {"TOKEN": {"from": "env:TOKEN"}}}
    plain, secure = (deciding(added(lent, host("*")).network, "api.test", port) for port in (80, 443))
    assert (plain.allow, plain.secret, secure.allow, secure.secret) == ((), (), None, ("TOKEN",))


def test_a_budget_is_never_raised_or_doubled(added):
    (grant,) = added(host("*.test", budget={"requests": 5}), host("*.test", budget={"requests": 9}), host()).network
    assert (grant.host, grant.budget.requests) == ("*.test", 5)
    with pytest.raises(PolicyError, match="split the budget"):
        added(host("*.test", budget={"requests": 5}), host(labels=["private"]))


def test_a_tool_has_the_checks_of_both(added):
    first = tool(ask=True, args={"to": {"trusted": True, "choices": ["a", "b"]}, "n": {"max": 5}}, budget={"calls": 2})
    second = tool(ask=False, args={"to": {"choices": ["b", "c"], "optional": True}, "n": {"min": 1, "max": 9}})
    for order in itertools.permutations((first, second)):
        pay = added(*order).tools["pay"]
        assert (pay.ask, pay.budget.calls, pay.args["n"].min, pay.args["n"].max) == (True, 2, 1, 5)
        assert (pay.args["to"].trusted, pay.args["to"].choices, pay.args["to"].optional) == (True, ("b",), False)


def test_floors_and_requirements_stay(added):
    first = {"min_isolation": "container", "attestation": {"require": "tpm"}, "gateway": {"tools": ["read_file"]}}
    second = {
        "min_isolation": "process",
        "attestation": {"require": "any", "pcrs": [1], "allow_emulator": True},
        "gateway": {"tools": ["read_file", "run_command"]},
    }
    policy = added(first | {"record": {"forward": ["cat"]}}, second | {"record": {"forward": []}})
    assert (policy.min_isolation, policy.gateway.tools, policy.record.forward) == (
        "container",
        ("read_file",),
        ("cat",),
    )
    assert (policy.attestation.require, policy.attestation.allow_emulator) == ("tpm", False)
    assert {0, 1, 7} <= set(policy.attestation.pcrs)


def test_an_exception_shows_nothing_that_another_file_hides(added):
    policy = added({"files": {"hide": ["*.pem"]}}, {"files": {"hide": ["*.key", "!*.pem"]}})
    assert policy.files.hide[0] == "**/*.pem"


def test_a_later_read_narrows_a_write_and_a_write_joins_a_wide_read(added, project):
    policy = added({"files": {"write": [{"path": "a", "labels": ["private"]}]}}, {"files": {"read": ["a"]}})
    assert (policy.files.write, policy.files.read[0].labels) == ((), ("private",))
    assert added({"files": {"read": ["/"]}}, {"files": {"write": ["/srv/out"]}}).files.write[0].path == "/srv/out"


@pytest.mark.parametrize(
    ("first", "second", "said"),
    [
        ({"files": {"read": ["/srv"]}}, {"files": {"write": ["/srv"]}}, "makes /srv read-only"),
        ({"files": {"read": ["ci"]}}, {"files": {"write": ["ci/jobs"]}}, "ci read-only"),
        ({"files": {"write": ["ci/jobs"]}}, {"files": {"read": ["ci"]}}, "ci read-only"),
        (host(allow=["GET /"]), host(tls="pass"), "reads no requests"),
        (tool(), {"tools": {"pay": {"operation": "read"}}}, "tools.pay.operation"),
        (tool(args={"to": {"pattern": "a"}}), tool(args={"to": {"pattern": ".*"}}), "tools.pay.args.to.pattern"),
        (tool(budget={"calls": 5}), tool(budget={"calls": 5, "per": "1s"}), "tools.pay.budget.per"),
        ({"record": {"forward": ["a"]}}, {"record": {"forward": ["b"]}}, "record.forward"),
        ({"secrets": {"T": {"from": "env:A"}}}, {"secrets": {"T": {"from": "env:B"}}}, "secrets.T.from"),
        ({"mcp": {"s": {"command": ["a"]}}}, {"mcp": {"s": {"command": ["b"]}}}, "mcp.s.command"),
        ({"memory": {"m": {"read": True}}}, {"memory": {"m": {"write": True, "shared": True}}}, "memory.m.shared"),
        ({}, {"limits": {"memroy": "1G"}}, "1.toml: limits.memroy"),
        ({}, {"version": 2}, "1.toml: version"),
    ],
)
def test_what_cannot_both_hold_is_refused(added, first, second, said):
    with pytest.raises(PolicyError, match=said):
        added(first, second)


def test_a_run_obeys_every_file_from_its_own_folder_and_can_change_none(project):
    with Http() as one, Http() as two:
        for name, server in (("a", one), ("b", two)):
            Path(name).mkdir()
            Path(name, "private").write_text("DUMMY")
            grant = f'[[network]]\nhost = "localhost"\nports = [{server.port}]'
            Path(name, "p.toml").write_text(f'files.hide = ["private"]\n{grant}\n')
        script = f"curl -fs {one.url('localhost')} {two.url('localhost')}; cat a/private b/private; "
        script += "for f in a/p.toml b/p.toml a/other; do echo >> $f && echo wrote $f; done"
        done = immure("run", "-p", "a/p.toml", "-p", "b/p.toml", "--memory", "1G", "--", "sh", "-c", script)
    assert done.stdout == "hello\nhello\nwrote a/other\n"


def test_radius_takes_several_files(added):
    added(host("a.test"), host("b.test"))
    for arguments in (("0.toml", "1.toml"), ("-p", "0.toml", "-p", "1.toml")):
        network = json.loads(immure("radius", *arguments, "--json").stdout)["network"]
        assert [each["host"] for each in network] == ["a.test", "b.test"]


def test_each_server_is_pinned_beside_its_own_file(project):
    Path("one.toml").write_text(scripted("one"))
    Path("two.toml").write_text(scripted("two"))
    assert immure("mcp", "-p", "one.toml", "--pin").returncode == 0
    pinned, both = Path("one.lock").read_text(), ("mcp", "-p", "one.toml", "-p", "two.toml")
    checked = immure(*both, "--check")
    assert (checked.returncode, "two" in checked.stdout, "one__" in checked.stdout) == (1, True, False)
    policy = Policy.load("one.toml", "two.toml")
    digest = digests.of_policy(policy, ())
    assert immure(*both, "--pin").returncode == 0
    assert Path("one.lock").read_text() == pinned
    assert digests.of_policy(policy, ()) != digest
    assert immure("mcp", "-p", "two.toml", "--check").returncode == 0
    names = {Path(path).name for path in policy.of_server("one").loaded_files()}
    assert names == {"one.toml", "two.toml", "one.lock", "two.lock"}


def test_a_server_adds_up_its_ceiling_and_follows_a_change_to_any_part(added):
    pytest.importorskip("starlette")
    from immure.services.hosting.keys import Key
    from immure.services.hosting.templates import Templates

    added(host("a.test"), host("b.test"))
    templates, key = (
        Templates(None, ["0.toml", "1.toml"], (), is_confidential=False),
        Key(id="ci", digest="0" * 64, role="tenant"),
    )
    assert [each.host for each in templates.choose("base", key, [])[1].ceiling.network] == ["a.test", "b.test"]
    added(host("a.test"), host("other.test"))
    assert [each.host for each in templates.choose("base", key, [])[0].network] == ["a.test", "other.test"]


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "--workspace", "readonly", "--workspace", "live", "--", "true"),
        ("run", "--env", "MODE=safe", "--env", "MODE=fast", "--", "true"),
        ("radius", "--against", "a.toml", "--against", "b.toml"),
        ("serve", "keys", "add", "ci", "--ceiling", "a.toml", "--ceiling", "b.toml"),
    ],
)
def test_an_option_with_one_value_is_refused_a_second(project, arguments):
    done = immure(*arguments)
    assert done.returncode in (2, 125)
    assert "was given twice" in done.stderr
