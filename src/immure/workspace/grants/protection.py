"""Find the paths that one sandbox's file broker must guard or mask, beyond those that it recognises by name.

A guarded file is one that the host runs or trusts, so changing it needs approval. A masked file holds credentials, and
the workload sees stand-ins (dummy values) in place of its secrets.
"""

import contextlib
import os
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import msgspec

from immure import paths, state
from immure.errors import PolicyError
from immure.inside.files import credentials
from immure.inside.files.guards import Guards
from immure.state import locks, store
from immure.walls.rootfs.view import Access
from immure.workspace.grants import resolution, scan
from immure.workspace.grants.survey import Survey

if TYPE_CHECKING:
    from immure.inside.files.patterns import Patterns

#: The format of a git configuration, beside those of `credentials.format_of`.
GIT_FORMAT = "git"
MOVED_FORMAT_VERSION = 1

_MOVED = "moved-credentials.json"


class Protection(msgspec.Struct):
    """The real paths that are guarded or masked in one sandbox."""

    #: These five are described at the attributes of the same names in `Survey`.
    guarded: set[str] = set()
    links: set[str] = set()
    hook_folders: set[str] = set()
    anchored: set[str] = set()
    git_folders: set[str] = set()
    #: The paths that would be guarded, but are exempt because a writable grant names them.
    lifted: set[str] = set()
    #: The folders in which credential files get stand-ins.
    projects: set[str] = set()
    #: The files that may hold credentials, each with its format.
    credentials: dict[str, str] = {}
    #: The credential files that a grant names, which are shown as they are.
    shown: set[str] = set()
    #: The paths that are hidden altogether, and so need no stand-ins.
    hidden: set[str] = set()
    patterns: "Patterns | None" = None

    def for_guards(self) -> dict[str, list[str]]:
        names = ("guarded", "links", "hook_folders", "anchored", "lifted")
        return {name: sorted(getattr(self, name)) for name in names}

    def is_guarded(self, tops: Iterable[str], path: str) -> bool:
        """Return whether a file is guarded, or for a folder, whatever is put in it."""
        guards = Guards(tops, self.for_guards())
        return guards.role(f"{path}/anything" if os.path.isdir(path) else path, paths.exists) is not None

    def format_of(self, path: str) -> str | None:
        """Return the format of a file that gets stand-ins, whether or not it exists yet."""
        if path in self.credentials or path in self.shown:
            return self.credentials.get(path)
        project = paths.enclosing(path, self.projects)
        if project is None or paths.enclosing(path, self.hidden):
            return None
        if self.patterns and self.patterns.hides(path, os.path.isdir):
            return None
        if not credentials.DEPENDENCY_FOLDERS.isdisjoint(path[len(project) :].split("/")):
            return None
        return credentials.format_of(os.path.basename(path))


def find(access: Access, named: Collection[str], home: str, hooks_path: str | None) -> Protection:
    """Survey the grants, and make read-only what a workload must not change. `named` are the policy's own grants."""
    found = Protection(projects={access.workspace} if access.workspace else set())
    roots = access.brokered()
    survey = Survey(access.writes, home, hooks_path)
    for top in {*found.projects, *filter(os.path.isdir, roots)}:
        tree = scan.scan(top, access.hidden)
        by_name = Guards([top], found.for_guards())
        links = [link for link in tree.links if by_name.role(link, paths.exists, is_link=True)]
        survey.look({top, *tree.repositories}, links)
        _restrict_closed_folders(access, tree.closed, is_project=top in found.projects)
        if top in found.projects:
            for path in tree.credentials:
                found.credentials[os.path.realpath(path)] = credentials.format_of(os.path.basename(path)) or ""
    if survey.closed:
        raise resolution.closed_error(min(survey.closed), "guard the files that this machine runs or trusts")
    access.grants.update({folder: False for folder in survey.foreign if folder not in named})
    found.guarded = {path for path in survey.guarded if not any(paths.within(root, path) for root in roots)}
    found.links, found.hook_folders, found.anchored = survey.links, survey.hook_folders, survey.anchored
    found.git_folders = {folder for folder in survey.git_folders if paths.enclosing(folder, access.grants)}
    nested = [path for path in named if access.grants.get(path) and path not in roots]
    found.lifted = {path for path in nested if found.is_guarded(roots, path)}
    found.credentials |= dict.fromkeys(survey.configurations, GIT_FORMAT) | moved_files()
    found.shown = {path for path in named if not os.path.isdir(path)}
    found.credentials = {path: kind for path, kind in found.credentials.items() if path not in found.shown}
    return found


def settle_credentials(found: Protection, access: Access, lent_from: Iterable[str], hidden: Iterable[str]) -> None:
    """Narrow `found.credentials` to the visible files, and add their hard links.

    `lent_from` are the dotenv files from which the policy takes secrets. They are masked even if a grant names them.
    """
    found.credentials |= {os.path.realpath(path): "dotenv" for path in lent_from}
    found.shown -= found.credentials.keys()
    found.hidden = {*access.hidden, *hidden}
    granted = access.all_grants()
    found.credentials = {
        path: kind
        for path, kind in found.credentials.items()
        if paths.enclosing(path, granted) and not paths.enclosing(path, found.hidden) and not os.path.isdir(path)
    }
    for name in scan.other_names(found.credentials, granted):
        with contextlib.suppress(OSError):
            twins = (path for path in found.credentials if paths.exists(path) and os.path.samefile(path, name))
            if name not in found.shown and not paths.enclosing(name, access.hidden):
                found.credentials[name] = found.credentials[next(twins)]


def _restrict_closed_folders(access: Access, closed: list[str], *, is_project: bool) -> None:
    """Keep the workload from opening folders that could not be searched, since they may hold anything."""
    for folder in closed:
        if is_project and os.access(folder, os.X_OK) and os.lstat(folder).st_uid == os.geteuid():
            raise resolution.closed_error(folder, "look for credential files")
        access.rests_on_modes = True
        if access.writes(folder):
            if folder in access.grants:
                raise resolution.closed_error(folder, "guard the files that this machine runs or trusts")
            access.grants[folder] = False


def confine(own: Protection, access: Access, outer: Protection, outer_access: Access, origin: str) -> None:
    """Make a child task's protection as strict as its parent's: what the parent guards or masks stays so."""
    tops = outer_access.brokered()
    for path, writable in access.grants.items():
        if writable and not outer_access.holds(path) and outer.is_guarded(tops, path):
            raise PolicyError(f"{origin}: the policy above it has {path} read-only, since it is guarded")
        if path in own.shown and (kind := outer.format_of(path)):
            if not paths.enclosing(os.path.dirname(path), access.grants):
                problem = f"the policy above it has only stand-ins for the secrets in {path}"
                raise PolicyError(f"{origin}: {problem}", fix="grant its folder")
            own.shown.remove(path)
            own.credentials[path] = kind
    for name in ("guarded", "links", "hook_folders", "anchored", "projects"):
        getattr(own, name).update(getattr(outer, name))
    own.credentials |= outer.credentials


class _MovedFiles(msgspec.Struct):
    format: int
    files: dict[str, str]


def moved_files() -> dict[str, str]:
    """Return the credential files that a workload has moved to where a scan might not find them."""
    path = os.path.join(state.folder(), _MOVED)
    moved = store.load(path, _MovedFiles, version=MOVED_FORMAT_VERSION) if paths.exists(path) else None
    return {file: kind for file, kind in moved.files.items() if paths.exists(file)} if moved else {}


def remember_moved(files: dict[str, str]) -> None:
    """Store the new paths of credential files, so that later runs still mask them wherever they are."""
    with locks.holding(state.ensure()):
        moved = _MovedFiles(MOVED_FORMAT_VERSION, moved_files() | files)
        store.save(os.path.join(state.folder(), _MOVED), moved, durable=False)
