"""Unpacked images in the state folder, shared by every task.

Each is kept under the digest of its configuration, which fixes the content of every layer. Whoever uses or unpacks one
holds a shared lock on it, and pruning needs an exclusive one.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import msgspec

from immure.images.formats import Digest, Owners, Settings
from immure.inside import linux
from immure.record import state, store

T = TypeVar("T")

#: A release that unpacks differently uses another folder, and leaves this one alone.
FORMAT = "v1"

_PARTIAL = ".partial"


class Facts(msgspec.Struct, frozen=True):
    settings: Settings
    #: Bytes on the disk.
    size: int
    #: None where they are too many to restore.
    owners: Owners | None


class Name(msgspec.Struct, frozen=True):
    """What a name stood for when it was last looked up."""

    name: str
    digest: Digest
    id: Digest


class Entry(NamedTuple):
    id: str
    size: int
    last_used: float
    names: list[Name]


def _path(kind: str, name: str = "") -> str:
    return os.path.join(os.path.realpath(state.ensure("images", FORMAT, kind)), name.removeprefix("sha256:"))


def _load(path: str, model: type[T]) -> T | None:
    """A damaged file is as good as a missing one: the image is pulled again."""
    try:
        with open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=model)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _name_path(name: str) -> str:
    return _path("names", f"{hashlib.sha256(os.fsencode(name)).hexdigest()}.json")


def recall(name: str) -> Name | None:
    return _load(_name_path(name), Name)


def remember(name: Name) -> None:
    if recall(name.name) != name:
        store.write(_name_path(name.name), msgspec.json.encode(name), durable=False)


@contextlib.contextmanager
def _locked(name: str, kind: int, waiting: Callable[[], None] | None) -> Iterator[None]:
    """Without `waiting`, it raises BlockingIOError instead. Lock files stay, so that all lock the same one."""
    handle = os.open(_path("locks", name), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        while not _take(handle, kind):
            if waiting is None:
                raise BlockingIOError
            waiting()
            time.sleep(0.05)
        try:
            yield
        finally:
            fcntl.flock(handle, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.
    finally:
        os.close(handle)


def _take(handle: int, kind: int) -> bool:
    try:
        fcntl.flock(handle, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def in_use(image: str, waiting: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    """It cannot be pruned meanwhile."""
    return _locked(image, fcntl.LOCK_SH, waiting)


def root_of(image: str) -> str:
    return f"{_path('trees', image)}/root"


def facts_of(image: str) -> Facts | None:
    return _load(f"{_path('trees', image)}/facts.json", Facts)


def touch(image: str) -> None:
    os.utime(_path("trees", image))


def build(image: str, settings: Settings, fill: Callable[[str], Owners | None], waiting: Callable[[], None]) -> Facts:
    """While it is `in_use`. Of all who ask at once, one fills a root, which appears whole or not at all."""
    with _locked(f"{image}.build", fcntl.LOCK_EX, waiting):
        if facts := facts_of(image):
            return facts
        _discard(image)
        partial = _path("trees", image) + _PARTIAL
        try:
            os.makedirs(root := f"{partial}/root")
            owners = fill(root)
            facts = Facts(settings, _size(root), owners)
            store.write(f"{partial}/facts.json", msgspec.json.encode(facts), durable=False)
            with open(f"{partial}/facts.json", "rb") as file:
                linux.syncfs(file.fileno())
            os.rename(partial, _path("trees", image))
        finally:
            _remove(partial)
        return facts


def _size(root: str) -> int:
    statuses = (os.lstat(f"{top}/{name}") for top, folders, files in os.walk(root) for name in (*folders, *files))
    return sum(
        status.st_blocks * 512 // (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink) for status in statuses
    )


def _remove(path: str) -> None:
    if os.path.lexists(path):
        shutil.rmtree(path)


def _discard(image: str) -> None:
    """Renamed first, so that a crash never leaves half an image under its name."""
    folder = _path("trees", image)
    _remove(folder + _PARTIAL)
    with contextlib.suppress(FileNotFoundError):
        os.rename(folder, folder + _PARTIAL)
    _remove(folder + _PARTIAL)


def _names() -> list[Name]:
    files = (name for name in os.listdir(_path("names")) if name.endswith(".json"))
    return sorted(filter(None, (_load(_path("names", name), Name) for name in files)), key=lambda each: each.name)


def entries() -> list[Entry]:
    """The one that was used longest ago is first."""
    found, names = [], _names()
    for image in (f"sha256:{name}" for name in os.listdir(_path("trees")) if not name.endswith(_PARTIAL)):
        with contextlib.suppress(FileNotFoundError):
            if facts := facts_of(image):
                used = os.path.getmtime(_path("trees", image))
                found.append(Entry(image, facts.size, used, [each for each in names if each.id == image]))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(size: int) -> Iterator[tuple[Entry, bool]]:
    """Remove images until the rest fit in `size`. Gives each that it tried, and whether it went: one in use stays."""
    for image in {name.removesuffix(_PARTIAL) for name in os.listdir(_path("trees"))}:
        with contextlib.suppress(BlockingIOError), _locked(image, fcntl.LOCK_EX, None):
            _remove(_path("trees", image) + _PARTIAL)  # What a crash left.
            if not facts_of(image):
                _discard(image)
    present = entries()
    total = sum(entry.size for entry in present)
    for entry in present:
        if total > size or not size:
            is_gone = _evict(entry)
            total -= entry.size * is_gone
            yield entry, is_gone


def _evict(entry: Entry) -> bool:
    with contextlib.suppress(BlockingIOError), _locked(entry.id, fcntl.LOCK_EX, None):
        _discard(entry.id)
        for name in entry.names:
            if recall(name.name) == name:
                os.unlink(_name_path(name.name))
        return True
    return False
