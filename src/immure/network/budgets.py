"""Charge requests and uploaded bytes to the budgets of every policy over a task, or to none if any is exceeded."""

from collections.abc import Iterable
from typing import Protocol

from immure.gate import Denial, Layer
from immure.policy.sections.network import NetworkGrant
from immure.policy.sections.previews import Previews
from immure.text import size


class Budgeted(Protocol):
    """An entry that may have a budget, with the layer of policy that it is in and its name for messages."""

    @property
    def layer(self) -> Layer: ...
    @property
    def grant(self) -> NetworkGrant | Previews: ...
    @property
    def entry(self) -> str: ...


def charge(
    terms: Iterable[Budgeted],
    resource: str,
    commit: bool,
    *,
    requests: int = 0,
    upload: int = 0,
    to_follow: int = 0,
) -> Denial | None:
    """Check every budget, and with `commit` spend from them. The caller holds the task tree's lock.

    `to_follow` is the number of bytes that will be uploaded later. They must fit too, but are not charged yet.
    """
    amounts = {"requests": (requests, requests), "upload": (upload, upload + to_follow)}
    due = []
    for term in terms:
        for name, (taken, needed) in amounts.items():
            if (budget := getattr(term.grant.budget, name)) is None or not needed:
                continue
            used = term.layer.spent.get(key := (term.grant, name), 0)
            if used + needed > budget:
                reason = f"it would pass the {name} budget of {size(budget) if name == 'upload' else budget}"
                return Denial(resource, f"network.budget.{name}", reason, f"raise `budget.{name}` in {term.entry}")
            due.append((term.layer, key, used + taken))
    if commit:
        for layer, key, total in due:
            layer.spent[key] = total
    return None
