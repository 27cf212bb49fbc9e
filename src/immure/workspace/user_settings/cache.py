"""Cache the filtered text of each settings file, so that a sandbox's start loads no parser unless a file changed."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable

import msgspec

from immure import paths, state
from immure.errors import ImmureError
from immure.state import store

_FOLDER = "settings-1"
_MAX_REMEMBERED = 256


class Filtered(msgspec.Struct, frozen=True):
    """A file or a variable without its secrets."""

    text: str
    #: The hosts whose logins were taken out.
    logins: list[str] = []
    #: The paths on the host that the text names.
    paths: list[str] = []
    #: What the user may need to know, as the rest of a sentence about the file or the variable.
    problem: str = ""
    #: Whether the file is malformed. Its tool would fail on the host, but in the sandbox runs without the file.
    is_broken: bool = False


class _Entry(msgspec.Struct):
    digest: str
    filtered: Filtered


_remembered: dict[str, tuple[object, Filtered]] = {}


def filtered(name: str, inputs: object, compute: Callable[[], Filtered]) -> Filtered:
    """Return the cached result for `name` if its `inputs` are unchanged, or else call `compute` and cache that."""
    known = _remembered.get(name)
    if known is None or known[0] != inputs:
        if len(_remembered) >= _MAX_REMEMBERED:
            _remembered.clear()
        known = _remembered[name] = inputs, _stored(name, _digest((inputs, _rules())), compute)
    return known[1]


def _stored(name: str, digest: str, compute: Callable[[], Filtered]) -> Filtered:
    path = store.path_of(_FOLDER, _digest(name))
    entry = store.load_cached(path, _Entry) if os.access(path, os.R_OK) else None
    if entry is None or entry.digest != digest:
        entry = _Entry(digest, compute())
        # Save only if a run has made the state folder, with the right mode. A failed save just slows the next start.
        with contextlib.suppress(ImmureError):
            if paths.exists(f"{state.folder()}/tasks"):
                store.save(path, entry, durable=False)
    return entry.filtered


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()


@functools.cache
def _rules() -> object:
    """Return the stamps of this package's source files, so that upgrading immure invalidates the cache."""
    folder = os.path.dirname(__file__)
    return [paths.stamp(f"{folder}/{name}") for name in sorted(os.listdir(folder)) if name.endswith(".py")]
