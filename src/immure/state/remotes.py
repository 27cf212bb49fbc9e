"""Remember the git remotes that tasks have written, and those that the user has lent a token to.

A task may change a remote in `.git/config`. Without this, it could choose where a later task's token works.
"""

import hashlib
import os

from immure.state import store

_WRITTEN, _PINNED = "written-remotes", "pinned-remotes"
#: The remotes that `github-repository` reads.
NAMES = ("origin", "upstream")


class Pins(store.Versioned):
    """The repositories that one project's remotes led to when a token was last lent to it."""

    #: Each remote's repository, as `host/owner/name`.
    repositories: dict[str, str]
    #: Each branch that has been the default one.
    default_branches: list[str]


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def _mark(url: str) -> str:
    # A short digest bounds the files that a task can cause. A clash only makes the user confirm a remote.
    return _digest(url)[:4]


def note_written(url: str) -> None:
    """Note that a task gives this URL to one of `NAMES`, in any repository. A repository can be moved afterwards."""
    if not was_written(url):
        store.save(store.path_of(_WRITTEN, _mark(url)), store.Versioned(id=_mark(url)), durable=False)


def was_written(url: str) -> bool:
    return os.path.lexists(store.path_of(_WRITTEN, _mark(url)))


def pins_of(project: str) -> Pins:
    name = _digest(project)
    return store.load(store.path_of(_PINNED, name), Pins) or Pins({}, [], id=name)


def save(pins: Pins) -> None:
    store.save(store.path_of(_PINNED, pins.id), pins, durable=False)
