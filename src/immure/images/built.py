"""Make images from other images, remember the steps of builds, and name the results.

Each `with_` function provides the new image, and keeps it from being pruned during the block. Its `parent` is an image
that the caller is using, or None for an empty one. A failure leaves nothing in the cache.
"""

import contextlib
import hashlib
import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO

import msgspec

from immure.errors import ImmureError
from immure.images import attributes, cache, flat_cache, formats, layers, pull
from immure.images.formats import BadImage, Settings
from immure.images.layers import Layer
from immure.images.progress import Progress
from immure.images.pull import Image
from immure.policy.sections.image import ImageName, Remote
from immure.state import store

#: A file's header, and its content if it is a regular file.
Entry = tuple[tarfile.TarInfo, IO[bytes] | None]

_Fill = Callable[[str, tuple[Layer, ...]], layers.Facts]
TAR_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
}


def with_settings(parent: Image | None, settings: Settings) -> AbstractContextManager[Image]:
    """Make an image that has its parent's files."""
    return _derived(parent, settings, None, lambda: None)


def with_entries(
    parent: Image | None, settings: Settings, entries: Iterable[Entry], *, tick: Callable[[], None] = lambda: None
) -> AbstractContextManager[Image]:
    """Make an image that has these entries too. A link in an entry's folder is followed, within the image."""

    def fill(draft: str, below: tuple[Layer, ...]) -> layers.Facts:
        from immure.images.unpack import Unpacker

        unpacker = Unpacker(draft, below, tick)
        for member, content in entries:
            unpacker.add(member, content)
        return unpacker.finish()

    return _derived(parent, settings, fill, tick)


def with_changes(
    parent: Image | None,
    settings: Settings,
    upper: str,
    *,
    helper: layers.IdHelper | None,
    leave_out: Mapping[str, str | None] | None = None,
    tick: Callable[[], None] = lambda: None,
) -> AbstractContextManager[Image]:
    """Make an image that has what a sandbox changed. Its `upper` folder is moved, so its processes must have ended.

    `helper` is None if the sandbox had one id, which was root's. `leave_out` has the paths that immure
    made. A folder among them stays unless it is empty, and a path with a text stays unless it still has that text.
    """

    def fill(draft: str, below: tuple[Layer, ...]) -> layers.Facts:
        from immure.images.changes import Changes

        changes = Changes(draft, below, tick)
        changes.take(upper, helper, leave_out or {})
        return changes.finish()

    return _derived(parent, settings, fill, tick)


@contextlib.contextmanager
def _derived(parent: Image | None, settings: Settings, fill: _Fill | None, tick: Callable[[], None]) -> Iterator[Image]:
    stack = parent.layers if parent else ()
    with contextlib.ExitStack() as held_locks:
        with pull.explaining("cannot store the image"), cache.adding() as held_layers:
            if parent and parent.layers[0].name == flat_cache.layer_name(parent.id):
                raise BadImage(f"an earlier release cached {parent.name}", fix="run `immure image pull` for it")
            encoded = _encoded(settings)
            if fill:
                facts = fill(draft := layers.draft(held_layers), stack)
                if os.listdir(f"{draft}/root"):
                    stack = (layers.keep(draft, _key_of(draft, stack, tick), facts, held_layers), *stack)
            if len(stack) > formats.MAX_LAYERS:
                raise BadImage(f"it has more than {formats.MAX_LAYERS} layers", fix="join some of its steps")
            stack = stack or (layers.empty(held_layers),)
            # This is not JSON, so no registry can offer a configuration that has the same digest.
            image = formats.digest_of(f"built on {stack[0].name} with ".encode() + encoded)
            held_locks.enter_context(cache.in_use(image, tick))
            cache.add(image, settings, stack, is_built=True)
        yield pull.opened(_by_id(image), settings, stack)


def _encoded(settings: Settings) -> bytes:
    """Encode settings, and refuse those that could not be read back."""
    try:
        encoded = msgspec.json.encode(settings, order="deterministic")
    except UnicodeError:
        raise BadImage("its configuration has text that is not UTF-8") from None
    formats.parse(encoded, Settings, "configuration")
    return encoded


def _key_of(draft: str, below: tuple[Layer, ...], tick: Callable[[], None]) -> str:
    """Return a key that fixes a built layer's content, and the layers beneath it. No pulled layer can have it."""
    root, table = f"{draft}/root", attributes.load(f"{draft}/{attributes.TABLE}")
    digest = hashlib.sha256(below[0].name.encode() if below else b"")
    first_paths: dict[int, str] = {}
    for path, status in attributes.walk(root):
        tick()
        content = os.readlink(root + path) if stat.S_ISLNK(status.st_mode) else ""
        first = first_paths.setdefault(status.st_ino, path) if status.st_nlink > 1 else path
        if stat.S_ISREG(status.st_mode) and first == path:
            with open(root + path, "rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        digest.update(ascii((path, first, status.st_mode, status.st_mtime_ns, table.get(path), content)).encode())
    return f"built-{digest.hexdigest()}"


def folder_entry(path: str, owner: tuple[int, int], mtime: float) -> Entry:
    member = tarfile.TarInfo(path)
    member.type, member.mode, member.mtime = tarfile.DIRTYPE, 0o755, mtime
    member.uid, member.gid = owner
    return member, None


def entries_of(image: Image, path: str) -> Iterator[Entry]:
    """Yield a path of an image and everything beneath it, with their true owners and modes. No link is followed."""
    first_paths: dict[int, str] = {}
    for each in image.root.walk(path):
        status = os.lstat(real := image.root.locate(each))
        member = tarfile.TarInfo(each)
        member.type, member.mtime = TAR_TYPES[stat.S_IFMT(status.st_mode)], status.st_mtime
        member.uid, member.gid, member.mode = image.root.attributes(each)
        if member.isreg() and (first := first_paths.setdefault(status.st_ino, each)) != each:
            member.type, member.linkname = tarfile.LNKTYPE, first
            yield member, None
        elif member.isreg():
            member.size = status.st_size
            with open(real, "rb") as content:
                yield member, content
        else:
            member.linkname = os.readlink(real) if member.issym() else ""
            yield member, None


@contextlib.contextmanager
def step(
    key: str,
    make: Callable[[], AbstractContextManager[Image]],
    *,
    namespace: str | None = None,
    fresh: bool = False,
    on_wait: Callable[[], None] = lambda: None,
) -> Iterator[Image]:
    """Provide the image that a step gave before, or else, or if `fresh`, the one from `make`.

    Of many callers with one key and namespace, one makes it. The others wait, and call `on_wait` often meanwhile.
    """
    file = cache.step_file(key, namespace)
    with contextlib.ExitStack() as held_locks:

        def known() -> Image | None:
            named = None if fresh else store.load_cached(file, cache.Name)
            return held_locks.enter_context(pull.cached(named, Progress("a step", on_wait))) if named else None

        if not (image := known()):
            with cache.making(os.path.basename(file), on_wait):
                if not (image := known()):
                    image = held_locks.enter_context(make())
                    with layers.ordering():
                        store.write(file, msgspec.json.encode(_by_id(image.id)), durable=False)
        yield image


def _by_id(image: str) -> cache.Name:
    return cache.Name(pull.BUILT + image, image, image)


def name_of(image: Image) -> ImageName:
    """Return a name under which a sandbox can run a built image, whether or not it has one of its own."""
    return ImageName(pull.BUILT + image.id)


def require_nameable(name: ImageName) -> None:
    if not isinstance(place := name.place, Remote) or place.digest:
        raise ImmureError(f"a built image cannot be named {name}", fix="write it like app or app:1.2")


def tag(image: Image, name: ImageName, namespace: str | None = None) -> None:
    """Name an image that the caller is using. The name comes before any registry's, but only within its namespace."""
    require_nameable(name)
    cache.save_name(cache.BuiltName(str(name), image.digest, image.id, namespace))
    cache.touch(image.id)
