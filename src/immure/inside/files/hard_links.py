"""Find a file's hard links within a writable grant. A write must not reach a link that lies outside the grant."""

from __future__ import annotations

import contextlib
import os

from immure.inside.files.journal import inode_of
from immure.inside.files.rules import Root

#: The most entries that one search reads. A link that it misses is assumed to be outside, which is the safe error.
_MAX_SEARCHED = 200_000


class HardLinks:
    def __init__(self) -> None:
        #: By inode number, the paths at which a file with several names has been seen. Each is checked before use.
        self._seen: dict[int, set[str]] = {}
        self._searched: set[str] = set()

    def note(self, path: str, status: os.stat_result) -> None:
        if status.st_nlink > 1:
            self._seen.setdefault(status.st_ino, set()).add(path)

    def _known(self, root: Root, status: os.stat_result) -> set[str]:
        visible = self._seen.get(status.st_ino, set())
        within = {path for path in visible if path.startswith(f"{root.path}/")}
        found = {path for path in within if (now := root.status(path)) and inode_of(now) == inode_of(status)}
        visible -= within - found
        return found

    def names(self, root: Root, path: str, status: os.stat_result) -> set[str]:
        """Find the paths of a file's hard links within `root`. If they are fewer than `st_nlink`, some are outside."""
        if root.is_file:
            return {path}
        self.note(path, status)
        if len(self._known(root, status)) < status.st_nlink and root.path not in self._searched:
            self._searched.add(root.path)
            self._search(root)
        return self._known(root, status)

    def _search(self, root: Root) -> None:
        first: dict[int, str] = {}
        waiting = [root.path]
        while waiting and len(first) < _MAX_SEARCHED:
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                folder = waiting.pop()
                stack.callback(os.close, opened := root.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                for entry in stack.enter_context(os.scandir(opened)):
                    path = f"{folder}/{entry.name}"
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(path)
                    elif first.setdefault(entry.inode(), path) != path:
                        self._seen.setdefault(entry.inode(), set()).update((first[entry.inode()], path))
