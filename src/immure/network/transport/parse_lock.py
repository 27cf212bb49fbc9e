"""One sandbox's connections do their heavy parsing one at a time.

Parsing holds the GIL. With hundreds of threads contending for it, the thread that enforces every sandbox's limits
would hardly run.
"""

import contextlib
import threading

#: Up to this many bytes are parsed too quickly to be worth taking the lock.
_UNLOCKED_BYTES = 2048
_NO_LOCK = contextlib.nullcontext()


class ParseLock:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_over = False

    def to_parse(self, count: int) -> contextlib.AbstractContextManager[None]:
        """Return the lock to hold while parsing `count` bytes. Its holder must not wait for a peer or a person."""
        return self if count > _UNLOCKED_BYTES else _NO_LOCK

    def end(self) -> None:
        """Make the threads that still wait for the lock give up."""
        self._is_over = True

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._is_over:
            self._lock.release()
            raise ConnectionAbortedError("the sandbox has ended")

    def __exit__(self, *_: object) -> None:
        self._lock.release()
