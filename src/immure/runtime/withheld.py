"""Find the host's files that a sandbox sees only with stand-ins, or not at all.

An upload leaves them out. A download does not replace them, since the sandbox's copy would lack the real content.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from immure import paths, state
from immure.inside.files import credentials
from immure.policy import Policy
from immure.policy.sections import hiding
from immure.tools.guarded_folder import holds_secrets, writable_paths
from immure.walls.rootfs import user
from immure.walls.rootfs.view import Access
from immure.workspace.grants import protection, scan
from immure.workspace.grants.hiding import search
from immure.workspace.grants.survey import Survey


class PolicyPaths(msgspec.Struct, frozen=True):
    """The host's paths that a task's policy names, with those of the policies and the ceilings above it."""

    #: The entries of `files.hide`.
    hide: list[str]
    #: The files that secrets are read from, and those that the policies were read from.
    secret: list[str]
    loaded: list[str]
    workspace: str | None
    writable: list[str]
    readable: list[str]

    @classmethod
    def of(cls, policies: Sequence[Policy], ceilings: Sequence[Policy] = (), workspace: str | None = None) -> Self:
        """`workspace` is the sandbox's, which a policy may have left as "the current project"."""
        layers = (*policies, *ceilings)
        return cls(
            hide=[str(entry) for each in layers for entry in each.files.hide],
            secret=[os.path.realpath(path) for each in layers for path in (*each.secret_files(), *each.dotenv_files())],
            loaded=[os.path.realpath(path) for each in layers for path in each.loaded_files()],
            workspace=workspace,
            writable=[*writable_paths(policies), *filter(None, [workspace])],
            readable=[os.path.realpath(grant.path) for each in policies for grant in each.files.read],
        )


def find(top: str, named: PolicyPaths, *, with_credentials: bool = True) -> set[str]:
    """Return real paths that cover all that is withheld at or beneath the real path `top`, under any of its names."""
    project = project_of(top)
    literal = [*filter(None, map(hiding.literal_of, named.hide)), state.folder(), state.usual_folder()]
    found = {*map(os.path.realpath, literal), *named.secret, *_matches(project, named)}
    if with_credentials:
        found.update(path for path, kind in _credential_files(top, project).items() if holds_secrets(path, kind))
    return found.union(scan.other_names(found, [top]))


def project_of(path: str) -> str:
    """Return the work tree that holds a path, or else the path. A link anywhere in that tree may lead to it."""
    home = os.path.realpath(user.current().home)
    beneath_home = (folder for folder in paths.lineage(path) if not paths.within(home, folder))
    return next((folder for folder in beneath_home if paths.exists(f"{folder}/.git")), path)


def _matches(project: str, named: PolicyPaths) -> Iterator[str]:
    """Search for the hidden patterns. One that applies in every grant also applies here, and in the current folder."""
    here = os.getcwd()
    tops = {project, here, *named.writable, *named.readable}
    if patterns := hiding.described(named.hide, tops, spared=named.workspace or project_of(here)):
        yield from search(patterns, [project], Access())


def _credential_files(top: str, project: str) -> dict[str, str | None]:
    """Return the real path and the format of each file that may hold secrets."""
    found: dict[str, str | None] = {top: None, **protection.moved_files()}
    survey = Survey(lambda _: False, os.path.realpath(user.current().home), None)
    for folder in filter(os.path.isdir, {project, top}):
        tree = scan.scan(folder, ())
        found |= {os.path.realpath(path): credentials.format_of(os.path.basename(path)) for path in tree.credentials}
        survey.look(tree.repositories)
    return found | dict.fromkeys(survey.configurations, protection.GIT_FORMAT)
