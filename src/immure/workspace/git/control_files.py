"""Which contents of git's control files are harmless: those that make the host's git neither run nor write anything.

Harmless content reaches the host byte for byte, so most rules accept only the plain form that git itself writes.
"""

import os
import re
from collections.abc import Callable
from typing import NamedTuple

from immure import paths
from immure.workspace.git.places import Surroundings, resolve

__all__ = ["RULES", "Surroundings", "is_harmless"]

_MAX_FILE_BYTES = 8 << 20
_MAX_ALTERNATES = 20

#: For any other strategy, git runs the program `git-merge-NAME`.
_STRATEGY = r"(?:ort|recursive|resolve|octopus|ours|subtree)"
_STRATEGY_OPTION = r"[a-z][a-z-]*+(?:=[\w./%-]*+)?"
_SEQUENCER_OPTION = (
    rf"strategy = {_STRATEGY}|strategy-option = {_STRATEGY_OPTION}|gpg-sign = \w*+"
    r"|(?:no-commit|edit|signoff|record-origin|mainline|default-msg-cleanup|(?:keep|drop)-redundant-commits"
    r"|allow-(?:ff|empty|empty-message|rerere-auto)) = \w++"
)
_APPLY_OPTION = (
    r"-[Cp]\d++|--whitespace=[a-z-]++|--ignore-(?:whitespace|space-change)|--reject"
    r"|--(?:directory|include|exclude)=[\w./*-]++"
)
#: git ends a todo's lines at line feeds alone. No line counts as a comment here, since `core.commentChar` can change.
_EXEC_LINE = re.compile(r"^[ \t\r\v\f]*+(?:exec|x(?![!-~]))", re.MULTILINE)
#: A path with no control character in it, and no space at either end, which git trims in some files.
_PATH = r"(?! )[^\x00-\x1f\x7f]{1,4096}(?<! )"

_Check = Callable[[str, str, Surroundings], bool]


class Rule(NamedTuple):
    #: A pattern for the file's lower-case path within its git folder.
    name: str
    #: Given the file's path, its content and its surroundings, says whether that content is harmless.
    allows: _Check
    reason: str


def is_harmless(path: str, name: str, content: bytes, surroundings: Surroundings) -> bool:
    """Return whether the host's git can safely obey this content in the file whose real path is `path`.

    `name` is the file's lower-case path within its git folder, or `.git` for a `.git` file. A name that no rule knows
    is never harmless.
    """
    if len(content) > _MAX_FILE_BYTES:
        return False
    for rule in RULES:
        if re.fullmatch(rule.name, name):
            return rule.allows(path, os.fsdecode(content), surroundings)
    return False


def _matching(pattern: str) -> _Check:
    """Return a check that accepts an empty file, and one that matches the pattern."""
    return lambda path, text, surroundings: not text or re.fullmatch(pattern, text) is not None


def _points_into_an_enclosing_repository(path: str, text: str, surroundings: Surroundings) -> bool:
    if not text:
        return True
    pointer = re.fullmatch(rf"gitdir: ({_PATH})\n?", text)
    if pointer is None or _climbs_midway(pointer[1]):
        return False
    folder = os.path.dirname(path)
    target = os.path.normpath(os.path.join(folder, pointer[1]))
    if resolve(pointer[1], folder) != target:
        return False
    if paths.enclosing(target, surroundings.own_git_folders):
        return True
    markers = {os.path.join(above, ".git") for above in paths.lineage(folder)} - {path}
    marker = paths.enclosing(target, markers)
    if marker is None:
        return False
    within = (each for each in paths.lineage(target) if paths.within(each, marker))
    return not any(map(surroundings.is_unguarded_place, within))


def _names_the_folder_above_worktrees(path: str, text: str, surroundings: Surroundings) -> bool:
    holder = os.path.dirname(os.path.dirname(path))
    return os.path.basename(holder) == "worktrees" and text in ("", "../..", "../..\n")


def _names_a_guarded_or_missing_work_tree(path: str, text: str, surroundings: Surroundings) -> bool:
    if not text:
        return True
    # Versions of git disagree about where a relative path starts.
    pointer = re.fullmatch(rf"(?=/)({_PATH})/\.git\n?", text)
    work_tree = resolve(pointer[1], "/") if pointer else None
    if work_tree is None:
        return False
    # A missing `.git` is not enough: `git worktree repair` would write one into any folder that exists.
    marker = resolve(".git", work_tree)
    return marker is not None and (surroundings.is_guarded_place(marker) or not paths.exists(work_tree))


def _has_no_exec_line(path: str, text: str, surroundings: Surroundings) -> bool:
    return _EXEC_LINE.search(text) is None


def _borrows_from_guarded_places(path: str, text: str, surroundings: Surroundings) -> bool:
    entries = [line for line in text.split("\n") if line and not line.startswith("#")]
    if len(entries) > _MAX_ALTERNATES:
        return False
    objects = os.path.dirname(os.path.dirname(path))
    for entry in entries:
        # git reads an entry that begins with a quote as a C string.
        if not re.fullmatch(_PATH, entry) or entry.startswith('"') or _climbs_midway(entry):
            return False
        real = resolve(entry, objects)
        if real is None or not surroundings.is_guarded_place(real):
            return False
    return True


def _is_anything(path: str, text: str, surroundings: Surroundings) -> bool:
    return True


def _is_empty_and_replaces_nothing(path: str, text: str, surroundings: Surroundings) -> bool:
    return not text and (not paths.exists(path) or paths.read_small(path, 0) == "")


def _climbs_midway(path: str) -> bool:
    """Return whether `..` follows some other name, which could be a link by the time that git reads it."""
    names = path.split("/")
    return ".." in names[names.count("..") :]


#: The first rule whose name matches decides.
RULES = (
    Rule(r"\.git", _points_into_an_enclosing_repository, "git obeys the settings and hooks of the folder it names."),
    Rule("commondir", _names_the_folder_above_worktrees, "git takes its settings and hooks from the folder it names."),
    Rule("gitdir", _names_a_guarded_or_missing_work_tree, "`git worktree` writes to, moves and deletes what it names."),
    Rule("rebase-merge/git-rebase-todo|sequencer/todo", _has_no_exec_line, "An `exec` line is a shell command."),
    Rule("rebase-merge/strategy", _matching(rf"{_STRATEGY}\n?"), "A strategy that is not built in is a program."),
    Rule(
        "rebase-merge/strategy_opts",
        _matching(rf"""(?: ?["']?(?:--)?{_STRATEGY_OPTION}["']?)*+\n?"""),
        "These options go to a built-in strategy, which takes no program or file to write.",
    ),
    Rule(
        "sequencer/opts",
        _matching(rf"\[options\]\n(?:\t(?:{_SEQUENCER_OPTION})\n)*+"),
        "A cherry-pick's options can name a strategy.",
    ),
    Rule(
        "rebase-apply/apply-opt",
        _matching(rf"(?: '(?:{_APPLY_OPTION})')*+\n?"),
        "`git am` passes these to `git apply`, which has an option that writes a file anywhere.",
    ),
    Rule("objects/info/alternates", _borrows_from_guarded_places, "git would copy another repository's objects in."),
    Rule(r"hooks/[^/]+\.sample", _is_anything, "`git init` writes the samples, and git never runs them."),
    Rule(
        "(?:hooks|remotes|branches)/.+",
        _is_empty_and_replaces_nothing,
        "A hook is a program, and the others define remotes. Emptying a hook would switch off the user's check.",
    ),
)
