"""The cache of unpacked images in the state folder, shared by every task.

Each image is kept under the digest of its configuration, which fixes the content of every layer. A process that uses or
unpacks an image holds a shared lock on it, and pruning needs an exclusive lock.
"""

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

from immure import state
from immure.images.formats import Digest, OwnerChanges, Owners, Ownership, Settings
from immure.inside.core import linux
from immure.state import locks, saved, store

#: A release that unpacks differently uses another folder, and leaves this one alone.
FORMAT = "v1"

_PARTIAL = ".partial"


class Metadata(msgspec.Struct, frozen=True):
    settings: Settings
    #: The bytes that the unpacked image takes on the disk.
    size: int
    #: The paths that root does not own, with their owners, or None if there are too many to restore.
    owners: Owners | None
    owner_changes: OwnerChanges | None = None


class Name(msgspec.Struct, frozen=True):
    """The image that a name referred to when it was last looked up."""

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


def _name_path(name: str) -> str:
    return _path("names", f"{hashlib.sha256(os.fsencode(name)).hexdigest()}.json")


def load_name(name: str) -> Name | None:
    return store.load_cached(_name_path(name), Name)


def save_name(name: Name) -> None:
    if load_name(name.name) != name:
        store.write(_name_path(name.name), msgspec.json.encode(name), durable=False)


def _locked(
    name: str, *, shared: bool = False, on_wait: Callable[[], None] | None = None
) -> contextlib.AbstractContextManager[int]:
    """Take a named lock. If it is busy, wait if `on_wait` is given, and otherwise raise BlockingIOError.

    Lock files are never removed, so that every process locks the same file.
    """
    return locks.holding(_path("locks", name), shared=shared, wait=on_wait is not None, create=True, on_wait=on_wait)


def in_use(image: str, on_wait: Callable[[], None]) -> contextlib.AbstractContextManager[int]:
    """Keep an image from being pruned during the block."""
    return _locked(image, shared=True, on_wait=on_wait)


def root_of(image: str) -> str:
    return f"{_path('trees', image)}/root"


def metadata_of(image: str) -> Metadata | None:
    return store.load_cached(f"{_path('trees', image)}/facts.json", Metadata)


def touch(image: str) -> None:
    os.utime(_path("trees", image))


def build(image: str, settings: Settings, fill: Callable[[str], Ownership], on_wait: Callable[[], None]) -> Metadata:
    """Unpack an image with `fill`, unless another caller already has. The caller must be inside `in_use`.

    The image appears in the cache complete or not at all.
    """
    with _locked(f"{image}.build", on_wait=on_wait):
        if metadata := metadata_of(image):
            return metadata
        _discard(image)
        partial = _path("trees", image) + _PARTIAL
        try:
            os.makedirs(root := f"{partial}/root")
            owners, changes = fill(root)
            metadata = Metadata(settings, _size(root), owners, changes)
            store.write(f"{partial}/facts.json", msgspec.json.encode(metadata), durable=False)
            with open(f"{partial}/facts.json", "rb") as file:
                linux.syncfs(file.fileno())
            os.rename(partial, _path("trees", image))
        finally:
            _remove(partial)
        return metadata


def _size(root: str) -> int:
    statuses = (os.lstat(f"{top}/{name}") for top, folders, files in os.walk(root) for name in (*folders, *files))
    return sum(
        status.st_blocks * 512 // (1 if stat.S_ISDIR(status.st_mode) else status.st_nlink) for status in statuses
    )


def _remove(path: str) -> None:
    if os.path.lexists(path):
        shutil.rmtree(path)


def _discard(image: str) -> None:
    """Remove an image, renaming it first so that a crash never leaves half of one under its name."""
    folder = _path("trees", image)
    _remove(folder + _PARTIAL)
    with contextlib.suppress(FileNotFoundError):
        os.rename(folder, folder + _PARTIAL)
    _remove(folder + _PARTIAL)


def _names() -> list[Name]:
    files = (name for name in os.listdir(_path("names")) if name.endswith(".json"))
    loaded = (store.load_cached(_path("names", name), Name) for name in files)
    return sorted((each for each in loaded if each), key=lambda each: each.name)


def entries() -> list[Entry]:
    """List the cached images, least recently used first."""
    found = []
    names = _names()
    for image in (f"sha256:{name}" for name in os.listdir(_path("trees")) if not name.endswith(_PARTIAL)):
        with contextlib.suppress(FileNotFoundError):
            if metadata := metadata_of(image):
                used = os.path.getmtime(_path("trees", image))
                found.append(Entry(image, metadata.size, used, [each for each in names if each.id == image]))
    return sorted(found, key=lambda entry: entry.last_used)


def prune(size: int) -> Iterator[tuple[Entry, str | None]]:
    """Remove the least recently used images until the rest fit in `size` bytes.

    Yields each image that was tried, and why it was kept, if it was.
    """
    remove_remains()
    for image in os.listdir(_path("trees")):
        with contextlib.suppress(BlockingIOError), _locked(image.removesuffix(_PARTIAL)):
            if not metadata_of(image):  # It is damaged.
                _discard(image)
    present = entries()
    total = sum(entry.size for entry in present)
    for entry in present:
        if total > size or not size:
            if not (kept_for := evict(entry)):
                total -= entry.size
            yield entry, kept_for


def remove_remains() -> None:
    """Remove what a killed process left of an image that it was unpacking or removing."""
    for name in os.listdir(_path("trees")):
        if name.endswith(_PARTIAL):
            with contextlib.suppress(BlockingIOError), _locked(name.removesuffix(_PARTIAL)):
                _remove(_path("trees", name))


def evict(entry: Entry) -> str | None:
    """Remove an image, or else say why it stays."""
    with contextlib.suppress(BlockingIOError), _locked(entry.id):
        if name := saved.images().get(entry.id):
            return f"the saved state `{name}` needs it"
        with contextlib.suppress(FileNotFoundError):
            if os.path.getmtime(_path("trees", entry.id)) != entry.last_used:
                return "it has just been used"
        _discard(entry.id)
        for each in entry.names:
            if load_name(each.name) == each:
                os.unlink(_name_path(each.name))
        return None
    return "it is in use"
