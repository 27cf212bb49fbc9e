"""`.dockerignore`: which paths of a context a build does not see."""

import os
import posixpath
from typing import NamedTuple, Self

from immure.images.dockerfile.files import read_text
from immure.images.dockerfile.plan import Origin
from immure.images.dockerfile.syntax import blaming
from immure.images.dockerfile.wildcards import Wildcards
from immure.text import escape_controls

MAX_BYTES = 64 << 10
MAX_PATTERNS = 2000


class Verdict(NamedTuple):
    """What the patterns say of one path, with what is needed to judge those beneath it."""

    is_ignored: bool
    #: The indexes of the patterns that matched this path or a folder above it.
    matched: frozenset[int]
    #: The states of all the patterns, and of the exceptions alone, after the path and a slash.
    state: int
    exceptions_state: int

    @property
    def hides_all_beneath(self) -> bool:
        return self.is_ignored and not self.exceptions_state


class IgnoreRules:
    def __init__(self, text: str = "", file: str = ".dockerignore") -> None:
        patterns: list[str] = []
        #: The indexes of the patterns that start with `!`.
        self._exception_indexes: set[int] = set()
        for number, line in enumerate(text.split("\n"), 1):
            if line.startswith("#") or not (pattern := line.strip()):
                continue
            with blaming(Origin(file, number, "")):
                if len(patterns) == MAX_PATTERNS:
                    raise ValueError(f"the file has more than {MAX_PATTERNS} patterns")
                if pattern.startswith("!"):
                    self._exception_indexes.add(len(patterns))
                    if not (pattern := pattern[1:].strip()):
                        raise ValueError("`!` needs a pattern after it")
                patterns.append(posixpath.normpath(pattern).lstrip("/") or "/")
                Wildcards(patterns[-1:], "ignore")
        with blaming(Origin(file, 1, "")):
            self._patterns = Wildcards(patterns, "ignore")
        self._exceptions = Wildcards((patterns[index] for index in self._exception_indexes), "ignore")
        #: The verdict on the context's own folder.
        self.top = Verdict(False, frozenset(), self._patterns.start, self._exceptions.start)

    @classmethod
    def of(cls, context: str, dockerfile: str) -> Self:
        """Read the rules beside a Dockerfile, in NAME.dockerignore, or else those of the context."""
        for path in (f"{dockerfile}.dockerignore", os.path.join(context, ".dockerignore")):
            if (text := read_text(path, context, MAX_BYTES)) is not None:
                return cls(text, escape_controls(path))
        return cls()

    def judge(self, folder: Verdict, name: str) -> Verdict:
        """Return the verdict on a name in a folder. The last pattern that matches it, or a folder above it, decides."""
        state = self._patterns.advance(folder.state, name)
        is_ignored, matched = False, set()
        for index in sorted(folder.matched | self._patterns.matched(state)):
            is_exception = index in self._exception_indexes
            # Docker does not try a pattern that would change nothing, so such a match is not passed down either.
            if index in folder.matched or is_exception == is_ignored:
                matched.add(index)
                is_ignored = not is_exception
        exceptions_state = self._exceptions.advance(folder.exceptions_state, f"{name}/")
        return Verdict(is_ignored, frozenset(matched), self._patterns.advance(state, "/"), exceptions_state)
