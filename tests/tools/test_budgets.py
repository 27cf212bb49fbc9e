import asyncio
import math
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import msgspec
import pytest
from support import eventually
from support.gating import echo, entries, refusal

from immure.runtime.saved import spending
from immure.tools import budgets

CALLS, RATE, SUM = "tools.budget.calls", "tools.budget.rate", "tools.budget.sum.amount"
#: Each has room for 25 calls with an amount of 4.
BUDGETS = [{"calls": 25}, {"rate": "25/1h"}, {"sum": {"amount": 103}}]


def paying(task, *amounts):
    return [refusal(echo(task, "pay"), amount=each) for each in amounts]


def child_of(task, **budget):
    return task.delegate({"tools": {"pay": {"operation": "write", "budget": budget}}})


def test_a_denied_call_spends_nothing(granting):
    task = granting(pay={"args": {"amount": {"max": 50}}, "budget": {"calls": 3, "sum": {"amount": 60}}})
    assert paying(task, 51, 50, 11, 10, 0, 0) == ["tools.args.amount", None, SUM, None, None, CALLS]


def test_a_call_that_raises_is_spent(granting):
    pay = granting(pay={"budget": {"calls": 1}}).tool(lambda: 1 / 0, name="pay")
    with pytest.raises(ZeroDivisionError):
        pay()
    assert refusal(pay) == CALLS


@pytest.mark.parametrize("budget", [*BUDGETS, {"calls": 25, "per": "1h"}])
def test_a_task_that_continues_another_has_what_that_left(granting, budget):
    first, second = (granting(pay={"budget": budget}) for _ in range(2))
    paying(first, *[4] * 23)
    stored = msgspec.json.encode(spending.of(first._runtime.scope))
    spending.restore(second._runtime.scope, msgspec.json.decode(stored, type=list[spending.LayerUse]))
    assert [each is None for each in paying(second, 4, 4, 4)] == [True, True, False]


def test_a_budget_of_nothing_allows_nothing(granting):
    assert [paying(granting(pay={"budget": {"calls": calls}}), 1) for calls in (0, 1)] == [[CALLS], [None]]


def test_sums_are_exact_in_decimal_and_count_each_item(granting):
    task = granting(pay={"budget": {"sum": {"amount": 0.6}}})
    assert paying(task, 0.1, 0.2, [0.2, 0.2], [Decimal("0.1"), 0.2], 1e-300) == [None, None, SUM, None, SUM]


def test_no_amount_gives_room_back(granting):
    task = granting(pay={"budget": {"sum": {"amount": 10}}})
    odd = [-1, [11, -1], math.nan, -math.inf, math.inf, "1", None, True, {"a": 1}]
    assert paying(task, *odd, 10, 1) == [SUM] * len(odd) + [None, SUM]


def test_a_rate_is_a_sliding_window(granting, monkeypatch):
    task, found = granting(pay={"budget": {"rate": "2/1m"}}), []
    for now in (0, 50, 59, 60, 61, 110):
        monkeypatch.setattr(budgets, "time", types.SimpleNamespace(monotonic=lambda now=now: now))
        found += paying(task, 1)
    assert found == [None, None, RATE, None, RATE, None]


@pytest.fixture
def restless():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_budget_is_exact_across_threads_and_children(granting, budget, restless):
    task, ready, paid = granting(pay={"budget": budget}), threading.Barrier(8), []
    family = [task, *(child_of(task) for _ in range(7))]

    def spend(member):
        pay = member.tool(lambda amount: paid.append(amount), name="pay")
        ready.wait(20)
        return [refusal(pay, 4) for _ in range(15)].count(None)

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(spend, family)) == len(paid) == 25
    assert [each["decision"] for member in family for each in entries(member, "write")].count("allow") == 25


@pytest.mark.parametrize("budget", BUDGETS)
def test_a_budget_is_exact_across_coroutines(granting, budget):
    @granting(pay={"budget": budget}).tool
    async def pay(amount):
        return await asyncio.sleep(0, amount)

    async def main():
        return await asyncio.gather(*(pay(4) for _ in range(60)), return_exceptions=True)

    assert asyncio.run(main()).count(4) == 25


def test_room_that_goes_while_a_person_thinks_is_not_spent_twice(granting):
    both_asked = threading.Event()

    def approver(question):
        return both_asked.wait(20)

    task = granting(approver=approver, pay={"ask": True, "budget": {"calls": 1}})
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(paying, task, amount) for amount in (1, 2)]
        eventually(lambda: len(entries(task, "write")) == 2)
        both_asked.set()
        assert {call.result()[0] for call in calls} == {None, CALLS}


def test_a_refused_question_spends_nothing_and_a_spent_budget_asks_nothing(granting):
    answers = [False, True, True]
    task = granting(approver=lambda question: answers.pop(0), pay={"ask": True, "budget": {"calls": 1}})
    assert (paying(task, 1, 2, 3), answers) == (["tools.ask", None, CALLS], [True])


def test_a_child_spends_its_own_budget_and_its_parents(granting):
    task = granting(pay={"budget": {"sum": {"amount": 10}}})
    with child_of(task, calls=1) as child:
        assert paying(child, 11, 4, 4) == [SUM, None, CALLS]
    assert paying(child_of(task, sum={"amount": 100}), 7, 5) == [SUM, None]
    assert paying(task, 2, 1) == [SUM, None]
