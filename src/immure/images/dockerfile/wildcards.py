"""Match Docker's wildcard patterns in time that grows with the text, and never backtracks as a regular expression can.

Each element of each pattern is one bit of an integer, and a state is the set of elements that could come next.
"""

import re
from collections.abc import Iterable
from typing import Literal

#: `path` is Go's `filepath.Match`, and `ignore` adds `**` to it. In `variable`, `/` and `[` are ordinary characters.
Dialect = Literal["path", "ignore", "variable"]

_MAX_RANGES = 2000
_MAX_REMEMBERED = 1024
_MEMBER = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(rf"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)
_IN_A_PATH = rf"\*+|\\.|\[\^?+(?:{_MEMBER}(?:-{_MEMBER})?+)++\]|."
_ELEMENTS = {"path": _IN_A_PATH, "ignore": rf"(?:\*\*/?)+|{_IN_A_PATH}", "variable": r"\*+|\\.|."}


class Wildcards:
    """Several patterns, matched at once. Raises ValueError if one is malformed."""

    def __init__(self, patterns: Iterable[str], dialect: Dialect) -> None:
        self._dialect = dialect
        self._next_bit = 1
        #: The elements that match one character: by that character, by ranges, or whatever it is but a slash.
        self._literals: dict[str, int] = {}
        self._classes: list[tuple[int, bool, list[tuple[str, str]]]] = []
        self._any = 0
        #: The elements that match any number of characters, and those of them that match slashes too.
        self._stars = self._deep_stars = 0
        #: The elements that stand before a deep star and a slash, both of which may be left out.
        self._optional_folders = 0
        self._accepting: dict[str, int] = {}
        #: The index of each pattern, by the bit that marks its end.
        self._indexes: dict[int, int] = {}
        self._ends = starts = 0
        for index, pattern in enumerate(patterns):
            starts |= self._next_bit
            self._add(pattern)
            self._ends |= self._take_bit()
            self._indexes[self._ends.bit_length()] = index
        if sum(len(ranges) for _, _, ranges in self._classes) > _MAX_RANGES:
            raise ValueError(f"the patterns have more than {_MAX_RANGES} characters in brackets")
        self.start = self._with_skips(starts)

    def advance(self, state: int, text: str) -> int:
        """Return the state after reading more text. It is 0 once no pattern can match any more."""
        for char in text:
            if not state:
                break
            staying = self._deep_stars if char == "/" else self._stars
            state = self._with_skips((state & self._elements_for(char)) << 1 | state & staying)
        return state

    def matched(self, state: int) -> set[int]:
        """Return the indexes of the patterns that match all the text that led to a state."""
        ends, found = state & self._ends, set()
        while ends:
            found.add(self._indexes[ends.bit_length()])
            ends ^= 1 << ends.bit_length() - 1
        return found

    def matches(self, text: str) -> bool:
        return bool(self.matched(self.advance(self.start, text)))

    def _with_skips(self, state: int) -> int:
        # No star comes directly before an optional folder or another star, so one pass in this order is enough.
        optional = state & self._optional_folders
        state |= optional << 1 | optional << 3
        return state | (state & self._stars) << 1

    def _elements_for(self, char: str) -> int:
        if (bits := self._accepting.get(char)) is None:
            bits = self._literals.get(char, 0)
            if char != "/" or self._dialect == "variable":
                bits |= self._any
            for bit, is_negated, ranges in self._classes:
                if any(low <= char <= high for low, high in ranges) != is_negated:
                    bits |= bit
            if len(self._accepting) < _MAX_REMEMBERED:
                self._accepting[char] = bits
        return bits

    def _take_bit(self) -> int:
        self._next_bit <<= 1
        return self._next_bit >> 1

    def _add(self, pattern: str) -> None:
        for match in re.finditer(_ELEMENTS[self._dialect], pattern, re.DOTALL):
            element = match[0]
            if element.startswith("**") and self._dialect == "ignore":
                self._add_double_star(pattern, match)
            elif element.startswith("*"):
                self._add_star(is_deep=self._dialect == "variable")
            elif element == "?":
                self._any |= self._take_bit()
            elif element == "\\" or (element == "[" and self._dialect != "variable"):
                raise ValueError(f"the pattern has a `{element}` that does not end properly")
            elif element.startswith("[") and len(element) > 1:
                members = _RANGE.findall(element[1:-1].removeprefix("^"))
                ranges = [(low[-1], (high or low)[-1]) for low, high in members]
                self._classes.append((self._take_bit(), element[1] == "^", ranges))
            else:
                self._add_literal(element[-1])

    def _add_double_star(self, pattern: str, match: re.Match[str]) -> None:
        """Add what matches any number of folders. At the end, or before nothing but plain text, it matches anything."""
        is_suffix = match.span() == (0, 2) and not re.search(r"[*?\[\]\\]", pattern[2:])
        if is_suffix or match.end() == len(pattern):
            self._add_star(is_deep=True)
        else:
            self._optional_folders |= self._take_bit()
            self._add_star(is_deep=True)
            self._add_literal("/")

    def _add_star(self, *, is_deep: bool) -> None:
        bit = self._take_bit()
        self._stars |= bit
        if is_deep:
            self._deep_stars |= bit

    def _add_literal(self, char: str) -> None:
        self._literals[char] = self._literals.get(char, 0) | self._take_bit()
