"""Load the verifier's own inputs: certificates, revocation lists, keys and collateral, recognised by their content."""

import contextlib
import re
import warnings
from base64 import b64decode
from collections.abc import Callable, Iterable

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from immure.attest import evidence, structures
from immure.attest.evidence import Refused

_PEM = re.compile(r"-----BEGIN [A-Z0-9 ]+-----(.*?)-----END ", re.DOTALL)
UNREADABLE = (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion)


class Challenge(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The verifier's copy of a challenge. Only a TPM with both the endorsement and attestation keys learns `secret`."""

    format: int
    endorsement_certificate: bytes
    attestation_key: bytes
    secret: bytes


class Material(msgspec.Struct):
    certificates: list[x509.Certificate] = []
    revocations: list[x509.CertificateRevocationList] = []
    keys: list[PublicKeyTypes] = []
    #: Intel's TDX collateral, as JSON.
    collateral: list[str] = []
    challenges: list[Challenge] = []
    #: TPM signatures, for a bare quote that does not carry its own.
    signatures: list[bytes] = []


def certificate(data: bytes) -> x509.Certificate:
    """Parse a DER certificate completely. Raises ValueError."""
    with warnings.catch_warnings(action="ignore"):  # AMD gives each chip's certificate the serial number 0.
        try:  # `cryptography` parses fields lazily, so read each now to surface any error.
            found = x509.load_der_x509_certificate(data)
            _ = found.extensions, found.subject, found.issuer, found.not_valid_before_utc, found.not_valid_after_utc
        except Exception as error:
            raise ValueError(str(error)) from None
    return found


def load(paths: Iterable[str]) -> Material:
    found = Material()
    for path in paths:
        data = evidence.content(path)
        text = evidence.as_text(data)
        if text and text.startswith("{"):
            _add_json(found, text, path)
            continue
        pieces = [data] if text is None else _decode_blocks(text)
        if not pieces or not all(_add_binary(found, piece) for piece in pieces):
            kinds = "a certificate, a revocation list, a public key, a TPM's signature or Intel's collateral"
            raise Refused(f"{path} is not {kinds}, or is cut short")
    return found


def _decode_blocks(text: str) -> list[bytes]:
    try:
        if (count := text.count("-----BEGIN ")) == 0:
            return [evidence.from_hex(text)]
        blocks = _PEM.findall(text)
        return [b64decode(block.encode("ascii", "ignore")) for block in blocks] if len(blocks) == count else []
    except ValueError:
        return []


def _add_json(found: Material, text: str, path: str) -> None:
    if "tcb_info" in evidence.parsed(text, dict[str, msgspec.Raw], path):
        found.collateral.append(text)
    elif (challenge := evidence.parsed(text, Challenge, path)).format == evidence.FORMAT_VERSION:
        found.challenges.append(challenge)
    else:
        raise Refused(f"{path} has the unknown format {challenge.format}", fix="upgrade immure")


def _add_binary(found: Material, data: bytes) -> bool:
    def signature() -> None:
        structures.Signature.read(data)
        found.signatures.append(data)

    attempts: tuple[Callable[[], None], ...] = (
        lambda: found.certificates.append(certificate(data)),
        lambda: found.revocations.append(x509.load_der_x509_crl(data)),
        lambda: found.keys.append(serialization.load_der_public_key(data)),
        lambda: found.keys.append(structures.Public.read(data).key),
        signature,
    )
    for attempt in attempts:
        with contextlib.suppress(*UNREADABLE, Refused):
            attempt()
            return True
    return False
