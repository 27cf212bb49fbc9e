"""The messages between a runtime and a key broker."""

from typing import Annotated

import msgspec

from immure.attest.endorsing import Identity
from immure.attest.evidence import Evidence

CHALLENGE, RELEASE = "/v1/challenge", "/v1/release"

_Name = Annotated[str, msgspec.Meta(pattern=r"^\w{1,128}\Z")]


class ChallengeRequest(msgspec.Struct, forbid_unknown_fields=True):
    secret: _Name
    tpm: Identity | None = None


class Challenge(msgspec.Struct):
    #: The nonce that the evidence must include, in hex.
    nonce: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
    #: A challenge for the TPM to decrypt, if the broker is to trust the TPM through its endorsement key.
    credential: bytes | None = None


class Proof(msgspec.Struct, forbid_unknown_fields=True):
    nonce: _Name
    evidence: Evidence


class Release(msgspec.Struct):
    #: A `Content`, encrypted to the attested key.
    sealed: bytes


class Content(msgspec.Struct):
    value: bytes
    seconds: Annotated[float, msgspec.Meta(gt=0)]
