"""Identify the folders that a task or a stranger may have written.

Links and scripts in these folders never decide which host paths a sandbox is shown.
"""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable

from immure import paths, state

#: The folder with an empty file for each path that a task has been able to write, named by the path's SHA-256.
_WRITTEN = "written"


def remember(writable: Iterable[str]) -> None:
    """Note that a task can write these real paths, so that later runs distrust them too."""
    for path in writable:
        if not paths.exists(mark := _mark_of(path)):
            state.ensure(_WRITTEN)
            os.close(os.open(mark, os.O_CREAT, 0o600))


def _mark_of(path: str) -> str:
    return f"{state.folder()}/{_WRITTEN}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"


class UntrustedFolders:
    """The folders that a task can write now or ever could, and the work trees of repositories."""

    def __init__(self, home: str, writable: Collection[str], watch: Callable[[str], None] | None = None) -> None:
        """`home` is a real path. `watch` is called with each path whose existence affects an answer."""
        self._home, self._writable, self._watch = home, writable, watch

    def holds(self, path: str) -> bool:
        return any(self._is_marked(folder) or self._is_work_tree(folder) for folder in paths.lineage(path))

    def was_granted(self, path: str) -> bool:
        """Return whether a task can write this path, or ever could."""
        return any(map(self._is_marked, paths.lineage(path)))

    def granted_folder(self, path: str) -> str | None:
        """Return the outermost folder through which a task can write this path, or ever could."""
        return min(filter(self._is_marked, paths.lineage(path)), key=len, default=None)

    def leads_out(self, traced: paths.Traced) -> bool:
        """Return whether a path leaves an untrusted folder through a link in that folder."""
        return any(self._is_marked(folder) or self._is_work_tree(folder) for folder in _left_by(traced))

    def leads_out_of_a_grant(self, traced: paths.Traced) -> bool:
        """Return whether a path leaves a folder through a link that a task may have planted there."""
        return any(map(self._is_marked, _left_by(traced)))

    def _is_marked(self, folder: str) -> bool:
        if folder in self._writable:
            return True
        # Ignore marks on HOME and above, or one grant of HOME would hide the toolchains from every later run.
        if paths.within(self._home, folder):
            return False
        mark = _mark_of(folder)
        if self._watch:
            self._watch(mark)
        return paths.exists(mark)

    def _is_work_tree(self, folder: str) -> bool:
        # Version managers are git clones in hidden folders of HOME, and etckeeper makes one of /etc.
        is_own = paths.within(self._home, folder) or folder.startswith(f"{self._home}/.") or folder == "/etc"
        return not is_own and paths.exists(f"{folder}/.git")


def _left_by(traced: paths.Traced) -> set[str]:
    """Return the folders that hold a link on the way to a path, and not the path itself."""
    folders = {folder for link in traced.links for folder in paths.lineage(os.path.dirname(link))}
    return {folder for folder in folders if not paths.within(traced.real, folder)}
