"""Keep a copy of each of the user's files that an apply or an undo overwrites and has no backup of."""

import itertools
import os

from immure.workspace import trees
from immure.workspace.held import Held

#: The folder for these copies, within the folder of a sandbox's held changes.
FOLDER = "overwritten"


def keep(held: Held, source: str, path: str, *, is_leaving: bool = False) -> None:
    """Keep the file or link at `source` under its real `path` and a number of its own.

    With `is_leaving`, `source` is about to be unlinked, so it can be kept by a hard link, which takes no extra space.
    """
    place = f"{held.folder}/{FOLDER}{path}"
    os.makedirs(os.path.dirname(place), 0o700, exist_ok=True)
    number = next(number for number in itertools.count(1) if not os.path.lexists(f"{place}.{number}"))
    with trees.open_target(source) as old, trees.open_target(f"{place}.{number}") as new:
        trees.link_or_copy(old, new, may_link=is_leaving and os.lstat(old.name, dir_fd=old.folder).st_nlink == 1)


def folder_of(held: Held) -> str | None:
    """Return where a sandbox's kept versions are, if it has any."""
    return folder if os.path.isdir(folder := f"{held.folder}/{FOLDER}") else None
