"""Read the first format of the cache, in which each image is one flat tree in `v1/trees/ID`.

Such a tree serves as its image's only layer. It has no set-id bits, and no settings but variables, folder and user.
"""

import os
import stat

import msgspec

from immure.images import attributes, layers
from immure.images.attributes import Attributes
from immure.images.formats import Settings
from immure.state import store

FOLDER = "v1/trees"
#: The highest id of an image that does not say who owns its files. No real id is as high.
UNKNOWN_OWNERS = 2**32


class Metadata(msgspec.Struct, frozen=True):
    settings: Settings
    size: int
    #: The paths that root does not own, each with its user and group, or None if there were too many.
    owners: list[tuple[str, int, int]] | None
    #: In that case, each path whose user and group are not those of its folder.
    owner_changes: list[tuple[bytes, int, int]] | None = None


def layer_name(image: str) -> str:
    return f"{FOLDER}/{image.removeprefix('sha256:')}"


def load(image: str) -> Metadata | None:
    return store.load_cached(f"{layers.path_of(FOLDER, image)}/{layers.FACTS}", Metadata)


def layers_of(image: str) -> tuple[layers.Layer] | None:
    """Return an image's tree as a layer. On first use, this writes the table of owners that a layer has."""
    if not (metadata := load(image)):
        return None
    folder = layers.path_of(FOLDER, image)
    listed = metadata.owner_changes if metadata.owners is None else metadata.owners
    owners = {os.fsdecode(path): (user, group) for path, user, group in listed or ()}
    if owners and not os.path.exists(file := f"{folder}/{attributes.TABLE}"):
        table = _table(f"{folder}/root", owners, inherits=metadata.owners is None)
        store.write(file, attributes.encode(table), durable=True, replace=False)
    highest_id = UNKNOWN_OWNERS if listed is None else max(map(max, owners.values()), default=0)
    return (layers.Layer(layer_name(image), layers.Facts(metadata.size, highest_id)),)


def _table(root: str, owners: dict[str, tuple[int, int]], *, inherits: bool) -> attributes.Table:
    table: attributes.Table = {}
    for path, status in attributes.walk(root):
        above = table.get(path.rpartition("/")[0]) if inherits else None
        user, group = owners.get(path) or (above[:2] if above else (0, 0))
        attributes.note(table, path, stat.S_IFMT(status.st_mode), Attributes(user, group, stat.S_IMODE(status.st_mode)))
    return table
