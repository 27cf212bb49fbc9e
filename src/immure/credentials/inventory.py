"""The list of every lease and every key of immure's own. It holds no value and no placeholder."""

import time
from typing import Literal

import msgspec

from immure.errors import ImmureError
from immure.record import reader, store
from immure.record.state import OWED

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
        if item.state == "active" and item.task and not reader.is_running(item.task):
            item.state = "ended"
        if item.state != "active" and item.id in owing:
            item.state = "owed"
        found.append(item)
    return sorted(found, key=lambda item: (item.created, item.id))
