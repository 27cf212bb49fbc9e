"""Decide which paths are guarded: those that programs on the host run or trust because of their names alone.

The supervisor judges every write to such a path. Names match at any depth, and in any letter case. A path's "role" is a
string that says which guarded name it falls under. Each table maps a reason to the names that it applies to.
"""

from __future__ import annotations

from immure.inside.files.paths import enclosing, with_ancestors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from immure.inside.core.wire import Message

    #: Says whether there is anything at a real, absolute path.
    Exists = Callable[[str], bool]

#: Guarded folders that a program fills again by itself. What a workload writes there is dropped instead of held.
CACHES = ".aider.tags.cache.v3 .aider.tags.cache.v4"

#: The names that are guarded in any folder, with everything beneath them.
IN_PROJECT = {
    "a shell runs it on entering the folder": (
        ".envrc .mise.toml mise.toml .mise.local.toml mise.local.toml .mise .config/mise .config/mise.toml"
    ),
    "git hook managers run it": (
        ".husky .githooks .pre-commit-config.yaml lefthook.yml .lefthook.yml lefthook-local.yml lefthook.yaml"
    ),
    "editors take commands from it": (
        ".vscode .idea .zed .helix .devcontainer .devcontainer.json .exrc .nvim.lua .nvimrc .dir-locals.el"
    ),
    "agents take hooks and servers from it": (
        ".claude .codex .cursor .gemini .windsurf .continue .opencode opencode.json opencode.jsonc .mcp.json "
        "tui.json tui.jsonc .agents .aider.conf.yml"
    ),
    "aider sends its keys to the address in it": ".aider.model.settings.yml",
    "aider unpickles what is in it, which can run code": CACHES,
    "other version control systems run hooks from it": ".hg/hgrc",
    "it is the usual name of a policy for the next run": "immure.toml",
}

#: Agents keep whole checkouts in these folders, so a path is not guarded merely for being beneath one.
CHECKOUTS = ".claude/worktrees .codex/worktrees .cursor/worktrees"
#: Files in guarded folders that only git reads, as it would anywhere else. opencode writes this one at each start.
UNGUARDED = ".opencode/.gitignore"

#: The names that are guarded in HOME, if a writable grant includes them.
IN_HOME = {
    "shells run it": (
        ".profile .bashrc .bash_profile .bash_login .bash_logout .bash_aliases .zshenv .zprofile .zshrc .zlogin "
        ".zlogout .config/fish .config/direnv .local/share/direnv .tmux.conf"
    ),
    "git and ssh take commands from it": ".gitconfig .config/git .config/git/config .ssh",
    "the desktop starts it": (
        ".config/autostart .config/systemd .local/share/systemd .config/environment.d .xprofile .xsessionrc"
    ),
    "editors run it": ".vimrc .config/nvim .emacs .emacs.d .config/Code/User .config/Cursor/User .config/zed",
    "agents take hooks and servers from it": ".claude.json .config/opencode .config/Claude",
    "immure takes its own settings from it": ".config/immure",
}

#: The names that are guarded in each git folder.
IN_GIT = {
    "git runs them": "hooks",
    "it can name commands": "config config.worktree",
    "it says where the configuration is": "commondir gitdir",
    "it opens another repository's objects": "objects/info/alternates",
    "`git rebase --continue` runs the commands and the strategy in it": (
        "rebase-merge/git-rebase-todo rebase-merge/strategy rebase-merge/strategy_opts sequencer/todo sequencer/opts"
    ),
    "`git am` passes its options on, and one of them writes a file anywhere": "rebase-apply/apply-opt",
    "git takes remotes from it": "remotes branches",
}

#: Creating one of these names can turn a folder into a git folder.
GIT_SHAPE = frozenset({"head", "objects", "refs", "commondir", "worktrees"})

#: The role of a file in a git folder is this prefix, followed by the file's path within that folder.
GIT_ROLE = "git:"


def names_in(table: dict[str, str]) -> list[str]:
    return " ".join(table.values()).split()


def _by_first_part(names: Iterable[str]) -> dict[str, list[list[str]]]:
    found: dict[str, list[list[str]]] = {}
    for name in names:
        found.setdefault(name.split("/")[0], []).append(name.split("/"))
    return found


_PROJECT_NAMES, _GIT_NAMES = _by_first_part(names_in(IN_PROJECT)), _by_first_part(names_in(IN_GIT))
_CHECKOUTS = [name.split("/") for name in CHECKOUTS.split()]
_UNGUARDED = [name.split("/") for name in UNGUARDED.split()]
#: A path with none of these parts is not guarded by name, unless it is a link.
_GUARDED_PARTS = frozenset({*_PROJECT_NAMES, *_GIT_NAMES, ".git"})


def is_git_folder(folder: str, exists: Exists) -> bool:
    """Return whether git would treat a folder as a git directory, or as a linked worktree's common directory."""
    parent, _, name = folder.rpartition("/")
    if name.casefold() == ".git":
        return True
    if exists(f"{folder}/HEAD") and exists(f"{folder}/commondir"):
        return True
    if exists(f"{folder}/objects") and exists(f"{folder}/refs"):
        return exists(f"{folder}/HEAD") or exists(f"{folder}/worktrees")
    return parent.endswith("/worktrees") and is_git_folder(parent.rpartition("/")[0], exists)


def _leads_to(parts: list[str], name: list[str], *, is_link: bool) -> bool:
    """Check whether a path is at or beneath a guarded name, or is a link above that name and so can redirect it."""
    return parts[: len(name)] == name or (is_link and name[: len(parts)] == parts)


class Guards:
    """The guards for one sandbox: the tables above, plus paths found on the host, minus those that the policy lifts."""

    def __init__(self, tops: Iterable[str], found: Message) -> None:
        """`tops` are the writable grants. The names of the folders above a grant are not matched.

        `found` has further `guarded` paths, the `links` that lead to those, each relative `core.hooksPath` as
        `hook_folders`, and the paths whose guards a grant has `lifted`.
        """
        self._tops = set(tops)
        self._named: set[str] = set()
        self._guarded_ancestors = with_ancestors(path.casefold() for path in found["links"])
        self._lifted = set(found["lifted"])
        self.hook_folders: list[str] = found["hook_folders"]
        self.add(found["guarded"])

    @classmethod
    def standard(cls, tops: Iterable[str], hook_folders: Iterable[str] = ()) -> Guards:
        """Return the guards of the tables alone, with no further paths guarded and none lifted."""
        return cls(tops, {"guarded": [], "links": [], "lifted": [], "hook_folders": sorted(hook_folders)})

    def add(self, named: Iterable[str]) -> None:
        folded = [path.casefold() for path in named]
        self._named.update(folded)
        self._guarded_ancestors |= with_ancestors(folded)

    def is_named(self, path: str) -> bool:
        return enclosing(path.casefold(), self._named) is not None

    def role(self, path: str, exists: Exists, *, is_link: bool = False) -> str | None:
        """Return the role for which a file or link is guarded, or None if it is not guarded.

        A role stays the same when a folder above it is moved without changing what the file means.
        """
        folded = path.casefold()
        role = None
        if is_link or not _GUARDED_PARTS.isdisjoint(folded.split("/")):
            role = self._by_name(path, exists, is_link=is_link)
        if role is None and self.hook_folders:
            role = self._as_hook(path, exists, is_link=is_link)
        if role is None and (enclosing(folded, self._named) or (is_link and folded in self._guarded_ancestors)):
            role = path
        return None if role and enclosing(path, self._lifted) else role

    def _as_hook(self, path: str, exists: Exists, *, is_link: bool) -> str | None:
        """Return a path's role under a relative `core.hooksPath`, which applies in every work tree, even a new one."""
        for folder in self.hook_folders:
            parts = folder.casefold().split("/")
            if f"/{parts[0]}" not in path.casefold():
                continue
            names = path.split("/")
            folded = path.casefold().split("/")
            for index in range(1, len(names)):
                if _leads_to(folded[index:], parts, is_link=is_link) and exists("/".join([*names[:index], ".git"])):
                    return "/".join(folded[index:])
        return None

    def _by_name(self, path: str, exists: Exists, *, is_link: bool) -> str | None:
        parts = path.split("/")
        folded = path.casefold().split("/")
        top = enclosing(path, self._tops)
        first = top.count("/") if top else 0

        def with_itself(other: str) -> bool:
            return other == path or exists(other)

        if folded[-1] == ".git":
            return f"{GIT_ROLE}.git"
        for index in range(len(parts) - 1, first, -1):
            is_named = any(folded[index : index + len(name)] == name for name in _GIT_NAMES.get(folded[index], ()))
            if (is_named or is_link) and is_git_folder("/".join(parts[:index]), with_itself):
                is_sample = folded[index] == "hooks" and folded[-1].endswith(".sample")
                if is_link or not is_sample:
                    return GIT_ROLE + "/".join(folded[index:])
        for index in range(first + 1, len(parts)):
            for name in _PROJECT_NAMES.get(folded[index], ()):
                rest = folded[index:]
                if (rest[:2] in _CHECKOUTS and len(rest) > 2) or (rest in _UNGUARDED and not is_link):
                    continue
                if _leads_to(rest, name, is_link=is_link):
                    return "/".join(rest)
        return None
