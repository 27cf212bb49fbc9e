"""List the paths in a writable folder that the host later executes or trusts. It looks by name, and walks no tree."""

import os
from collections.abc import Callable, Iterable

from immure.errors import PolicyError
from immure.walls import paths
from immure.workspace import gitconfig, repository

#: At the top of each writable grant, and in each folder from the workspace down to where the command starts.
IN_PROJECT = {
    "a shell runs it on entering the folder": ".envrc .mise.toml mise.toml .mise.local.toml mise.local.toml",
    "git hook managers run it": ".husky .githooks .pre-commit-config.yaml lefthook.yml .lefthook.yml",
    "editors take commands from it": ".vscode .idea .zed .helix .devcontainer .exrc .nvim.lua .dir-locals.el",
    "agents take hooks and servers from it": (
        ".claude .codex .cursor .gemini .windsurf .continue .opencode opencode.json .mcp.json .aider.conf.yml"
    ),
    "other version control systems run hooks from it": ".hg/hgrc",
}

#: In HOME, where a writable grant reaches it.
IN_HOME = {
    "shells run it": ".profile .bashrc .bash_profile .bash_login .bash_logout .zshenv .zprofile .zshrc .config/fish",
    "git and ssh take commands from it": ".gitconfig .config/git .ssh",
    "the desktop starts it": ".config/autostart .config/systemd .config/environment.d",
}

#: In each git folder.
IN_GIT = {
    "git runs them": "hooks",
    "it can name commands": "config config.worktree",
    "it says where the configuration is": "commondir gitdir",
    "it opens another repository's objects": "objects/info/alternates",
}

#: git must be able to write these, so they are only checked at the end.
CHECKED_IN_GIT = {"`git rebase --continue` runs its `exec` lines": "rebase-merge/git-rebase-todo"}

MOST_GIT_FOLDERS = 1000


def _names(table: dict[str, str]) -> list[str]:
    return " ".join(table.values()).split()


class Survey:
    """The trusted paths that exist now."""

    def __init__(self, writes: Callable[[str], bool], home: str, hooks_path: str | None) -> None:
        self._writes, self._home, self._hooks_path = writes, home, hooks_path
        self._budget = MOST_GIT_FOLDERS
        self.read_only: set[str] = set()
        self.pinned: set[str] = set()
        self.checked: set[str] = set()
        self.git_folders: set[str] = set()
        #: Trusted paths that do not exist yet, as they were named.
        self._lacking: list[str] = []
        #: Folders whose mode hid their contents from the survey, and that a command could open.
        self.closed: set[str] = set()
        self._entered: set[str] = set()
        self._named_hooks: dict[str, set[str]] = {}

    def look(self, folders: Iterable[str]) -> "Survey":
        for folder in folders:
            self._project(folder)
        if self._writes(self._home) or any(paths.within(folder, self._home) for folder in folders):
            for name in _names(IN_HOME):
                self._guard(self._home, name)
        return self

    @property
    def absent(self) -> set[str]:
        """Where each trusted path that does not exist would really be."""
        return {real for path in self._lacking if self._writes(real := os.path.realpath(path))}

    def _project(self, folder: str) -> None:
        for name in _names(IN_PROJECT):
            self._guard(folder, name)
        if repository.is_git_folder(folder):
            self._git(folder, None)
        marker = f"{folder}/.git"
        if os.path.isdir(marker) and not os.path.islink(marker):
            self._git(marker, folder)
        elif paths.exists(marker):
            self._guard(folder, ".git", pin_only=os.path.isdir(marker))
            if git_folder := repository.pointed_to(folder):
                self._git(git_folder, folder)

    def _git(self, git_folder: str, work_tree: str | None) -> None:
        if not self._writes(git_folder):
            return
        self._hooks(git_folder, work_tree)
        if git_folder in self.git_folders:
            return
        self._spend(git_folder)
        self.git_folders.add(git_folder)
        self.pinned.add(git_folder)
        for name in _names(IN_GIT):
            self._guard(git_folder, name)
        self.checked.update(filter(paths.exists, (f"{git_folder}/{name}" for name in _names(CHECKED_IN_GIT))))
        for worktree in self._subfolders(f"{git_folder}/worktrees"):
            self._dependant(worktree)
        self._modules(f"{git_folder}/modules", 0)

    def _dependant(self, git_folder: str) -> None:
        work_tree = repository.work_tree(git_folder)
        if work_tree and self._writes(work_tree):
            self._guard(work_tree, ".git", pin_only=os.path.isdir(f"{work_tree}/.git"))
        elif work_tree:  # Its files are out of sight, so git would take it for abandoned and prune it.
            self._spend(git_folder)
            self.read_only.add(git_folder)
            return
        self._git(git_folder, work_tree)

    def _modules(self, folder: str, depth: int) -> None:
        """A submodule's name may have slashes, so its git folder may be several levels down."""
        for child in self._subfolders(folder):
            if paths.exists(f"{child}/HEAD") or paths.exists(f"{child}/config"):
                self._dependant(child)
            elif depth < 32:
                self._spend(child)
                self._modules(child, depth + 1)

    def _hooks(self, git_folder: str, work_tree: str | None) -> None:
        configs = (f"{repository.common_folder(git_folder)}/config", f"{git_folder}/config.worktree")
        folders = [f"{git_folder}/hooks"]
        # Which one git uses can depend on the branch, so each is guarded.
        for chosen in filter(None, {self._hooks_path}.union(*(self._hooks_named_in(each, 0) for each in configs))):
            self._guard(work_tree or git_folder, self._expand(chosen))
            folders.append(os.path.join(work_tree or git_folder, self._expand(chosen)))
        for folder in folders:  # A hook is often a link to a script in the work tree.
            for entry in self._entries(folder):
                if entry.is_symlink():
                    self._guard("/", entry.path)

    def _hooks_named_in(self, config: str, depth: int) -> set[str]:
        """Each `core.hooksPath` in a file or in those that it includes, which are guarded on the way."""
        if config in self._named_hooks:
            return self._named_hooks[config]
        named = self._named_hooks[config] = set()
        for setting in gitconfig.parse_leniently(paths.read_small(config) if paths.exists(config) else None):
            if setting.dotted == "core.hookspath":
                self._spend(config)
                named.add(setting.value)
            elif setting.section in ("include", "includeif") and setting.key == "path" and depth < 10:
                self._spend(config)
                included = os.path.join(os.path.dirname(config), self._expand(setting.value))
                self._guard("/", included)
                named |= self._hooks_named_in(included, depth + 1)
        return named

    def _guard(self, folder: str, name: str, *, pin_only: bool = False) -> None:
        path = os.path.join(folder, name) if name.startswith("/") else f"{folder}/{name}"
        if not paths.exists(path):
            self._lacking.append(path)
            if (parent := os.path.dirname(path)) not in self._entered:
                self._entered.add(parent)
                self._note_if_closed(path)
            return
        traced = paths.trace_if_there(name, folder)
        if traced is None:  # A link that leads nowhere yet.
            self._lacking.append(path)
            self._note_if_closed(path)
            traced = paths.Traced(
                "", {os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path)): ""}
            )
        self.pinned.update(filter(self._writes, traced.links))
        if traced.real and self._writes(traced.real):
            (self.pinned if pin_only else self.read_only).add(traced.real)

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
                return [entry for _, entry in zip(range(MOST_GIT_FOLDERS + 1), entries, strict=False)]
        except OSError:
            return []

    def _subfolders(self, folder: str) -> list[str]:
        return [os.path.realpath(entry.path) for entry in self._entries(folder) if os.path.isdir(entry.path)]

    def _expand(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _spend(self, where: str) -> None:
        self._budget -= 1
        if self._budget < 0:
            raise PolicyError(
                f"{where}: more than {MOST_GIT_FOLDERS} submodules, worktrees and included files are too many to guard",
                fix="check what made them, or use `--workspace readonly`",
            )
