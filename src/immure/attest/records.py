"""What hardware says of a record."""

import json

from immure.attest import appraisal, evidence
from immure.attest.evidence import Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.record import verify
from immure.record.checkpoints import Forged
from immure.record.signing import PublicKey


def appraise(folder: str, given: Material, expected: Expected) -> tuple[Findings, set[PublicKey]]:
    """Returns the keys that its evidence vouches for, every one of which has signed its checkpoint."""
    if (entry := verify.attestation_in(folder)) is None:
        raise Refused("the record has no evidence: its policy required none")
    found = appraisal.appraise(evidence.read(json.dumps(entry.get("evidence")).encode(), None), given, expected)
    note = verify.note_in(folder)
    if not found.claims or not note:
        raise Refused("the record has no checkpoint, or its evidence has no claims")
    keys = set(map(PublicKey.read, found.claims.signing_keys))
    try:
        is_signed = note.signing_keys(keys) == keys
    except Forged as error:
        raise Refused(f"by the keys in its evidence, the record's checkpoint {error}") from None
    found.require(is_signed, "the record is signed by those keys", "the record lacks the signature of an attested key")
    is_its = found.claims.task == note.checkpoint.task
    found.require(is_its, "the evidence is this task's", "the evidence is that of another task")
    return found, keys
