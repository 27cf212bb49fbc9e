"""Which held changes touch what this machine runs or trusts. Git is never run, and the changes are hostile."""

import os
from collections.abc import Sequence

from immure.walls import paths
from immure.workspace import gitconfig, gitsync, trees, trusted
from immure.workspace.changes import Difference
from immure.workspace.held import Held, Notes

_IN_GIT = [
    tuple(name.split("/"))
    for table in (trusted.IN_GIT, trusted.CHECKED_IN_GIT)
    for row in table.values()
    for name in row.split()
]
#: What `git init` and `git commit` write to a configuration, none of which names a program or a path.
_INERT = {
    *("core.repositoryformatversion", "core.filemode", "core.logallrefupdates", "core.ignorecase", "core.symlinks"),
    *("core.precomposeunicode", "extensions.objectformat"),
}
_LONGEST_CONFIG = 1 << 20


class Suspects:
    def __init__(self, held: Held, notes: Notes, changes: Sequence[Difference]) -> None:
        self._held, self._roots = held, notes.roots
        survey = trusted.Survey(lambda path: bool(paths.enclosing(path, notes.roots)), notes.home, notes.hooks_path)
        survey.look(notes.surveyed)
        # Some file systems take `.GIT` for `.git`.
        guarded = (*survey.read_only, *survey.absent, *survey.checked, *survey.closed, *notes.protected)
        self._trees = {path.casefold() for path in guarded}
        self._names = {above.casefold() for path in (*guarded, *survey.pinned) for above in paths.lineage(path)}
        self._git_folders = {path.casefold() for path in survey.git_folders}
        added = {self._whole(each) for each in changes if each.after}
        for folder in {
            os.path.dirname(path) for path in added if os.path.basename(path).casefold() in ("head", "config")
        }:
            if any(
                f"{folder}/{name}" in added or paths.exists(f"{folder}/{name}") for name in ("objects", "commondir")
            ):
                self._git_folders.add(folder.casefold())

    def _whole(self, change: Difference) -> str:
        return f"{self._roots[change.root]}/{change.path}"

    def is_guarded(self, change: Difference) -> bool:
        path, kinds = self._whole(change).casefold(), {each.kind for each in (change.before, change.after) if each}
        if kinds == {"folder"} and (change.before is None or change.after):
            return bool(change.before and paths.enclosing(path, self._trees))  # An empty folder does nothing.
        if (in_git := self._in_git(path, change.path.casefold())) is not None:
            name = os.path.basename(path)
            if kinds == {"file"} and in_git[-2:] == ("hooks", name) and name.endswith(".sample"):
                return False
            if kinds == {"file"} and in_git == ("config",) and change.after:
                return not self._is_harmless_config(change)
            is_data = in_git[:1] in (("refs",), ("logs",))
            if not in_git or "link" in kinds or (not is_data and _names_a_trusted_file(in_git)):
                return True
        # What stands in the place of a folder above a trusted path decides where that path leads.
        return bool(paths.enclosing(path, self._trees)) or (path in self._names and kinds != {"folder"})

    def _in_git(self, whole: str, relative: str) -> tuple[str, ...] | None:
        """The path within the nearest git folder, if it is in one or is one."""
        if ".git" in (parts := relative.split("/")):
            return tuple(parts[len(parts) - parts[::-1].index(".git") :])
        folder = paths.enclosing(whole, self._git_folders)
        return tuple(filter(None, whole[len(folder) :].split("/"))) if folder else None

    def _is_harmless_config(self, change: Difference) -> bool:
        """As for a live workspace: branch upstreams and new remotes. And a new repository's first settings."""
        try:
            after = _read(self._held.upper(change.root), change.path)
            before = _read(self._roots[change.root], change.path) if change.before else ""
            refused = set(gitsync.compare(before, after, lambda folder: False).refused)
            if not before and gitconfig.last(gitconfig.parse(after), "core.bare") == "false":
                refused.discard("core.bare")
            return not refused - (set() if before else _INERT)
        except (OSError, ValueError):
            return False


def _names_a_trusted_file(parts: tuple[str, ...]) -> bool:
    """In a git folder, or in one beneath it: a submodule's or a linked worktree's."""
    starts = range(len(parts)) if parts[0] in ("modules", "worktrees") else [0]
    return any(parts[start : start + len(name)] == name for start in starts for name in _IN_GIT)


def _read(top: str, path: str) -> str:
    with trees.file_beneath(top, path) as file:
        if (text := paths.read_open(file, _LONGEST_CONFIG)) is None:
            raise ValueError("it is too long")
    return text
