"""Revocations that are still owed. Each is on disk, sealed, before its token is first used, so a crash loses none."""

import contextlib
import fcntl
import os
import time
from typing import Any

import msgspec

from immure.credentials import inventory, sources
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.policy import schema
from immure.policy.secrets import Source
from immure.record import state, store
from immure.record.state import OWED
from immure.record.tasks import is_running

REVOKE_SECONDS = 15.0
#: After a retry has failed, tasks leave it alone for this long, so an outage does not slow every start.
RETRY_SECONDS = 60.0

_KEY = "sealing-key"


class Debt(store.Filed, kw_only=True):
    task: str
    source: dict[str, Any]
    #: The PATH that a revoke command gets.
    search_path: str = os.defpath
    #: Seconds since the epoch, after which the token is dead anyway.
    expires: float | None
    #: A nonce, and the token under AES-256-GCM.
    sealed: bytes = b""


class Owing:
    """One token that its issuer must be told to revoke."""

    def __init__(
        self,
        name: str,
        task: str,
        source: Source,
        token: Value,
        expires: float | None,
        client: Value | None,
        search_path: str,
    ) -> None:
        self._source, self._token, self._client, self._expires = source, token, client, expires
        self._path = store.path_of(OWED, name)
        self._search_path = search_path
        debt = Debt(id=name, task=task, source=schema.to_plain(source), search_path=search_path, expires=expires)
        nonce = os.urandom(12)
        try:
            debt.sealed = nonce + _cipher(client).encrypt(nonce, token.reveal(), _context(debt))
            store.write(self._path, msgspec.json.encode(debt), durable=True)
        except ImmureError:  # A token that cannot be remembered must not outlive this moment.
            with contextlib.suppress(Unavailable):
                self.pay()
            raise

    @property
    def has_lapsed(self) -> bool:
        return self._expires is not None and time.time() > self._expires

    def pay(self) -> None:
        """Raises `Unavailable`, and then it stays owed."""
        if not self.has_lapsed:
            _revoke(self._source, self._client, self._token, self._search_path)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path)


def settle(lease: str | None = None) -> dict[str, ImmureError | None]:
    """Retry one lease's debts, or all that ended tasks have left and that are due. Returns how each went."""
    outcomes: dict[str, ImmureError | None] = {}
    for name in store.names(OWED):
        if lease in (None, name.rpartition(".")[0]):
            try:
                if _retry(store.path_of(OWED, name), is_asked_for=lease is not None):
                    outcomes[name] = None
            except ImmureError as error:
                outcomes[name] = error
    return outcomes


def _retry(path: str, *, is_asked_for: bool) -> bool:
    with contextlib.suppress(FileNotFoundError, BlockingIOError), open(path, "rb") as claim:
        fcntl.flock(claim, fcntl.LOCK_EX | (0 if is_asked_for else fcntl.LOCK_NB))
        debt = store.load(path, Debt)
        # A failed retry sets the file's time to when the next is due.
        is_due = not time.time() < os.stat(path).st_mtime <= time.time() + RETRY_SECONDS
        if debt is None or not (is_asked_for or (is_due and not is_running(debt.task))):
            return False
        if debt.expires is None or time.time() <= debt.expires:
            source = schema.convert(debt.source, Source, base="/", origin=path)
            client = sources.read(source.client_secret) if source.client_secret else None
            token = _unseal(debt, client)
            os.utime(path, (time.time(), time.time() + RETRY_SECONDS))
            _revoke(source, client, token, debt.search_path)
        os.unlink(path)
        return True
    return False


def _revoke(source: Source, client: Value | None, token: Value, search_path: str) -> None:
    if client:
        from immure.credentials import oauth

        oauth.revoke(source, client, token)
    else:
        sources.hand_back(source.revoke, source.folder or "/", search_path, token, REVOKE_SECONDS)


def programs_owed() -> list[str]:
    """The files that a retry would execute, and the folders on its PATH. No sandbox may write them in the meantime."""
    found: list[str] = []
    for debt in store.load_all(OWED, Debt, []):
        if argv := debt.source.get("revoke"):
            found += [*sources.files_of(argv, debt.source.get("folder", "/")), *debt.search_path.split(os.pathsep)]
    return found


def _unseal(debt: Debt, client: Value | None) -> Value:
    from cryptography.exceptions import InvalidTag

    try:
        return Value(_cipher(client).decrypt(debt.sealed[:12], debt.sealed[12:], _context(debt)))
    except (InvalidTag, ValueError):
        raise Unavailable(
            "the token cannot be unsealed: the client's secret, the sealing key or the file has changed",
            fix=f"revoke it at its issuer, and remove {store.path_of(OWED, debt.id)}",
        ) from None


def _context(debt: Debt) -> bytes:
    """Bound to the token, so that an edited file cannot send it somewhere else."""
    return msgspec.json.encode([debt.id, debt.source, debt.search_path], order="sorted")


def _cipher(client: Value | None) -> Any:
    """An OAuth token's key takes the client's secret too, so the state folder alone does not open it."""
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    material = _sealing_key() + (client.reveal() if client else b"")
    return AESGCM(HKDF(SHA256(), 32, None, b"immure owed revocation 1").derive(material))


def _sealing_key() -> bytes:
    path = os.path.join(state.ensure("keys"), _KEY)
    if not os.path.exists(path):
        store.write(path, os.urandom(32), durable=True, replace=False)
    try:
        with open(path, "rb") as file:
            key, made = file.read(), inventory.timestamp(os.fstat(file.fileno()).st_mtime)
    except OSError as error:
        raise ImmureError(f"cannot read {path}: {error.strerror}") from None
    inventory.Listing(
        inventory.Item(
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
