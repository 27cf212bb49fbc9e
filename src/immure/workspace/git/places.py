"""Where the paths in git's files lead on the host, and who can write there."""

import os
from collections.abc import Callable, Collection
from typing import NamedTuple

from immure import paths

_MAX_PATH_LENGTH = 4096
_MAX_LINKS = 8


class Surroundings(NamedTuple):
    """What the rules for git's files need to know about the sandbox whose workload wrote a file."""

    #: Whether a real absolute path lies in a folder where the broker guards git's files.
    is_guarded_place: Callable[[str], bool]
    #: Whether the workload can write this real path unseen by the broker (its kept home, private folders).
    is_unguarded_place: Callable[[str], bool]
    #: The real git folders of the workspace's own repository (its git folder and common folder).
    own_git_folders: Collection[str]


def resolve(path: str, start: str) -> str | None:
    """Return the real path that `path` names from the real folder `start`. The end of it need not exist yet.

    The result is None where that cannot be known: past a broken link, past `..` in a missing folder, and through
    /proc, whose links lead to different places for different processes.
    """
    if len(path) > _MAX_PATH_LENGTH or "\0" in path:
        return None
    real = "/" if path.startswith("/") else start
    names = [name for name in path.split("/") if name not in ("", ".")]
    links: list[str] = []
    for position, name in enumerate(names):
        if not paths.exists(os.path.join(real, name)):
            missing = names[position:]
            return None if ".." in missing else os.path.join(real, *missing)
        traced = paths.trace_if_there(name, real)
        if traced is None:
            return None
        real = traced.real
        links += traced.links
        if len(links) > _MAX_LINKS or any(paths.within(each, "/proc") for each in (real, *traced.links)):
            return None
    return real
