"""Verify attestation evidence from a TPM, SEV-SNP or TDX, offline."""

import hmac
import warnings
from collections.abc import Collection

from cryptography.utils import CryptographyDeprecationWarning

from immure.attest import material, quotes, snp, tdx
from immure.attest.evidence import Claims, Evidence, Refused, binding, parsed
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.text import clipped

_APPRAISERS = {"tpm": quotes.appraise, "snp": snp.appraise, "tdx": tdx.appraise}


def appraise(evidence: Evidence, given: Material, expected: Expected) -> Findings:
    """Check evidence against the verifier's material and expectations. Raises `Refused`."""
    claims = parsed(evidence.claims, Claims, "the claims") if evidence.claims is not None else None
    if expected.pcrs and evidence.kind != "tpm":
        raise Refused("only a TPM has PCRs")
    findings = Findings(kind=evidence.kind, claims=claims)
    try:
        with warnings.catch_warnings(action="ignore", category=CryptographyDeprecationWarning):
            data = _APPRAISERS[evidence.kind](evidence, given, expected, findings)
    except material.UNREADABLE as error:
        raise Refused(f"a certificate or a key cannot be read: {clipped(str(error), 200)}") from None
    if claims and evidence.claims:
        is_bound = hmac.compare_digest(data, binding(evidence.claims, evidence.kind))
        findings.require(is_bound, "the claims are those that were signed", "the claims are not those that were signed")
        _compare_claims(claims, expected, findings)
    elif expected.runtimes or expected.policies or expected.images:
        raise Refused("a bare report has no digests of a runtime, a policy or an image")
    else:
        findings.unchecked.append("the runtime, policy, image and keys: a bare report has none")
    if expected.nonce is None:
        findings.note_gap("the nonce, so the evidence may be old")
    else:
        padded = expected.nonce if evidence.kind == "tpm" else expected.nonce.ljust(len(data), b"\0")
        is_fresh = claims.nonce == expected.nonce.hex() if claims else data == padded
        findings.require(is_fresh, "the nonce", "the evidence was made for another nonce")
    if expected.nonce is not None or expected.measurements:
        findings.verdict = "partial" if findings.gaps else "verified"
    return findings


def _compare_claims(claims: Claims, expected: Expected, findings: Findings) -> None:
    _compare("runtime", claims.runtime, expected.runtimes, findings)
    _compare("policy", claims.policy, expected.policies, findings)
    if claims.image or expected.images:
        _compare("image", claims.image or "none", expected.images, findings)
    if claims.is_confidential and findings.kind == "tpm":
        raise Refused("the claims are of a confidential guest, and a TPM cannot show that")


def _compare(name: str, actual: str, wanted: Collection[str], findings: Findings) -> None:
    if wanted:
        findings.require(
            actual in wanted, f"the {name}'s digest", f"the {name}'s digest is {actual}, which is not expected"
        )
    else:
        findings.unchecked.append(f"the {name}'s digest")
