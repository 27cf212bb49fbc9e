"""Questions for the gate, and its answers."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from immure.errors import Denied

#: A request's part of the rules' context. A request that can be read in several ways has one for each.
Facts = Iterable[Mapping[str, object]]


class Request(msgspec.Struct, frozen=True):
    operation: str
    resource: str
    #: Goes into the record, so it holds no secret.
    details: Mapping[str, object] = {}
    #: For what a workload can repeat at will, and the record therefore counts: a broader name for the resource.
    coarse: str | None = None
    #: Plain data: what a person is shown, and what an approval covers.
    arguments: Mapping[str, object] = {}
    #: Called only where there are rules.
    facts: Callable[[], Facts] | None = None
    #: False if `arguments` leaves something out, so that no other request can be known to be identical.
    is_exact: bool = True
    #: True if a workload has made it, although it has no `coarse`.
    is_from_inside: bool = False


class Allow(msgspec.Struct, frozen=True):
    rule: str
    reason: str


class Ask(msgspec.Struct, frozen=True):
    """It is allowed if a person says so. `fix` is what would spare the question."""

    rule: str
    reason: str
    fix: str | None = None


class Denial(msgspec.Struct, frozen=True):
    """An effect that the gate refused. `fix` is the flag or policy line that would allow it, if one would."""

    resource: str
    rule: str
    reason: str
    fix: str | None = None
    count: int = 1

    def exception(self) -> Denied:
        return Denied(self.reason, resource=self.resource, rule=self.rule, fix=self.fix)


Verdict = Allow | Ask | Denial


def strictest(first: Verdict, others: Iterable[Verdict | None]) -> Verdict:
    """The first denial; or else one question with every reason; or else `first`."""
    if isinstance(first, Denial):
        return first
    for other in others:
        if isinstance(other, Denial):
            return other
        if isinstance(other, Ask) and isinstance(first, Allow):
            first = other
        elif isinstance(other, Ask) and isinstance(first, Ask) and other.reason not in first.reason:
            first = Ask(first.rule, f"{first.reason}; {other.reason}", first.fix)
    return first
