"""Decide which paths of a download are guarded: what the host or immure runs or trusts, and credential files."""

import os
import stat
from collections.abc import Callable

from immure import paths, state
from immure.inside.files import guards
from immure.policy import Policy
from immure.tools.guarded_folder import GuardedFolder, holds_secrets
from immure.walls.rootfs import user


class DownloadGuards:
    def __init__(self, top: str, policy: Policy, exists_afterwards: Callable[[str], bool]) -> None:
        """`top` is the download's real path. Unlike a grant, it is judged too, with the folders above it."""
        self._exists = exists_afterwards
        self._rules = GuardedFolder(_project_of(top), judges_itself=True).rules(top)
        self._rules.add(map(os.path.realpath, (state.folder(), *policy.loaded_files(), *policy.dotenv_files())))

    def covers(self, path: str, kind: int) -> bool:
        if self._activates_git(path):
            return True
        if kind == stat.S_IFDIR:
            return bool(self._rules.role(f"{path}/anything", self._exists))
        # The sandbox's copy of a credential file has stand-ins, which would replace the real secrets.
        return bool(self._rules.role(path, self._exists, is_link=kind == stat.S_IFLNK)) or holds_secrets(path)

    def _activates_git(self, path: str) -> bool:
        """Return whether a path helps to turn a folder of the host's into a git folder, whose config git would obey."""
        folder, name = os.path.split(path)
        return (
            name.casefold() in guards.GIT_SHAPE
            and guards.is_git_folder(folder, self._exists)
            and not guards.is_git_folder(folder, paths.exists)
            and any(paths.exists(f"{folder}/{each}") for each in guards.names_in(guards.IN_GIT))
        )


def _project_of(path: str) -> str:
    """Return the work tree that holds a path, or else the path. A guarded link anywhere in that tree may lead to it."""
    home = os.path.realpath(user.current().home)
    beneath_home = (folder for folder in paths.lineage(path) if not paths.within(home, folder))
    return next((folder for folder in beneath_home if paths.exists(f"{folder}/.git")), path)
