import json
import os
import tomllib
from pathlib import Path

import pytest
from support import immure, need
from support.gating import echo, refusal
from support.island import NameServer, neighbour, on_an_island
from support.servers import Http

from immure import Policy, Sandbox, Task, cli
from immure.record.writer import Record
from immure.runtime import delegation

PUBLIC = "192.0.3.7"
HOSTILE = [
    'a"\n[[network]]\nhost = "*"\n#',
    "a\r[files]\rwrite = ['/']",
    "\x1b[2J\x7f\0\u202e\u2028\udc80",
    "*",
    "*.test",
    "\\",
    "'''",
    "a" * 5000,
    "",
]


@pytest.fixture
def suggest(capsys):
    def run(*flags):
        assert cli.main(["suggest", "last", *flags]) == 0
        return capsys.readouterr().out

    return run


def recorded(*denials, policy=None):
    """A record of denials, each an operation, a resource and its other fields. Nothing is dialled."""
    record = Record("agent")
    record.begin("policy", policy=policy or {})
    for operation, resource, fields in denials:
        record.append(operation, resource, decision="deny", **{"reason": "no grant lists it", **fields})
    record.seal(ended="closed")


def connection(resource, **fields):
    return "network.connect", resource, {"rule": "network.unlisted", "fix": f"--allow {resource}", **fields}


@on_an_island
def test_appending_it_makes_the_same_run_succeed_and_nothing_is_applied(project, tmp_path, suggest):
    policy, written = tmp_path / "policy.toml", '[[network]]\nhost = "known.test"\n'
    policy.write_text(written)
    script = f"{need('curl')} -fs new.test; curl -fs known.test:8080"
    names = dict.fromkeys(["new.test", "known.test"], neighbour(PUBLIC))
    with NameServer(names), Http(address=PUBLIC, port=80), Http(address=PUBLIC, port=8080):
        first = immure("run", "-p", policy, "--", "sh", "-c", script)
        state = sorted(Path(os.environ["IMMURE_HOME"]).rglob("*"))
        addition = suggest()
        assert (first.stdout, policy.read_text()) == ("", written)
        assert sorted(Path(os.environ["IMMURE_HOME"]).rglob("*")) == state
        assert tomllib.loads(addition) == {"network": [{"host": "new.test"}, {"host": "known.test", "ports": [8080]}]}
        policy.write_text(written + addition)
        second = immure("run", "-p", policy, "--", "sh", "-c", script)
    assert (second.returncode, second.stdout, suggest()) == (0, "hello\nhello\n", "")


@pytest.mark.parametrize("name", ["send", "mail.send", "größe"])
def test_a_denied_tool_is_granted_by_the_addition(suggest, name):
    with Task() as task:
        assert [refusal(echo(task, name)) for _ in range(2)] == ["tools.unlisted"] * 2
    with Task(tomllib.loads(suggest())) as task:
        assert (refusal(echo(task, name)), refusal(echo(task, "other"))) == (None, "tools.unlisted")


def test_a_missing_request_rule_allows_that_request_and_no_other(suggest):
    with Http() as server:

        def statuses(rules):
            with Sandbox({"network": [server.grant("a.test", allow=rules)]}) as box:
                paths = ['/x/*/"q"?query', "/x/other/q"][: 1 + bool(rules)]
                return [box.run(["curl", "-fsg", server.url("a.test", path)]).exit_code == 0 for path in paths]

        assert statuses([]) == [False]
        assert (tomllib.loads(text := suggest()), '"GET /x/%2A/%22q%22"' in text) == ({}, True)
        assert statuses(json.loads(suggest("--json"))["allow"]["a.test"]) == [True, False]


@pytest.mark.parametrize("name", HOSTILE, ids=range(len(HOSTILE)))
def test_whatever_the_workload_named_the_output_is_toml_that_grants_nothing_else(suggest, name):
    rule = f'add "GET /{name}" to `allow` in the [[network]] entry for a.test'
    recorded(
        connection(name),
        connection(f"{name}:443"),
        ("tool", name, {"rule": "tools.unlisted"}),
        ("network.request", name, {"rule": "network.allow", "fix": rule}),
        ("write", name, {"rule": f"tools.args.{name}", "reason": name}),
        ("write", name, {"rule": name, "reason": name, "fix": name}),
        connection("good.test:22"),
    )
    text = suggest()
    assert tomllib.loads(text) == {"network": [{"host": "good.test", "ports": [22]}]}
    assert text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "resource",
    [
        *("10.0.0.1:80", "169.254.169.254:80", "127.0.0.1:22", "[::1]:22", "[fd00::1]:80", "[::ffff:10.0.0.1]:80"),
        *("2130706433:80", "localhost:22", "LOCALHOST.:22"),
    ],
)
def test_a_private_address_is_not_suggested(suggest, resource):
    recorded(connection(resource), connection("inner.test:80", rule="network.private"), connection(f"{PUBLIC}:443"))
    found = json.loads(suggest("--json"))
    assert (found["network"], found["edits"], len(found["left_out"])) == ([{"host": PUBLIC, "ports": [443]}], [], 2)


def test_a_host_that_a_person_refused_is_not_suggested_and_one_that_nobody_answered_is(suggest):
    policy = {"approvals": {"unlisted_hosts": "ask", "wait": "0.05s"}}
    for approver, expected in ((lambda _: False, {}), (None, {"network": [{"host": "new.test", "ports": [80]}]})):
        with Sandbox(policy, approver=approver) as box:
            assert [each.rule for each in box.run(["curl", "-fs", "new.test"]).denials] == ["network.unlisted"]
        assert tomllib.loads(suggest()) == expected


def test_a_refusal_covers_the_hosts_other_attempts(suggest):
    unanswered = {"reason": "it needs approval, and nobody answered in time"}
    recorded(
        connection("no.test:80", **unanswered),
        connection("no.test:443", reason="it needs approval, and ann, with `immure deny`, said no"),
        connection("no.test:443", **unanswered),
        connection("maybe.test:80", **unanswered),
    )
    assert tomllib.loads(suggest()) == {"network": [{"host": "maybe.test", "ports": [80]}]}


def test_labels_are_never_loosened_and_budgets_are_left_to_a_person(suggest):
    tools = {
        "once": {"operation": "write", "budget": {"calls": 0}},
        "records": {"operation": "read", "labels": ["private"]},
        "send": {"operation": "write"},
    }
    with Task({"tools": tools}, approver=lambda _: None) as task:
        assert [refusal(echo(task, name)) for name in tools] == ["tools.budget.calls", None, "labels.private"]
    found = json.loads(suggest("--json"))
    assert (found["tools"], found["edits"]) == ({}, ["once: raise `budget.calls` in [tools.once]"])
    assert "accepts" not in suggest()


def test_a_port_is_not_split_from_the_labels_of_its_host(suggest):
    recorded(connection("x.a.test:22"), policy={"network": [{"host": "*.a.test", "labels": ["private"]}]})
    assert tomllib.loads(text := suggest()) == {}
    assert "add 22 to `ports` in the [[network]] entry for *.a.test" in text


def test_what_the_task_gave_up_or_the_ceiling_lacks_is_not_suggested(suggest, tmp_path, monkeypatch):
    monkeypatch.setattr(delegation, "CEILING", str(ceiling := tmp_path / "ceiling.toml"))
    ceiling.write_text(
        'network = [{host = "*.in.test"}]\ntools = {had = {operation = "write"}, new = {operation = "write"}}'
    )
    with Task({"network": [{"host": "had.in.test"}], "tools": {"had": {"operation": "write"}}}) as task:
        task.narrow({})
        assert all(refusal(echo(task, name)) for name in ("had", "new", "beyond"))
        with task.sandbox() as box:
            assert len(box.run("getent hosts had.in.test new.in.test out.test").denials) == 3
    addition = Policy.from_dict(tomllib.loads(suggest()))
    assert ([grant.host for grant in addition.network], list(addition.tools)) == (["new.in.test"], ["new"])


def test_passing_tls_is_only_ever_a_comment(suggest):
    fields = {"rule": "network.tls", "reason": "it was not accepted", "fix": "--pass-tls api.test:443, or edit"}
    recorded(("network.connect", "api.test:443", fields))
    assert tomllib.loads(suggest()) == {}
    assert "other sites behind the same front end" in json.loads(suggest("--json"))["edits"][0]
