"""The list of every lease and every key of immure's own. It holds no value and no placeholder."""

import os
import time
from typing import Literal

import msgspec

from immure.errors import ImmureError
from immure.record import keys, state, store
from immure.record.state import OWED
from immure.record.tasks import is_running

FOLDER = "inventory"


class Item(store.Filed, kw_only=True):
    kind: Literal["lease", "key"]
    name: str
    task: str | None = None
    #: For a lease, where the value came from; for a key, where it is kept.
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
    """An item, and the file that shows it."""

    def __init__(self, item: Item) -> None:
        self.item = item
        self._path = store.path_of(FOLDER, item.id)
        self.save()

    def save(self) -> None:
        store.write(self._path, msgspec.json.encode(self.item), durable=False)

    def update(self, **changes: object) -> None:
        """What has happened must not be held up by a full disk. The record is what is written first."""
        self.item = msgspec.structs.replace(self.item, **changes)
        try:
            self.save()
        except ImmureError:
            return


def items(damaged: list[ImmureError]) -> list[Item]:
    """Oldest first, each with the state that it is really in."""
    owing = {name.rpartition(".")[0] for name in store.names(OWED)}
    found = []
    for item in store.load_all(FOLDER, Item, damaged):
        if item.state == "active" and item.task and not is_running(item.task):
            item.state = "ended"
        if item.state != "active" and item.id in owing:
            item.state = "owed"
        found.append(item)
    try:
        found += _record_keys()
    except ImmureError as error:
        damaged.append(error)
    return sorted(found, key=lambda item: (item.created, item.id))


def _record_keys() -> list[Item]:
    found, signing = [], keys.stored("signing")
    for path in keys.public_files():
        for key in keys.read_public(path):
            is_ours = key.name.startswith(keys.NAMED)
            is_retired = is_ours and not (signing and key.name == keys.NAMED + signing.id)
            item = Item(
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
        source, name = os.path.join(state.folder(), keys.FOLDER), "record hashing key"
        number = f"key-{hashing.id[:10]}"
        found.append(
            Item(id=number, kind="key", name=name, source=source, algorithm="HMAC-SHA256", created=hashing.created)
        )
    return found
