"""Which held changes touch what this machine runs or trusts. Git is never run, and the changes are hostile."""

import os
from collections.abc import Collection, Iterable, Sequence

from immure import paths
from immure.inside.files import guards
from immure.workspace import trees
from immure.workspace.changes import Difference
from immure.workspace.git import control_files, repository
from immure.workspace.git import settings as git_settings
from immure.workspace.grants.survey import Survey
from immure.workspace.held import Held, Notes

_IN_GIT = [tuple(name.split("/")) for name in guards.names_in(guards.IN_GIT)]
_OBEYED_NAMES = ("config", "hooks", "commondir")
_MAX_CONFIG_BYTES = 1 << 20


class GuardedChanges:
    def __init__(self, held: Held, notes: Notes, changes: Sequence[Difference]) -> None:
        self._held, self._roots = held, notes.roots
        survey = Survey(lambda path: bool(paths.enclosing(path, notes.roots)), notes.home, notes.hooks_path)
        added = {self._real_path(each) for each in changes if each.after}
        folders = _holders(map(self._real_path, changes), notes.roots)
        nested = [each for each in folders if paths.exists(f"{each}/.git") or repository.is_git_folder(each)]
        survey.look(sorted({*notes.surveyed, *nested}))
        # Some file systems take `.GIT` for `.git`.
        guarded = (*survey.guarded, *survey.closed, *notes.protected)
        self._guards = guards.Guards.standard(notes.roots, survey.hook_folders)
        self._added = added
        self._passed = set(notes.passed)
        self._surroundings = control_files.Surroundings(
            lambda path: paths.enclosing(path, notes.roots) is not None,
            lambda path: paths.within(path, os.path.dirname(os.path.dirname(os.path.dirname(held.folder)))),
            survey.git_folders,
        )
        self._trees = {path.casefold() for path in guarded}
        self._names = {
            above.casefold() for path in (*guarded, *survey.links, *survey.git_folders) for above in paths.lineage(path)
        }
        self._git_folders = {path.casefold() for path in survey.git_folders}
        #: The paths whose changes the broker held for approval, some only because the change would lose a secret.
        self._awaiting_approval = set(notes.guarded)
        #: Each new HEAD that would make git obey files that are there already.
        self._activating_heads: set[str] = set()
        for folder in sorted(folders):
            self._note_bare(folder, added)

    def _note_bare(self, folder: str, added: set[str]) -> None:
        """Note a folder that may be a bare repository. HEAD alone counts, as later applies could add the rest."""

        def has(*names: str) -> bool:
            return any(f"{folder}/{name}" in added or paths.exists(f"{folder}/{name}") for name in names)

        is_in_git = ".git" in folder.split("/") or paths.enclosing(folder.casefold(), self._git_folders)
        if (has("objects", "commondir") and has("HEAD", "head")) or (has("HEAD") and not is_in_git):
            self._git_folders.add(folder.casefold())
            if not paths.exists(f"{folder}/HEAD") and any(paths.exists(f"{folder}/{name}") for name in _OBEYED_NAMES):
                self._activating_heads.add(f"{folder}/head".casefold())

    def _real_path(self, change: Difference) -> str:
        return f"{self._roots[change.root]}/{change.path}"

    def is_guarded(self, change: Difference) -> bool:
        path = self._real_path(change).casefold()
        kinds = {each.kind for each in (change.before, change.after) if each}
        if self._real_path(change) in self._passed:
            return False
        if self._real_path(change) in self._awaiting_approval:
            return True
        is_named = self._is_named(self._real_path(change), kinds)
        if kinds == {"folder"} and (change.before is None or change.after):
            # An empty folder does nothing. A new mode can let other users in.
            return bool(change.before and (is_named or paths.enclosing(path, self._trees) or path in self._names))
        if path in self._activating_heads:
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
        # Replacing a folder above a trusted path with a link or a file changes where that path leads.
        return is_named or bool(paths.enclosing(path, self._trees)) or (path in self._names and kinds != {"folder"})

    def _is_named(self, path: str, kinds: Collection[str]) -> bool:
        def exists(other: str) -> bool:
            return other in self._added or paths.exists(other)

        if kinds == {"folder"}:
            return self._guards.role(f"{path}/anything", exists) is not None
        return self._guards.role(path, exists, is_link="link" in kinds) is not None

    def _in_git(self, whole: str, relative: str) -> tuple[str, ...] | None:
        """Return a path's parts within the nearest git folder, or None if it neither is one nor is in one."""
        if ".git" in (parts := relative.split("/")):
            return tuple(parts[len(parts) - parts[::-1].index(".git") :])
        folder = paths.enclosing(whole, self._git_folders)
        return tuple(name for name in whole[len(folder) :].split("/") if name) if folder else None

    def _is_harmless_config(self, change: Difference) -> bool:
        """Judge a change to a git configuration by the same table as in a live workspace."""
        try:
            after = _read(self._held.upper(change.root), change.path)
            before = _read(self._roots[change.root], change.path) if change.before else ""
            changed = git_settings.difference(before, after, before)
            return not git_settings.split(changed, before, self._real_path(change), self._surroundings)[1]
        except (OSError, ValueError):
            return False


def _holders(changed: Iterable[str], roots: Sequence[str]) -> set[str]:
    """Return each folder that has a change beneath it, up to the roots."""
    found = set(roots)
    for path in changed:
        while (path := os.path.dirname(path)) not in found:
            found.add(path)
    return found


def _names_a_trusted_file(parts: tuple[str, ...]) -> bool:
    """Return whether a path in a git folder names a file that git trusts, or a submodule's or a worktree's."""
    starts = range(len(parts)) if parts[0] in ("modules", "worktrees") else [0]
    return any(parts[start : start + len(name)] == name for start in starts for name in _IN_GIT)


def _read(top: str, path: str) -> str:
    with trees.file_beneath(top, path) as file:
        if (text := paths.read_open(file, _MAX_CONFIG_BYTES)) is None:
            raise ValueError("it is too long")
    return text
