"""The layers in the cache. Each is stored once, never changes, and is a lower folder of every overlay that uses it.

    v2/layers/KEY/root               its files
    v2/layers/KEY/facts.json         its `Facts`
    v2/layers/KEY/attributes.json    the true owners and modes that `root` does not show
    v2/layers/KEY/owned-USER-GROUP   those files again, really owned by the subordinate ids that start there
    v2/layers/RANDOM.partial         a layer that is being made or removed

Images share no file by hard links, since an overlay shows the count of links, and gzip and cron refuse such files.
A layer stays while an image lists it, or a process holds a lock on its folder.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple, Protocol

import msgspec

from immure import paths, state
from immure.errors import ImmureError
from immure.images import attributes
from immure.images.tree import Tree
from immure.inside.core import linux
from immure.state import locks, store

#: Removes a folder, even if subordinate ids own some of it.
Remover = Callable[[str], None]

FACTS, PARTIAL = "facts.json", ".partial"

_FOLDER, _OWNED = "v2/layers", "owned-"
#: The most lower folders that the kernel gives an overlay.
_MAX_STACK = 500
#: Up to this many files are flushed one by one, which does not wait for what other programs have written.
_FEW_FILES = 300


class Facts(msgspec.Struct, frozen=True):
    #: The bytes that it takes on the disk.
    size: int = 0
    highest_id: int = 0
    #: What it counts towards an image's limits: its entries, their declared sizes, and the length of its archive.
    entries: int = 0
    written: int = 0
    read: int = 0


class Layer(NamedTuple):
    #: Its folder, relative to the cache.
    name: str
    facts: Facts


class IdHelper(Protocol):
    """A process that can act on the files of subordinate ids."""

    @property
    def range(self) -> tuple[int, int]: ...

    def apply_attributes(self, root: str, table: str) -> None: ...

    def take_attributes(self, root: str, table: str) -> None: ...

    def remove(self, path: str) -> None: ...


def path_of(folder: str, name: str = "") -> str:
    """Return a path in one of the cache's folders, which is made if it is missing."""
    return os.path.join(os.path.realpath(state.ensure("images", *folder.split("/"))), name.removeprefix("sha256:"))


def _folder_of(name: str) -> str:
    return path_of(*name.rsplit("/", 1))


def tree_of(stack: Iterable[Layer]) -> Tree:
    cache = os.path.realpath(state.ensure("images"))
    return Tree([f"{cache}/{layer.name}/root" for layer in stack])


def load_all(names: Sequence[str]) -> tuple[Layer, ...] | None:
    """Return these layers, or None if any is missing."""
    cache = state.ensure("images")
    found = [Layer(name, facts) for name in names if (facts := store.load_cached(f"{cache}/{name}/{FACTS}", Facts))]
    return tuple(found) if len(found) == len(names) else None


def size_of(name: str) -> int:
    """Return the bytes that a layer takes on the disk, with its really owned files."""
    folder = _folder_of(name)
    try:
        parts = [folder, *(f"{folder}/{each}" for each in os.listdir(folder) if each.startswith(_OWNED))]
    except FileNotFoundError:
        return 0
    return sum((store.load_cached(f"{part}/{FACTS}", Facts) or Facts()).size for part in parts)


def ordering(*, shared: bool = True) -> contextlib.AbstractContextManager[int]:
    """Hold the brief lock that orders additions to the cache, which share it, against the choice of what to remove."""
    return locks.holding(path_of(_FOLDER), shared=shared)


def hold(key: str, held: contextlib.ExitStack) -> Layer | None:
    """Return a layer if the cache has it, and keep it there until `held` closes."""
    with ordering():
        if not (found := load_all([f"{_FOLDER}/{key}"])):
            return None
        held.enter_context(locks.holding(path_of(_FOLDER, key), shared=True))
        return found[0]


def _partial() -> str:
    return path_of(_FOLDER, os.urandom(12).hex() + PARTIAL)


def draft(held: contextlib.ExitStack) -> str:
    """Return the folder of a new layer, with an empty root. Unless it is kept, it goes when `held` closes."""
    with ordering():
        os.mkdir(folder := _partial(), 0o700)
        held.enter_context(locks.holding(folder, shared=True))
    held.callback(shutil.rmtree, folder, ignore_errors=True)
    os.mkdir(f"{folder}/root")
    os.chmod(f"{folder}/root", 0o755)
    return folder


def keep(folder: str, key: str, facts: Facts, held: contextlib.ExitStack) -> Layer:
    """Put a finished draft in the cache, unless the same layer is there already. It appears whole or not at all."""
    facts = _flush(folder, facts)
    with ordering(shared=False):
        if not load_all([f"{_FOLDER}/{key}"]):
            discard(path_of(_FOLDER, key))  # It is there only if it is damaged.
            os.rename(folder, path_of(_FOLDER, key))
        held.enter_context(locks.holding(path_of(_FOLDER, key), shared=True))
    return Layer(f"{_FOLDER}/{key}", facts)


def empty(held: contextlib.ExitStack) -> Layer:
    """Return the layer of an image that has no files, since an overlay needs one."""
    return hold("empty", held) or keep(draft(held), "empty", Facts(), held)


def _flush(folder: str, facts: Facts) -> Facts:
    """Measure a layer and write its facts, and make sure that all of it would survive a power cut."""
    size, flushed = 0, [f"{folder}/root", folder]
    for path, status in attributes.walk(f"{folder}/root"):
        is_folder = stat.S_ISDIR(status.st_mode)
        size += status.st_blocks * 512 // (1 if is_folder else status.st_nlink)
        if (is_folder or stat.S_ISREG(status.st_mode)) and len(flushed) <= _FEW_FILES:
            flushed.append(f"{folder}/root{path}")
    facts = msgspec.structs.replace(facts, size=size)
    store.write(f"{folder}/{FACTS}", msgspec.json.encode(facts), durable=False)
    if len(flushed) > _FEW_FILES:
        _call_on(folder, linux.syncfs)
    else:
        for path in (*flushed, *(f"{folder}/{name}" for name in os.listdir(folder))):
            _call_on(path, os.fsync)
    return facts


def _call_on(path: str, call: Callable[[int], object]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        call(descriptor)
    finally:
        os.close(descriptor)


def discard(folder: str) -> None:
    """Take a folder out of use at once. The next `sweep` removes it."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(folder, _partial())


def sweep(needed: Callable[[], Container[str]], remove: Remover) -> None:
    """Remove each layer that is neither `needed` nor held, and what killed processes have left."""
    unused = []
    with ordering(shared=False):
        kept = needed()
        for name in os.listdir(path_of(_FOLDER)):
            if f"{_FOLDER}/{name}" not in kept:
                with contextlib.suppress(BlockingIOError, FileNotFoundError), _exclusive(path_of(_FOLDER, name)):
                    os.rename(path_of(_FOLDER, name), renamed := _partial())
                    unused.append(renamed)
    for folder in unused:  # Another sweep may take any of them first.
        with contextlib.suppress(BlockingIOError, FileNotFoundError), _exclusive(folder):
            remove(folder)


def _exclusive(folder: str) -> contextlib.AbstractContextManager[int]:
    return locks.holding(folder, wait=False)


def with_owners(root: Tree, helper: IdHelper) -> tuple[str, ...]:
    """Return the lower folders, topmost first, of an overlay in which every file has its true owners and mode.

    Above each layer that needs it goes a copy of just the files that differ, which is made on first use.
    """
    folders = []
    for layer in map(os.path.dirname, root.folders):
        if os.path.exists(table := f"{layer}/{attributes.TABLE}"):
            owned = f"{layer}/{_OWNED}{helper.range[0]}-{helper.range[1]}"
            try:
                with locks.holding(table, shared=os.path.isdir(owned)):
                    if not os.path.isdir(owned):
                        _make_owned(layer, owned, helper)
            except OSError as error:
                raise ImmureError(f"cannot give the image's files their owners: {error.strerror}") from None
            folders.append(f"{owned}/root")
        folders.append(f"{layer}/root")
    if len(folders) > _MAX_STACK:
        raise ImmureError("the image has too many layers with files of other users", fix="merge some of its layers")
    return tuple(folders)


def _make_owned(layer: str, owned: str, helper: IdHelper) -> None:
    table, partial = f"{layer}/{attributes.TABLE}", owned + PARTIAL
    if os.path.lexists(partial):
        helper.remove(partial)
    os.mkdir(partial, 0o700)
    wanted = {above.rstrip("/") for path in attributes.load(table) for above in paths.lineage(path)}
    _copy(sorted(wanted), f"{layer}/root", f"{partial}/root")
    _flush(partial, Facts())
    helper.apply_attributes(f"{partial}/root", table)
    _call_on(f"{partial}/root", os.fsync)
    os.rename(partial, owned)


def _copy(wanted: Sequence[str], source: str, target: str) -> None:
    """Copy these paths, of which each folder comes before its contents. Hard links among them are kept."""
    copies: dict[int, str] = {}
    for path in wanted:
        status = os.lstat(source + path)
        if stat.S_ISDIR(status.st_mode):
            os.mkdir(target + path)
        elif (first := copies.setdefault(status.st_ino, path)) != path:
            os.link(target + first, target + path, follow_symlinks=False)
        elif stat.S_ISFIFO(status.st_mode):
            os.mkfifo(target + path)
        else:
            shutil.copyfile(source + path, target + path, follow_symlinks=False)
    for path in wanted:
        shutil.copystat(source + path, target + path, follow_symlinks=False)
