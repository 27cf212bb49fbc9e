"""Find a project's git folders. An earlier workload may have written any of the pointers, so none is taken on trust."""

import os
from typing import NamedTuple

from immure import paths
from immure.workspace.git import config as gitconfig


class Repository(NamedTuple):
    git_folder: str
    #: Where the objects and the configuration are. For a linked worktree, this is the main worktree's git folder.
    common: str


def top_level(folder: str, home: str) -> str:
    """Return the top of the repository that holds a real folder, or else the folder. It is never HOME or above."""
    owners = {os.geteuid(), os.stat(folder).st_uid}
    for candidate in paths.lineage(folder):
        if paths.within(home, candidate):
            break
        marker = f"{candidate}/.git"
        if (os.path.isfile(marker) or os.path.isfile(f"{marker}/HEAD")) and os.lstat(marker).st_uid in owners:
            return candidate
    return folder


def project_of(folder: str) -> str:
    """Return `top_level` for any path to a folder, with the caller's own HOME."""
    return top_level(os.path.realpath(folder), os.path.realpath(os.path.expanduser("~")))


def at(root: str) -> Repository | None:
    """Return the repository of a real folder, if its git folder is its own or names this folder as its work tree."""
    marker = f"{root}/.git"
    if os.path.isdir(marker) and not os.path.islink(marker):
        return Repository(marker, marker)
    git_folder = pointed_to(root)
    if git_folder is None or not paths.exists(f"{git_folder}/HEAD"):
        return None
    if _follow(git_folder, "gitdir") == marker:
        holder, common = os.path.dirname(git_folder), os.path.dirname(os.path.dirname(git_folder))
        is_worktree = os.path.basename(holder) == "worktrees" and _follow(git_folder, "commondir") == common
        return Repository(git_folder, common) if is_worktree and is_git_folder(common) else None
    return Repository(git_folder, git_folder) if work_tree(git_folder) == root else None


def pointed_to(root: str) -> str | None:
    """Return where a `.git` file or link leads, without checking that it can be believed."""
    marker = f"{root}/.git"
    if os.path.islink(marker) and os.path.isdir(marker):
        return os.path.realpath(marker)
    text = paths.read_small(marker, 8192) or ""
    return _real(root, text.removeprefix("gitdir:")) if text.startswith("gitdir:") else None


def work_tree(git_folder: str) -> str | None:
    """Return the folder that a submodule's or a linked worktree's git folder says that it belongs to."""
    if marker := _follow(git_folder, "gitdir"):
        return os.path.dirname(marker)
    return _real(git_folder, gitconfig.last(settings(git_folder), "core.worktree"))


def common_folder(git_folder: str) -> str:
    """Return where git looks for a git folder's configuration."""
    return _follow(git_folder, "commondir") or git_folder


def settings(git_folder: str) -> list[gitconfig.Setting]:
    return gitconfig.parse_leniently(paths.read_small(f"{git_folder}/config"))


def is_git_folder(folder: str) -> bool:
    return paths.exists(f"{folder}/HEAD") and any(paths.exists(f"{folder}/{name}") for name in ("objects", "commondir"))


def _follow(folder: str, name: str) -> str | None:
    return _real(folder, paths.read_small(f"{folder}/{name}", 8192))


def _real(base: str, pointer: str | None) -> str | None:
    traced = paths.trace_if_there(pointer.strip(), base) if pointer and pointer.strip() else None
    return traced.real if traced else None
