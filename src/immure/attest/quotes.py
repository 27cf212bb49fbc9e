"""A TPM's quotes."""

import hmac

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from immure.attest import chains, material, structures
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Expected, Findings
from immure.attest.material import Material
from immure.attest.structures import Public, Signature, Statement
from immure.policy.attestation import USUAL_PCRS
from immure.record.signing import PublicKey

#: The purposes of an endorsement key's certificate, and of an attestation key's.
_ENDORSING, _ATTESTING = x509.ObjectIdentifier("2.23.133.8.1"), x509.ObjectIdentifier("2.23.133.8.3")


def appraise(evidence: Evidence, given: Material, expected: Expected, found: Findings) -> bytes:
    quote = Statement.read(evidence.report, structures.QUOTE)
    key = _signer(evidence, given)
    found.checked.append("the quote's signature")
    chain = _vouch(key, evidence, given, expected, found)
    if quote.is_an_emulators or any(b"swtpm" in each.tbs_certificate_bytes for each in chain):
        found.level, found.assurance = "emulator", "a TPM emulator, which is software and proves nothing of hardware"
    found.unchecked.append("that the TPM is hardware: you have only your own key or root for that")
    # The same digest can come of other PCRs, which root can set at will.
    if wanted := tuple(sorted(set(expected.pcrs or (USUAL_PCRS if evidence.claims and expected.measurements else ())))):
        problem = f"the quote is of the PCRs {_listed(quote.pcrs)}, and not {_listed(wanted)}"
        found.require(quote.pcrs == wanted, f"the PCRs are {_listed(wanted)}", problem)
    else:
        found.unchecked.append(f"that its PCRs, {_listed(quote.pcrs)}, are the ones that you mean")
    found.compare_tcb({"firmware": quote.firmware}, expected.least_tcb)
    found.compare_measurement(quote.subject, expected.measurements)
    if evidence.claims:
        _require_certified(evidence, key, quote, found)
    return quote.data


def _listed(pcrs: tuple[int, ...]) -> str:
    return ",".join(map(str, pcrs)) or "(none)"


def _signer(evidence: Evidence, given: Material) -> PublicKeyTypes:
    signatures = [evidence.signature] if evidence.signature else given.signatures
    keys = [*given.keys, *(each.public_key() for each in given.certificates)]
    if evidence.attestation_key:
        own = Public.read(evidence.attestation_key)
        if own.attributes & structures.ATTESTS != structures.ATTESTS:
            raise Refused("the attestation key can leave its TPM, or sign what the TPM did not produce")
        keys = [own.key]
    if not (signatures and keys):
        raise Refused("a bare quote needs its signature and its key", fix="give both with `--with`")
    for key in keys:
        if any(Signature.read(each).is_by(key, evidence.report) for each in signatures):
            return key
    raise Refused("the quote's signature is false, or is that of another key")


def _vouch(
    key: PublicKeyTypes, evidence: Evidence, given: Material, expected: Expected, found: Findings
) -> list[x509.Certificate]:
    """Why the key is believed. Returns the certificates that say so."""
    if (leaf := _certificate_for(key, evidence, given)) is not None:
        chain = endorsement_chain(leaf, given, expected, found)
        found.level, found.assurance = "endorsed", f"a TPM that {chains.name_of(chain[-1])} vouches for"
        return chain
    if key not in given.keys:
        fix = "give its enrolled key with `--with`; or its maker's root, and the file that `attest challenge` kept"
        raise Refused("the quote is by a key that you have not enrolled, and that nothing endorses", fix=fix)
    found.checked.append("the attestation key is one that you enrolled")
    found.level, found.assurance = "enrolled", "a TPM whose key you enrolled"
    return []


def _certificate_for(key: PublicKeyTypes, evidence: Evidence, given: Material) -> x509.Certificate | None:
    """An endorsement key cannot sign. It speaks for the attestation key once the two have opened a challenge."""
    for kept in given.challenges:
        is_opened = hmac.compare_digest(kept.secret, evidence.activation or b"")
        if is_opened and kept.attestation_key == evidence.attestation_key:
            return material.certificate(kept.endorsement_certificate)
    return next((each for each in given.certificates if each.public_key() == key and _is_for(each, _ATTESTING)), None)


def _is_for(certificate: x509.Certificate, purpose: x509.ObjectIdentifier) -> bool:
    return any(
        isinstance(each.value, x509.ExtendedKeyUsage) and purpose in each.value for each in certificate.extensions
    )


def endorsement_chain(
    leaf: x509.Certificate, given: Material, expected: Expected, found: Findings
) -> list[x509.Certificate]:
    if not (_is_for(leaf, _ENDORSING) or _is_for(leaf, _ATTESTING)):
        raise Refused("the certificate is not for a TPM's key")
    if (chain := chains.build(leaf, given.certificates, chains.is_authority)) is None:
        raise Refused("the TPM's certificate does not lead to a root that you gave")
    found.checked.append(f"the attestation key is in a TPM that {chains.name_of(chain[-1])} endorses")
    chains.check(chain, given.revocations, expected.at, found)
    return chain


def _require_certified(evidence: Evidence, key: PublicKeyTypes, quote: Statement, found: Findings) -> None:
    if not (evidence.certification and evidence.signing_key and found.claims):
        raise Refused("the evidence does not show where the record's signing key is")
    signing, (message, signature) = Public.read(evidence.signing_key), msgspec.structs.astuple(evidence.certification)
    claimed = [PublicKey.read(each).material for each in found.claims.signing_keys]
    found.require(
        Signature.read(signature).is_by(key, message)
        and Statement.read(message, structures.CERTIFICATION).subject == signing.name
        and signing.attributes & (structures.STAYS_INSIDE | structures.TAKES_A_PASSWORD) == structures.STAYS_INSIDE
        and signing.policy == quote.as_policy()
        and chains.der(signing.key) in claimed,
        "a signing key of the record's cannot leave that TPM, and signs only after this boot",
        "the TPM does not certify a signing key of the record's as its own, and this boot's",
    )
