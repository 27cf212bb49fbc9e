"""From an image's name to its unpacked root."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from immure import text
from immure.errors import ImmureError
from immure.images import cache, formats
from immure.images.formats import BadImage, Blob, Found, Owners, Settings
from immure.images.progress import Progress
from immure.policy.image import ImageName, Local

if TYPE_CHECKING:
    from immure.images.unpack import Bounds

_BLOCK = 1 << 16


class Image(NamedTuple):
    name: str
    #: Of the manifest for this machine's platform.
    digest: str
    #: The digest of its configuration.
    id: str
    root: str
    settings: Settings
    owners: Owners | None


@contextlib.contextmanager
def use(
    name: ImageName, *, refresh: bool = False, tick: Callable[[], None] = lambda: None, bounds: "Bounds | None" = None
) -> Iterator[Image]:
    """The image, which stays in the cache meanwhile. Without `refresh`, a registry is asked only for one that is not.

    `tick` is called often, and ends a pull by raising.
    """
    progress = Progress(name, tick)
    with contextlib.ExitStack() as holds:
        try:
            known = None if refresh or name.path else _cached(name, holds, progress)
            named, facts = known or _fetched(name, holds, progress, bounds)
            cache.touch(named.id)
        except (BadImage, OSError) as error:
            problem = text.harmless(getattr(error, "strerror", None) or str(error))
            raise ImmureError(f"cannot use the image {name}: {problem}") from None
        yield Image(str(name), named.digest, named.id, cache.root_of(named.id), facts.settings, facts.owners)


def _cached(name: ImageName, holds: contextlib.ExitStack, progress: Progress) -> tuple[cache.Name, cache.Facts] | None:
    if not (named := cache.recall(name)):
        return None
    holds.enter_context(cache.in_use(named.id, progress.waiting))
    return (named, facts) if (facts := cache.facts_of(named.id)) else None


def _fetched(
    name: ImageName, holds: contextlib.ExitStack, progress: Progress, bounds: "Bounds | None"
) -> tuple[cache.Name, cache.Facts]:
    with _find(name) as found:
        config = formats.read_config(found)
        named = cache.Name(text.harmless(str(name)), found.digest, formats.digest_of(found.config))
        holds.enter_context(cache.in_use(named.id, progress.waiting))

        def fill(root: str) -> Owners | None:
            return _unpack(list(zip(found.layers, config.rootfs.diff_ids, strict=True)), root, progress, bounds)

        facts = cache.facts_of(named.id) or cache.build(named.id, config.config or Settings(), fill, progress.waiting)
    cache.remember(named)
    return named, facts


def _find(name: ImageName) -> contextlib.AbstractContextManager[Found]:
    if isinstance(place := name.place, Local):
        from immure.images import local

        return local.find(place)
    from immure.images.registry import Repository

    return contextlib.nullcontext(Repository(place).find())


def _unpack(layers: list[tuple[Blob, str]], root: str, progress: Progress, bounds: "Bounds | None") -> Owners | None:
    from immure.images.unpack import Bounds, Unpacker

    bounds = bounds or Bounds()
    if sum(blob.size for blob, _ in layers) > bounds.size:
        raise BadImage(f"its layers are larger than the size limit, {text.size(bounds.size)}")
    unpacker = Unpacker(root, bounds, progress.tick)
    for number, (blob, diff_id) in enumerate(layers, 1):
        progress.say(f"layer {number} of {len(layers)}, {text.size(blob.size)}")
        with tempfile.TemporaryFile(dir=os.path.dirname(root)) as spool:
            _download(blob, spool, progress)
            unpacker.apply(spool, diff_id)
    return unpacker.finish()


def _download(blob: Blob, spool: IO[bytes], progress: Progress) -> None:
    """All of it is checked before any of it is parsed."""
    total = hashlib.sha256()
    with blob.open() as source, contextlib.ExitStack() as stack:
        stack.callback(progress.clear)
        while spool.tell() <= blob.size and (block := source.read(_BLOCK)):
            total.update(block)
            spool.write(block)
            progress.count(spool.tell(), blob.size)
    if spool.tell() != blob.size:
        raise BadImage(f"a layer is not the {blob.size} bytes that its manifest says")
    formats.require_digest(f"sha256:{total.hexdigest()}", blob.digest)
    spool.seek(0)
