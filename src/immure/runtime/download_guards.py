"""Decide which paths of a download are guarded: what the host runs or trusts, secrets, and links that lead out."""

import os
import stat
from collections.abc import Callable

from immure import paths, state
from immure.inside.core.tree_stream import Entry
from immure.inside.files import guards
from immure.runtime import withheld
from immure.tools.guarded_folder import GuardedFolder, holds_secrets


class DownloadGuards:
    def __init__(self, top: str, named: withheld.PolicyPaths, exists_afterwards: Callable[[str], bool]) -> None:
        """`top` is the download's real path. Unlike a grant, it is judged too, with the folders above it."""
        self._exists = exists_afterwards
        self._rules = GuardedFolder(withheld.project_of(top), judges_itself=True).rules(top)
        # A caller may hide a folder from the sandbox in order to keep results there, and then names it as the target.
        kept_out = [path for path in withheld.find(top, named) if not (paths.within(top, path) and os.path.isdir(path))]
        self._rules.add((os.path.realpath(state.folder()), *named.loaded, *kept_out))

    def covers(self, path: str, entry: Entry) -> bool:
        kind = entry.kind
        if self._activates_git(path) or (kind == stat.S_IFLNK and _may_lead_out(entry)):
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


def _may_lead_out(link: Entry) -> bool:
    """Return whether a link may point out of the download, where the caller would read or write a file of its own.

    A `..` after a name counts, since that name may be another link.
    """
    names = [name for name in link.target.split("/") if name not in ("", ".")]
    ups = names.count("..")
    return link.target.startswith("/") or ups >= link.depth or ".." in names[ups:]
