"""`[attestation]`: the hardware evidence that a task needs in order to start. `policy.keys` explains `Key`."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from immure.policy import joins, keys
from immure.policy.joins import Data
from immure.policy.keys import ROOT_ONLY, Finding, Key, Pair, PolicySection, when

Pcrs = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=23)], ...], msgspec.Meta(min_length=1)]

#: The TPM registers that measure firmware, its drivers, the boot loader, Secure Boot, and kernel, arguments and initrd.
USUAL_PCRS = (0, 2, 4, 7, 8, 9, 11)

_WEAKER = "its attestation now accepts an emulator, or covers fewer PCRs"
_OTHER_KIND = when(lambda new, old: old not in ("any", new), "it no longer requires attestation of the kind `{old}`")


def _join_kinds(earlier: str, later: str, key: str) -> Any:
    if "any" in (earlier, later):
        return later if earlier == "any" else earlier
    return joins.require_equal(earlier, later, key)


class Attestation(PolicySection, frozen=True):
    #: "confidential" is an SEV-SNP or TDX guest. "any" is that if there is one, and else a TPM.
    require: Annotated[Literal["any", "tpm", "confidential"], Key(_OTHER_KIND, join=_join_kinds)] = "any"
    pcrs: Annotated[Pcrs, Key(keys.removed(_WEAKER))] = USUAL_PCRS
    #: Whether a software TPM is accepted.
    allow_emulator: Annotated[bool, Key(when(keys.turned_on, _WEAKER), join=joins.least)] = False

    join_defaults: ClassVar[Data] = {"pcrs": list(USUAL_PCRS), "allow_emulator": False}


def _attestation_widens(pair: "Pair[Any]") -> Iterator[str | Finding]:
    new, old = pair.new.needed_attestation, pair.old.needed_attestation
    if new and old:
        yield from pair.descend(new, old)
    elif old:
        yield "it no longer requires attestation"


def _other_attestation(pair: "Pair[Any]") -> Iterator[Finding]:
    if pair.new.attestation not in (None, pair.old.attestation):
        yield pair.defines("what is attested")


ATTESTATION = Key(_attestation_widens, ROOT_ONLY, root_only=_other_attestation)
