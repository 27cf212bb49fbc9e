"""Calls, rates and sums, charged to every layer at once or to none."""

import collections
import time
from collections.abc import Mapping, Sequence

from immure.gate import Denial, Layer
from immure.policy.tools import ToolBudget
from immure.tools.arguments import Exact, amount, items

_NONE = ToolBudget()


class _Account:
    def __init__(self, budget: ToolBudget) -> None:
        self.budget = budget
        self.calls = 0
        self.sums: dict[str, Exact] = dict.fromkeys(budget.sum, 0)
        self.window = budget.rate.seconds if budget.rate else 0
        self.latest: collections.deque[float] = collections.deque(maxlen=budget.rate.calls if budget.rate else 0)

    def shortfall(self, amounts: Mapping[str, Exact], now: float) -> tuple[str, str] | None:
        """The budget's key, and the reason."""
        budget = self.budget
        if budget.calls is not None and self.calls >= budget.calls:
            return "calls", f"it would pass the budget of {budget.calls} calls"
        if budget.rate and len(self.latest) == self.latest.maxlen and (wait := self.latest[0] + self.window - now) > 0:
            return "rate", f"it would pass the rate of {budget.rate}; there is room again in {wait:.1f} s"
        for name, most in budget.sum.items():
            if amounts[name] > (left := (amount(most) or 0) - self.sums[name]):
                return (
                    f"sum.{name}",
                    f"it would pass the budget of {most} for `{name}`, of which {float(left):g} is left",
                )
        return None

    def take(self, amounts: Mapping[str, Exact], now: float) -> None:
        self.calls += 1
        self.latest.append(now)
        for name in self.sums:
            self.sums[name] += amounts[name]


def charge(layers: Sequence[Layer], tool: str, values: Mapping[str, object], takes: bool) -> Denial | None:
    """The caller holds the tree's lock."""
    accounts = [(layer, _account(layer, tool)) for layer in layers if layer.policy.tools[tool].budget != _NONE]
    amounts: dict[str, Exact] = {}
    now = time.monotonic()
    for layer, account in accounts:
        for name in account.sums.keys() - amounts.keys():
            parts = [amount(item) for item in items(values.get(name))]
            if any(part is None or part < 0 for part in parts):
                return Denial(tool, f"tools.budget.sum.{name}", f"`{name}` must be a finite number, and not negative")
            amounts[name] = sum(filter(None, parts))
        if shortfall := account.shortfall(amounts, now):
            fix = f"raise `budget.{shortfall[0]}` in {layer.describe(f'[tools.{tool}]')}"
            return Denial(tool, f"tools.budget.{shortfall[0]}", shortfall[1], fix)
    for _, account in accounts if takes else ():
        account.take(amounts, now)
    return None


def _account(layer: Layer, tool: str) -> _Account:
    if (key := ("tool", tool)) not in layer.spent:
        layer.spent[key] = _Account(layer.policy.tools[tool].budget)
    account: _Account = layer.spent[key]
    return account
