"""Calling the task's tools from inside its sandbox."""

import asyncio
import contextlib
import itertools
import json
import sys
import threading

import pytest
from support import eventually
from support.leaks import require_no_leak
from support.person import Person, decisions
from support.processes import inside

from immure import AsyncTask, Denied, PolicyError, Task
from immure.runtime.features import tools as tool_server

READ = {"operation": "read"}
SECRET = "dummy-toolbox-9f3b7d1c5e2a8046"
SCRIPT = ["python3", "/run/immure/python/immure_tools.py"]
CONNECT = """import socket
def connect():
    line = socket.socket(socket.AF_UNIX)
    line.connect("\\0immure-tools")
    return line
"""


@pytest.fixture
def task():
    with contextlib.ExitStack() as stack:
        yield lambda tools, approver=None, **more: stack.enter_context(
            Task({"tools": tools, **more}, approver=approver)
        )


def noting(task, name):
    """Wraps a tool, and returns the list of the amounts that it is run with."""
    ran = []
    task.tool(lambda amount=0: ran.append(amount) or "done", name=name)
    return ran


def call(box, expression):
    """The value, or the rule that denied it, or the tool's error."""
    code = f"""try: got = {expression}
except tools.Denied as denied: got = denied.rule
except tools.ToolError as error: got = str(error)
got,"""
    result = box.run_code(code, timeout=30)
    assert result.error is None, result
    return eval(result.value)[0]


@pytest.mark.parametrize("preload", [[], ["json"]], ids=["cold", "warm"])
def test_a_granted_tool_runs_outside_and_is_recorded_as_called_from_inside(task, tmp_path, preload):
    (tmp_path / "outside").write_text("only the host has this")
    root = task({"look": READ}, python={"preload": preload})
    box = root.sandbox()

    @root.tool
    def look(name, count=4):
        """Read a file."""
        return {"text": (tmp_path / name).read_text()[:count]}

    assert call(box, "tools.look('outside')") == look("outside") == {"text": "only"}
    assert not box.files.exists(tmp_path / "outside")
    assert [each.get("from") for each in decisions(root, "read")] == ["inside", None]
    assert box.run_code("tools").value == "look(name, count): Read a file."
    assert json.loads(box.run([*SCRIPT, "look", '{"name": "outside", "count": 2}']).stdout) == {"text": "on"}
    assert box.run([*SCRIPT, "other"]).stderr.startswith(b"Denied: ")


def test_a_sandbox_without_tools_has_nothing_to_call(task, box):
    connect = "socket.socket(socket.AF_UNIX).connect('\\0immure-tools')"
    assert (inside(task({"look": READ}).sandbox(), connect), inside(box, connect)) == ("ok", "ECONNREFUSED")


def test_what_is_not_granted_is_denied_and_never_runs(task):
    root = task({"pay": {"operation": "write", "args": {"amount": {"max": 5}}}, "absent": READ})
    paid, stolen, box = noting(root, "pay"), noting(root, "steal"), root.sandbox()
    assert call(box, "tools.pay(5)") == "done"
    assert {call(box, f"tools.pay({each})") for each in ("6", "'5'", "float('nan')")} == {"tools.args.amount"}
    assert call(box, "tools.steal()") == call(box, "tools.unheard_of()") == "tools.unlisted"
    assert "never given" in call(box, "tools.absent()") and call(box, "dir(tools)") == ["pay"]
    root.narrow(drop_tools=["pay"])
    assert (call(box, "tools.pay(1)"), call(box, "dir(tools)")) == ("task.narrowed", [])
    assert (paid, stolen, len(decisions(root, "tool"))) == ([5], [], 2)


def test_a_call_that_needs_approval_runs_only_on_a_yes(task):
    root = task({"pay": {"operation": "write", "ask": True}}, person := Person(False))
    paid, box = noting(root, "pay"), root.sandbox()
    assert call(box, "tools.pay(1)") == "tools.ask"
    person.says = True
    assert call(box, "tools.pay(2)") == "done"
    assert (paid, [question.arguments for question in person.asked]) == ([2], [{"amount": 1}, {"amount": 2}])


@pytest.mark.parametrize("how", ["close", "rollback", "kill", "time-out"])
def test_a_question_is_withdrawn_when_its_caller_has_gone(task, how):
    with Person() as person:
        root = task({"pay": {"operation": "write", "ask": True}}, person)
        paid, box = noting(root, "pay"), root.sandbox()
        mark = box.checkpoint()
        if how == "time-out":
            assert box.run_code("tools.pay()", timeout=0.5).ended == "time"
        else:
            caller = box.spawn([*SCRIPT, "pay"])
        question = person.next()
        {"close": box.close, "rollback": lambda: box.rollback(mark), "kill": lambda: caller.kill()}.get(how, bool)()
        eventually(lambda: len(decisions(root, "write")) == 2)
        person.answer(question, True)
        assert ([each["decision"] for each in decisions(root, "write")], paid) == (["ask", "deny"], [])


def test_one_budget_covers_calls_from_both_sides(task):
    root = task({"pay": {"operation": "write", "budget": {"calls": 10}}})
    paid, box = noting(root, "pay"), root.sandbox()
    outside = root.tool(lambda amount=0: paid.append(amount), name="pay")
    outside()
    box.run_code(
        "import concurrent.futures as f\nf.wait([f.ThreadPoolExecutor().submit(tools.pay) for _ in range(30)])"
    )
    assert (len(paid), call(box, "tools.pay()")) == (10, "tools.budget.calls")
    with pytest.raises(Denied, match="budget"):
        outside()


def test_a_call_from_inside_labels_the_task_and_is_held_to_its_labels(task):
    root = task({"inbox": {**READ, "labels": ["untrusted"]}, "pay": {"operation": "write"}})
    paid, _, box = noting(root, "pay"), noting(root, "inbox"), root.sandbox()
    assert [call(box, f"tools.{name}()") for name in ("pay", "inbox", "pay")] == ["done", "done", "labels.untrusted"]
    assert (root.labels, paid) == ({"untrusted"}, [0])


def test_ambient_arguments_cannot_be_given(task):
    root = task({"query": READ, "loose": READ})
    query = root.tool(lambda text, user="guest": user, name="query", ambient=["user"])
    root.tool(lambda **options: options, name="loose", ambient=["user"])
    box = root.sandbox()
    assert (query("x", "admin"), call(box, "tools.query('x')")) == ("admin", "guest")
    for given in ("query('x', 'admin')", "query('x', user='admin')", "loose(user='admin')"):
        assert "cannot be given from inside" in call(box, f"tools.{given}")
    assert "user" not in box.run_code("tools").value


def test_secrets_are_concealed_in_results_errors_and_denials(task, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    root = task(
        dict.fromkeys(("tell", "fail", "refuse"), READ),
        secrets={"TOKEN": {"from": "env:TOKEN"}},
        network=[{"host": "api.test", "secret": "TOKEN"}],
    )
    tell = root.tool(lambda: {SECRET: [f"is {SECRET}", SECRET.encode(), ValueError(SECRET)]}, name="tell")

    @root.tool
    def fail(padding):
        raise ValueError(padding + SECRET)

    root.tool(lambda: root.tool(lambda: None, name=SECRET)(), name="refuse")
    box = root.sandbox()
    assert SECRET in tell()
    said = [call(box, "tools.tell()"), box.run_code("tools.refuse()").error.message]
    # However the error is cut to its length, no part of the secret is left at the end.
    said += [call(box, f"tools.fail('x' * {length})") for length in (0, *range(9940, 10_000, 5))]
    assert all(said) and SECRET[:8] not in repr(said)


def test_every_kind_of_function_can_be_called_and_none_can_end_the_service(task):
    root = task(dict.fromkeys(("later", "several", "stream", "endless", "leave"), READ))

    @root.tool
    async def later():
        return 1

    @root.tool
    def several():
        yield from (1, 2)

    @root.tool
    async def stream():
        yield 3

    @root.tool
    def endless():
        yield from itertools.islice(counted, 500_000)

    counted, box = itertools.count(), root.sandbox()
    root.tool(lambda: sys.exit(2), name="leave")
    assert call(box, "tools.leave()") == "SystemExit: 2"
    assert "more than 100,000 values" in call(box, "tools.endless()") and next(counted) == 100_000
    assert call(box, "tools.later(), tools.several(), tools.stream()") == (1, [1, 2], [3])
    assert call(box, "tools.later(1)").startswith("TypeError")


def test_an_async_tool_runs_on_the_loop_of_its_task():
    async def main():
        async with AsyncTask({"tools": {"where": READ}}) as root:
            loop = asyncio.get_running_loop()

            @root.tool
            async def where():
                return asyncio.get_running_loop() is loop

            return (await root.sandbox().run_code("tools.where()", timeout=20)).value

    assert asyncio.run(main()) == "True"


def test_a_malformed_or_vast_call_is_refused(task):
    root = task({"echo": READ})
    root.tool(lambda text: text, name="echo")
    box = root.sandbox()
    box.run_code(
        CONNECT + "def say(data):\n line = connect(); line.sendall(data); line.shutdown(1); return line.recv(999)"
    )
    for data in (b"nonsense\n", b"[]\n", b'{"tool": 1}\n', b'{"tool": "echo"}', b"[" * 5000 + b"\n", b"\xff\n"):
        assert b"one line of JSON" in call(box, f"say({data})")
    assert "one line of JSON" in call(box, "tools.echo('x' * 3_000_000)")
    proper = b'{"tool": "echo", "args": [1]}\n'
    assert call(box, f"say({proper})") == b'{"value": 1}\n'
    assert call(box, "tools['\\udc80' * 999]()") == "tools.unlisted"
    assert call(box, "tools.echo('\\udc80')") == "\udc80"


def test_a_flood_of_connections_holds_only_so_many_threads(task):
    def serving():
        return sum(thread.name == "immure-tool" for thread in threading.enumerate())

    root = task({"one": READ})
    noting(root, "one")
    flooding, other = root.sandbox(), root.sandbox()
    flooding.run_code(CONNECT + "lines = [connect() for _ in range(40)]", timeout=20)
    eventually(lambda: serving() >= tool_server.MAX_AT_ONCE)
    assert call(other, "tools.one()") == "done"
    eventually(lambda: serving() == tool_server.MAX_AT_ONCE)
    flooding.close()
    eventually(lambda: not serving())


def test_a_flood_of_calls_is_slowed_and_those_that_wait_end_with_the_sandbox(task, monkeypatch):
    monkeypatch.setattr(tool_server, "BURST", 20 << 10)
    monkeypatch.setattr(tool_server, "RATE", 1e-6)  # The burst then takes longer to earn than any machine has been up.
    root = task({"one": READ})
    ran, box = noting(root, "one"), root.sandbox()
    flood = """lines = [connect() for _ in range(30)]
for line in lines: line.sendall(b'{"tool": "one"}\\n')"""
    box.run_code(CONNECT + flood, timeout=20)
    eventually(lambda: len(ran) >= 20)
    box.close()
    eventually(lambda: all(thread.name != "immure-tool" for thread in threading.enumerate()))
    assert len(ran) == 20


def test_calls_leak_nothing(task):
    root = task({"one": READ})
    ran = noting(root, "one")

    def work():
        with root.sandbox() as box:
            box.run_code("[tools.one() for _ in range(10)]")

    require_no_leak(work, 5)
    assert len(ran) == 60


def test_a_childs_sandbox_has_only_the_childs_grants(task):
    pay = {"operation": "write", "args": {"amount": {"max": 100}}}
    root = task({"pay": pay, "admin": {"operation": "admin"}})
    paid, administered = noting(root, "pay"), noting(root, "admin")
    child = root.delegate({"tools": {"pay": {**pay, "args": {"amount": {"max": 5}}}}})
    box = child.sandbox()
    attempts = ["tools.pay(5)", "tools.pay(50)", "tools.admin()"]
    assert [call(box, each) for each in attempts] == ["done", "tools.args.amount", "tools.unlisted"]
    assert (paid, administered, call(box, "dir(tools)"), len(decisions(child, "write"))) == ([5], [], ["pay"], 2)
    assert [call(root.sandbox(), each) for each in attempts] == ["done"] * 3


@pytest.mark.parametrize("narrows", [False, True], ids=["control", "narrowed"])
def test_a_delegation_that_is_under_way_does_not_keep_a_variable_that_is_dropped(task, tmp_path, monkeypatch, narrows):
    def approve(question):
        if narrows:
            root.narrow({})
        return True

    monkeypatch.setenv("PASSED", "dummy-passed")
    (tmp_path / "rules.cedar").write_text('@ask("why") forbid(principal, action == Action::"task.delegate", resource);')
    passing = {"env": {"pass": ["PASSED"]}}
    root = task({}, approve, rules=[str(tmp_path / "rules.cedar")], **passing)
    if narrows:
        with pytest.raises(PolicyError, match="PASSED"):
            root.delegate(passing)
        assert [each["decision"] for each in decisions(root, "task.delegate")] == ["ask", "allow"]
    else:
        assert root.delegate(passing).sandbox().run("echo $PASSED").text == "dummy-passed\n"
