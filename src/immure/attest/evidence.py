"""A runtime's claims about itself, and the evidence file that binds them to a hardware report.

A *bare report* is the hardware's report alone, without immure's claims.
"""

import hashlib
import re
from typing import Annotated, Literal, TypeVar

import msgspec

from immure.errors import ImmureError
from immure.text import clipped, decode

S = TypeVar("S")

FORMAT_VERSION = 1
#: The size limit in bytes for an evidence file, and for each file that comes with it.
MAX_LENGTH = 1 << 20

Kind = Literal["tpm", "snp", "tdx"]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Short = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{0,128}\Z")]


class Refused(ImmureError):
    """The evidence is invalid, or does not prove what the verifier requires."""


class Claims(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    #: The verifier's nonce, in hex.
    nonce: _Short
    task: _Short
    runtime: Digest
    policy: Digest
    image: Digest | None
    #: The keys that sign the record, as `immure keys` prints them.
    signing_keys: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=8)]
    #: The public key to which a key broker encrypts secrets: the ML-KEM-768 key, followed by the X25519 key.
    receiving_key: bytes
    #: Whether the runtime's keys are in a guest's memory alone, and its secrets come only from a broker.
    is_confidential: bool


class Signed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A message that a TPM's attestation key has signed."""

    message: bytes
    signature: bytes


class Evidence(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    kind: Kind
    #: The `Claims` as JSON text, whose exact bytes the report binds. A bare report has none.
    claims: str | None = None
    report: bytes
    #: Certificates that can complete a chain, and are never trusted as its root.
    certificates: Annotated[tuple[bytes, ...], msgspec.Meta(max_length=8)] = ()
    #: Only a TPM's evidence has this field and those after it.
    signature: bytes | None = None
    attestation_key: bytes | None = None
    signing_key: bytes | None = None
    certification: Signed | None = None
    activation: bytes | None = None


def binding(claims: str, kind: Kind) -> bytes:
    """Return the digest of the claims for the hardware to sign. A TPM gets 32 bytes, since not all accept more."""
    digest = hashlib.sha512(b"immure attestation 1\0" + claims.encode()).digest()
    return digest[:32] if kind == "tpm" else digest


def parsed(data: bytes | str, model: type[S], what: str) -> S:
    try:
        return msgspec.json.decode(data, type=model)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{what} cannot be read: {clipped(str(error), 200)}") from None


def as_text(data: bytes) -> str | None:
    """Decode a text file, or return None if it is binary."""
    try:
        text = decode(data)
    except UnicodeDecodeError:
        return None
    # A TPM's structures can pass for UTF-16, but their type fields then read as control characters.
    return None if re.search(r"[\0-\x08\x0b\x0e-\x19]", text) else text.rstrip("\x1a").strip()


def from_hex(text: str) -> bytes:
    """Decode hex that may have spaces, colons or `0x`. Raises ValueError."""
    return bytes.fromhex(re.sub(r"[\s:]|0x", "", text.lower()))


def content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_LENGTH + 1)
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None
    if not 0 < len(data) <= MAX_LENGTH:
        raise Refused(f"{path} is {f'longer than {MAX_LENGTH >> 20} MiB' if data else 'empty'}")
    return data


def read(data: bytes, kind: Kind | None) -> Evidence:
    """Parse immure's JSON evidence, or a bare report in binary or hex."""
    text = as_text(data)
    if text and text.startswith("{"):
        if (version := parsed(text, _Versioned, "the evidence").format) != FORMAT_VERSION:
            raise Refused(f"the evidence has the unknown format {version}", fix="upgrade immure")
        evidence = parsed(text, Evidence, "the evidence")
        if kind not in (None, evidence.kind):
            raise Refused(f"the evidence is of the kind {evidence.kind}, not {kind}")
        return evidence
    if kind is None:
        raise Refused("a bare report does not say its kind", fix="give `--kind`")
    try:
        return Evidence(format=FORMAT_VERSION, kind=kind, report=data if text is None else from_hex(text))
    except ValueError:
        raise Refused("the evidence is text, and is neither JSON nor whole bytes of hex") from None


class _Versioned(msgspec.Struct):
    format: int
