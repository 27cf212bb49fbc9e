"""Entries in SQLite. A write adds a version, so that withdrawing it brings back the one before."""

import contextlib
import hmac
import json
import os
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence

import msgspec

from immure.errors import ImmureError
from immure.record import keys, state

FORMAT_VERSION = 1
#: Versions of one key, keys in one namespace, and bytes in one namespace.
MOST_VERSIONS, MOST_KEYS, MOST_BYTES = 20, 10_000, 64 << 20
#: Seconds for which a removal can be withdrawn.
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

#: The agent whose own it is, or "" for a shared one; and its name.
Place = tuple[str, str]


class Entry(msgspec.Struct, frozen=True):
    namespace: str
    key: str
    #: None where the version is a removal.
    value: str | None
    labels: tuple[str, ...]
    #: The agent that wrote it, and in which task.
    writer: str
    task: str
    time: str
    shared: bool


class Version(msgspec.Struct, frozen=True):
    """Where it is not authentic, nothing in it can be believed."""

    seq: int
    entry: Entry
    #: From the root task down to the writer.
    tasks: tuple[str, ...]
    is_authentic: bool


def path() -> str:
    return os.path.join(state.folder(), "memory", "memory.db")


def latest(place: Place, key: str | None = None) -> list[Version]:
    """Of one key, or of each."""
    where, values = (_IN_NAMESPACE, place) if key is None else (_AT_KEY, (*place, key))
    with _opened() as database:
        return _select(database, f"seq IN (SELECT max(seq) FROM entries WHERE {where} GROUP BY key)", values)


def everything() -> list[Version]:
    if not os.path.exists(path()):
        return []
    with _opened() as database:
        return _select(database, "1", ())


def write(place: Place, key: str, value: str | None, labels: Sequence[str], writer: str, tasks: Sequence[str]) -> None:
    now = _moment(time.time())
    with _opened() as database:
        (seq,) = database.execute("SELECT coalesce(max(seq), 0) + 1 FROM entries").fetchone()
        row = (seq, *place, key, value, " ".join(sorted(labels)), writer, " ".join(tasks), now)
        # One version for each task, so that no task can push out what it has overwritten.
        database.execute(f"DELETE FROM entries WHERE {_AT_KEY} AND tasks = ?", (*place, key, row[7]))
        if value is None and not database.execute(f"SELECT 1 FROM entries WHERE {_AT_KEY}", (*place, key)).fetchone():
            return  # There is nothing to cover.
        database.execute(f"INSERT INTO entries VALUES ({', '.join('?' * 10)})", (*row, _mac(keys.memory_key(), row)))
        _forget_old_removals(database, place)
        _trim(database, place, key, tasks[0])
        if value is not None:
            _require_room(database, place)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _forget_old_removals(database: sqlite3.Connection, place: Place) -> None:
    removals = f"SELECT key, seq FROM entries WHERE {_IN_NAMESPACE} AND value IS NULL AND time < ?"
    for key, seq in database.execute(removals, (*place, _moment(time.time() - REMOVED_FOR))).fetchall():
        database.execute(f"DELETE FROM entries WHERE {_AT_KEY} AND seq <= ?", (*place, key, seq))


def _trim(database: sqlite3.Connection, place: Place, key: str, root: str) -> None:
    """The writer's own tree makes room first, so that it cannot push the others out through its children."""
    rows = database.execute(f"SELECT seq, tasks FROM entries WHERE {_AT_KEY} ORDER BY seq", (*place, key)).fetchall()
    older = sorted(rows[:-1], key=lambda row: str(row[1]).partition(" ")[0] != root)
    for seq, _ in older[: max(len(rows) - MOST_VERSIONS, 0)]:
        database.execute("DELETE FROM entries WHERE seq = ?", (seq,))


def _require_room(database: sqlite3.Connection, place: Place) -> None:
    sizes = f"SELECT count(DISTINCT key), total(length(CAST(value AS BLOB))) FROM entries WHERE {_IN_NAMESPACE}"
    count, size = database.execute(sizes, place).fetchone()
    if count > MOST_KEYS or size > MOST_BYTES:
        raise ImmureError(
            f"`{place[1]}` is full: with old versions, a namespace holds {MOST_KEYS:,} keys or {MOST_BYTES >> 20}M",
            fix="use another, or `immure memory withdraw` the tasks that filled it",
        )


def remove(is_unwanted: Callable[[Version], bool]) -> list[Version]:
    """Returns those that it removed."""
    with _opened() as database:
        found = list(filter(is_unwanted, _select(database, "1", ())))
        database.executemany("DELETE FROM entries WHERE seq = ?", [(each.seq,) for each in found])
    return found


def _mac(key: bytes, row: Sequence[object]) -> bytes:
    return hmac.digest(key, json.dumps([FORMAT_VERSION, *row], default=lambda blob: [blob.hex()]).encode(), "sha256")


def _select(database: sqlite3.Connection, where: str, values: Sequence[str]) -> list[Version]:
    found, secret = [], keys.memory_key()
    for *row, mac in database.execute(f"SELECT {_COLUMNS}, mac FROM entries WHERE {where} ORDER BY seq", values):
        is_authentic = isinstance(mac, bytes) and hmac.compare_digest(mac, _mac(secret, row))
        owner, namespace, key, _, labels, writer, tasks, when = map(str, row[1:])
        value, chain = row[4] if is_authentic else None, tuple(tasks.split(" "))
        entry = Entry(namespace, key, value, tuple(labels.split()), writer, chain[-1], when, shared=not owner)
        found.append(Version(row[0], entry, chain, is_authentic))
    return found


@contextlib.contextmanager
def _opened() -> Iterator[sqlite3.Connection]:
    """For one transaction, which an exception takes back."""
    state.ensure("memory")
    try:
        with contextlib.closing(sqlite3.connect(path(), timeout=30, isolation_level=None)) as database:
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
