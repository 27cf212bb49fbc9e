"""Encrypt a secret to an attested key: HPKE with ML-KEM-768 and X25519."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from immure.attest.evidence import Refused

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
_LATTICE_BYTES = 1184


def purpose(task: str, secret: str, nonce: str) -> bytes:
    """Build the HPKE context, so that a secret opens only for this task, name and nonce."""
    return "\0".join(("immure release 1", task, secret, nonce)).encode()


def seal(content: bytes, receiving_key: bytes, purpose: bytes) -> bytes:
    try:
        lattice = mlkem.MLKEM768PublicKey.from_public_bytes(receiving_key[:_LATTICE_BYTES])
        curve = x25519.X25519PublicKey.from_public_bytes(receiving_key[_LATTICE_BYTES:])
        return _SUITE.encrypt(content, hpke.MLKEM768X25519PublicKey(lattice, curve), purpose)
    except ValueError:
        raise Refused("the receiving key is not one of ML-KEM-768 and X25519") from None


class Receiver:
    """A key that exists only in this process's memory."""

    def __init__(self) -> None:
        lattice = mlkem.MLKEM768PrivateKey.generate()
        curve = x25519.X25519PrivateKey.generate()
        self.public_key = lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()
        self._key = hpke.MLKEM768X25519PrivateKey(lattice, curve)

    def open(self, sealed: bytes, purpose: bytes) -> bytes:
        try:
            return _SUITE.decrypt(sealed, self._key, purpose)
        except (InvalidTag, ValueError):
            raise Refused("it was sealed for another key, task or secret") from None
