"""Put attestation evidence into a task's record, and produce fresh evidence on request."""

import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec

from immure.errors import ImmureError
from immure.policy import Policy
from immure.policy.requirement import required
from immure.record.writer import ATTESTATION
from immure.runtime import delegation
from immure.runtime.feature import TaskFeature
from immure.runtime.supervisor import Caller, Message
from immure.runtime.task import TaskRuntime

if TYPE_CHECKING:
    from immure.attest.attester import Attester


class Attestation(TaskFeature):
    def __init__(self, task: TaskRuntime, attester: "Attester") -> None:
        self._task, self.attester = task, attester
        self.signers = () if task.parent else attester.signers

    def open(self) -> None:
        task = self._task
        if task.root is task:
            self.attester = self.attester.with_image(self._image_digest())
        # The task picks this nonce itself. The evidence is tied to the record by the task's id and the signing keys.
        evidence = self.attester.evidence(task.record.task, os.urandom(32))
        task.record.append(ATTESTATION, evidence.kind, evidence=msgspec.to_builtins(evidence))
        task.listen("attest", self._answer)

    def _image_digest(self) -> str | None:
        if not (name := self._task.policy.image):
            return None
        from immure.images import pull
        from immure.runtime.features.tree_image import TreeImage

        if name.startswith(pull.NO_REGISTRY) and not name.startswith(pull.BUILT):
            return None  # A template's build, whose image is yet to be made.
        return self._task.root.feature(TreeImage).get(self._task, name).id.removeprefix("sha256:")

    def _answer(self, caller: Caller, request: Message) -> Message:
        nonce, challenge = bytes.fromhex(request["nonce"]), bytes.fromhex(request["challenge"])
        try:
            evidence = self.attester.evidence(self._task.record.task, nonce[:64], challenge)
        except ImmureError as error:
            return {"failed": error.message}
        return {"evidence": msgspec.to_builtins(evidence)}


def feature_for(task: TaskRuntime) -> Iterator[Attestation]:
    """Yield the feature, if the task is to be attested. A child is attested if its parent is, by the same attester."""
    if attester := attester_of(task.parent) if task.parent else _new_attester(task):
        yield Attestation(task, attester)


def attester_of(task: TaskRuntime) -> "Attester | None":
    feature = task.find(Attestation)
    return feature.attester if feature else None


def _new_attester(task: TaskRuntime) -> "Attester | None":
    policy, ceilings, tenant = task.policy, task.scope.ceilings, task.tenant
    if (wanted := required(policy, ceilings)) is None:
        return None
    from immure.attest.attester import Attester

    if tenant and tenant.template:  # Attest the template, since a client's request can only have narrowed it.
        policy = tenant.template
        ceilings = [tenant.ceiling, *ceilings[1:]] if tenant.ceiling else ceilings
    return Attester(wanted, digest_of(policy, ceilings))


def digest_of(policy: Policy, ceilings: Sequence[Policy]) -> str:
    """Return the digest that evidence gives for a policy. A workspace with no path counts as the current project."""
    from immure.attest import digests

    parts = (policy, *map(policy.of_server, policy.mcp))
    is_here = any(each.workspace and each.workspace.mode != "empty" and not each.workspace.path for each in parts)
    return digests.of_policy(policy, ceilings, delegation.current_project() if is_here else None)
