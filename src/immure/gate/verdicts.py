"""The requests that the gate decides, and its verdicts: allow, ask a person, or deny."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from immure.errors import Denied

#: What a request adds to the context of Cedar rules: one mapping for each way in which it can be interpreted.
Facts = Iterable[Mapping[str, object]]


class Request(msgspec.Struct, frozen=True):
    """One effect that waits for the gate's decision. Its operation is among `policy.cedar.rules.ACTIONS`."""

    operation: str
    resource: str
    #: Extra fields for the record, so they must hold no secret.
    details: Mapping[str, object] = {}
    #: A broader name for the resource. It is set on requests that a workload can repeat at will, which the record
    #: counts instead of listing each (see `repeats`).
    coarse: str | None = None
    #: Plain data: what a person is shown, and what an approval covers.
    arguments: Mapping[str, object] = {}
    #: Builds the context for Cedar rules, and is called only if there are some.
    facts: Callable[[], Facts] | None = None
    #: False if `arguments` leaves something out, so that no other request can be known to be identical.
    is_exact: bool = True
    #: Marks a request as coming from inside a sandbox. One that has `coarse` counts as such anyway.
    is_from_inside: bool = False


class Allow(msgspec.Struct, frozen=True):
    rule: str
    reason: str


class Ask(msgspec.Struct, frozen=True):
    """The request is allowed only if a person approves. `fix` is the policy change that would avoid asking."""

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
    """Return the first denial; or else one question with every reason; or else `first`."""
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
