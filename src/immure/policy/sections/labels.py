"""The `labels` and `accepts` fields of hosts, published ports and tools, and how two policies compare on them.

A task gains a grant's `labels` (`private` or `untrusted`) by using that grant. `accepts` lists the labels that a task
may have and still use the grant without approval.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from immure.policy.keys import LAYERED, Key, Pair, removed
from immure.policy.values import Labels


def accepted(accepts: Iterable[str], gives: Iterable[str]) -> set[str]:
    """Return the labels that a grant accepts. A grant labelled `private` also accepts private data from any source."""
    return {*accepts, *{"private"}.intersection(gives)}


def _accepts_more(pair: Pair[Any]) -> Iterator[str]:
    new, old = pair.new, pair.old
    for label in sorted(accepted(new.accepts, new.labels) - accepted(old.accepts, old.labels)):
        if label in new.accepts or pair.comparison.old.may_be_labelled(label):
            yield f"{pair.subject} now accepts {label} data"


def _accepts_beyond(pair: Pair[Any]) -> Iterator[str]:
    for label in sorted(set(pair.new.accepts) - accepted(pair.old.accepts, pair.old.labels)):
        yield f"{pair.comparison.old_name} does not accept `{label}` here"


GivenLabels = Annotated[Labels, Key(removed("{subject} is no longer labelled {item}"), LAYERED)]
AcceptedLabels = Annotated[Labels, Key(_accepts_more, _accepts_beyond)]
