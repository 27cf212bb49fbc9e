"""What a task has used of its budgets, in a form that can be stored and charged to a task that continues it."""

import time

import msgspec

from immure.gate import Layer, Scope
from immure.policy import NetworkGrant
from immure.policy.sections.previews import Previews
from immure.tools import budgets

#: The start of 1970 on the monotonic clock. Calls are dated from it, so that their windows run on between two tasks.
_EPOCH = time.monotonic() - time.time()


class _HostUse(msgspec.Struct):
    host: str
    ports: tuple[int, ...]
    budget: str
    amount: int


class LayerUse(msgspec.Struct):
    """What has been used of the budgets of one policy."""

    is_ceiling: bool
    hosts: list[_HostUse]
    #: What previews have used, by the budget's name.
    previews: dict[str, int]
    #: By tool: the calls within its windows, and what counts towards a budget that has no window.
    recent: dict[str, budgets.Spent]
    totals: dict[str, budgets.Total]


def charged_layers(scope: Scope) -> tuple[Layer, ...]:
    """Return a task's first policy and its ceilings, which are charged for all that its narrowed policies are."""
    return scope.layers[len(scope.policies) - 1 :]


def of(scope: Scope) -> list[LayerUse]:
    """Return what has been used of the `charged_layers`."""
    with scope.tree.lock:
        return [_use_of(layer) for layer in charged_layers(scope)]


def _use_of(layer: Layer) -> LayerUse:
    use = LayerUse(layer.is_ceiling, [], {}, budgets.spending(layer, _EPOCH), budgets.totals(layer))
    for key, amount in layer.spent.items():
        match key:
            case (NetworkGrant() as grant, str(budget)):
                use.hosts.append(_HostUse(str(grant.host), tuple(grant.ports), budget, amount))
            case (Previews(), str(budget)):
                use.previews[budget] = amount
    return use


def restore(scope: Scope, used: list[LayerUse]) -> None:
    """Charge a new task's budgets. Its policies may have changed, so entries are matched by host and by tool."""
    with scope.tree.lock:
        for layer in scope.layers:
            alike = [each for each in used if each.is_ceiling == layer.is_ceiling]
            for use in (use for each in alike for use in each.hosts):
                for grant in layer.policy.network:
                    if grant.host == use.host and set(grant.ports) & set(use.ports):
                        _raise_to(layer, (grant, use.budget), use.amount)
            for budget, amount in (entry for each in alike for entry in each.previews.items()):
                _raise_to(layer, (layer.policy.previews, budget), amount)
            budgets.restore(layer, {tool: spent for each in alike for tool, spent in each.recent.items()}, _EPOCH)
            budgets.restore_totals(layer, {tool: total for each in alike for tool, total in each.totals.items()})


def _raise_to(layer: Layer, key: object, amount: int) -> None:
    layer.spent[key] = max(layer.spent.get(key, 0), amount)
