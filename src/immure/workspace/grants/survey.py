"""Find the paths that the host runs or trusts because a link or a setting leads there, and not for their names."""

import itertools
import os
from collections.abc import Callable, Iterable

from immure import paths
from immure.errors import PolicyError
from immure.inside.files import guards
from immure.policy import settings
from immure.workspace.git import config as gitconfig
from immure.workspace.git import repository

MAX_GIT_FOLDERS = 10_000

_HOOKS = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit", "prepare-commit-msg"),
    *("commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge", "pre-push", "reference-transaction"),
    *("pre-auto-gc", "post-rewrite", "post-index-change", "sendemail-validate"),
)


class Survey:
    """Finds guarded paths by looking into the folders that it is given. It walks no tree."""

    def __init__(self, writes: Callable[[str], bool], home: str, hooks_path: str | None) -> None:
        """`hooks_path` is the user's own `core.hooksPath`."""
        self._writes, self._home, self._hooks_path = writes, home, hooks_path
        self._budget = MAX_GIT_FOLDERS
        #: The real paths to guard. They need not exist.
        self.guarded: set[str] = set()
        #: The symbolic links that lead to the guarded paths.
        self.links: set[str] = set()
        #: Each relative `core.hooksPath`.
        self.hook_folders: set[str] = set()
        #: The git configurations that include a file by a relative path.
        self.anchored: set[str] = set()
        self.git_folders: set[str] = set()
        #: Every git configuration, with the files that it includes.
        self.configurations: set[str] = set()
        #: The git folders of worktrees outside the writable grants, which git would prune as abandoned.
        self.foreign: set[str] = set()
        #: Folders whose mode hid their contents from the survey, and that a command could open.
        self.closed: set[str] = set()
        self._named_hooks: dict[str, set[str]] = {}

    def look(self, folders: Iterable[str], links: Iterable[str] = ()) -> "Survey":
        """Survey these folders, and these symbolic links, which have guarded names."""
        for folder in folders:
            self._project(folder)
        for link in links:
            self._follow(link)
        for name in guards.names_in(guards.IN_HOME):
            if paths.exists(path := f"{self._home}/{name}") or self._writes(path):
                self._guard(path)
        for path in settings.possible_paths():
            self._guard(os.path.dirname(path))
            self._guard(path)
        for folder in settings.profile_folders():  # These are often links into a repository of dotfiles.
            self._follow(folder)
            self._follow_all(folder)
        if self._hooks_path:
            self._note_hooks(self._hooks_path, None)
        return self

    def _project(self, folder: str) -> None:
        for name in guards.names_in(guards.IN_PROJECT):
            self._follow(f"{folder}/{name}")
        if repository.is_git_folder(folder):
            self._git(folder, None)
        marker = f"{folder}/.git"
        if os.path.isdir(marker) and not os.path.islink(marker):
            self._git(marker, folder)
        elif git_folder := repository.pointed_to(folder):
            self._git(git_folder, folder)

    def _git(self, git_folder: str, work_tree: str | None) -> None:
        self._hooks(git_folder, work_tree)
        if git_folder in self.git_folders:
            return
        self._count_against_limit(git_folder)
        self.git_folders.add(git_folder)
        self._note_if_closed(f"{git_folder}/config")
        for name in guards.names_in(guards.IN_GIT):
            self._follow(f"{git_folder}/{name}")
        if (common := repository.common_folder(git_folder)) != git_folder:
            self._git(common, None)
        for worktree in self._subfolders(f"{git_folder}/worktrees"):
            self._worktree_or_submodule(worktree)
        self._modules(f"{git_folder}/modules", 0)

    def _worktree_or_submodule(self, git_folder: str) -> None:
        work_tree = repository.work_tree(git_folder)
        if work_tree and not self._writes(work_tree) and self._writes(git_folder):
            self.foreign.add(git_folder)
        self._git(git_folder, work_tree)

    def _modules(self, folder: str, depth: int) -> None:
        """Survey the submodules in a folder. A name may have slashes, so a git folder may be several levels down."""
        for child in self._subfolders(folder):
            if paths.exists(f"{child}/HEAD") or paths.exists(f"{child}/config"):
                self._worktree_or_submodule(child)
            elif depth < 32:
                self._count_against_limit(child)
                self._modules(child, depth + 1)

    def _hooks(self, git_folder: str, work_tree: str | None) -> None:
        configs = (f"{repository.common_folder(git_folder)}/config", f"{git_folder}/config.worktree")
        self._follow_all(f"{git_folder}/hooks")
        # Which `core.hooksPath` git uses can depend on the branch, so each is guarded.
        for chosen in {self._hooks_path}.union(*(self._hooks_named_in(each, 0) for each in configs)):
            if chosen:
                self._note_hooks(chosen, work_tree or git_folder)

    def _note_hooks(self, setting: str, start: str | None) -> None:
        folder = os.path.normpath(self._expand(setting))
        if not folder.startswith(("/", "..")) and folder != ".":
            self.hook_folders.add(folder)
        if start or folder.startswith("/"):
            # At the top of a work tree, only the hooks' own names can be guarded.
            for name in _HOOKS if folder == "." else ("",):
                self._guard(os.path.join(start or "/", folder, name).rstrip("/"))
            self._follow_all(os.path.join(start or "/", folder))

    def _follow_all(self, folder: str) -> None:
        """Guard the target of each link in a folder. A hook is often a link to a script in the work tree."""
        for entry in self._entries(folder):
            if entry.is_symlink():
                self._follow(entry.path)

    def _hooks_named_in(self, config: str, depth: int) -> set[str]:
        """Find each `core.hooksPath` in a file or in those that it includes, which are guarded on the way."""
        if config in self._named_hooks:
            return self._named_hooks[config]
        named = self._named_hooks[config] = set()
        if not paths.exists(config):
            return named
        self.configurations.add(os.path.realpath(config))
        for setting in gitconfig.parse_leniently(paths.read_small(config)):
            if setting.dotted == "core.hookspath":
                self._count_against_limit(config)
                named.add(setting.value)
            elif setting.section in ("include", "includeif") and setting.key == "path" and depth < 10:
                self._count_against_limit(config)
                if not (included := self._expand(setting.value)).startswith("/"):
                    self.anchored.add(os.path.realpath(config))
                self._guard(included := os.path.join(os.path.dirname(config), included))
                named |= self._hooks_named_in(included, depth + 1)
        return named

    def _follow(self, path: str) -> None:
        """Given a path with a guarded name, also guard its real path if a symbolic link makes the two differ."""
        if paths.exists(path) and (real := os.path.realpath(path)) != path and not paths.within(path, real):
            self._guard(path)

    def _guard(self, path: str) -> None:
        if self._writes(real := os.path.realpath(path)):
            self.guarded.add(real)
        if traced := paths.trace_if_there(path):
            self.links.update(filter(self._writes, traced.links))
        else:
            self._note_if_closed(path)
            self.links.update(filter(self._writes, [os.path.normpath(path)]))

    def _note_if_closed(self, path: str) -> None:
        if (folder := paths.closed_folder(path)) and self._writes(folder):
            self.closed.add(folder)

    def _entries(self, folder: str) -> list[os.DirEntry[str]]:
        if not paths.exists(folder):
            return []
        if not os.access(folder, os.R_OK | os.X_OK) and os.path.isdir(real := os.path.realpath(folder)):
            if self._writes(real) and os.stat(real).st_uid == os.geteuid():
                self.closed.add(real)
            return []
        try:
            with os.scandir(folder) as entries:
                return list(itertools.islice(entries, MAX_GIT_FOLDERS + 1))
        except OSError:
            return []

    def _subfolders(self, folder: str) -> list[str]:
        return [os.path.realpath(entry.path) for entry in self._entries(folder) if os.path.isdir(entry.path)]

    def _expand(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _count_against_limit(self, where: str) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise PolicyError(
                f"{where}: more than {MAX_GIT_FOLDERS} submodules, worktrees and included files are too many to guard",
                fix="check what made them, or use `--workspace readonly`",
            )
