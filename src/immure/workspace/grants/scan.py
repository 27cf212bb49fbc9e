"""Find the credential files, repositories and guarded links in a tree, by their names. No link is followed.

A large tree's listing is cached, and a folder is listed again only if its ctime has changed. Nobody can set a ctime.
"""

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Collection, Iterator

import msgspec

from immure import paths, state
from immure.errors import ImmureError
from immure.inside.files import credentials, guards
from immure.state import store

CACHE_VERSION = 1
#: The folder of cached listings, within immure's state folder.
CACHES = "listings"

#: A tree with fewer entries is quicker to list than to look up.
_WORTH_CACHING = 500
#: Nanoseconds. A folder that changed so recently could change again and keep its time.
_TOO_RECENT = 50_000_000
_MAX_CACHES = 200
#: A grant of `/` leaves these out.
_NOT_GRANTED = (b"proc", b"sys", b"dev", b"run", b"tmp")
_GUARDED_FIRST_PARTS = frozenset(name.split("/")[0] for name in guards.names_in(guards.IN_PROJECT))


class _Listing(msgspec.Struct, array_like=True, gc=False):
    """What matters in one folder."""

    changed: int
    entries: int = 0
    folders: list[bytes] = []
    credentials: list[bytes] = []
    links: list[bytes] = []
    is_repository: bool = False


class _Cache(msgspec.Struct):
    version: int
    #: A digest of the tables of names that a scan looks for. If the tables change, the cache is stale.
    tables: bytes
    listings: dict[bytes, _Listing]


class ScanResult(msgspec.Struct):
    credentials: list[str] = []
    #: Work trees and bare repositories.
    repositories: list[str] = []
    #: Symbolic links that may have guarded names.
    links: list[str] = []
    #: The folders that could not be listed.
    closed: list[str] = []


def scan(top: str, skipped: Collection[str]) -> ScanResult:
    """Search beneath `top`, except in the `skipped` folders and in dependency folders such as `node_modules`."""
    cache_path = os.path.join(state.folder(), CACHES, hashlib.sha256(os.fsencode(top)).hexdigest()[:32])
    known = _load(cache_path)
    listings = dict[bytes, _Listing]()
    found = ScanResult()
    left_out = {os.fsencode(path) for path in skipped}
    waiting = [os.fsencode(top)]
    if top == "/":
        granted = (b"/" + name for name in os.listdir(b"/") if name not in _NOT_GRANTED)
        waiting = [path for path in granted if not os.path.islink(path)]
    listed = 0
    settled = time.time_ns() - _TOO_RECENT
    while waiting:
        if (folder := waiting.pop()) in left_out:
            continue
        try:
            changed = os.lstat(folder).st_ctime_ns
            if (listing := known.get(folder)) is None or listing.changed != changed:
                listing = _list(folder, changed if changed < settled else 0)
                listed += listing.entries
        except PermissionError:
            found.closed.append(os.fsdecode(folder))
            continue
        except OSError:  # The folder has just been removed, or its path is too long for any program to use.
            continue
        listings[folder] = listing
        if listing.folders:
            waiting += [folder + name for name in listing.folders]
        if listing.credentials or listing.links or listing.is_repository:
            _note(found, folder, listing)
    if listed >= _WORTH_CACHING:
        _save(cache_path, listings)
    return found


def _list(folder: bytes, changed: int) -> _Listing:
    listing = _Listing(changed)
    shape = set[str]()
    path = os.fsdecode(folder)
    is_within_guarded = not _GUARDED_FIRST_PARTS.isdisjoint(path.casefold().split("/"))
    with os.scandir(path) as entries:
        for entry in entries:
            name = entry.name
            listing.entries += 1
            if name in (".git", "HEAD", "objects", "refs"):
                shape.add(name)
            if entry.is_dir(follow_symlinks=False):
                if name not in credentials.DEPENDENCY_FOLDERS:
                    listing.folders.append(b"/" + os.fsencode(name))
                continue
            if credentials.format_of(name):
                listing.credentials.append(b"/" + os.fsencode(name))
            if entry.is_symlink() and (is_within_guarded or name.casefold() in _GUARDED_FIRST_PARTS):
                listing.links.append(b"/" + os.fsencode(name))
    listing.is_repository = ".git" in shape or len(shape) == 3
    if listing.entries and not os.access(path, os.X_OK):
        raise PermissionError(path)
    return listing


def _note(found: ScanResult, folder: bytes, listing: _Listing) -> None:
    found.credentials += [os.fsdecode(folder + name) for name in listing.credentials]
    found.links += [os.fsdecode(folder + name) for name in listing.links]
    if listing.is_repository:
        found.repositories.append(os.fsdecode(folder))


def _tables() -> bytes:
    tables = (credentials.CREDENTIAL_FILES, sorted(credentials.DEPENDENCY_FOLDERS), sorted(_GUARDED_FIRST_PARTS))
    return hashlib.sha256(repr(tables).encode()).digest()


def _load(cache_path: str) -> dict[bytes, _Listing]:
    with contextlib.suppress(OSError, msgspec.DecodeError), open(cache_path, "rb") as file:
        cache = msgspec.msgpack.decode(file.read(), type=_Cache)
        if (cache.version, cache.tables) == (CACHE_VERSION, _tables()):
            return cache.listings
    return {}


def _save(cache_path: str, listings: dict[bytes, _Listing]) -> None:
    """Cache the listings if possible. Without a cache, the next start is only slower."""
    with contextlib.suppress(ImmureError, OSError):
        folder = state.ensure(CACHES)
        store.write(cache_path, msgspec.msgpack.encode(_Cache(CACHE_VERSION, _tables(), listings)), durable=False)
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.stat().st_mtime)[:-_MAX_CACHES]:
            os.unlink(entry.path)


def other_names(secret: Collection[str], granted: Collection[str]) -> list[str]:
    """Find the other hard links, within the `granted` paths, to these files and to those in these folders.

    The grants are walked only if there is such a link somewhere.
    """
    if not granted:
        return []
    state_folders = {os.path.realpath(state.folder()), os.path.realpath(state.usual_folder())}
    wanted: set[tuple[int, int]] = set()
    for path in set(secret) - state_folders:
        for file in _files(path, (), None):
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.lstat(file)).st_mode) and status.st_nlink > 1:
                    wanted.add((status.st_dev, status.st_ino))
    found = []
    tops = [path for path in granted if not paths.enclosing(os.path.dirname(path), granted)] if wanted else []
    for path in (path for top in tops for path in _files(top, secret, {inode for _, inode in wanted})):
        with contextlib.suppress(OSError):
            if ((status := os.lstat(path)).st_dev, status.st_ino) in wanted:
                found.append(path)
    return found


def _files(top: str, skipped: Collection[str], inodes: Collection[int] | None) -> Iterator[str]:
    """Yield each path at or beneath `top` that is not a folder. If `inodes` is given, yield only those inodes."""
    if top in skipped:
        return
    if not os.path.isdir(top):
        yield top
        return
    waiting = [top]
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    if entry.path not in skipped:
                        waiting.append(entry.path)
                elif (inodes is None or entry.inode() in inodes) and entry.path not in skipped:
                    yield entry.path
