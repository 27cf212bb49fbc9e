"""Check a TPM's quote, the trust in its attestation key, and its certification of the record's signing key."""

import hmac

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from immure.attest import chains, material, structures
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.attest.structures import Public, Signature, Statement
from immure.policy.sections.attestation import USUAL_PCRS
from immure.record.signing import PublicKey

#: The extended key usages that mark the certificate of an endorsement key, and of an attestation key.
_ENDORSEMENT_PURPOSE, _ATTESTATION_PURPOSE = (
    x509.ObjectIdentifier("2.23.133.8.1"),
    x509.ObjectIdentifier("2.23.133.8.3"),
)


def appraise(evidence: Evidence, given: Material, expected: Expected, findings: Findings) -> bytes:
    quote = Statement.read(evidence.report, structures.QUOTE)
    key = _quote_key(evidence, given)
    findings.checked.append("the quote's signature")
    chain = _require_trusted(key, evidence, given, expected, findings)
    if quote.is_from_emulator or any(b"swtpm" in each.tbs_certificate_bytes for each in chain):
        findings.level, findings.assurance = (
            "emulator",
            "a TPM emulator, which is software and proves nothing of hardware",
        )
    findings.unchecked.append("that the TPM is hardware: you have only your own key or root for that")
    # Check which PCRs were quoted: root can set other PCRs at will, and could reproduce the expected digest there.
    default_pcrs = USUAL_PCRS if evidence.claims and expected.measurements else ()
    if wanted := tuple(sorted(set(expected.pcrs or default_pcrs))):
        problem = f"the quote is of the PCRs {_listed(quote.pcrs)}, and not {_listed(wanted)}"
        findings.require(quote.pcrs == wanted, f"the PCRs are {_listed(wanted)}", problem)
    else:
        findings.unchecked.append(f"that its PCRs, {_listed(quote.pcrs)}, are the ones that you mean")
    findings.compare_tcb({"firmware": quote.firmware}, expected.least_tcb)
    findings.compare_measurement(quote.subject, expected.measurements)
    if evidence.claims:
        _require_certified(evidence, key, quote, findings)
    return quote.data


def _listed(pcrs: tuple[int, ...]) -> str:
    return ",".join(map(str, pcrs)) or "(none)"


def _quote_key(evidence: Evidence, given: Material) -> PublicKeyTypes:
    signatures = [evidence.signature] if evidence.signature else given.signatures
    keys = [*given.keys, *(each.public_key() for each in given.certificates)]
    if evidence.attestation_key:
        own = Public.read(evidence.attestation_key)
        if own.attributes & structures.RESTRICTED_SIGNING != structures.RESTRICTED_SIGNING:
            raise Refused("the attestation key can leave its TPM, or sign what the TPM did not produce")
        keys = [own.key]
    if not (signatures and keys):
        raise Refused("a bare quote needs its signature and its key", fix="give both with `--with`")
    for key in keys:
        if any(Signature.read(each).is_by(key, evidence.report) for each in signatures):
            return key
    raise Refused("the quote's signature is false, or is that of another key")


def _require_trusted(
    key: PublicKeyTypes, evidence: Evidence, given: Material, expected: Expected, findings: Findings
) -> list[x509.Certificate]:
    """Require that the attestation key is endorsed or enrolled, and return the chain that endorses it, if any."""
    if (leaf := _certificate_for(key, evidence, given)) is not None:
        chain = endorsement_chain(leaf, given, expected, findings)
        findings.level = "endorsed"
        findings.assurance = f"a TPM that {chains.name_of(chain[-1])} vouches for"
        return chain
    if key not in given.keys:
        fix = "give its enrolled key with `--with`; or its maker's root, and the file that `attest challenge` kept"
        raise Refused("the quote is by a key that you have not enrolled, and that nothing endorses", fix=fix)
    findings.checked.append("the attestation key is one that you enrolled")
    findings.level, findings.assurance = "enrolled", "a TPM whose key you enrolled"
    return []


def _certificate_for(key: PublicKeyTypes, evidence: Evidence, given: Material) -> x509.Certificate | None:
    """Find the attestation key's certificate, or that of an endorsement key that a challenge has tied to it."""
    for challenge in given.challenges:
        is_opened = hmac.compare_digest(challenge.secret, evidence.activation or b"")
        if is_opened and challenge.attestation_key == evidence.attestation_key:
            return material.certificate(challenge.endorsement_certificate)
    return next(
        (each for each in given.certificates if each.public_key() == key and _has_purpose(each, _ATTESTATION_PURPOSE)),
        None,
    )


def _has_purpose(certificate: x509.Certificate, purpose: x509.ObjectIdentifier) -> bool:
    return any(
        isinstance(each.value, x509.ExtendedKeyUsage) and purpose in each.value for each in certificate.extensions
    )


def endorsement_chain(
    leaf: x509.Certificate, given: Material, expected: Expected, findings: Findings
) -> list[x509.Certificate]:
    if not (_has_purpose(leaf, _ENDORSEMENT_PURPOSE) or _has_purpose(leaf, _ATTESTATION_PURPOSE)):
        raise Refused("the certificate is not for a TPM's key")
    if (chain := chains.build(leaf, given.certificates, chains.is_authority)) is None:
        raise Refused("the TPM's certificate does not lead to a root that you gave")
    findings.checked.append(f"the attestation key is in a TPM that {chains.name_of(chain[-1])} endorses")
    chains.check(chain, given.revocations, expected.at, findings)
    return chain


def _require_certified(evidence: Evidence, key: PublicKeyTypes, quote: Statement, findings: Findings) -> None:
    if not (evidence.certification and evidence.signing_key and findings.claims):
        raise Refused("the evidence does not show where the record's signing key is")
    signing = Public.read(evidence.signing_key)
    message, signature = evidence.certification.message, evidence.certification.signature
    claimed = [PublicKey.read(each).material for each in findings.claims.signing_keys]
    findings.require(
        Signature.read(signature).is_by(key, message)
        and Statement.read(message, structures.CERTIFICATION).subject == signing.name
        and signing.attributes & (structures.FIXED_TO_TPM | structures.USER_WITH_AUTH) == structures.FIXED_TO_TPM
        and signing.policy == quote.as_policy()
        and chains.der(signing.key) in claimed,
        "a signing key of the record's cannot leave that TPM, and signs only after this boot",
        "the TPM does not certify a signing key of the record's as its own, and this boot's",
    )
