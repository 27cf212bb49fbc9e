"""What a verifier expects, and what it found."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal

import msgspec

from immure.attest.evidence import Claims, Kind, Refused

#: What vouches for the evidence. A TPM is never rated "hardware": immure pins no TPM manufacturer's root, and an
#: emulator can claim to be anything.
Level = Literal["hardware", "endorsed", "enrolled", "emulator"]
#: "verified": the nonce and the whole measurement were checked. "partial": some of that. "signature-only": neither.
Verdict = Literal["verified", "partial", "signature-only"]


class Expected(msgspec.Struct, frozen=True, kw_only=True):
    """What a verifier requires of evidence. Where a field is empty, anything passes, and the findings say so."""

    at: datetime
    nonce: bytes | None = None
    measurements: Collection[bytes] = ()
    pcrs: Collection[int] = ()
    least_tcb: Mapping[str, int] = {}
    runtimes: Collection[str] = ()
    policies: Collection[str] = ()
    images: Collection[str] = ()


class Findings(msgspec.Struct, kw_only=True):
    kind: Kind
    verdict: Verdict = "signature-only"
    #: The items of `unchecked` that keep the evidence from being verified.
    gaps: list[str] = []
    level: Level = "emulator"
    #: `level` in words, for display.
    assurance: str = ""
    #: The digest of what booted, in hex.
    measurement: str = ""
    tcb: dict[str, int] = {}
    claims: Claims | None = None
    checked: list[str] = []
    unchecked: list[str] = []

    def require(self, holds: object, what: str, otherwise: str) -> None:
        if not holds:
            raise Refused(otherwise)
        self.checked.append(what)

    def note_gap(self, what: str) -> None:
        self.unchecked.append(what)
        self.gaps.append(what)

    def summary(self) -> str:
        """Summarise the findings in one line, whose first word says how much was proved."""
        return f"{self.verdict}: {self.assurance}" + "".join(f"; not checked: {gap}" for gap in self.gaps)

    def compare_measurement(self, actual: bytes, expected: Collection[bytes]) -> None:
        self.measurement = actual.hex()
        if not expected:
            self.note_gap("the measurement, so anything may have booted")
            return
        self.require(actual in expected, "the measurement", f"the measurement is {actual.hex()}, which is not expected")

    def compare_tcb(self, actual: dict[str, int], least: Mapping[str, int]) -> None:
        self.tcb = actual
        for name, number in least.items():
            if name not in actual:
                raise Refused(f"the TCB has no part `{name}`; it has {', '.join(actual)}")
            self.require(
                actual[name] >= number, f"{name} is at least {number}", f"{name} is {actual[name]}, below {number}"
            )
        if not least:
            self.unchecked.append("a minimum TCB of your own")
