"""Make attestation evidence for a task tree, with a TPM or a confidential guest's hardware."""

import copy
import functools
import hashlib
import os
import resource
from collections.abc import Sequence

import msgspec

from immure.attest import digests, endorsing, structures, tpm, tsm
from immure.attest.evidence import FORMAT_VERSION, Claims, Evidence, binding
from immure.attest.sealing import Receiver
from immure.errors import HostUnsupported
from immure.inside.core import linux
from immure.policy.sections.attestation import Attestation
from immure.record import keys
from immure.record.signing import PublicKey, Signer, SoftwareSigner


class Attester:
    def __init__(self, wanted: Attestation, policy_digest: str) -> None:
        """Raises `HostUnsupported` if this machine cannot provide the attestation that the policy requires."""
        self._wanted, self._policy_digest = wanted, policy_digest
        self._image: str | None = None
        self._tpm = None if _uses_guest_reports(wanted) else _required_tpm(wanted)
        if wanted.require == "confidential":
            _keep_memory_off_the_disk()
        self._signing_key = self._tpm.signing_key(self._boot_quote(self._tpm)) if self._tpm else None
        self.signers = _signers_with(self._signing_key) if self._signing_key else _signers_in_memory(os.getpid())
        self.receiver = Receiver()

    def with_image(self, digest: str | None) -> "Attester":
        """Return a copy for a task with an image of its own, such as an MCP server's."""
        other = copy.copy(self)
        other._image = digest
        return other

    def _boot_quote(self, device: tpm.Tpm) -> structures.Statement:
        quote = structures.Statement.read(device.quote(self._wanted.pcrs, b"\0").message, structures.QUOTE)
        if quote.is_from_emulator and not self._wanted.allow_emulator:
            fix = "use a machine with a real one; or for a trial, set `allow_emulator = true` under [attestation]"
            raise HostUnsupported("the policy requires attestation, and this TPM is an emulator", fix=fix)
        if set(quote.pcrs) != set(self._wanted.pcrs):
            raise HostUnsupported("this TPM has no SHA-256 bank for those PCRs", fix="enable it in the firmware")
        return quote

    def identity(self) -> endorsing.Identity | None:
        return endorsing.identity_of(self._tpm) if self._tpm else None

    def evidence(self, task: str, nonce: bytes, challenge: bytes | None = None) -> Evidence:
        claims = Claims(
            nonce=nonce.hex(),
            task=task,
            runtime=digests.of_runtime(),
            policy=self._policy_digest,
            image=self._image,
            signing_keys=tuple(str(PublicKey.of(each)) for each in self.signers),
            receiving_key=self.receiver.public_key,
            is_confidential=self._wanted.require == "confidential",
        )
        text = msgspec.json.encode(claims).decode()
        if self._tpm and self._signing_key:
            return self._tpm_evidence(self._tpm, self._signing_key, text, challenge)
        return _guest_evidence(text)

    def _tpm_evidence(self, device: tpm.Tpm, signing: tpm.SigningKey, claims: str, challenge: bytes | None) -> Evidence:
        quote = device.quote(self._wanted.pcrs, binding(claims, "tpm"))
        return Evidence(
            format=FORMAT_VERSION,
            kind="tpm",
            claims=claims,
            report=quote.message,
            signature=quote.signature,
            attestation_key=device.attestation_key,
            signing_key=signing.public,
            certification=signing.certification,
            activation=device.activate(challenge) if challenge else None,
        )

    def measurement(self) -> bytes:
        return self._boot_quote(self._tpm).subject if self._tpm else tsm.report(bytes(64)).measurement


def _uses_guest_reports(wanted: Attestation) -> bool:
    """Return whether to attest as a confidential guest. configfs-tsm may be present with no provider behind it."""
    if wanted.require == "any" and tsm.is_present() and tpm.address():
        try:
            tsm.report(bytes(64))
        except HostUnsupported:
            return False
    return wanted.require != "tpm" and tsm.is_present()


def _guest_evidence(claims: str) -> Evidence:
    report = tsm.report(binding(claims, "snp"))
    return Evidence(
        format=FORMAT_VERSION, kind=report.kind, claims=claims, report=report.content, certificates=report.certificates
    )


def _required_tpm(wanted: Attestation) -> tpm.Tpm:
    if wanted.require == "confidential":
        problem = f"a confidential guest is required, and this machine has no {tsm.ROOT}"
        fix = "run in an SEV-SNP or TDX guest, on Linux 6.7 or later, with configfs mounted"
        raise HostUnsupported(problem, fix=fix)
    return this_tpm()


def this_tpm() -> tpm.Tpm:
    if (address := tpm.address()) is None:
        problem = f"attestation is required, and this machine has no TPM at {tpm.DEVICE}"
        raise HostUnsupported(problem, fix=f"enable it in the firmware, or name one with {tpm.VARIABLE}")
    return tpm.at(address)


def _signers_with(key: tpm.SigningKey) -> Sequence[Signer]:
    """Return signers for the TPM's key and the two stored keys, under one new name that needs all three signatures."""
    name = f"immure/tpm/{hashlib.sha256(key.public + keys.signers()[0].public_key).hexdigest()[:16]}"
    return *keys.signers(name), tpm.TpmSigner(name, key)


@functools.cache
def _signers_in_memory(pid: int) -> Sequence[Signer]:
    """Make keys that are never stored. They are cached by `pid`, so that a forked child makes its own."""
    name = f"immure/guest/{os.urandom(8).hex()}"
    return SoftwareSigner(name, "Ed25519", os.urandom(32)), SoftwareSigner(name, "ML-DSA-44", os.urandom(32))


def _keep_memory_off_the_disk() -> None:
    """Refuse swap and forbid core dumps, since the host can read the guest's disk."""
    with open("/proc/swaps") as swaps:
        if areas := [line.split()[0] for line in list(swaps)[1:] if not line.startswith("/dev/zram")]:
            raise HostUnsupported(f"this guest swaps to {areas[0]}, which its host could read", fix="turn swap off")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
