"""What a runtime says of itself, and the file that carries that with the hardware's word for it."""

import hashlib
import re
from typing import Annotated, Literal, TypeVar

import msgspec

from immure.errors import ImmureError
from immure.text import clipped

S = TypeVar("S")

FORMAT_VERSION = 1
#: Bytes, of evidence and of each file that comes with it.
LONGEST = 1 << 20

Kind = Literal["tpm", "snp", "tdx"]
Digest = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]
_Short = Annotated[str, msgspec.Meta(pattern=r"^[!-~]{0,128}\Z")]


class Refused(ImmureError):
    """The evidence does not show what was asked."""


class Claims(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    #: In hex.
    nonce: _Short
    task: _Short
    runtime: Digest
    policy: Digest
    image: Digest | None
    #: Those of the record, as `immure keys` prints them.
    signing_keys: Annotated[tuple[str, ...], msgspec.Meta(min_length=1, max_length=8)]
    #: ML-KEM-768, then X25519.
    receiving_key: bytes
    #: Whether its keys are in a guest's memory alone, and its secrets come only from a broker.
    is_confidential: bool


class Signed(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """By a TPM's attestation key."""

    message: bytes
    signature: bytes


class Evidence(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    format: int
    kind: Kind
    #: JSON, as text: these very bytes are bound. A bare report has none.
    claims: str | None = None
    report: bytes
    #: They can complete a chain, and are never its root.
    certificates: Annotated[tuple[bytes, ...], msgspec.Meta(max_length=8)] = ()
    #: The rest is a TPM's.
    signature: bytes | None = None
    attestation_key: bytes | None = None
    signing_key: bytes | None = None
    certification: Signed | None = None
    activation: bytes | None = None


def binding(claims: str, kind: Kind) -> bytes:
    """What the hardware signs. A TPM is sure to have room only for 32 bytes."""
    digest = hashlib.sha512(b"immure attestation 1\0" + claims.encode()).digest()
    return digest[:32] if kind == "tpm" else digest


def parsed(data: bytes | str, model: type[S], what: str) -> S:
    try:
        return msgspec.json.decode(data, type=model)
    except (ValueError, RecursionError) as error:
        raise Refused(f"{what} cannot be read: {clipped(str(error), 200)}") from None


def as_text(data: bytes) -> str | None:
    """As an editor or a shell may have saved it. None if it is binary."""
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text.rstrip("\x1a").strip()


def from_hex(text: str) -> bytes:
    """Raises ValueError."""
    return bytes.fromhex(re.sub(r"[\s:]|0x", "", text.lower()))


def content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(LONGEST + 1)
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None
    if not 0 < len(data) <= LONGEST:
        raise Refused(f"{path} is {f'longer than {LONGEST >> 20} MiB' if data else 'empty'}")
    return data


def read(data: bytes, kind: Kind | None) -> Evidence:
    """immure's own, or a bare report in binary or hex."""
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
