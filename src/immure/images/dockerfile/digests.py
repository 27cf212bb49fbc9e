"""Remember the digests of large files, so that a cached build need not read them again."""

import os
import threading

import msgspec

from immure import state
from immure.state import store

#: A smaller file is read about as fast as it would be looked up.
MIN_BYTES = 64 << 10
#: A file that changed more recently could change again with no change to its times, on a coarse file system.
SETTLED_SECONDS = 2

_MAX_FILES = 8192


def folder() -> str:
    return state.ensure("images", "digests")


def _key(status: os.stat_result) -> str:
    """Return what changes whenever a file does. Unlike the other time, a program cannot set the change time."""
    return f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


class KnownDigests:
    """The most recently computed digests, of the files of every context. Of two builds that save at once, one wins."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: dict[str, str] | None = None
        self._has_changed = False

    def _digests(self) -> dict[str, str]:
        if self._loaded is None:
            self._loaded = store.load_cached(os.path.join(folder(), "v1.json"), dict[str, str]) or {}
        return self._loaded

    def get(self, status: os.stat_result) -> str | None:
        with self._lock:
            return self._digests().get(_key(status)) if status.st_size >= MIN_BYTES else None

    def put(self, status: os.stat_result, digest: str, read_at: float) -> None:
        if status.st_size >= MIN_BYTES and status.st_ctime + SETTLED_SECONDS <= read_at:
            with self._lock:
                self._digests()[_key(status)] = digest
                self._has_changed = True

    def forget(self, status: os.stat_result) -> None:
        with self._lock:
            self._has_changed |= self._digests().pop(_key(status), None) is not None
        self.save()

    def save(self) -> None:
        with self._lock:
            if self._has_changed:
                latest = dict(list(self._digests().items())[-_MAX_FILES:])
                store.write(os.path.join(folder(), "v1.json"), msgspec.json.encode(latest), durable=False)
                self._has_changed = False
