"""The inventory of leases (one task's use of one secret) and of immure's own keys.

It stores no secret's value, nor the placeholder that a sandbox sees in place of a value.
"""

import contextlib
import os
import time
from typing import Literal

import msgspec

from immure import state
from immure.errors import ImmureError
from immure.record import keys
from immure.record.tasks import is_running
from immure.state import PENDING_REVOCATIONS, store

FOLDER = "inventory"


class InventoryItem(store.Versioned, kw_only=True):
    kind: Literal["lease", "key", "login"]
    name: str
    task: str | None = None
    #: For a lease or a login, where the value came from; for a key, where it is kept.
    source: str
    destinations: tuple[str, ...] = ()
    algorithm: str
    created: str
    last_use: str | None = None
    uses: int = 0
    expires: str | None = None
    #: "active", "expired", "revoked", "ended" (with its task), or "owed": over, but not yet revoked at its issuer.
    state: str = "active"


def timestamp(seconds: float | None = None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


class Listing:
    """An inventory item that is kept up to date in its file."""

    def __init__(self, item: InventoryItem) -> None:
        self.item = item
        self._save()

    def _save(self) -> None:
        store.save(store.path_of(FOLDER, self.item.id), self.item, durable=False)

    def update(self, **changes: object) -> None:
        """Change the item. A failure to save it is ignored, as the signed record is written first."""
        self.item = msgspec.structs.replace(self.item, **changes)
        with contextlib.suppress(ImmureError):
            self._save()


def items(damaged: list[ImmureError]) -> list[InventoryItem]:
    """Return every item in its present state, oldest first. Unreadable files are added to `damaged`."""
    unrevoked = {name.rpartition(".")[0] for name in store.names(PENDING_REVOCATIONS)}
    found = []
    for item in store.load_all(FOLDER, InventoryItem, damaged):
        if item.state == "active" and item.task and not is_running(item.task):
            item.state = "ended"
        if item.state != "active" and item.id in unrevoked:
            item.state = "owed"
        found.append(item)
    try:
        found += _record_keys()
    except ImmureError as error:
        damaged.append(error)
    return sorted(found, key=lambda item: (item.created, item.id))


def _record_keys() -> list[InventoryItem]:
    found = []
    signing = keys.stored("signing")
    for path in keys.public_files():
        for key in keys.read_public(path):
            is_ours = key.name.startswith(keys.NAME_PREFIX)
            is_retired = is_ours and not (signing and key.name == keys.NAME_PREFIX + signing.id)
            item = InventoryItem(
                id=f"key-{key.id.hex()}",
                kind="key",
                name="record signing key",
                source=os.path.join(state.folder(), keys.FOLDER) if is_ours else f"the signer {key.name}",
                algorithm=key.algorithm,
                created=timestamp(os.path.getmtime(path)),
                state="ended" if is_retired else "active",
            )
            found.append(item)
    if hashing := keys.stored("hashing"):
        source = os.path.join(state.folder(), keys.FOLDER)
        name = "record hashing key"
        key_id = f"key-{hashing.id[:10]}"
        found.append(
            InventoryItem(
                id=key_id, kind="key", name=name, source=source, algorithm="HMAC-SHA256", created=hashing.created
            )
        )
    return found
