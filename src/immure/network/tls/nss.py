"""Write certificate authorities as an NSS database (`cert9.db`), the only kind of trust store that Chromium reads."""

import hashlib
from collections.abc import Iterable, Iterator

from immure.state import sqlite

# A column is named for the PKCS #11 attribute that it holds, in hexadecimal.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE = "a0", "a1", "a2", "a3", "a11", "a170"
_CERTIFICATE_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID = "a80", "a81", "a82", "a101", "a102"
_SERVER_TRUST, _OTHER_TRUSTS, _STEP_UP = "ace536358", ("ace536359", "ace53635a", "ace53635b"), "ace536360"
_SHA1, _MD5, _EMAIL = "ace5363b4", "ace5363b5", "ace534352"
_COLUMNS = (
    *(_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE, _MODIFIABLE, _CERTIFICATE_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID),
    *(_SERVER_TRUST, *_OTHER_TRUSTS, _STEP_UP, _SHA1, _MD5, _EMAIL),
)
_CERTIFICATE_CLASS, _TRUST_CLASS = b"\0\0\0\1", b"\xce\x53\x43\x53"
_TRUSTED_AUTHORITY, _NOT_TRUSTED = b"\xce\x53\x43\x52", b"\xce\x53\x43\x53"
_VERSION_TAG = 0xA0


def database(certificates: Iterable[bytes]) -> bytes:
    """Return the content of a `cert9.db` that trusts these DER certificates to vouch for servers."""
    rows = [row for certificate in certificates for row in _objects(certificate)]
    with sqlite.connect(":memory:") as store:
        store.execute("PRAGMA page_size = 1024")
        store.execute(f"CREATE TABLE nssPublic (id PRIMARY KEY UNIQUE ON CONFLICT ABORT, {', '.join(_COLUMNS)})")
        store.executemany(
            f"INSERT INTO nssPublic VALUES (?{', ?' * len(_COLUMNS)})",
            [(number, *map(row.get, _COLUMNS)) for number, row in enumerate(rows, 1)],
        )
        store.commit()
        return store.serialize()


def _objects(certificate: bytes) -> list[dict[str, bytes]]:
    """Return a certificate's row and the row that trusts it, or no rows if it is malformed."""
    try:
        signed = next(_elements(certificate))
        serial, _, issuer, _, subject, *_ = (each for each in _elements(signed) if each[0] != _VERSION_TAG)
    except (ValueError, IndexError, StopIteration):
        return []
    sha1, md5 = (hashlib.new(name, certificate, usedforsecurity=False).digest() for name in ("sha1", "md5"))
    common = {_TOKEN: b"\1", _PRIVATE: b"\0", _MODIFIABLE: b"\1", _ISSUER: issuer, _SERIAL: serial}
    common[_LABEL] = b"immure " + sha1.hex().encode()
    certificate_row = {
        _CLASS: _CERTIFICATE_CLASS,
        _CERTIFICATE_TYPE: bytes(4),
        _VALUE: certificate,
        _SUBJECT: subject,
        _ID: sha1,
    }
    trust = {_CLASS: _TRUST_CLASS, _SERVER_TRUST: _TRUSTED_AUTHORITY, _STEP_UP: b"\0", _SHA1: sha1, _MD5: md5}
    return [common | certificate_row, common | trust | dict.fromkeys(_OTHER_TRUSTS, _NOT_TRUSTED)]


def _elements(sequence: bytes) -> Iterator[bytes]:
    """Yield the members of a DER sequence, each with its tag and length."""
    offset, end = _content(sequence, 0)
    while offset < end:
        start = offset
        offset = _content(sequence, offset)[1]
        yield sequence[start:offset]


def _content(data: bytes, offset: int) -> tuple[int, int]:
    """Return where the content of the DER element at `offset` starts and ends."""
    length, start = data[offset + 1], offset + 2
    if length & 0x80:
        count = length & 0x7F
        length = int.from_bytes(data[start : start + count])
        start = start + count
    return start, start + length
