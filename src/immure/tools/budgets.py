"""Tool budgets: limits on the number of calls, on their rate, and on the sum of an argument.

A layer is one of the policies that a call must pass. A call is charged to every layer, or to none.
"""

import collections
import time
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated

import msgspec

from immure.gate import Denial, Layer
from immure.policy.sections.tools import ToolBudget
from immure.tools.arguments import Exact, amount, items

_NO_BUDGET = ToolBudget()


class _Account:
    def __init__(self, budget: ToolBudget) -> None:
        self.budget = budget
        self.calls = 0
        self.sums: dict[str, Exact] = dict.fromkeys(budget.sum, 0)
        self.window = budget.rate.seconds if budget.rate else 0
        #: The times of the most recent calls, for the rate limit.
        self.latest: collections.deque[float] = collections.deque(maxlen=budget.rate.calls if budget.rate else 0)
        #: For a budget with a `per` window: the time and the amounts of each call that is still within it.
        self.counted: collections.deque[tuple[float, Mapping[str, Exact]]] = collections.deque()

    def expire(self, now: float) -> None:
        while self.counted and self.counted[0][0] + (self.budget.per or 0) <= now:
            amounts = self.counted.popleft()[1]
            self.calls -= 1
            for name in self.sums:
                self.sums[name] -= amounts.get(name, 0)

    def shortfall(self, amounts: Mapping[str, Exact], now: float) -> tuple[str, str] | None:
        """Return the key of the budget that a call would exceed and the reason, or None if the call fits."""
        self.expire(now)
        budget = self.budget
        per = f" in {self.budget.per:g} s" if self.budget.per else ""
        if budget.calls is not None and self.calls >= budget.calls:
            return "calls", f"it would pass the budget of {budget.calls} calls{per}"
        if budget.rate and len(self.latest) == self.latest.maxlen and (wait := self.latest[0] + self.window - now) > 0:
            return "rate", f"it would pass the rate of {budget.rate}; there is room again in {wait:.1f} s"
        for name, most in budget.sum.items():
            if amounts[name] > (left := (amount(most) or 0) - self.sums[name]):
                reason = f"it would pass the budget of {most} for `{name}`{per}, of which {float(left):g} is left"
                return f"sum.{name}", reason
        return None

    def spend(self, amounts: Mapping[str, Exact], now: float) -> None:
        self.latest.append(now)
        self.count(amounts, now)

    def count(self, amounts: Mapping[str, Exact], when: float) -> None:
        self.calls += 1
        for name in self.sums:
            self.sums[name] += amounts.get(name, 0)
        if self.budget.per:
            self.counted.append((when, amounts))


class Spent(msgspec.Struct, frozen=True):
    """The calls that lie within a budget's windows, each by its age in seconds."""

    latest: list[float]
    #: The amounts are fractions, as text.
    counted: list[tuple[float, dict[str, Annotated[str, msgspec.Meta(pattern=r"^\d{1,700}(/[1-9]\d{0,700})?\Z")]]]]

    def older_by(self, seconds: float) -> "Spent":
        return Spent([age + seconds for age in self.latest], [(age + seconds, each) for age, each in self.counted])


def spending(layer: Layer, now: float) -> dict[str, Spent]:
    """Return what each tool has spent, for the device ledger to store across a restart of the gateway."""
    return {
        name: Spent(
            [now - when for when in account.latest],
            [(now - when, {key: str(each) for key, each in amounts.items()}) for when, amounts in account.counted],
        )
        for name, account in _accounts(layer).items()
    }


def restore(layer: Layer, spent: Mapping[str, Spent], now: float) -> None:
    """Charge a layer's budgets with what `spending` returned before a restart."""
    for name in spent.keys() & layer.policy.tools.keys():
        account = _account(layer, name)
        account.latest.extend(now - age for age in spent[name].latest)
        for age, amounts in spent[name].counted:
            account.count({key: Fraction(each) for key, each in amounts.items()}, now - age)


class Total(msgspec.Struct, frozen=True):
    """All that a tool has spent of a budget that has no window. The sums are fractions, as text."""

    calls: int
    sums: dict[str, str]


def totals(layer: Layer) -> dict[str, Total]:
    return {
        name: Total(account.calls, {key: str(each) for key, each in account.sums.items()})
        for name, account in _accounts(layer).items()
        if not account.budget.per
    }


def restore_totals(layer: Layer, spent: Mapping[str, Total]) -> None:
    """Charge a layer's budgets with what `totals` returned for an earlier task."""
    for name in spent.keys() & layer.policy.tools.keys():
        if not (account := _account(layer, name)).budget.per:
            account.calls = spent[name].calls
            account.sums = {key: Fraction(spent[name].sums.get(key, 0)) for key in account.sums}


def charge(layers: Sequence[Layer], tool: str, values: Mapping[str, object], commit: bool) -> Denial | None:
    """Check a call against every budget, and with `commit` spend from them. The caller holds the tree's lock."""
    accounts = [(layer, _account(layer, tool)) for layer in layers if layer.policy.tools[tool].budget != _NO_BUDGET]
    amounts: dict[str, Exact] = {}
    now = time.monotonic()
    for layer, account in accounts:
        for name in account.sums.keys() - amounts.keys():
            parts = [amount(item) for item in items(values.get(name))]
            if any(part is None or part < 0 for part in parts):
                return Denial(tool, f"tools.budget.sum.{name}", f"`{name}` must be a finite number, and not negative")
            amounts[name] = sum(part for part in parts if part is not None)
        if shortfall := account.shortfall(amounts, now):
            fix = f"raise `budget.{shortfall[0]}` in {layer.describe(f'[tools.{tool}]')}"
            return Denial(tool, f"tools.budget.{shortfall[0]}", shortfall[1], fix)
    if commit:
        for _, account in accounts:
            account.spend(amounts, now)
    return None


def _accounts(layer: Layer) -> dict[str, _Account]:
    return {name: _account(layer, name) for name, tool in layer.policy.tools.items() if tool.budget != _NO_BUDGET}


def _account(layer: Layer, tool: str) -> _Account:
    if (key := ("tool", tool)) not in layer.spent:
        layer.spent[key] = _Account(layer.policy.tools[tool].budget)
    account: _Account = layer.spent[key]
    return account
