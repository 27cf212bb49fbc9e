"""The one thread that signs the records of running tasks. Syncing a file can be slow, so it does nothing else."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Callable

#: Seconds for which a line may stay unsigned, on a disk that keeps up.
INTERVAL = 0.5
#: Seconds after which one checkpoint's signer or disk counts as stuck.
PATIENCE = 30.0


class _Notary:
    def __init__(self) -> None:
        self._due: collections.deque[tuple[float, Callable[[], None]]] = collections.deque()
        self._news = threading.Event()
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self.busy_since: float | None = None

    def soon(self, sign: Callable[[], None]) -> None:
        self._due.append((time.monotonic() + INTERVAL, sign))
        if not self._news.is_set():
            self._news.set()
        if self._thread is None:
            with self._starting, contextlib.suppress(RuntimeError):  # At shutdown: the seal is still to come.
                if self._thread is None:
                    thread = threading.Thread(target=self._serve, name="immure-sign", daemon=True)
                    thread.start()
                    self._thread = thread

    def _serve(self) -> None:
        while self._news.wait():
            while self._due:
                when, sign = self._due.popleft()
                time.sleep(max(when - time.monotonic(), 0))
                self.busy_since = time.monotonic()
                sign()
                self.busy_since = None
                del sign
            self._news.clear()
            if self._due:
                self._news.set()


_notary = _Notary()


def soon(sign: Callable[[], None]) -> None:
    """`sign` must not raise."""
    _notary.soon(sign)


def is_stuck() -> bool:
    """No record in this process is being signed meanwhile."""
    return (since := _notary.busy_since) is not None and time.monotonic() - since > PATIENCE


def _forget_after_fork() -> None:
    global _notary
    _notary = _Notary()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
