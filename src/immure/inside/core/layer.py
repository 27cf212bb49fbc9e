"""Prepare a root that is an image: an overlay of the image's files and a private layer that receives every change."""

from __future__ import annotations

import errno
import os
import stat
import sys

from immure.inside.core import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from immure.inside.core.wire import Message

_CONFINED = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH


def forget_imports() -> None:
    """Disable imports. Once the root is the image's, a late import would run the image's code in init."""
    sys.meta_path.clear()
    sys.path.clear()


def restore_owners(root: int, owners: Sequence[tuple[str, int, int]]) -> None:
    """Give a user other than root the folders and files that were made for them."""
    for path, user, group in owners:
        parent, _, name = path.rpartition("/")
        folder = linux.openat2(root, f".{parent}", os.O_PATH, _CONFINED)
        os.chown(name, user, group, dir_fd=folder, follow_symlinks=False)
        os.close(folder)


def exists_without_links(root: int, path: str) -> bool:
    """Check that a path exists and contains no link. In a checkpoint, the workload may have removed or replaced it."""
    try:
        os.close(linux.openat2(root, f".{path}", os.O_PATH, _CONFINED))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return False
        raise
    return True


def clear_mount_points(root: int, steps: list[Message]) -> None:
    """Remove each link or file that the image, or a checkpoint, has where a step needs a folder.

    This runs before anything is mounted, so that it can only change the private layer.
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
