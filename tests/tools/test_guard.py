import asyncio
import contextlib
import functools
import inspect
import threading
import typing

import pytest
from support import record
from support.gating import echo, entries, refusal
from support.servers import Http

from immure import Approval, AsyncTask, Denied, PolicyError, Task

BODIES = []


def plain(amount: int, *, note: str = "") -> int:
    """Pay somebody."""
    BODIES.append(amount)
    return amount


async def awaited(amount: int, *, note: str = "") -> int:
    """Pay somebody."""
    return plain(amount)


def generated(amount: int, *, note: str = ""):
    """Pay somebody."""
    yield plain(amount)


async def streamed(amount: int, *, note: str = ""):
    """Pay somebody."""
    yield plain(amount)


async def drained(stream):
    return [each async for each in stream]


FINISH = {
    plain: lambda result: result,
    awaited: asyncio.run,
    generated: lambda results: sum(results),
    streamed: lambda results: sum(asyncio.run(drained(results))),
}
every_kind = pytest.mark.parametrize("function", FINISH)


@every_kind
def test_a_framework_sees_the_same_function(granting, function):
    tool = granting().tool(function)
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    for look in (inspect.signature, inspect.getdoc, typing.get_type_hints, lambda each: each.__name__, *kinds):
        assert look(tool) == look(function)


@every_kind
def test_the_body_runs_only_when_the_call_is_allowed(granting, function):
    task = granting(pay={"args": {"amount": {"max": 10}}})
    pay, unlisted = task.tool(function, name="pay"), task.tool(function)
    BODIES.clear()
    assert FINISH[function](pay(10)) == 10
    assert refusal(lambda: FINISH[function](pay(11))) == "tools.args.amount"
    assert refusal(lambda: FINISH[function](unlisted(1))) == "tools.unlisted"
    assert BODIES == [10]
    assert len(entries(task, "tool.end")) == 1


@every_kind
def test_nothing_runs_after_the_task_has_ended(granting, function):
    task = granting(pay={})
    pay = task.tool(function, name="pay")
    assert FINISH[function](pay(1)) == 1
    task.close()
    assert refusal(lambda: FINISH[function](pay(1))) == "task.ended"


def test_a_generator_is_judged_when_its_body_would_start(granting):
    task = granting(generated={})
    first, second = task.tool(generated)(1), task.tool(generated)(2)
    assert list(first) == [1]
    task.narrow(drop_tools=["generated"])
    assert refusal(list, second) == "task.narrowed"


def test_a_generator_can_be_sent_to_and_thrown_into_and_returns(granting):
    task = granting(talk={})

    @task.tool
    def talk():
        heard = yield "ready"
        try:
            yield heard
        except KeyError:
            yield "caught"
        return "done"

    talking = talk()
    assert [next(talking), talking.send("hello"), talking.throw(KeyError())] == ["ready", "hello", "caught"]
    assert not entries(task, "tool.end")
    with pytest.raises(StopIteration, match="done"):
        next(talking)
    assert len(entries(task, "tool.end")) == 1


def test_a_generator_that_is_left_early_cleans_up_and_has_not_failed(granting):
    task, cleaned = granting(count={}), []

    @task.tool
    def count():
        try:
            yield from range(5)
        finally:
            cleaned.append(True)

    with contextlib.closing(count()) as counting:
        next(counting)
    assert cleaned
    assert ["raised" in each for each in entries(task, "tool.end")] == [False]


def test_an_async_task_gates_tools_too():
    async def main():
        async with AsyncTask({"tools": {"awaited": {"operation": "read", "budget": {"calls": 1}}}}) as task:
            tool = task.tool(awaited)
            return await asyncio.gather(tool(1), tool(2), return_exceptions=True)

    first, second = asyncio.run(main())
    assert (first, second.rule) == (1, "tools.budget.calls")


def test_partials_and_callable_objects_are_tools(granting):
    class Payer:
        async def __call__(self, amount):
            return amount

    task = granting(plain={}, pay={})
    assert task.tool(functools.partial(plain, note="rent"))(3) == 3
    assert asyncio.run(task.tool(name="pay")(Payer())(4)) == 4
    with pytest.raises(TypeError, match="no name"):
        task.tool(Payer())


def test_a_method_acts_on_its_own_object(granting):
    task = granting(deposit={"args": {"amount": {"max": 5}}})

    class Account:
        total = 0

        @task.tool
        def deposit(self, amount):
            self.total += amount

    account = Account()
    account.deposit(5)
    assert refusal(account.deposit, 6) == "tools.args.amount"
    assert account.total == 5


def test_an_argument_is_checked_however_it_is_passed(granting):
    task = granting(pay={"args": {name: {"max": 1} for name in ("first", "second", "rest", "named", "extra")}})

    @task.tool
    def pay(first, /, second, *rest, named=2, **more):
        return first, second, rest, named, more

    assert pay(0, 1, 1, 0, named=1, extra=1) == (0, 1, (1, 0), 1, {"extra": 1})
    assert refusal(pay, 2, 1, named=1, extra=1) == "tools.args.first"
    assert refusal(pay, 1, second=2, named=1, extra=1) == "tools.args.second"
    assert refusal(pay, 1, 1, 1, 2, named=1, extra=1) == "tools.args.rest"
    assert refusal(pay, 1, 1, extra=1) == "tools.args.named"
    assert refusal(pay, 1, 1, named=1, extra=2) == refusal(pay, 1, 1, named=1) == "tools.args.extra"
    with pytest.raises(TypeError, match="two values"):
        pay(2, 1, first=1, named=1, extra=1)


def test_the_function_gets_what_was_checked_even_if_the_caller_changes_it(granting):
    given = [{"to": "bob"}]

    def approver(question):
        given[0]["to"] = question.arguments["orders"][0]["to"] = "eve"
        return True

    assert echo(granting(approver=approver, pay={"ask": True}), "pay")(orders=given) == {"orders": [{"to": "bob"}]}
    assert given == [{"to": "eve"}]


def test_a_default_keeps_its_identity(granting):
    missing, usual_lock = object(), threading.Lock()

    @granting(find={}).tool
    def find(words, limit=missing, lock=usual_lock):
        return limit is missing, lock is usual_lock

    assert find(["a"]) == (True, True)


def test_what_cannot_be_copied_is_denied_unless_it_is_ambient(granting):
    task, lock = granting(query={}), threading.Lock()

    def query(connection, text):
        return connection

    with pytest.raises(Denied, match="ambient"):
        task.tool(query)(lock, "a")
    assert task.tool(query, ambient=["connection"])(lock, "b") is lock
    assert entries(task, "write")[-1]["arguments"] == {"text": "b"}


def test_a_frameworks_context_is_ambient(granting):
    context = type("RunContext", (), {"__module__": "pydantic_ai.tools"})()
    lookalike = type("RunContext", (), {"__module__": "elsewhere"})()
    tool = echo(granting(look={}), "look")
    assert tool(context=context)["context"] is context
    assert tool(context=lookalike)["context"] is not lookalike


def test_a_check_that_could_never_apply_is_an_error_when_wrapping(granting):
    with pytest.raises(PolicyError, match="no argument `amuont`; did you mean `amount`"):
        granting(plain={"args": {"amuont": {"max": 1}}}).tool(plain)
    with pytest.raises(PolicyError, match="cannot be ambient"):
        granting(plain={"budget": {"sum": {"amount": 1}}}).tool(plain, ambient=["amount"])
    with pytest.raises(TypeError, match="does not take"):
        granting(plain={}).tool(plain, ambient="connection")


def test_endless_arguments_are_denied(granting):
    tool, loop = echo(granting(put={}), "put"), []
    loop.append(loop)
    wide = functools.reduce(lambda inner, _: [inner, inner], range(40), [])
    assert [refusal(tool, value=each) for each in (loop, wide, 1 << 5000)] == ["tools.arguments"] * 3
    assert refusal(tool, value=[[0] * 100] * 100) is None


def test_the_record_has_the_arguments_and_the_outcome_but_no_result(granting):
    task = granting(divide={"operation": "admin"})
    divide = task.tool(lambda by: f"result-{6 // by}", name="divide")
    assert divide(2) == "result-3"
    with pytest.raises(ZeroDivisionError):
        divide(0)
    lines = [(each["operation"], each.get("arguments"), each.get("raised")) for each in record(task.id)[1:]]
    assert lines == [
        ("admin", {"by": 2}, None),
        ("tool.end", None, None),
        ("admin", {"by": 0}, None),
        ("tool.end", None, "ZeroDivisionError"),
    ]
    assert "result-3" not in str(record(task.id))


def test_odd_and_long_arguments_are_recorded_in_short_and_passed_whole(granting):
    task = granting(put={})
    given = {"text": "x" * 50_000, "rows": list(range(500)), "odd": [float("inf"), b"\xff", {1: 2}], "seq": "\ud800"}
    assert echo(task, "put")(**given) == given
    (entry,) = entries(task, "write")
    assert len(entry["arguments"]["text"]) < 2100
    assert entry["arguments"]["rows"][-2:] == [99, "(400 more)"]
    assert entry["arguments"]["odd"] == ["inf", "\udcff", {"1": 2}]


def test_a_secret_in_an_argument_stays_out_of_the_record(monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "dummy-secret-0123456789")
    with Http() as server:
        policy = {
            "tools": {"put": {"operation": "write"}},
            "network": [server.grant("api.test", secret="TOKEN")],
            "secrets": {"TOKEN": {"from": "env:TOKEN"}},
        }
        with Task(policy) as task:
            assert echo(task, "put")(headers={secret: [f"Bearer {secret}"]})["headers"][secret]
    assert "Bearer" in str(record(task.id))
    assert secret not in str(record(task.id))


def test_a_secret_in_an_argument_stays_out_of_the_question(monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "dummy-secret-0123456789")
    policy = {
        "tools": {"put": {"operation": "write", "ask": True}},
        "network": [{"host": "api.test", "secret": "TOKEN"}],
        "secrets": {"TOKEN": {"from": "env:TOKEN"}},
    }
    asked, shown = [], "[the secret TOKEN]"
    with Task(policy, approver=lambda question: asked.append(question.arguments) or Approval(for_task=True)) as task:
        for text in (secret, shown, shown, secret):
            assert echo(task, "put")(headers={text: [text]}) == {"headers": {text: [text]}}
    assert asked == [{"headers": {shown: [shown]}}] * 3


def test_outside_a_class_an_argument_called_cls_is_the_models_choice(granting):
    asked = []

    @granting(approver=lambda question: asked.append(question.arguments) or True, book={"ask": True}).tool
    def book(cls, seats):
        return cls

    assert (book("first", 2), asked) == ("first", [{"cls": "first", "seats": 2}])
