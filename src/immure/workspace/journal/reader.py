"""Read a journal, whose format `inside/files/journal.py` describes."""

import json
import os
import stat
from collections.abc import Iterable
from typing import Any, NamedTuple

from immure.errors import ImmureError, name_shortage
from immure.inside.files.journal import FORMAT_VERSION, JOURNAL, ORIGINALS
from immure.workspace.held import Held


class PathState(NamedTuple):
    """What was at a path."""

    mode: int
    size: int
    #: The modification time, in nanoseconds.
    modified: int
    #: For a link, its target. For a file with unedited content, the name of that "original" in the journal.
    detail: str | None

    @property
    def original(self) -> str | None:
        return self.detail if stat.S_ISREG(self.mode) else None


class PathHistory:
    """What has happened to one path."""

    __slots__ = ("after", "before", "is_open", "outside")

    def __init__(self, before: PathState | None) -> None:
        self.before = self.after = before
        #: Whether a change was journalled and its outcome was not, so that `after` is out of date.
        self.is_open = True
        #: The versions that were saved on the host meanwhile, and that the sandbox then replaced.
        self.outside: list[PathState | None] = []

    @property
    def has_changed(self) -> bool:
        """Whether the path may have changed. A new timestamp alone does not count."""
        before, after = self.before, self.after
        if self.is_open or self.outside or before is None or after is None:
            return self.is_open or bool(self.outside) or before is not after
        return before.mode != after.mode or before.detail != after.detail


def are_alike(first: PathState | None, second: PathState | None) -> bool:
    """Return whether two states of a path match: by mode, size and time for a file, or else by mode and link target."""
    if first is None or second is None:
        return first is second
    if stat.S_ISREG(first.mode):
        return first[:3] == second[:3]
    return (first.mode, first.detail) == (second.mode, second.detail)


class JournalReader:
    def __init__(self, held: Held, start: int = 0) -> None:
        """`start` is the byte offset in the journal from which to read."""
        self.path, self.originals = f"{held.folder}/{JOURNAL}", f"{held.folder}/{ORIGINALS}"
        #: Each real path's history, in the order in which the paths first changed.
        self.histories: dict[str, PathHistory] = {}
        #: Each original's next name. A later broker gives a new name to an original that an earlier broker named.
        self._renamed: dict[str, str] = {}
        #: When a broker was last known to be alive, in nanoseconds.
        self.last_alive = 0
        try:
            with open(self.path, "rb") as file:
                self.last_alive = os.fstat(file.fileno()).st_mtime_ns
                file.seek(start)
                whole_lines = file.read().rpartition(b"\n")[0]
            self._replay(json.loads(b"[%s]" % whole_lines.replace(b"\n", b",")))
        except FileNotFoundError:
            return
        except (OSError, ValueError, LookupError, TypeError) as error:
            name_shortage(error)
            raise ImmureError(f"{self.path} cannot be read, or is damaged") from None

    def _replay(self, lines: list[list[Any]]) -> None:
        histories = self.histories
        for kind, path, *rest in lines:
            state = PathState(*rest[0]) if rest and rest[0] else None
            if kind == "journal":
                if path != FORMAT_VERSION:
                    raise ImmureError(f"{self.path}: unknown format {path}", fix="upgrade immure")
            elif kind == "undone":
                histories.pop(path, None)
            elif kind == "before" and path not in histories:
                histories[path] = PathHistory(state)
            elif kind == "after":
                histories[path].after, histories[path].is_open = state, False
            else:
                if kind == "before":
                    self._note_new_before(path, histories[path], state)
                histories[path].is_open = True

    def _note_new_before(self, path: str, history: PathHistory, found: PathState | None) -> None:
        if are_alike(history.after, found):
            if history.after and found and history.after.original and found.original:
                self._renamed[history.after.original] = found.original
        elif not history.is_open and not is_git_index(path) and not (found and stat.S_ISDIR(found.mode)):
            history.outside.append(found)

    def names_of(self, original: str) -> list[str]:
        names = [original]
        while (later := self._renamed.get(names[-1])) and later not in names:
            names.append(later)
        return names

    def saved(self, original: str) -> str | None:
        """Return the path at which an original has been saved, or None."""
        places = (f"{self.originals}/{name}" for name in self.names_of(original) if "/" not in name)
        return next((place for place in places if os.path.exists(place)), None)

    def original_locations(self) -> dict[str, str]:
        """Return, for each original that the sandbox did not edit, a path where the sandbox left it."""
        return {name: path for path, each in self.histories.items() if each.after and (name := each.after.original)}

    def append(self, lines: Iterable[list[Any]]) -> None:
        """Add lines, while no broker is running. The mtime is kept, since it says when a broker was last alive."""
        with open(self.path, "r+b") as file:
            file.truncate(file.read().rfind(b"\n") + 1)
            file.seek(0, os.SEEK_END)
            file.writelines(json.dumps(line, separators=(",", ":")).encode() + b"\n" for line in lines)
        os.utime(self.path, ns=(self.last_alive, self.last_alive))


def is_git_index(path: str) -> bool:
    """Check for a git index, which `git status` rewrites, inside and outside, without changing what is staged."""
    return path.endswith("/index") and ".git" in path.split("/")
