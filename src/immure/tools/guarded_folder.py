"""Keep a tool away from the files that a sandbox could not change or read either.

`beneath` is the folder in which a tool's path argument must lie. A "guarded" path is one that programs on the host run
or trust, such as a git hook.
"""

import errno
import os
from collections.abc import Collection, Iterable, Sequence

from immure import paths
from immure.inside.files import credentials, guards
from immure.policy import Policy
from immure.policy.sections import hiding
from immure.walls.rootfs import user
from immure.workspace.git import config as gitconfig
from immure.workspace.git.identity import UserConfig
from immure.workspace.grants import scan
from immure.workspace.grants.protection import GIT_FORMAT
from immure.workspace.grants.survey import Survey

_MAX_CREDENTIAL_FILE_BYTES = 4 << 20


class GuardedFolder:
    """The guarded paths in one `beneath` folder. As with a grant, the folder that is named is not itself guarded."""

    def __init__(self, top: str, *, judges_itself: bool = False) -> None:
        """Search the whole tree once, for the links and settings that cause other paths to be guarded.

        With `judges_itself`, the folder has no exemption, and a guard on a folder above it counts too.
        """
        self._top = top
        self._exempt = [] if judges_itself else [top]
        self._home = os.path.realpath(user.current().home)
        self._hooks_path = gitconfig.last(UserConfig(self._home, None, []).settings, "core.hookspath")
        tree = scan.scan(top, ())
        by_name = guards.Guards.standard(self._exempt)
        links = [link for link in tree.links if by_name.role(link, paths.exists, is_link=True)]
        self._whole = self._survey({*paths.lineage(top), *tree.repositories}, links)

    def _survey(self, folders: Iterable[str], links: Iterable[str] = ()) -> Survey:
        def matters(path: str) -> bool:
            return paths.within(path, self._top) or (not self._exempt and paths.within(self._top, path))

        survey = Survey(matters, self._home, self._hooks_path)
        return survey.look([folder for folder in folders if folder != "/"], links)

    def rules(self, path: str) -> guards.Guards:
        """Return the guards, with the repositories above `path` read anew. Raises if a mode may hide some."""
        near = self._survey(folder for folder in paths.lineage(path) if paths.exists(f"{folder}/.git"))
        if closed := near.closed | self._whole.closed:
            raise PermissionError(errno.EACCES, "Its mode keeps immure from looking for guarded paths", min(closed))
        named = (near.guarded | self._whole.guarded).difference(self._exempt)
        found = {
            "guarded": named,
            "links": near.links | self._whole.links,
            "hook_folders": sorted(near.hook_folders | self._whole.hook_folders),
            "lifted": [],
        }
        return guards.Guards(self._exempt, found)

    def objection(self, path: str, *, is_removed: bool) -> str | None:
        """Say why a tool may not change a real path, or return None."""
        try:
            rules = self.rules(path)
        except PermissionError as error:
            return f"may be guarded: the mode of {error.filename} keeps immure from looking"
        if os.path.isdir(path):
            is_guarded = self._is_guarded_folder(rules, path)
            if is_removed and not is_guarded and self._holds_guarded(rules, path):
                return "holds a guarded path, which programs on this machine run or trust"
        else:
            # The tool could put a link or a folder at this path, so the path is judged as a link would be.
            is_guarded = bool(rules.role(path, paths.exists, is_link=True)) or _completes_a_git_folder(path)
        return "is guarded: programs on this machine run or trust it" if is_guarded else None

    def _is_guarded_folder(self, rules: guards.Guards, folder: str) -> bool:
        return folder != self._top and bool(rules.role(f"{folder}/anything", paths.exists, is_link=True))

    @staticmethod
    def _holds_guarded(rules: guards.Guards, folder: str) -> bool:
        for parent, folders, files in os.walk(folder):
            if any(rules.role(f"{parent}/{name}", paths.exists) for name in (*folders, *files)):
                return True
            folders[:] = [name for name in folders if name not in credentials.DEPENDENCY_FOLDERS]
        return False


def _completes_a_git_folder(path: str) -> bool:
    """Return whether creating a path would complete a git folder, so that git would obey a config already there."""
    made = {each.casefold() for each in paths.lineage(path)}

    def afterwards(other: str) -> bool:
        return other.casefold() in made or paths.exists(other)

    holders = (
        os.path.dirname(each) for each in paths.lineage(path) if os.path.basename(each).casefold() in guards.GIT_SHAPE
    )
    return any(
        guards.is_git_folder(each, afterwards) and not guards.is_git_folder(each, paths.exists) for each in holders
    )


def holds_secrets(path: str, file_format: str | None = None) -> bool:
    """Return whether a file has secrets, which a sandbox would see replaced by stand-ins.

    Unless `file_format` is given, the file's name decides it.
    """
    name = os.path.basename(path)
    is_gits = name in ("config", "config.worktree") and guards.is_git_folder(os.path.dirname(path), paths.exists)
    file_format = file_format or (GIT_FORMAT if is_gits else credentials.format_of(name))
    if not file_format or not os.path.isfile(path):
        return False
    from immure.workspace.git.redaction import without_credentials
    from immure.workspace.secrets import stand_ins

    if (text := paths.read_small(path, _MAX_CREDENTIAL_FILE_BYTES)) is None:
        return True
    if file_format == GIT_FORMAT:
        return without_credentials(text) != text
    return bool(stand_ins.values(os.fsencode(text), file_format))


def is_hidden_by_pattern(policy: Policy, path: str, folder: str, *, with_contents: bool) -> bool:
    """Return whether a `hide` pattern matches a path. Patterns that apply in every grant also apply in `folder`."""
    granted = {os.path.realpath(grant.path) for grant in (*policy.files.read, *policy.files.write)}
    workspace = os.path.realpath(policy.workspace.path) if policy.workspace and policy.workspace.path else folder
    described = hiding.described(policy.files.hide, {folder, workspace, *granted}, spared=workspace)
    if not described:
        return False
    from immure.inside.files.patterns import Patterns

    patterns = Patterns(described)
    if patterns.hides(path, os.path.isdir):
        return True
    return (
        with_contents and os.path.isdir(path) and patterns.holds_a_match(path, lambda each: os.open(each, os.O_RDONLY))
    )


def writable_paths(policies: Sequence[Policy]) -> set[str]:
    """Return the real paths of these policies' workspaces and writable grants."""
    workspaces = [each.workspace.path for each in policies if each.workspace and each.workspace.path]
    granted = [grant.path for each in policies for grant in each.files.write]
    return {os.path.realpath(path) for path in (*workspaces, *granted)}


def planted_link(named: str, writable: Collection[str]) -> str | None:
    """Find a link on the way to a path that leaves a project or a `writable` folder. A workload may have made it."""
    traced = paths.trace_if_there(named)
    real, home = os.path.realpath(named), os.path.realpath(user.current().home)
    for link in traced.links if traced else filter(os.path.islink, paths.lineage(named)):
        for folder in paths.lineage(os.path.dirname(link)):
            is_project = not paths.within(home, folder) and (folder == os.getcwd() or paths.exists(f"{folder}/.git"))
            if (is_project or folder in writable) and not paths.within(real, folder):
                return link
    return None


def is_shown_live(policy: Policy, path: str) -> bool:
    """Return whether a sandbox with this policy sees the host's own files at a real path, and so the same links."""
    from immure.workspace.grants import resolution

    granted = {os.path.realpath(grant.path) for grant in (*policy.files.read, *policy.files.write)}
    if workspace := resolution.workspace_path(policy, user.current().home):
        workspace = os.path.realpath(workspace)
        if policy.workspace and policy.workspace.mode == "review" and paths.within(path, workspace):
            return False
        granted.add(workspace)
    return paths.enclosing(path, granted) is not None
