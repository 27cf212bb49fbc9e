"""Check the attestation evidence in a record."""

import json

from immure.attest import appraisal, evidence
from immure.attest.evidence import Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.record import verify
from immure.record.checkpoints import Forged
from immure.record.signing import PublicKey


def appraise(folder: str, given: Material, expected: Expected) -> tuple[Findings, set[PublicKey]]:
    """Check a record's evidence, and that every attested key signed its checkpoint. Return the findings and keys."""
    if (entry := verify.attestation_in(folder)) is None:
        raise Refused("the record has no evidence: its policy required none")
    findings = appraisal.appraise(evidence.read(json.dumps(entry.get("evidence")).encode(), None), given, expected)
    note = verify.note_in(folder)
    if not findings.claims or not note:
        raise Refused("the record has no checkpoint, or its evidence has no claims")
    keys = set(map(PublicKey.read, findings.claims.signing_keys))
    try:
        is_signed = note.signing_keys(keys) == keys
    except Forged as error:
        raise Refused(f"by the keys in its evidence, the record's checkpoint {error}") from None
    findings.require(
        is_signed, "the record is signed by those keys", "the record lacks the signature of an attested key"
    )
    is_same_task = findings.claims.task == note.checkpoint.task
    findings.require(is_same_task, "the evidence is this task's", "the evidence is that of another task")
    return findings, keys
