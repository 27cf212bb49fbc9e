"""Which held changes touch what this machine runs or trusts. Git is never run, and the changes are hostile."""

import os
from collections.abc import Iterable, Sequence

from immure.walls import paths
from immure.workspace import gitconfig, gitsync, repository, trees, trusted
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
_WOKEN = ("config", "hooks", "commondir")
_LONGEST_CONFIG = 1 << 20


class Suspects:
    def __init__(self, held: Held, notes: Notes, changes: Sequence[Difference]) -> None:
        self._held, self._roots = held, notes.roots
        survey = trusted.Survey(lambda path: bool(paths.enclosing(path, notes.roots)), notes.home, notes.hooks_path)
        added = {self._whole(each) for each in changes if each.after}
        folders = _holders(map(self._whole, changes), notes.roots)
        nested = [each for each in folders if paths.exists(f"{each}/.git") or repository.is_git_folder(each)]
        survey.look(sorted({*notes.surveyed, *nested}))
        # Some file systems take `.GIT` for `.git`.
        guarded = (*survey.read_only, *survey.absent, *survey.checked, *survey.closed, *notes.protected)
        if notes.hooks_path:  # A relative one holds in each new repository too.
            guarded += tuple(
                os.path.normpath(os.path.join(each, notes.hooks_path)) for each in folders if f"{each}/.git" in added
            )
        self._trees = {path.casefold() for path in guarded}
        self._names = {above.casefold() for path in (*guarded, *survey.pinned) for above in paths.lineage(path)}
        self._git_folders = {path.casefold() for path in survey.git_folders}
        #: Each new HEAD that would make git obey files that are there already.
        self._wakers: set[str] = set()
        for folder in sorted(folders):
            self._note_bare(folder, added)

    def _note_bare(self, folder: str, added: set[str]) -> None:
        """A repository can be planted over several applies, so HEAD is enough. The rest of it is empty folders."""

        def has(*names: str) -> bool:
            return any(f"{folder}/{name}" in added or paths.exists(f"{folder}/{name}") for name in names)

        is_in_git = ".git" in folder.split("/") or paths.enclosing(folder.casefold(), self._git_folders)
        if (has("objects", "commondir") and has("HEAD", "head")) or (has("HEAD") and not is_in_git):
            self._git_folders.add(folder.casefold())
            if not paths.exists(f"{folder}/HEAD") and any(paths.exists(f"{folder}/{name}") for name in _WOKEN):
                self._wakers.add(f"{folder}/head".casefold())

    def _whole(self, change: Difference) -> str:
        return f"{self._roots[change.root]}/{change.path}"

    def is_guarded(self, change: Difference) -> bool:
        path, kinds = self._whole(change).casefold(), {each.kind for each in (change.before, change.after) if each}
        if kinds == {"folder"} and (change.before is None or change.after):
            # An empty folder does nothing. A new mode can let other users in.
            return bool(change.before and (paths.enclosing(path, self._trees) or path in self._names))
        if path in self._wakers:
            return True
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


def _holders(changed: Iterable[str], roots: Sequence[str]) -> set[str]:
    """Each folder that has a change beneath it, up to the roots."""
    found = set(roots)
    for path in changed:
        while (path := os.path.dirname(path)) not in found:
            found.add(path)
    return found


def _names_a_trusted_file(parts: tuple[str, ...]) -> bool:
    """In a git folder, or in one beneath it: a submodule's or a linked worktree's."""
    starts = range(len(parts)) if parts[0] in ("modules", "worktrees") else [0]
    return any(parts[start : start + len(name)] == name for start in starts for name in _IN_GIT)


def _read(top: str, path: str) -> str:
    with trees.file_beneath(top, path) as file:
        if (text := paths.read_open(file, _LONGEST_CONFIG)) is None:
            raise ValueError("it is too long")
    return text
