"""`[attestation]`."""

from typing import Annotated, Literal

import msgspec

from immure.policy.schema import Section

Pcrs = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0, le=23)], ...], msgspec.Meta(min_length=1)]

#: The firmware, its drivers, the boot loader, Secure Boot, and the kernel with its arguments and initial files.
USUAL_PCRS = (0, 2, 4, 7, 8, 9, 11)


class Attestation(Section, frozen=True):
    #: "confidential" is an SEV-SNP or TDX guest. "any" is that if there is one, and else a TPM.
    require: Literal["any", "tpm", "confidential"] = "any"
    pcrs: Pcrs = USUAL_PCRS
    #: Whether a TPM that is only a program will do.
    allow_emulator: bool = False
