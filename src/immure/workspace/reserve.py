"""Set disk space aside beside a sandbox's changes, so that they can be undone or discarded on a full disk.

Both have to write a record, and an undo also writes its plan, before they free anything.
"""

import contextlib
import os
from collections.abc import Iterator

from immure.workspace.held import Held

NAME = "reserve"

#: Bytes for a short task's record.
_FOR_THE_RECORD = 256 << 10
#: With more than this many bytes free on the disk, a large reserve is not needed.
_PLENTY = 1 << 30


def grow(held: Held, more: int = 0) -> None:
    """Set aside enough for a record and `more` bytes, or as much of that as there is room for."""
    with contextlib.suppress(OSError), open(f"{held.folder}/{NAME}", "ab") as file:
        os.posix_fallocate(file.fileno(), 0, _FOR_THE_RECORD + more)


def shrink(held: Held) -> None:
    """Keep only enough for a record, unless the disk is nearly full."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(held.folder)
        if disk.f_bavail * disk.f_frsize > _PLENTY and os.path.getsize(f"{held.folder}/{NAME}") > _FOR_THE_RECORD:
            os.truncate(f"{held.folder}/{NAME}", _FOR_THE_RECORD)


@contextlib.contextmanager
def spent(held: Held) -> Iterator[None]:
    """Free the reserved space for the duration of a `with` block, and reserve space again afterwards."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{held.folder}/{NAME}")
    try:
        yield
    finally:
        grow(held)
