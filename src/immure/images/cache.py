"""The cache of images in the state folder, shared by every task. An image is its settings and a list of `layers`.

    v2/images/ID/facts.json    the `Metadata` of an image; the folder's time is that of its last use
    v1/names, v2/names         the image that each pulled name, and each built name, stands for
    v2/steps                   the image that each step of a build gave
    v2/kept/ID.HOLDER          an empty file for each template of the server's that needs an image
    v1/locks                   a file for each lock

A pulled image's id is the digest of its configuration, which fixes the content of every layer. A process that uses or
adds an image holds a shared lock on it, and pruning needs an exclusive lock.
"""

import collections
import contextlib
import functools
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from immure.images import flat_cache, layers
from immure.images.formats import Digest, Settings
from immure.state import locks, saved, store

_IMAGES, _PULLED_NAMES, _BUILT_NAMES, _STEPS = "v2/images", "v1/names", "v2/names", "v2/steps"
_KEPT = "v2/kept"


class Metadata(msgspec.Struct, frozen=True):
    settings: Settings
    #: The names of its layers, topmost first.
    layers: tuple[str, ...]
    is_built: bool = False
    #: False for an image in the `flat_cache`.
    is_complete: bool = True


class Name(msgspec.Struct, frozen=True):
    """The image that a name referred to when it was last looked up."""

    name: str
    digest: Digest
    id: Digest


class BuiltName(Name, frozen=True):
    #: If set, only those who ask within this namespace find the name.
    namespace: str | None = None


N = TypeVar("N", bound=Name)


class Entry(NamedTuple):
    id: str
    #: The bytes that each of its layers takes on the disk, by the layer's name.
    layers: dict[str, int]
    last_used: float
    names: list[Name]
    is_built: bool

    @property
    def size(self) -> int:
        return sum(self.layers.values())

    @property
    def is_build_cache(self) -> bool:
        return self.is_built and not self.names


def _file(folder: str, name: str, namespace: str | None = None) -> str:
    key = name if namespace is None else f"{len(namespace)}\0{namespace}{name}"
    return layers.path_of(folder, f"{hashlib.sha256(os.fsencode(key)).hexdigest()}.json")


def _name_path(name: Name) -> str:
    if isinstance(name, BuiltName):
        return _file(_BUILT_NAMES, name.name, name.namespace)
    return _file(_PULLED_NAMES, name.name)


def load_name(name: str) -> Name | None:
    return store.load_cached(_file(_PULLED_NAMES, name), Name)


def load_built_name(name: str, namespace: str | None) -> BuiltName | None:
    return store.load_cached(_file(_BUILT_NAMES, name, namespace), BuiltName)


def save_name(name: Name) -> None:
    """Let a name stand for an image. The caller must be inside `in_use`."""
    with layers.ordering():
        if store.load_cached(_name_path(name), type(name)) != name:
            store.write(_name_path(name), msgspec.json.encode(name), durable=isinstance(name, BuiltName))


def remove_name(name: Name) -> None:
    """Remove a name, unless it has come to stand for another image."""
    with layers.ordering(shared=False):
        if store.load_cached(_name_path(name), type(name)) == name:
            os.unlink(_name_path(name))


def step_file(key: str, namespace: str | None) -> str:
    """Return the file for the `Name` of the image that a step of a build gave."""
    return _file(_STEPS, f"step {key}", namespace)


def _locked(
    name: str, *, shared: bool = False, on_wait: Callable[[], None] | None = None
) -> contextlib.AbstractContextManager[int]:
    """Take a named lock. If it is busy, wait if `on_wait` is given, and otherwise raise BlockingIOError.

    Lock files are never removed, so that every process locks the same file.
    """
    path = layers.path_of("v1/locks", name)
    return locks.holding(path, shared=shared, wait=on_wait is not None, create=True, on_wait=on_wait)


def in_use(image: str, on_wait: Callable[[], None]) -> contextlib.AbstractContextManager[int]:
    """Keep an image from being pruned during the block."""
    return _locked(image, shared=True, on_wait=on_wait)


def keep(image: str, holder: str) -> None:
    """Keep an image from being pruned until `release`. The caller must be inside `in_use`."""
    store.write(layers.path_of(_KEPT, f"{image}.{holder}"), b"", durable=True)


def release(image: str, holder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(layers.path_of(_KEPT, f"{image}.{holder}"))


def making(key: str, on_wait: Callable[[], None] | None) -> contextlib.AbstractContextManager[int]:
    """Be the only process that is making the layer or step with this key."""
    return _locked(f"{key}.build", on_wait=on_wait)


def folder_of(image: str) -> str:
    folder = layers.path_of(_IMAGES, image)
    return folder if os.path.exists(f"{folder}/{layers.FACTS}") else layers.path_of(flat_cache.FOLDER, image)


def _layered(image: str) -> Metadata | None:
    return store.load_cached(f"{layers.path_of(_IMAGES, image)}/{layers.FACTS}", Metadata)


def metadata_of(image: str) -> Metadata | None:
    if metadata := _layered(image):
        return metadata
    flat = flat_cache.load(image)
    return Metadata(flat.settings, (flat_cache.layer_name(image),), is_complete=False) if flat else None


def touch(image: str) -> None:
    os.utime(folder_of(image))


@contextlib.contextmanager
def adding() -> Iterator[contextlib.ExitStack]:
    """Give the holder for the layers of an image that is being added. After a failure, those that are new go again."""
    try:
        with contextlib.ExitStack() as held:
            yield held
    except BaseException:
        with contextlib.suppress(OSError):
            layers.sweep(_needed_layers, shutil.rmtree)
        raise


def add(image: str, settings: Settings, stack: Sequence[layers.Layer], *, is_built: bool) -> None:
    """Add an image. The caller must be inside `in_use`, and hold its layers."""
    content = msgspec.json.encode(Metadata(settings, tuple(layer.name for layer in stack), is_built))
    with layers.ordering():
        store.write(f"{layers.path_of(_IMAGES, image)}/{layers.FACTS}", content, durable=False)


def _ids(folder: str) -> list[str]:
    return [f"sha256:{name}" for name in os.listdir(layers.path_of(folder))]


def _needed_layers() -> set[str]:
    return {name for metadata in map(_layered, _ids(_IMAGES)) if metadata for name in metadata.layers}


def _names(folder: str, model: type[N]) -> dict[str, N]:
    """Return the names in a folder, by their files."""
    place = layers.path_of(folder)
    files = (place + name for name in os.listdir(place) if name.endswith(".json"))
    return {file: name for file in files if (name := store.load_cached(file, model))}


def entries() -> list[Entry]:
    """List the cached images and the steps of builds, least recently used first."""
    names = collections.defaultdict(list)
    for name in (*_names(_PULLED_NAMES, Name).values(), *_names(_BUILT_NAMES, BuiltName).values()):
        names[name.id].append(name)
    found, size_of = [], functools.cache(layers.size_of)
    for image in {*_ids(_IMAGES), *_ids(flat_cache.FOLDER)}:
        with contextlib.suppress(FileNotFoundError):
            if not image.endswith(layers.PARTIAL) and (metadata := metadata_of(image)):
                sizes = {layer: size_of(layer) for layer in metadata.layers}
                known_as = sorted(names[image], key=lambda each: each.name)
                found.append(Entry(image, sizes, os.path.getmtime(folder_of(image)), known_as, metadata.is_built))
    return sorted(found, key=lambda entry: (entry.last_used, entry.id))


def prune(size: int, remove: layers.Remover) -> list[tuple[Entry, int, str | None]]:
    """Remove the least recently used images until the rest fit in `size` bytes.

    Returns each image that was tried, the bytes that this freed, and why it was kept, if it was.
    """
    present, tried = entries(), []
    users = collections.Counter(layer for entry in present for layer in entry.layers)
    total = sum({layer: size for entry in present for layer, size in entry.layers.items()}.values())
    for entry in present:
        if total > size or not size:
            freed = 0
            if not (kept_for := evict(entry)):
                users.subtract(entry.layers.keys())
                freed = sum(layer_size for layer, layer_size in entry.layers.items() if not users[layer])
            total -= freed
            tried.append((entry, freed, kept_for))
    sweep(remove)
    return tried


def evict(entry: Entry) -> str | None:
    """Remove an image, or else say why it stays. The next `sweep` frees its space."""
    with contextlib.suppress(BlockingIOError), _locked(entry.id):
        if name := saved.images().get(entry.id):
            return f"the saved state `{name}` needs it"
        if any(each.startswith(f"{entry.id}.") for each in _ids(_KEPT)):
            return "a template of the server's needs it"
        with contextlib.suppress(FileNotFoundError):
            if os.path.getmtime(folder_of(entry.id)) != entry.last_used:
                return "it has just been used"
        for each in entry.names:
            remove_name(each)
        for folder in (flat_cache.FOLDER, _IMAGES):
            layers.discard(layers.path_of(folder, entry.id))
        return None
    return "it is in use"


def sweep(remove: layers.Remover) -> None:
    """Remove the layers and steps that no image needs, and whatever is damaged, superseded or half made."""
    for folder in (_IMAGES, flat_cache.FOLDER):
        for image in filter(functools.partial(_is_spare, folder), _ids(folder)):
            with contextlib.suppress(BlockingIOError), _locked(image.removesuffix(layers.PARTIAL)):
                if _is_spare(folder, image):
                    layers.discard(layers.path_of(folder, image))
    for file, step in _names(_STEPS, Name).items():
        if not _layered(step.id):
            with contextlib.suppress(BlockingIOError), making(os.path.basename(file), None):
                if store.load_cached(file, Name) == step:
                    os.unlink(file)
    with layers.ordering(shared=False):  # Nobody is writing a name or a step, so any draft of one was abandoned.
        for place in map(layers.path_of, (_BUILT_NAMES, _STEPS)):
            for name in os.listdir(place):
                if name.startswith("."):
                    os.unlink(place + name)
    layers.sweep(_needed_layers, remove)


def _is_spare(folder: str, image: str) -> bool:
    if folder == _IMAGES:
        return not _layered(image)
    return image.endswith(layers.PARTIAL) or bool(_layered(image)) or not flat_cache.load(image)
