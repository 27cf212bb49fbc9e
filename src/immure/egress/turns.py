"""One sandbox's connections do their heavy parsing one at a time.

Parsing holds the interpreter's lock. With hundreds of threads contending for that, the thread that keeps every
sandbox's limits would hardly run.
"""

import contextlib
import threading

#: Up to this many bytes are parsed too quickly to be worth a turn.
_LIGHT = 2048
_AT_ONCE = contextlib.nullcontext()


class Turns:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_over = False

    def to_parse(self, count: int) -> contextlib.AbstractContextManager[None]:
        """For parsing so many bytes. The body must not wait for a peer or a person."""
        return self if count > _LIGHT else _AT_ONCE

    def end(self) -> None:
        """Those that still wait for a turn give up."""
        self._is_over = True

    def __enter__(self) -> None:
        self._lock.acquire()
        if self._is_over:
            self._lock.release()
            raise ConnectionAbortedError("the sandbox has ended")

    def __exit__(self, *_: object) -> None:
        self._lock.release()
