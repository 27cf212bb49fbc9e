"""What a runtime and a broker say to each other."""

from typing import Annotated

import msgspec

from immure.attest.endorsing import Identity
from immure.attest.evidence import Evidence

CHALLENGE, RELEASE = "/v1/challenge", "/v1/release"

_Name = Annotated[str, msgspec.Meta(pattern=r"^\w{1,128}\Z")]


class Greeting(msgspec.Struct, forbid_unknown_fields=True):
    secret: _Name
    tpm: Identity | None = None


class Challenge(msgspec.Struct):
    #: In hex.
    nonce: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    #: For a TPM that is to be believed by its endorsement.
    credential: bytes | None = None


class Proof(msgspec.Struct, forbid_unknown_fields=True):
    nonce: _Name
    evidence: Evidence


class Release(msgspec.Struct):
    #: A `Content`, for the attested key alone.
    sealed: bytes


class Content(msgspec.Struct):
    value: bytes
    seconds: Annotated[float, msgspec.Meta(gt=0)]
