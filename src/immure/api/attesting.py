"""Attestation's part in a task: the evidence in its record, and for whoever asks."""

import os
from collections.abc import Sequence

import msgspec

from immure.api import lineage
from immure.api.control import Message
from immure.api.lineage import Tenant
from immure.attest import digests
from immure.attest.attester import Attester
from immure.errors import ImmureError
from immure.policy import Policy
from immure.policy.requirement import required
from immure.record.writer import ATTESTATION, Record


def attester_for(policy: Policy, ceilings: Sequence[Policy], tenant: Tenant | None) -> Attester | None:
    if (wanted := required(policy, ceilings)) is None:
        return None
    if tenant and tenant.template:  # A request can only have narrowed that.
        policy, ceilings = tenant.template, [*filter(None, [tenant.ceiling]), *ceilings[bool(tenant.ceiling) :]]
    return Attester(wanted, digest_of(policy, ceilings))


def digest_of(policy: Policy, ceilings: Sequence[Policy]) -> str:
    """A workspace with no path is the current project, so that folder counts too."""
    parts = (policy, *map(policy.of_server, policy.mcp))
    is_here = any(each.workspace and each.workspace.mode != "empty" and not each.workspace.path for each in parts)
    return digests.of_policy(policy, ceilings, lineage.current_project() if is_here else None)


def begin(attester: Attester, record: Record) -> None:
    """Its nonce is its own: it is tied to the record by the task's id and the signing keys."""
    evidence = attester.evidence(record.task, os.urandom(32))
    record.append(ATTESTATION, evidence.kind, evidence=msgspec.to_builtins(evidence))


def answer(attester: Attester, task: str, message: Message) -> Message:
    """To `immure attest evidence`."""
    nonce, challenge = bytes.fromhex(message["nonce"]), bytes.fromhex(message["challenge"])
    try:
        return {"evidence": msgspec.to_builtins(attester.evidence(task, nonce[:64], challenge))}
    except ImmureError as error:
        return {"failed": error.message}
