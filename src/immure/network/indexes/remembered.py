"""Keep what tools and indexes said in the state folder, which no sandbox sees, so that most starts ask nothing."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec

from immure import paths, state
from immure.errors import ImmureError
from immure.state import store
from immure.version import __version__

T = TypeVar("T")

_FOLDER = "indexes-1"
_SECONDS = 24 * 3600
#: How long an older result is kept, to fall back on if asking again fails.
_SECONDS_KEPT = 30 * _SECONDS
#: How long a failure is kept, so that a slow tool or an unreachable index does not delay every start.
_SECONDS_AFTER_FAILURE = 60


class _Entry(msgspec.Struct, Generic[T]):
    value: T
    saved: float
    is_failure: bool
    #: The state of each file that the value depends on.
    stamps: dict[str, tuple[int, int] | None]


class Remembered(Generic[T]):
    """The last result for some inputs. It holds no secret, and the inputs are only hashed."""

    def __init__(self, kind: type[T], inputs: object) -> None:
        self._path = store.path_of(_FOLDER, hashlib.sha256(ascii((__version__, inputs)).encode()).hexdigest())
        entry = store.load_cached(self._path, _Entry[kind]) if os.access(self._path, os.R_OK) else None  # type: ignore[valid-type]
        if entry and entry.stamps != _stamps(entry.stamps):
            entry = None
        #: The result, however old it is, unless a file that it depends on has changed.
        self.value: T | None = entry.value if entry else None
        seconds = _SECONDS_AFTER_FAILURE if entry and entry.is_failure else _SECONDS
        self.is_fresh = entry is not None and 0 <= time.time() - entry.saved < seconds

    def save(self, value: T, files: Iterable[str] = (), *, is_failure: bool) -> T:
        with contextlib.suppress(ImmureError, OSError):  # That only slows the next start.
            _forget_old(state.ensure(_FOLDER))
            store.save(self._path, _Entry(value, time.time(), is_failure, _stamps(files)), durable=False)
        return value


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, int] | None]:
    return {path: paths.stamp(os.path.realpath(path)) for path in files}


def _forget_old(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - entry.stat().st_mtime > _SECONDS_KEPT:
                os.unlink(entry.path)
