"""Requests and uploaded bytes, charged to every layer at once or to none."""

from immure.egress.terms import Terms
from immure.gate import Denial
from immure.text import size


def charge(
    terms: Terms, resource: str, takes: bool, *, requests: int = 0, upload: int = 0, to_follow: int = 0
) -> Denial | None:
    """The caller holds the tree's lock. `to_follow` is an upload that must fit as well, and is not yet taken."""
    amounts = {"requests": (requests, requests), "upload": (upload, upload + to_follow)}
    due = []
    for term in terms.budgeted:
        for name, (taken, needed) in amounts.items():
            if (budget := getattr(term.grant.budget, name)) is None or not needed:
                continue
            used = term.layer.spent.get(key := (term.grant, name), 0)
            if used + needed > budget:
                reason = f"it would pass the {name} budget of {size(budget) if name == 'upload' else budget}"
                return Denial(resource, f"network.budget.{name}", reason, f"raise `budget.{name}` in {term.entry}")
            due.append((term.layer, key, used + taken))
    for layer, key, total in due if takes else ():
        layer.spent[key] = total
    return None
