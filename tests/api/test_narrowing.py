import pytest
from support import PYTHON, need
from support.gating import echo, entries, refusal
from support.servers import Http, Tcp

from immure import HostUnsupported, PolicyError, SandboxGone, Task

WRITE = {"operation": "write"}
BOTH = {"tools": {"pay": WRITE, "post": WRITE}}


def refusals(task):
    return [refusal(echo(task, name)) for name in ("pay", "post")]


@pytest.mark.parametrize(
    ("how", "rule"),
    [({"drop_tools": ["pay"]}, "task.narrowed"), ({"policy": {"tools": {"post": WRITE}}}, "tools.unlisted")],
)
def test_a_tool_is_gone_for_good_from_the_task_and_below_but_not_above(how, rule):
    with Task(BOTH) as root:
        task = root.delegate(BOTH)
        child, wrapped_before = task.delegate(BOTH), echo(task, "pay")
        task.narrow(**how)
        assert [refusals(each) for each in (root, task, child)] == [[None, None], [rule, None], [rule, None]]
        assert refusal(wrapped_before) == rule
        for each in (task, child):
            with pytest.raises(PolicyError, match="pay"):
                each.delegate(BOTH)
        assert len(entries(task, "task.narrow")) == 1


def test_narrowing_forgets_no_check_budget_or_label():
    pay = {**WRITE, "args": {"n": {"max": 5}}, "budget": {"calls": 2}, "labels": ["private"]}
    with Task({"tools": {"pay": pay}}) as task:
        echo(task, "pay")(n=1)
        task.narrow({"tools": {"pay": WRITE}})
        assert [refusal(echo(task, "pay"), n=n) for n in (6, 1, 1)] == ["tools.args.n", None, "tools.budget.calls"]
        assert task.labels == {"private"}


def test_a_new_purpose_makes_nothing_trusted():
    tools = {"pay": {**WRITE, "args": {"to": {"trusted": True}}}}
    with Task({"purpose": "bob", "tools": tools}) as task:
        task.narrow({"purpose": "eve", "tools": tools})
        assert [refusal(echo(task, "pay"), to=each) for each in ("bob", "eve")] == [None, "tools.trusted"]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({}, "something to drop"),
        ({"drop_tools": ["post", "pya"]}, "no tool `pya`"),
        ({"drop_tools": "pay", "drop_hosts": ["a.test"]}, "no grant for a.test"),
        ({"drop_tools": "pay", "drop_secrets": ["KEY"]}, "no secret `KEY`"),
        ({"drop_tools": "pay", "policy": {"tools": {"other": WRITE}}}, "does not grant this tool"),
        ({"policy": {"limits": {"time": "1m"}}}, "fixed at its start"),
    ],
)
def test_a_mistake_is_an_error_and_changes_nothing(how, message):
    with Task(BOTH) as task:
        with pytest.raises(PolicyError, match=message):
            task.narrow(**how)
        assert refusals(task) == [None, None]


def test_an_ended_task_cannot_be_narrowed():
    with Task(BOTH) as task:
        task.narrow(BOTH)
    with pytest.raises(SandboxGone):
        task.narrow({})


def test_a_yes_does_not_bring_back_what_was_dropped_meanwhile():
    def approver(question):
        task.narrow(drop_tools=["post"])
        return True

    with Task({"tools": {name: {**WRITE, "ask": True} for name in ("post", "pay")}}, approver=approver) as task:
        assert [refusal(echo(task, name)) for name in ("post", "pay")] == ["task.narrowed", None]


@pytest.mark.parametrize("section", ["files", "env", "limits"])
def test_a_built_wall_refuses_what_it_cannot_take_and_the_next_one_has_it(tmp_path, monkeypatch, section):
    monkeypatch.setenv("FLAVOUR", "ed")
    (tmp_path / "note").write_text("note")
    policy = {**BOTH, "files": {"read": [tmp_path]}, "env": {"pass": ["FLAVOUR"]}, "limits": {}}
    less = {**policy, section: {"output": 500} if section == "limits" else {}}
    look = f"cat {tmp_path}/note; echo $FLAVOUR; seq 500"
    with Task(policy) as task:
        with task.delegate(policy) as child, child.sandbox() as box:
            with pytest.raises(HostUnsupported, match=section):
                task.narrow(less, drop_tools=["pay"])
            before = box.run(look).stdout
            assert before.startswith(b"noteed\n")
        assert refusals(task) == [None, None]
        task.narrow(less)
        assert len(task.sandbox().run(look).stdout) < len(before)


def test_an_older_child_loses_the_variables_and_the_home_that_its_parent_gave_up(monkeypatch):
    monkeypatch.setenv("FLAVOUR", "ed")
    monkeypatch.setenv("VARIETY", "less")
    with Task({"env": {"pass": ["FLAVOUR", "VARIETY"]}, "files": {"home": "kept"}}) as task:
        grandchild, look = (
            task.delegate(task.policy).delegate(task.policy),
            "echo $FLAVOUR $VARIETY $(ls ~); touch ~/note",
        )
        with grandchild.sandbox() as box:
            box.run(look)
        with grandchild.sandbox() as box:
            assert box.run(look).text == "ed less note\n"
        task.narrow({"env": {"pass": ["VARIETY"]}})
        assert grandchild.sandbox().run(look).text == "less\n"


def test_an_older_child_cannot_start_a_sandbox_on_files_that_its_parent_gave_up(tmp_path):
    with Task({"files": {"read": [tmp_path]}}) as task:
        child = task.delegate(task.policy)
        child.sandbox().close()
        task.narrow({})
        with pytest.raises(PolicyError, match="does not grant"):
            child.sandbox()


ECHOES = """
import socket, sys
line = socket.create_connection((sys.argv[1], int(sys.argv[2])))
while True:
    line.sendall(b"x")
    print(line.recv(1)[0], flush=True)
    if not sys.stdin.readline():
        break
"""


@pytest.mark.parametrize("by_policy", [False, True])
def test_a_dropped_hosts_connections_close_and_the_others_stay(by_policy):
    with Tcp() as gone, Tcp() as kept, Task({"network": [gone.grant("a.test"), kept.grant("b.test")]}) as task:
        box = task.delegate(task.policy).sandbox()
        commands = [[PYTHON, "-c", ECHOES, *each] for each in (("a.test", str(gone.port)), ("b.test", str(kept.port)))]
        clients = [box.spawn(command) for command in commands]
        for client in clients:
            next(client.stream())
        task.narrow(**({"policy": {"network": [kept.grant("b.test")]}} if by_policy else {"drop_hosts": ["a.test"]}))
        for client in clients:
            client.write(b"\n")
            client.close_stdin()
        assert [client.wait(20).exit_code for client in clients] == [1, 0]
        assert (gone.received, kept.received) == (b"x", b"xx")
        assert [box.run(command).exit_code for command in commands] == [1, 0]
        assert gone.connections == 1


@pytest.mark.parametrize("by_policy", [False, True])
def test_a_dropped_secrets_placeholder_stops_working(monkeypatch, by_policy):
    monkeypatch.setenv("KEY", secret := "dummy-secret-0123456789")
    with Http() as server:
        policy = {"network": [server.grant("a.test", secret="KEY")], "secrets": {"KEY": {"from": "env:KEY"}}}
        fetch = f"{need('curl')} -s {server.url('a.test')}"
        with Task(policy) as task, task.sandbox() as box:
            assert box.run(f'{fetch} -H "Authorization: Bearer $KEY"').text == "hello\n"
            task.narrow(**({"policy": {"network": [server.grant("a.test")]}} if by_policy else {"drop_secrets": "KEY"}))
            assert box.run(f'{fetch} -H "Authorization: Bearer $KEY"').denials
            assert box.run(fetch).text == "hello\n"
    assert [each.headers.get("authorization") for each in server.requests] == [f"Bearer {secret}", None]


def test_what_remains_may_repeat_the_rules_and_hashes_of_the_root(tmp_path):
    (tmp_path / "rules.txt").write_text('forbid(principal, action, resource == Tool::"post");')
    tools = {"pay": {**WRITE, "args": {"card": {"hashed": True}}}, "post": WRITE}
    policy = {"tools": tools, "rules": [tmp_path / "rules.txt"]}
    with Task({**policy, "env": {"pass": ["FLAVOUR"]}}) as task:
        task.narrow(policy)
        assert refusals(task) == [None, "rules.rules.txt:1"]
