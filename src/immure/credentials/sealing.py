"""Encrypt the tokens and the saved policies that are kept in the state folder, under a key that is kept there too."""

import os
from typing import Any

from immure import state
from immure.credentials import inventory
from immure.errors import ImmureError
from immure.state import store

_KEY, _NONCE_BYTES = "sealing-key", 12


class Seal:
    """AES-256-GCM under a key for one purpose. `extra` is mixed into the key, so that unsealing needs it too."""

    def __init__(self, purpose: bytes, extra: bytes = b"") -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        self._cipher: Any = AESGCM(HKDF(SHA256(), 32, None, purpose).derive(_sealing_key() + extra))

    def close(self, content: bytes, context: bytes) -> bytes:
        """Return a nonce and the encrypted content, which is bound to `context`."""
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + bytes(self._cipher.encrypt(nonce, content, context))

    def open(self, sealed: bytes, context: bytes) -> bytes | None:
        """Return the content, or None if it, the context or the key has changed."""
        from cryptography.exceptions import InvalidTag

        try:
            return bytes(self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context))
        except (InvalidTag, ValueError):
            return None


def _sealing_key() -> bytes:
    path = os.path.join(state.ensure("keys"), _KEY)
    if not os.path.exists(path):
        store.write(path, os.urandom(32), durable=True, replace=False)
    try:
        with open(path, "rb") as file:
            key = file.read()
            made = inventory.timestamp(os.fstat(file.fileno()).st_mtime)
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None
    inventory.Listing(
        inventory.InventoryItem(
            id=_KEY,
            kind="key",
            name="seals tokens until they are revoked",
            source=path,
            algorithm="AES-256-GCM",
            created=made,
            last_use=inventory.timestamp(),
        )
    )
    return key
