"""Check evidence of any kind, offline."""

import hmac
import warnings
from collections.abc import Collection

from cryptography.utils import CryptographyDeprecationWarning

from immure.attest import evidence as files
from immure.attest import material, quotes, snp, tdx
from immure.attest.evidence import Claims, Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.text import clipped

_BY_KIND = {"tpm": quotes.appraise, "snp": snp.appraise, "tdx": tdx.appraise}


def appraise(evidence: Evidence, given: Material, expected: Expected) -> Findings:
    """Raises `Refused`."""
    claims = files.parsed(evidence.claims, Claims, "the claims") if evidence.claims is not None else None
    if expected.pcrs and evidence.kind != "tpm":
        raise Refused("only a TPM has PCRs")
    found = Findings(kind=evidence.kind, claims=claims)
    try:
        with warnings.catch_warnings(action="ignore", category=CryptographyDeprecationWarning):
            data = _BY_KIND[evidence.kind](evidence, given, expected, found)
    except material.UNREADABLE as error:
        raise Refused(f"a certificate or a key cannot be read: {clipped(str(error), 200)}") from None
    if claims and evidence.claims:
        is_bound = hmac.compare_digest(data, files.binding(evidence.claims, evidence.kind))
        found.require(is_bound, "the claims are those that were signed", "the claims are not those that were signed")
        _compare_claims(claims, expected, found)
    elif expected.runtimes or expected.policies or expected.images:
        raise Refused("a bare report has no digests of a runtime, a policy or an image")
    else:
        found.unchecked.append("the runtime, policy, image and keys: a bare report has none")
    if expected.nonce is None:
        found.unchecked.append("the nonce, so the evidence may be old")
    else:
        padded = expected.nonce if evidence.kind == "tpm" else expected.nonce.ljust(len(data), b"\0")
        is_fresh = claims.nonce == expected.nonce.hex() if claims else data == padded
        found.require(is_fresh, "the nonce", "the evidence was made for another nonce")
    return found


def _compare_claims(claims: Claims, expected: Expected, found: Findings) -> None:
    _compare("runtime", claims.runtime, expected.runtimes, found)
    _compare("policy", claims.policy, expected.policies, found)
    if claims.image or expected.images:
        _compare("image", claims.image or "none", expected.images, found)
    if claims.is_confidential and found.kind == "tpm":
        raise Refused("the claims are of a confidential guest, and a TPM cannot show that")


def _compare(name: str, actual: str, wanted: Collection[str], found: Findings) -> None:
    if wanted:
        found.require(
            actual in wanted, f"the {name}'s digest", f"the {name}'s digest is {actual}, which is not expected"
        )
    else:
        found.unchecked.append(f"the {name}'s digest")
