"""Questions for the gate, and its answers."""

from collections.abc import Mapping

import msgspec

from immure.errors import Denied


class Request(msgspec.Struct, frozen=True):
    operation: str
    resource: str
    #: Goes into the record, so it holds no secret and no content.
    details: Mapping[str, object] = {}
    #: For what a workload can repeat at will, and the record therefore counts: a broader name for the resource.
    coarse: str | None = None


class Allow(msgspec.Struct, frozen=True):
    rule: str
    reason: str


class Denial(msgspec.Struct, frozen=True):
    """An effect that the gate refused. `fix` is the flag or policy line that would allow it, if one would."""

    resource: str
    rule: str
    reason: str
    fix: str | None = None
    count: int = 1

    def exception(self) -> Denied:
        return Denied(self.reason, resource=self.resource, rule=self.rule, fix=self.fix)


Verdict = Allow | Denial
