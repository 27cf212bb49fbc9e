"""`[previews]`: which of a sandbox's ports `immure serve` lets visitors reach, and on what terms."""

from collections.abc import Iterator
from typing import Annotated, Any

from immure.policy import keys
from immure.policy.keys import LAYERED, Finding, Key, Pair, PolicySection
from immure.policy.sections.labels import AcceptedLabels, GivenLabels
from immure.policy.sections.network import Budget, Port


def _more_ports(pair: "Pair[Previews]") -> Iterator[str]:
    new, old = pair.values
    if old is not None and (new is None or set(new) - set(old)):
        yield "more ports can now be previewed"


_PUBLIC = keys.permission("a preview now needs no token", "{outer} requires a token for previews")


class Previews(PolicySection, frozen=True):
    #: None means every port.
    ports: Annotated[tuple[Port, ...] | None, Key(_more_ports, LAYERED)] = None
    #: Whether a visitor from beyond loopback may do without the sandbox's token. Only a ceiling's counts.
    public: Annotated[bool, _PUBLIC] = False
    labels: GivenLabels = ()
    accepts: AcceptedLabels = ()
    #: Its `upload` counts what the sandbox sends to visitors.
    budget: Budget = Budget()

    def has(self, port: int) -> bool:
        return self.ports is None or port in self.ports


def _compare(pair: Pair[Any]) -> Iterator[Finding]:
    new, old = pair.values
    return pair.descend(new or Previews(), old or Previews(), subject="a preview")


PREVIEWS = Key(_compare, join=Previews.join)
