"""Enforce an image's file modes on a user other than root.

The sandbox has only one id, so that user really owns every file. What they may not read is therefore blanked out in the
layer, and what they may not write is on a read-only mount, where they cannot change a mode either.
"""

import os
import stat
from collections.abc import Iterable

import msgspec

from immure import paths
from immure.errors import PolicyError
from immure.images import rights, tree
from immure.images.accounts import Account
from immure.images.pull import Image
from immure.walls.plan import Overlay

#: The most paths that can be made writable or read-only. Each takes a mount, and a descriptor while the wall is built.
MAX_PLACES = 800


def restricted(layer: Overlay, image: Image, account: Account, own: Iterable[str], *, is_fresh: bool) -> Overlay:
    """Return the layer, restricted to what `account` may read and write.

    `own` are the folders that immure makes for it.
    """
    found = rights.of(image, account)
    closed = {os.fsdecode(path) for path in found.closed}
    places = {os.fsdecode(path): is_writable for path, is_writable in found.places}
    for folder in own:
        if image.root.kind(folder) != stat.S_IFDIR or paths.enclosing(os.path.dirname(folder), closed):
            places[folder] = True
    if len(places) > MAX_PLACES:
        raise PolicyError(
            f"user: what the user {account.name or account.uid} may write is spread over {len(places):,} places in "
            f"the image, and at most {MAX_PLACES} can be enforced",
            fix='give that user whole folders in the image, or set `user = "root"`',
        )
    if is_fresh:
        for path in closed:
            _leave_out(path, image.root, layer.upper)
    return msgspec.structs.replace(layer, places=tuple(sorted(places.items())))


def _leave_out(path: str, lower: tree.Tree, upper: str) -> None:
    """Cover a path of the image with an empty file or folder.

    A folder stays readable, as a grant may lie beneath it.
    """
    for folder in reversed(list(paths.lineage(os.path.dirname(path)))):
        if not os.path.isdir(upper + folder):
            os.mkdir(upper + folder)
            os.chmod(upper + folder, stat.S_IMODE(os.lstat(lower.locate(folder)).st_mode))
    if lower.kind(path) == stat.S_IFDIR:
        os.mkdir(upper + path, 0o700)
        os.setxattr(upper + path, "user.overlay.opaque", b"y")
        os.chmod(upper + path, 0o555)
    else:
        os.close(os.open(upper + path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0))
