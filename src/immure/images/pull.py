"""Find an image by its name, in the cache or at its source, and provide its unpacked root."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from immure import text
from immure.errors import ImmureError
from immure.images import cache, formats
from immure.images.formats import BadImage, Blob, Found, OwnerChanges, Owners, Ownership, Settings
from immure.images.progress import Progress
from immure.policy.sections.image import ImageName, Local

_BLOCK = 1 << 16


class Image(NamedTuple):
    name: str
    #: The digest of the manifest for this machine's platform.
    digest: str
    #: The digest of its configuration.
    id: str
    root: str
    settings: Settings
    owners: Owners | None
    owner_changes: OwnerChanges | None


@contextlib.contextmanager
def use(
    name: ImageName, *, refresh: bool = False, pinned: cache.Name | None = None, tick: Callable[[], None] = lambda: None
) -> Iterator[Image]:
    """Provide an image, and keep it from being pruned during the block.

    Without `refresh`, a registry is contacted only if the image is not cached. `tick` is called often during a pull,
    and can cancel it by raising an exception. With `pinned`, it is that image, whatever the name stands for now.
    """
    progress = Progress(name, tick)
    with contextlib.ExitStack() as held_locks:
        try:
            known = _cached(pinned or (None if refresh or name.path else cache.load_name(name)), held_locks, progress)
            source = ImageName(f"{name.partition('@sha256:')[0]}@{pinned.digest}") if pinned else name
            named, metadata = known or _fetched(source, held_locks, progress)
            cache.touch(named.id)
        except (BadImage, OSError) as error:
            problem = text.escape_controls(getattr(error, "strerror", None) or str(error))
            raise ImmureError(f"cannot use the image {name}: {problem}") from None
        root = cache.root_of(named.id)
        yield Image(str(name), named.digest, named.id, root, metadata.settings, metadata.owners, metadata.owner_changes)


def _cached(
    named: cache.Name | None, held_locks: contextlib.ExitStack, progress: Progress
) -> tuple[cache.Name, cache.Metadata] | None:
    if named is None:
        return None
    held_locks.enter_context(cache.in_use(named.id, progress.waiting))
    return (named, metadata) if (metadata := cache.metadata_of(named.id)) else None


def _fetched(
    name: ImageName, held_locks: contextlib.ExitStack, progress: Progress
) -> tuple[cache.Name, cache.Metadata]:
    with _find(name) as found:
        config = formats.read_config(found)
        named = cache.Name(text.escape_controls(str(name)), found.digest, formats.digest_of(found.config))
        held_locks.enter_context(cache.in_use(named.id, progress.waiting))

        def fill(root: str) -> Ownership:
            return _unpack(list(zip(found.layers, config.rootfs.diff_ids, strict=True)), root, progress)

        metadata = cache.metadata_of(named.id) or cache.build(
            named.id, config.config or Settings(), fill, progress.waiting
        )
    cache.save_name(named)
    return named, metadata


def _find(name: ImageName) -> contextlib.AbstractContextManager[Found]:
    if isinstance(place := name.place, Local):
        from immure.images import local

        return local.find(place)
    from immure.images.registry import Repository

    return contextlib.nullcontext(Repository(place).find())


def _unpack(layers: list[tuple[Blob, str]], root: str, progress: Progress) -> Ownership:
    from immure.images.unpack import MAX_BYTES, Unpacker

    if sum(blob.size for blob, _ in layers) > MAX_BYTES:
        raise BadImage(f"its layers are larger than the size limit, {text.size(MAX_BYTES)}")
    unpacker = Unpacker(root, progress.tick)
    for number, (blob, diff_id) in enumerate(layers, 1):
        progress.say(f"layer {number} of {len(layers)}, {text.size(blob.size)}")
        with tempfile.TemporaryFile(dir=os.path.dirname(root)) as spool:
            _download(blob, spool, progress)
            unpacker.apply(spool, diff_id)
    return unpacker.finish()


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
