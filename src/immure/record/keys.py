"""A state folder's own keys: the one that signs, the public halves of all that ever did, and one for hashes."""

import functools
import hashlib
import os
import time
from collections.abc import Sequence

import msgspec

from immure.errors import HostUnsupported, ImmureError
from immure.record import state, store
from immure.record.signing import PublicKey, Signer, SoftwareSigner

FOLDER = "keys"
#: How the name of each of its own signing keys begins.
NAMED = "immure/key/"

_SIGNING, _HASHING = "signing", "hashing"
_LONGEST_FILE = 16 << 20


class Stored(store.Filed):
    created: str
    #: For signing: the seeds for Ed25519 and for ML-DSA-44. For hashing: the one key.
    secrets: list[bytes]


def _new(count: int) -> Stored:
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    return Stored(id=os.urandom(8).hex(), created=created, secrets=[os.urandom(32) for _ in range(count)])


def stored(kind: str) -> Stored | None:
    return store.load(store.path_of(FOLDER, kind), Stored)


def _made_once(kind: str, count: int) -> Stored:
    while (found := stored(kind)) is None:
        state.ensure(FOLDER)
        store.write(store.path_of(FOLDER, kind), msgspec.json.encode(_new(count)), durable=True, replace=False)
    if len(found.secrets) != count or any(len(each) != 32 for each in found.secrets):
        raise ImmureError(f"{store.path_of(FOLDER, kind)} is damaged", fix="restore it, or remove it")
    return found


def signers(name: str | None = None) -> Sequence[Signer]:
    """Those for a new task. The first call in a state folder makes them."""
    found = _made_once(_SIGNING, 2)
    return _signers(name or NAMED + found.id, *found.secrets)


@functools.lru_cache(maxsize=4)
def _signers(name: str, classical: bytes, lattice: bytes) -> tuple[Signer, ...]:
    from cryptography.exceptions import UnsupportedAlgorithm

    try:
        return SoftwareSigner(name, "Ed25519", classical), SoftwareSigner(name, "ML-DSA-44", lattice)
    except UnsupportedAlgorithm:
        problem = "cannot sign the record: this build of `cryptography` has no ML-DSA"
        raise HostUnsupported(problem, fix="install its own wheel, or a build on OpenSSL 3.5 or later") from None


def publish(using: Sequence[Signer]) -> list[PublicKey]:
    """Keep their public halves, so that what they sign can be verified here after they have gone."""
    keys = [PublicKey.of(signer) for signer in using]
    name = hashlib.sha256(b"".join(key.name.encode() + key.material for key in keys)).hexdigest()[:16]
    if not os.path.exists(path := os.path.join(state.folder(), FOLDER, f"{name}.pub")):
        state.ensure(FOLDER)
        store.write(path, "".join(f"{key}\n" for key in keys).encode(), durable=True)
    return keys


def rotate() -> None:
    """Running tasks finish with the old key, of which only the public half stays on disk."""
    state.ensure(FOLDER)
    store.write(store.path_of(FOLDER, _SIGNING), msgspec.json.encode(_new(2)), durable=True)
    publish(signers())


def public_files() -> list[str]:
    """Oldest first."""
    try:
        with os.scandir(os.path.join(state.folder(), FOLDER)) as entries:
            return sorted((each.path for each in entries if each.name.endswith(".pub")), key=os.path.getmtime)
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_public(path: str) -> list[PublicKey]:
    """One key on each line, in a file that may have been through a mail or an editor."""
    try:
        with open(path, "rb") as file:
            data = file.read(_LONGEST_FILE + 1)
    except OSError as error:
        raise ImmureError(f"cannot read the key {path}: {error.strerror}") from None
    fix = "make it with `immure keys > FILE`, on the machine that ran the task"
    text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig", errors="replace")
    keys = []
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        try:
            keys += [PublicKey.read(line)] if line and not line.startswith("#") else []
        except ValueError:
            raise ImmureError(f"{path}: line {number} is not a public key, or is cut short", fix=fix) from None
    if not keys or len(data) > _LONGEST_FILE:
        raise ImmureError(f"{path} is not a file of public keys", fix=fix)
    return keys


def memory_key() -> bytes:
    """It is the hash of bytes that no text encodes to, so no hash in a record gives it away."""
    import hmac

    return hmac.digest(_made_once(_HASHING, 1).secrets[0], b"\xffmemory", "sha256")


def keyed_hash(text: str) -> str:
    """Equal for equal texts within one state folder, and of no use for guessing them without its key."""
    import hmac

    digest = hmac.digest(_made_once(_HASHING, 1).secrets[0], text.encode(errors="surrogatepass"), "sha256")
    return f"hmac-sha256:{digest.hex()}"
