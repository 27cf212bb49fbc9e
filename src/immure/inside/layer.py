"""An image as the root: its files, under a private layer that takes every change."""

from __future__ import annotations

import os
import stat
import sys

from immure.inside import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from immure.inside.wire import Message

_CONFINED = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH


def forget_imports() -> None:
    """Once the root is the image's, a late import would run the image's code in init."""
    sys.meta_path.clear()
    sys.path.clear()


def give(root: int, owners: Sequence[tuple[str, int, int]]) -> None:
    """In the cache every file is the caller's, so those of the image's other users are copied up."""
    for path, user, group in owners:
        parent, _, name = path.rpartition("/")
        folder = linux.openat2(root, f".{parent}", os.O_PATH, _CONFINED)
        os.chown(name, user, group, dir_fd=folder, follow_symlinks=False)
        os.close(folder)


def clear_way(root: int, steps: list[Message]) -> None:
    """Remove each link or file that the image, or a checkpoint, has where a step needs a place.

    Before anything is mounted, so that it can only change the private layer.
    """
    for step in steps:
        try:
            _clear(root, step["target"].split("/")[1:])
        except OSError as error:
            raise OSError(error.errno, error.strerror, step["target"]) from None


def _clear(root: int, names: list[str]) -> None:
    for count in range(1, len(names) + 1):
        folder = linux.openat2(root, "/".join([".", *names[: count - 1]]), os.O_PATH, _CONFINED)
        try:
            if not stat.S_ISDIR(os.lstat(names[count - 1], dir_fd=folder).st_mode):
                os.unlink(names[count - 1], dir_fd=folder)
                return
        except FileNotFoundError:
            return
        finally:
            os.close(folder)
