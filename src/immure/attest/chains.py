"""Build certificate chains, and check their dates and revocation lists."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from datetime import datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from immure.attest.evidence import Refused
from immure.attest.findings import Findings
from immure.text import clipped

_MAX_CHAIN_LENGTH = 6


def der(key: PublicKeyTypes) -> bytes:
    return key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)


def fingerprint(certificate: x509.Certificate) -> str:
    """Return the SHA-256 of a certificate's public key."""
    return hashlib.sha256(der(certificate.public_key())).hexdigest()


def name_of(certificate: x509.Certificate) -> str:
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return clipped(str(common[0].value), 80) if common else "a certificate with no name"


def is_authority(certificate: x509.Certificate) -> bool:
    return any(isinstance(each.value, x509.BasicConstraints) and each.value.ca for each in certificate.extensions)


def build(
    leaf: x509.Certificate, pool: Sequence[x509.Certificate], is_root: Callable[[x509.Certificate], bool]
) -> list[x509.Certificate] | None:
    """Build a chain from the leaf to the highest certificate that `is_root` accepts, or return None.

    The chain does not stop at the first such certificate, so that a higher issuer's revocation list is checked too.
    """
    chain = [leaf]
    while len(chain) < _MAX_CHAIN_LENGTH:
        issuers = [each for each in pool if each not in chain and _has_issued(each, chain)]
        if not issuers:
            break
        chain.append(max(issuers, key=is_root))
    while len(chain) > 1 and not is_root(chain[-1]):
        chain.pop()
    return chain if len(chain) > 1 else None


def _has_issued(issuer: x509.Certificate, chain: list[x509.Certificate]) -> bool:
    for each in (extension.value for extension in issuer.extensions):
        if isinstance(each, x509.KeyUsage) and not each.key_cert_sign:
            return False
        if (
            isinstance(each, x509.BasicConstraints)
            and each.path_length is not None
            and each.path_length < len(chain) - 1
        ):
            return False
    try:
        chain[-1].verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return is_authority(issuer)


def check(
    chain: list[x509.Certificate], crls: Sequence[x509.CertificateRevocationList], at: datetime, findings: Findings
) -> None:
    for each in chain:
        if not each.not_valid_before_utc <= at <= each.not_valid_after_utc:
            span = f"{each.not_valid_before_utc:%Y-%m-%d} to {each.not_valid_after_utc:%Y-%m-%d}"
            raise Refused(f"the certificate {name_of(each)} is valid from {span}, and not on {at:%Y-%m-%d}")
    findings.checked.append(f"every certificate is valid on {at:%Y-%m-%d}")
    for issued, issuer in itertools.pairwise(chain):
        applying = [each for each in crls if each.issuer == issuer.subject]
        for crl in applying:
            _require_unrevoked(issued, issuer, crl, at)
        (findings.checked if applying else findings.unchecked).append(f"revocation by {name_of(issuer)}")


def _require_unrevoked(
    issued: x509.Certificate, issuer: x509.Certificate, crl: x509.CertificateRevocationList, at: datetime
) -> None:
    crl_name = f"the revocation list of {name_of(issuer)}"
    if not crl.is_signature_valid(issuer.public_key()):  # type: ignore[arg-type]
        raise Refused(f"{crl_name} has a false signature")
    if crl.next_update_utc and at > crl.next_update_utc:
        raise Refused(f"{crl_name} expired on {crl.next_update_utc:%Y-%m-%d}", fix="fetch the present one")
    if crl.get_revoked_certificate_by_serial_number(issued.serial_number):
        raise Refused(f"the certificate {name_of(issued)} is revoked")
