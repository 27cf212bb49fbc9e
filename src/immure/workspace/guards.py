"""Make trusted paths read-only, and at the end name those that a mount could not guard."""

import os
from collections.abc import Callable

from immure.errors import PolicyError
from immure.walls import paths
from immure.workspace.trusted import Survey


class Guards:
    def __init__(self, survey: Callable[[], Survey], hidden: list[str]) -> None:
        """`hidden` are the paths that the policy hides and a grant would otherwise show, whether they exist or not."""
        self._survey = survey
        self._hidden = hidden
        self.at_start = survey()
        self._checked = {path: paths.stamp(path) for path in self.at_start.checked}
        # Held open, so that a replacement cannot be given the same inode number.
        self._held: dict[str, int] = {}
        try:
            for path in (*self.at_start.read_only, *self.at_start.pinned, *filter(paths.exists, hidden)):
                if path not in self._held:
                    self._held[path] = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except BaseException:
            self.close()
            raise

    def is_original(self, path: str, status: os.stat_result | None = None) -> bool:
        try:
            return os.path.samestat(os.fstat(self._held[path]), status or os.lstat(path))
        except (KeyError, OSError):
            return False

    def findings(self) -> dict[str, str]:
        """Each path that the user should look at, and why. Call it once nothing is running."""
        found = self._exposed()
        try:
            now = self._survey()
        except PolicyError as error:
            return {**found, error.message.partition(": ")[0]: "holds too many git folders to check"}
        suspects = {path for path in (*now.read_only, *now.pinned) if not self.is_original(path)}
        for path in sorted(suspects):
            if not paths.enclosing(os.path.dirname(path), suspects):
                what = "was replaced during the run" if path in self._held else "is new"
                found[path] = f"{what}, and programs on this machine run or trust it: check it first"
        for path in now.checked:
            if self._checked.get(path) != paths.stamp(path):
                found[path] = "was written during the run, and git runs commands from it: check it first"
        for path in (*self.at_start.read_only, *self.at_start.pinned):
            if not paths.exists(path):
                found[path] = "was guarded, and has been removed or put out of reach during the run"
        for path in self.at_start.git_folders - now.git_folders:
            found.setdefault(path, "is no longer a git folder that can be checked: look at it before you run git")
        for path in now.closed:
            found.setdefault(path, "was closed during the run, so the files in it could not be checked")
        return found

    def _exposed(self) -> dict[str, str]:
        return {
            path: "is hidden by the policy, but was made or replaced during the run, and from then on was visible"
            for path in self._hidden
            if paths.exists(path) and not self.is_original(path)
        }

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
