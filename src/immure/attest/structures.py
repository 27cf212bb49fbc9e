"""Parse the few TPM 2.0 structures that appear in evidence. This module does no I/O."""

import hashlib
import re
import struct
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa, utils
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes

from immure.attest.evidence import Refused

SHA256 = 0x0B
#: The attributes of a key that was made in this TPM, and can never leave it.
FIXED_TO_TPM = 0x2 | 0x10 | 0x20
#: The attributes of a key that signs only what the TPM itself has produced.
RESTRICTED_SIGNING = FIXED_TO_TPM | 0x10000 | 0x40000
#: The attribute that lets a password authorise use of a key, bypassing the key's policy.
USER_WITH_AUTH = 0x40
QUOTE, CERTIFICATION = 0x8018, 0x8017

_TPM_GENERATED, _RSA, _ECC, _NONE, _RSASSA, _ECDSA = 0xFF544347, 0x01, 0x23, 0x10, 0x14, 0x18
_HASHES: dict[int, hashes.HashAlgorithm] = {SHA256: hashes.SHA256(), 0x0C: hashes.SHA384()}
_CURVES: dict[int, ec.EllipticCurve] = {3: ec.SECP256R1(), 4: ec.SECP384R1()}


class _Reader:
    def __init__(self, data: bytes, what: str) -> None:
        self._rest, self._what = data, what

    def require(self, holds: object, otherwise: str) -> None:
        if not holds:
            raise Refused(f"{self._what} {otherwise}")

    def take(self, count: int) -> bytes:
        self.require(count <= len(self._rest), "is cut short")
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size))

    def sized(self) -> bytes:
        return self.take(self.number(2))

    def end(self) -> None:
        self.require(not self._rest, "has bytes after its end")


class Public(NamedTuple):
    key: PublicKeyTypes
    attributes: int
    #: The key's TPM name: a digest of the public key and all its properties.
    name: bytes
    #: The digest of the key's authorisation policy: the conditions under which the TPM will use it.
    policy: bytes

    @classmethod
    def read(cls, data: bytes) -> Self:
        """Parse the TPM2B_PUBLIC of a signing key."""
        reader = _Reader(data, "the TPM's key")
        reader.require(reader.number(2) == len(data) - 2, "has the wrong length")
        kind = reader.number(2)
        name_hash = reader.number(2)
        attributes = reader.number(4)
        policy = reader.sized()
        reader.require(
            kind in (_RSA, _ECC) and name_hash == SHA256 and reader.number(2) == _NONE, "is of an unknown kind"
        )
        reader.take(0 if reader.number(2) == _NONE else 2)
        try:
            key = _rsa_key(reader) if kind == _RSA else _curve_key(reader)
        except (ValueError, KeyError):
            raise Refused("the TPM's key is not a valid one") from None
        reader.end()
        return cls(key, attributes, SHA256.to_bytes(2) + hashlib.sha256(data[2:]).digest(), policy)


def _rsa_key(reader: _Reader) -> PublicKeyTypes:
    reader.require(2048 <= reader.number(2) <= 4096, "has too few or too many bits")
    return rsa.RSAPublicNumbers(reader.number(4) or 65537, int.from_bytes(reader.sized())).public_key()


def _curve_key(reader: _Reader) -> PublicKeyTypes:
    curve = _CURVES[reader.number(2)]
    reader.require(reader.number(2) == _NONE, "is of an unknown kind")
    x, y = int.from_bytes(reader.sized()), int.from_bytes(reader.sized())
    return ec.EllipticCurvePublicNumbers(x, y, curve).public_key()


class Signature(NamedTuple):
    digest: hashes.HashAlgorithm
    #: The signature itself. An ECDSA one is in DER.
    value: bytes

    @classmethod
    def read(cls, data: bytes) -> Self:
        reader = _Reader(data, "the TPM's signature")
        scheme, digest = reader.number(2), reader.number(2)
        reader.require(scheme in (_RSASSA, _ECDSA) and digest in _HASHES, "is not ECDSA or RSASSA, with SHA-256 or 384")
        value = reader.sized()
        if scheme == _ECDSA:
            value = utils.encode_dss_signature(int.from_bytes(value), int.from_bytes(reader.sized()))
        reader.end()
        return cls(_HASHES[digest], value)

    def is_by(self, key: PublicKeyTypes, message: bytes) -> bool:
        try:
            if isinstance(key, rsa.RSAPublicKey):
                key.verify(self.value, message, padding.PKCS1v15(), self.digest)
            elif isinstance(key, ec.EllipticCurvePublicKey):
                key.verify(self.value, message, ec.ECDSA(self.digest))
            else:
                return False
        except InvalidSignature:
            return False
        return True


class Statement(NamedTuple):
    #: The qualifying data that the TPM's caller gave.
    data: bytes
    firmware: int
    #: For a quote, the digest of the values of `pcrs` in the SHA-256 bank. For a certification, the key's name.
    subject: bytes
    pcrs: tuple[int, ...] = ()

    @classmethod
    def read(cls, data: bytes, kind: int) -> Self:
        """Parse a TPMS_ATTEST."""
        reader = _Reader(data, "the quote" if kind == QUOTE else "the certification of the signing key")
        reader.require((reader.number(4), reader.number(2)) == (_TPM_GENERATED, kind), "is not one that a TPM makes")
        _ = reader.sized()
        given = reader.sized()
        _ = reader.take(17)
        firmware = reader.number(8)
        if kind == QUOTE:
            reader.require((reader.number(4), reader.number(2)) == (1, SHA256), "is not of the SHA-256 bank alone")
            selection = int.from_bytes(reader.take(reader.number(1)), "little")
            pcrs = tuple(number for number in range(selection.bit_length()) if selection >> number & 1)
            found = cls(given, firmware, reader.sized(), pcrs)
        else:
            found = cls(given, firmware, reader.sized())
            reader.sized()
        reader.end()
        return found

    def as_policy(self) -> bytes:
        """Return the digest of TPM2_PolicyPCR for the PCR values in this quote."""
        selection = sum(1 << number for number in self.pcrs if number < 24).to_bytes(3, "little")
        return hashlib.sha256(bytes(32) + struct.pack(">IIHB", 0x17F, 1, SHA256, 3) + selection + self.subject).digest()

    @property
    def is_from_emulator(self) -> bool:
        """Whether the firmware version is a date, such as 0x20191023, as in libtpms and Microsoft's simulator."""
        return re.fullmatch(r"20[1-4]\d(0[1-9]|1[0-2])[0-3]\d", f"{self.firmware >> 32:08x}") is not None
