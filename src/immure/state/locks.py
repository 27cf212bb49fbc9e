"""Advisory locks on files and folders, which the kernel releases when their holder dies."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator


def take(descriptor: int, *, shared: bool = False, wait: bool = True) -> bool:
    """Lock an open file or folder until it is closed. Without `wait`, return False if somebody else has it."""
    import fcntl

    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def release(descriptor: int) -> None:
    """Give up a lock now. Closing is not enough, since a forked child may have a copy of the descriptor."""
    import fcntl

    fcntl.flock(descriptor, fcntl.LOCK_UN)


@contextlib.contextmanager
def holding(
    path: str,
    *,
    shared: bool = False,
    wait: bool = True,
    create: bool = False,
    on_wait: Callable[[], None] | None = None,
) -> Iterator[int]:
    """Hold the lock of a file or folder, and give its descriptor.

    With `create`, a missing file is made. Without `wait`, raises BlockingIOError if somebody else has the lock.
    `on_wait` is called often during a wait, and can end it by raising.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT if create else os.O_RDONLY | os.O_NONBLOCK, 0o600)
    try:
        while not take(descriptor, shared=shared, wait=wait and on_wait is None):
            if not wait or on_wait is None:
                raise BlockingIOError(f"{path} is locked")
            on_wait()
            time.sleep(0.05)
        try:
            yield descriptor
        finally:
            release(descriptor)
    finally:
        os.close(descriptor)
