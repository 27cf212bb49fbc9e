"""One task tree's means of proving what it is."""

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
from immure.inside import linux
from immure.policy.attestation import Attestation
from immure.record import keys
from immure.record.signing import PublicKey, Signer, SoftwareSigner


class Attester:
    def __init__(self, wanted: Attestation, policy_digest: str) -> None:
        """Raises `HostUnsupported` if this machine cannot give what is wanted."""
        self._wanted, self._policy = wanted, policy_digest
        self._image: str | None = None
        self._tpm = None if _is_a_guest(wanted) else _the_tpm(wanted)
        if wanted.require == "confidential":
            _keep_memory_off_the_disk()
        self._signing = self._tpm.signing_key(self._boot(self._tpm)) if self._tpm else None
        self.signers = _signers_with(self._signing) if self._signing else _signers_in_memory(os.getpid())
        self.receiver = Receiver()

    def with_image(self, digest: str | None) -> "Attester":
        """An MCP server's task has an image of its own."""
        (other := copy.copy(self))._image = digest
        return other

    def _boot(self, chip: tpm.Tpm) -> structures.Statement:
        stated = structures.Statement.read(chip.quote(self._wanted.pcrs, b"\0").message, structures.QUOTE)
        if stated.is_an_emulators and not self._wanted.allow_emulator:
            fix = "use a machine with a real one; or for a trial, set `allow_emulator = true` under [attestation]"
            raise HostUnsupported("the policy requires attestation, and this TPM is an emulator", fix=fix)
        if set(stated.pcrs) != set(self._wanted.pcrs):
            raise HostUnsupported("this TPM has no SHA-256 bank for those PCRs", fix="enable it in the firmware")
        return stated

    def identity(self) -> endorsing.Identity | None:
        return endorsing.identity_of(self._tpm) if self._tpm else None

    def evidence(self, task: str, nonce: bytes, challenge: bytes | None = None) -> Evidence:
        claims = Claims(
            nonce=nonce.hex(),
            task=task,
            runtime=digests.of_runtime(),
            policy=self._policy,
            image=self._image,
            signing_keys=tuple(str(PublicKey.of(each)) for each in self.signers),
            receiving_key=self.receiver.public_key,
            is_confidential=self._wanted.require == "confidential",
        )
        text = msgspec.json.encode(claims).decode()
        return (
            self._quoted(self._tpm, self._signing, text, challenge) if self._tpm and self._signing else _reported(text)
        )

    def _quoted(self, chip: tpm.Tpm, signing: tpm.SigningKey, claims: str, challenge: bytes | None) -> Evidence:
        quote = chip.quote(self._wanted.pcrs, binding(claims, "tpm"))
        return Evidence(
            format=FORMAT_VERSION,
            kind="tpm",
            claims=claims,
            report=quote.message,
            signature=quote.signature,
            attestation_key=chip.attestation_key,
            signing_key=signing.public,
            certification=signing.certification,
            activation=chip.activate(challenge) if challenge else None,
        )

    def measurement(self) -> bytes:
        return self._boot(self._tpm).subject if self._tpm else tsm.report(bytes(64)).measurement


def _is_a_guest(wanted: Attestation) -> bool:
    """Where a TPM will also do, the kernel's folder may be there with no provider behind it."""
    if wanted.require == "any" and tsm.is_present() and tpm.address():
        try:
            tsm.report(bytes(64))
        except HostUnsupported:
            return False
    return wanted.require != "tpm" and tsm.is_present()


def _reported(claims: str) -> Evidence:
    made = tsm.report(binding(claims, "snp"))
    return Evidence(
        format=FORMAT_VERSION, kind=made.kind, claims=claims, report=made.content, certificates=made.certificates
    )


def _the_tpm(wanted: Attestation) -> tpm.Tpm:
    if wanted.require == "confidential":
        problem = f"a confidential guest is required, and this machine has no {tsm.ROOT}"
        raise HostUnsupported(
            problem, fix="run in an SEV-SNP or TDX guest, on Linux 6.7 or later, with configfs mounted"
        )
    return this_tpm()


def this_tpm() -> tpm.Tpm:
    if (address := tpm.address()) is None:
        problem = f"attestation is required, and this machine has no TPM at {tpm.DEVICE}"
        raise HostUnsupported(problem, fix=f"enable it in the firmware, or name one with {tpm.VARIABLE}")
    return tpm.at(address)


def _signers_with(key: tpm.SigningKey) -> Sequence[Signer]:
    """Under a name of their own. Whoever trusts that name then needs all three, so the disk's two are not enough."""
    name = f"immure/tpm/{hashlib.sha256(key.public + keys.signers()[0].public_key).hexdigest()[:16]}"
    return *keys.signers(name), tpm.TpmSigner(name, key)


@functools.cache
def _signers_in_memory(process: int) -> Sequence[Signer]:
    name = f"immure/guest/{os.urandom(8).hex()}"
    return SoftwareSigner(name, "Ed25519", os.urandom(32)), SoftwareSigner(name, "ML-DSA-44", os.urandom(32))


def _keep_memory_off_the_disk() -> None:
    """The disk is the host's."""
    with open("/proc/swaps") as swaps:
        if areas := [line.split()[0] for line in list(swaps)[1:] if not line.startswith("/dev/zram")]:
            raise HostUnsupported(f"this guest swaps to {areas[0]}, which its host could read", fix="turn swap off")
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
