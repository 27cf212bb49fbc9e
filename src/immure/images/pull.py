"""Find an image by its name, in the cache or at its source, and provide its files."""

import contextlib
import hashlib
import tempfile
from collections.abc import Callable, Collection, Iterator
from typing import IO, NamedTuple

from immure import text
from immure.errors import ImmureError
from immure.images import cache, flat_cache, formats, layers
from immure.images.formats import BadImage, Blob, Found, Settings
from immure.images.layers import Layer
from immure.images.progress import Progress
from immure.images.tree import Tree
from immure.policy.sections.image import ImageName, Local

#: With a built image's id after it, this names that image. No registry is ever asked for it.
BUILT = "immure.invalid/built@"
#: The start of every name that immure makes up.
NO_REGISTRY = "immure.invalid/"

_BLOCK = 1 << 16


class Image(NamedTuple):
    name: str
    #: The digest of the manifest for this machine's platform. For a built image it is the id.
    digest: str
    #: The digest of its configuration, or for a built image, of its settings and files.
    id: str
    root: Tree
    settings: Settings
    #: The highest user or group that owns a file in any of its layers.
    highest_id: int
    #: Its layers, topmost first.
    layers: tuple[Layer, ...]


class Allowance(NamedTuple):
    """What a server's tenant may take in a pull: so many bytes, and these layers from the cache."""

    room: int
    own_layers: Collection[str]


@contextlib.contextmanager
def use(
    name: ImageName,
    *,
    refresh: bool = False,
    complete: bool = False,
    pinned: cache.Name | None = None,
    namespace: str | None = None,
    tick: Callable[[], None] = lambda: None,
) -> Iterator[Image]:
    """Provide an image, and keep it from being pruned during the block.

    `namespace` is the name of the server's tenant who asks, if one does. A built image comes first: that tenant's, or
    else one that is no tenant's. A registry is contacted only if the image is not cached, or with `refresh`.
    With `complete`, a copy that lacks its command and set-id bits counts as not cached.
    With `pinned`, it is that image, whatever the name stands for now. `tick` is called often during a pull, and can
    cancel it by raising an exception.
    """
    progress = Progress(name, tick)
    with contextlib.ExitStack() as held_locks:
        with explaining(f"cannot use the image {name}"):
            named = pinned or _known_as(name, namespace, refresh=refresh)
            image = held_locks.enter_context(cached(named, progress, complete=complete)) if named else None
            if image is None:
                if named and named.digest == named.id and not name.path:
                    raise BadImage("it was built here, and is no longer in the cache", fix="build it again")
                wanted = name.pinned_to(pinned.digest) if pinned else name
                image = _fetched(wanted, held_locks, progress, is_tenants=namespace is not None)
        yield image._replace(name=str(name))


@contextlib.contextmanager
def explaining(failure: str) -> Iterator[None]:
    """Turn a problem with an image, whose text is untrusted, into an error for the user."""
    try:
        yield
    except (BadImage, OSError) as error:
        problem = text.escape_controls(getattr(error, "strerror", None) or str(error))
        raise ImmureError(f"{failure}: {problem}", fix=getattr(error, "fix", None)) from None


def _known_as(name: ImageName, namespace: str | None, *, refresh: bool) -> cache.Name | None:
    if name.startswith(BUILT):
        return cache.Name(name, name.removeprefix(BUILT), name.removeprefix(BUILT))
    if refresh or name.path:
        return None
    return cache.load_built_name(name, namespace) or cache.load_built_name(name, None) or cache.load_name(name)


@contextlib.contextmanager
def cached(named: cache.Name, progress: Progress, *, complete: bool = False) -> Iterator[Image | None]:
    """Provide an image if the cache has it whole. Either way, it is kept from being pruned during the block."""
    with cache.in_use(named.id, progress.waiting):
        metadata = cache.metadata_of(named.id)
        if metadata and (metadata.is_built or not named.name.startswith(BUILT)):
            stack = layers.load_all(metadata.layers) if metadata.is_complete else flat_cache.layers_of(named.id)
            if stack and (metadata.is_complete or not complete):
                yield opened(named, metadata.settings, stack)
                return
        yield None


def opened(named: cache.Name, settings: Settings, stack: tuple[Layer, ...]) -> Image:
    """Describe an image that the caller keeps from being pruned, and note that it has been used."""
    cache.touch(named.id)
    highest_id = max(layer.facts.highest_id for layer in stack)
    return Image(named.name, named.digest, named.id, layers.tree_of(stack), settings, highest_id, stack)


def _fetched(name: ImageName, held_locks: contextlib.ExitStack, progress: Progress, *, is_tenants: bool) -> Image:
    with _find(name, progress, is_tenants=is_tenants) as found:
        config = formats.read_config(found)
        named = cache.Name(text.escape_controls(str(name)), found.digest, formats.digest_of(found.config))
        image = held_locks.enter_context(cached(named, progress, complete=True))
        if image is None:
            settings = config.config or Settings()
            with cache.adding() as held_layers:
                stack = layers_of(found, config, held_layers, progress)
                cache.add(named.id, settings, stack, is_built=False)
            image = opened(named, settings, stack)
    cache.save_name(named)
    return image


def _find(name: ImageName, progress: Progress, *, is_tenants: bool) -> contextlib.AbstractContextManager[Found]:
    if isinstance(place := name.place, Local):
        from immure.images import local

        return local.find(place)
    from immure.images.registry import Repository

    return contextlib.nullcontext(Repository(place, progress.tick, is_tenants=is_tenants).find())


def layers_of(
    found: Found,
    config: formats.Config,
    held: contextlib.ExitStack,
    progress: Progress,
    allowance: Allowance | None = None,
) -> tuple[Layer, ...]:
    """Return an image's layers, topmost first, and fetch those that the cache lacks.

    A layer's key comes from the digests of its content and of all beneath it. It is stored only once its content has
    been checked, so no source can put anything under the key of another's layer.

    A server's tenant has an `allowance`, and fetches even the cached layers that are not its own. Otherwise its
    registry could claim a private layer by the digest alone, or stall while others wait for that layer.
    """
    from immure.images import unpack

    room = min(allowance.room, unpack.MAX_BYTES) if allowance else unpack.MAX_BYTES
    if sum(blob.size for blob in found.layers) > room:
        raise BadImage(f"its layers are larger than the size limit, {text.size(room)}")
    blobs = list(zip(found.layers, config.rootfs.diff_ids, strict=True))
    stack: tuple[Layer, ...] = ()
    key = ""
    for number, (blob, diff_id) in enumerate(blobs, 1):
        key = hashlib.sha256(f"{key} {diff_id}".encode()).hexdigest()
        with contextlib.nullcontext() if allowance else cache.making(key, progress.waiting):
            if not (layer := layers.hold(key, held)) or (allowance and layer.name not in allowance.own_layers):
                progress.say(f"layer {number} of {len(blobs)}, {text.size(blob.size)}")
                draft = layers.draft(held)
                unpacker = unpack.Unpacker(draft, stack, progress.tick)
                unpacker.limit_to(room - sum(each.facts.written for each in stack))
                with tempfile.TemporaryFile(dir=draft) as spool:
                    _download(blob, spool, progress)
                    unpacker.apply(spool, diff_id)
                layer = layers.keep(draft, key, unpacker.finish(), held)
        stack = (layer, *stack)
    return stack or (layers.empty(held),)


def _download(blob: Blob, spool: IO[bytes], progress: Progress) -> None:
    """Copy a layer into `spool` and check its size and digest, before any of it is parsed."""
    digest = hashlib.sha256()
    with blob.open() as source, contextlib.ExitStack() as stack:
        stack.callback(progress.clear)
        while spool.tell() <= blob.size and (block := source.read(_BLOCK)):
            digest.update(block)
            spool.write(block)
            progress.count(spool.tell(), blob.size)
    if spool.tell() != blob.size:
        raise BadImage(f"a layer is not the {blob.size} bytes that its manifest says")
    formats.require_digest(f"sha256:{digest.hexdigest()}", blob.digest)
    spool.seek(0)
