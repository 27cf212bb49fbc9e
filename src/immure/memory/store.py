"""Store memory entries in SQLite. Each write adds a version, so undoing a write restores the previous value."""

import contextlib
import hmac
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from immure import state
from immure.errors import ImmureError
from immure.record import keys
from immure.state import sqlite

FORMAT_VERSION = 1
#: The limits on versions of one key, on keys in one namespace, and on bytes in one namespace.
MAX_VERSIONS, MAX_KEYS, MAX_BYTES = 20, 10_000, 64 << 20
#: Seconds for which the removal of a key can be undone. After that, its earlier versions may be deleted.
REMOVED_FOR = 30 * 86400

_COLUMNS = "seq, owner, namespace, key, value, labels, writer, tasks, time"
_SCHEMA = f"""
    CREATE TABLE entries (
        seq INTEGER PRIMARY KEY, owner TEXT, namespace TEXT, key TEXT, value TEXT,
        labels TEXT, writer TEXT, tasks TEXT, time TEXT, mac BLOB
    );
    CREATE INDEX by_key ON entries (owner, namespace, key);
    PRAGMA user_version = {FORMAT_VERSION}"""
_IN_NAMESPACE, _AT_KEY = "owner = ? AND namespace = ?", "owner = ? AND namespace = ? AND key = ?"

#: A namespace as (owner, name). The owner is an agent's name, or "" if the namespace is shared.
Namespace = tuple[str, str]


class Entry(msgspec.Struct, frozen=True):
    namespace: str
    key: str
    #: The text, or None if this version is a removal.
    value: str | None
    labels: tuple[str, ...]
    #: The agent that wrote it, and in which task.
    writer: str
    task: str
    time: str
    shared: bool


class EntryVersion(msgspec.Struct, frozen=True):
    """One stored version of an entry. Unless it `is_authentic`, nothing in it can be believed."""

    seq: int
    entry: Entry
    #: The ids of the tasks from the root down to the writer.
    tasks: tuple[str, ...]
    is_authentic: bool


def path() -> str:
    return os.path.join(state.folder(), "memory", "memory.db")


def latest(address: Namespace, key: str | None = None) -> list[EntryVersion]:
    """Return the latest version of one key, or of each key in the namespace."""
    where, values = (_IN_NAMESPACE, address) if key is None else (_AT_KEY, (*address, key))
    with _transaction() as database:
        return _select(database, f"seq IN (SELECT max(seq) FROM entries WHERE {where} GROUP BY key)", values)


def everything() -> list[EntryVersion]:
    if not os.path.exists(path()):
        return []
    with _transaction() as database:
        return _select(database, "1", ())


def write(
    address: Namespace, key: str, value: str | None, labels: Sequence[str], writer: str, tasks: Sequence[str]
) -> None:
    now = _timestamp(time.time())
    with _transaction() as database:
        (seq,) = database.execute("SELECT coalesce(max(seq), 0) + 1 FROM entries").fetchone()
        row = (seq, *address, key, value, " ".join(sorted(labels)), writer, " ".join(tasks), now)
        # Keep one version per task, so that a task cannot evict the value it overwrote by writing many times.
        database.execute(f"DELETE FROM entries WHERE {_AT_KEY} AND tasks = ?", (*address, key, row[7]))
        if value is None and not database.execute(f"SELECT 1 FROM entries WHERE {_AT_KEY}", (*address, key)).fetchone():
            return  # No earlier version is left to hide.
        database.execute(f"INSERT INTO entries VALUES ({', '.join('?' * 10)})", (*row, _mac(keys.memory_key(), row)))
        _forget_old_removals(database, address)
        _trim(database, address, key, tasks[0])
        if value is not None:
            _require_room(database, address)


def _timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _forget_old_removals(database: sqlite3.Connection, address: Namespace) -> None:
    removals = f"SELECT key, seq FROM entries WHERE {_IN_NAMESPACE} AND value IS NULL AND time < ?"
    for key, seq in database.execute(removals, (*address, _timestamp(time.time() - REMOVED_FOR))).fetchall():
        database.execute(f"DELETE FROM entries WHERE {_AT_KEY} AND seq <= ?", (*address, key, seq))


def _trim(database: sqlite3.Connection, address: Namespace, key: str, root: str) -> None:
    """Delete a key's versions beyond `MAX_VERSIONS`.

    Those written under the root task `root` go first, so that a task cannot use its children to evict others' versions.
    """
    rows = database.execute(f"SELECT seq, tasks FROM entries WHERE {_AT_KEY} ORDER BY seq", (*address, key)).fetchall()
    older = sorted(rows[:-1], key=lambda row: str(row[1]).partition(" ")[0] != root)
    for seq, _ in older[: max(len(rows) - MAX_VERSIONS, 0)]:
        database.execute("DELETE FROM entries WHERE seq = ?", (seq,))


def _require_room(database: sqlite3.Connection, address: Namespace) -> None:
    sizes = f"SELECT count(DISTINCT key), total(length(CAST(value AS BLOB))) FROM entries WHERE {_IN_NAMESPACE}"
    count, size = database.execute(sizes, address).fetchone()
    if count > MAX_KEYS or size > MAX_BYTES:
        raise ImmureError(
            f"`{address[1]}` is full: with old versions, a namespace holds {MAX_KEYS:,} keys or {MAX_BYTES >> 20}M",
            fix="use another, or `immure memory withdraw` the tasks that filled it",
        )


def remove(is_unwanted: Callable[[EntryVersion], bool]) -> list[EntryVersion]:
    """Delete the unwanted versions, and return them."""
    with _transaction() as database:
        found = list(filter(is_unwanted, _select(database, "1", ())))
        database.executemany("DELETE FROM entries WHERE seq = ?", [(each.seq,) for each in found])
    return found


def _mac(key: bytes, row: Sequence[object]) -> bytes:
    return hmac.digest(key, json.dumps([FORMAT_VERSION, *row], default=lambda blob: [blob.hex()]).encode(), "sha256")


def _select(database: sqlite3.Connection, where: str, values: Sequence[str]) -> list[EntryVersion]:
    found = []
    secret = keys.memory_key()
    for *row, mac in database.execute(f"SELECT {_COLUMNS}, mac FROM entries WHERE {where} ORDER BY seq", values):
        is_authentic = isinstance(mac, bytes) and hmac.compare_digest(mac, _mac(secret, row))
        owner, namespace, key, _, labels, writer, tasks, when = map(str, row[1:])
        value = row[4] if is_authentic else None
        chain = tuple(tasks.split(" "))
        entry = Entry(namespace, key, value, tuple(labels.split()), writer, chain[-1], when, shared=not owner)
        found.append(EntryVersion(row[0], entry, chain, is_authentic))
    return found


@contextlib.contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    """Open the database for one transaction, which an exception rolls back."""
    state.ensure("memory")
    try:
        with sqlite.connect(path(), timeout=30, isolation_level=None) as database:
            database.text_factory = lambda data: data.decode(errors="surrogateescape")
            database.execute("PRAGMA secure_delete = ON")
            database.execute("BEGIN IMMEDIATE")
            _require_format(database)
            yield database
            database.execute("COMMIT")
    except sqlite3.Error as error:
        raise ImmureError(
            f"cannot use the memory in {path()}: {error}", fix="make room, or restore that file"
        ) from None


def _require_format(database: sqlite3.Connection) -> None:
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version == 0:
        for statement in _SCHEMA.split(";"):
            database.execute(statement)
    elif version != FORMAT_VERSION:
        raise ImmureError(f"{path()}: this release reads format {FORMAT_VERSION}, not {version}", fix="upgrade immure")
