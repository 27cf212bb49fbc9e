"""Match real paths against the patterns that a policy hides, which have git's syntax.

A path is matched one name at a time. So a search can skip the folders in which nothing could match, and no name that
a workload chooses makes matching slow.
"""

from __future__ import annotations

import fnmatch
import os
import re

from immure.inside.files.paths import enclosing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable

    from immure.inside.core.wire import Message

    #: How far a path has matched each pattern, as indexes into `Patterns._steps`.
    State = frozenset[int]

#: The part of a pattern that stands for any number of folders.
ANY_FOLDERS = "**"

#: What `[[:digit:]]` and the like stand for.
NAMED_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}
_ESCAPE_OR_CLASS = r"(?s)\\(.)|\[([!^]?)(\]?(?:\[:[a-z]+:\]|[^\]])*)\]"
_MAX_REMEMBERED = 10_000


def _expression(part: str) -> str:
    """Return a regular expression for one name of a pattern.

    It also matches a name that is spelt just as the part is, such as a folder called `[id]`.
    """

    def for_fnmatch(match: re.Match[str]) -> str:
        if match[1]:
            return f"[{match[1]}]" if match[1] in "*?[" else match[1]
        members = re.sub(r"\[:([a-z]+):\]", lambda name: NAMED_CLASSES.get(name[1], name[0]), match[3])
        return f"[{'!' if match[2] else ''}{members}]"

    return rf"{re.escape(part)}\Z|{fnmatch.translate(re.sub(_ESCAPE_OR_CLASS, for_fnmatch, part))}"


class _Step:
    """One component of a pattern. A step whose `part` is None marks the end of the pattern."""

    def __init__(self, part: str | None, pattern: Message, exceptions: Iterable[int] = ()) -> None:
        self.part = part
        #: What one name must match. None for `**`, and at the end.
        self.name = None if part is None or part == ANY_FOLDERS else re.compile(_expression(part))
        self.is_for_folders: bool = pattern["is_for_folders"]
        #: The folders within which the pattern applies. Empty for a pattern that is an exception to another.
        self.tops = set(pattern.get("tops", ()))
        #: The one path that the pattern never hides.
        self.spared: str | None = pattern.get("spared")
        #: The indexes of the end steps of this pattern's exceptions.
        self.exceptions = tuple(exceptions)


class Patterns:
    def __init__(self, described: Iterable[Message]) -> None:
        """Compile patterns, each of which has `parts`, `is_for_folders`, `tops`, `spared` and `exceptions`.

        `parts` are the components of an absolute path. Each exception has only `parts` and `is_for_folders`.
        """
        self._steps: list[_Step] = []
        self._starts: list[int] = []
        #: The steps from which a hiding pattern could still match a deeper path. Exceptions are left out.
        self._hiding: set[int] = set()
        for pattern in described:
            exceptions = [self._add(each, ()) for each in pattern["exceptions"]]
            end = self._add(pattern, exceptions)
            self._hiding.update(range(self._starts[-1], end))
        self._transition_cache: dict[State, tuple[re.Pattern[str], State]] = {}
        self._folders: dict[str, State | None] = {}

    def _add(self, pattern: Message, exceptions: Iterable[int]) -> int:
        """Add a pattern's steps, and return the index of the last."""
        self._starts.append(len(self._steps))
        self._steps += [*(_Step(part, pattern) for part in pattern["parts"]), _Step(None, pattern, exceptions)]
        return len(self._steps) - 1

    def hides(self, path: str, is_folder: Callable[[str], bool]) -> bool:
        """Return whether the path matches, or lies in a folder that does."""
        folder, _, name = path.rpartition("/")
        state = self._state_in(folder)
        return state is None or (bool(name) and self._matches(self._after(state, name), path, is_folder))

    def may_match_in(self, folder: str) -> bool:
        state = self._state_in(folder.rstrip("/"))
        return state is None or not state.isdisjoint(self._hiding)

    def holds_a_match(self, top: str, open_folder: Callable[[str], int]) -> bool:
        """Return whether anything beneath a folder matches. A folder that cannot be listed counts as a match."""
        waiting = [top] if self.may_match_in(top) else []
        while waiting:
            path = waiting.pop()
            try:
                descriptor = open_folder(path)
                try:
                    matches, folders = self.look_in(path, descriptor)
                finally:
                    os.close(descriptor)
            except OSError:
                return True
            if matches:
                return True
            waiting += folders
        return False

    def look_in(self, folder: str, descriptor: int | None = None) -> tuple[list[str], list[str]]:
        """List a folder. Returns what matches in it, and the folders in it that have to be searched too."""
        prefix = folder.rstrip("/")
        matches, folders = list[str](), list[str]()
        if (state := self._state_in(prefix)) is None:
            return matches, folders
        relevant, usual = self._transitions(state)
        is_usual_a_match = any(self._steps[index].part is None for index in usual)
        with os.scandir(folder if descriptor is None else descriptor) as entries:
            for entry in entries:
                is_folder = entry.is_dir(follow_symlinks=False)
                if is_folder or is_usual_a_match or relevant.match(entry.name):
                    path = f"{prefix}/{entry.name}"
                    after = self._after(state, entry.name)
                    if self._matches(after, path, _always if is_folder else _never):
                        matches.append(path)
                    elif is_folder and not after.isdisjoint(self._hiding):
                        self._remember(path, after)
                        folders.append(path)
        return matches, folders

    def _state_in(self, folder: str) -> State | None:
        """Return the state for the names in a folder, or None if the folder is hidden. `/` is given as ""."""
        if folder in self._folders:
            return self._folders[folder]
        state = self._with_skips(self._starts)
        path = ""
        for name in folder.split("/")[1:]:
            state = self._after(state, name)
            path = f"{path}/{name}"
            if self._matches(state, path, _always):
                self._remember(folder, None)
                return None
        self._remember(folder, state)
        return state

    def _remember(self, folder: str, state: State | None) -> None:
        if len(self._folders) >= _MAX_REMEMBERED:
            self._folders.clear()
        self._folders[folder] = state

    def _with_skips(self, indexes: Iterable[int]) -> State:
        """Add the steps that follow `**`, which can stand for no folder at all."""
        found: set[int] = set()
        for index in indexes:
            found.update((index, index + 1) if self._steps[index].part == ANY_FOLDERS else (index,))
        return frozenset(found)

    def _transitions(self, state: State) -> tuple[re.Pattern[str], State]:
        """Return a regular expression for the names that need a closer look in this state, and the state for others."""
        if state not in self._transition_cache:
            if len(self._transition_cache) >= _MAX_REMEMBERED:
                self._transition_cache.clear()
            names = [name.pattern for index in state if (name := self._steps[index].name)]
            usual = self._with_skips(index for index in state if self._steps[index].part == ANY_FOLDERS)
            self._transition_cache[state] = re.compile("|".join([r"\.git\Z", *names])), usual
        return self._transition_cache[state]

    def _after(self, state: State, name: str) -> State:
        relevant, usual = self._transitions(state)
        if not relevant.match(name):
            return usual
        passed = [index for index in state if (wanted := self._steps[index].name) and wanted.match(name)]
        if name == ".git":  # As in git, no wildcard leads into git's own data.
            passed = [each for each in passed if self._steps[each].part == name or self._steps[each + 1].part is None]
            usual = frozenset()
        return usual | self._with_skips(index + 1 for index in passed)

    def _matches(self, state: State, path: str, is_folder: Callable[[str], bool]) -> bool:
        def has_ended(index: int) -> bool:
            return index in state and (not self._steps[index].is_for_folders or is_folder(path))

        for index in state:
            step = self._steps[index]
            is_due = step.part is None and path != step.spared and ("/" in step.tops or enclosing(path, step.tops))
            if is_due and has_ended(index) and not any(map(has_ended, step.exceptions)):
                return True
        return False


def _always(path: str) -> bool:
    return True


def _never(path: str) -> bool:
    return False
