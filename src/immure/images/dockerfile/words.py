"""Expand variables and remove quotes as Docker does, with a bound on the work.

The parser's library can do this too, but a few hostile lines make it use any amount of memory or time.
"""

import re
from collections.abc import Mapping

from immure.images.dockerfile.wildcards import Wildcards

MAX_VALUE = 65_536
#: The characters that all the expansions in one Dockerfile may produce together.
MAX_TOTAL = 2 << 20

_MAX_DEPTH = 20
_MAX_PATTERN = 1000
#: What matching one character against a pattern counts for, in characters produced.
_MATCH_COST = 8
_NAME = re.compile(r"\d+|[@*#?$!-]|\w*")
_OPERATOR = re.compile(r"\}|:?[-+?]|##?|%%?|//?")


class Expander:
    """Expands the words of one Dockerfile. Its methods raise ValueError."""

    def __init__(self, escape: str) -> None:
        self._escape = escape
        self._left = MAX_TOTAL

    def word(self, text: str, variables: Mapping[str, str]) -> str:
        value = _Scan(self, text, variables, self._escape, "'\"").until(None)
        if len(value) > MAX_VALUE:
            raise ValueError(f"a value is longer than {MAX_VALUE} characters")
        return value

    def document(self, text: str, variables: Mapping[str, str]) -> str:
        """Expand a here-document, in which quotes are ordinary characters."""
        return _Scan(self, text, variables, "\\", "").until(None)

    def spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise ValueError(f"the Dockerfile expands to more than {MAX_TOTAL >> 20} MiB")


class _Scan:
    """One pass over one word."""

    def __init__(self, expander: Expander, text: str, variables: Mapping[str, str], escape: str, quotes: str) -> None:
        self._spend = expander.spend
        self._text, self._variables, self._escape, self._quotes = text, variables, escape, quotes
        self._position = self._depth = 0

    def until(self, end: str | None, *, keeps_escapes: bool = False) -> str:
        """Expand up to the character `end`, or with None to the end of the text."""
        parts = []
        while (char := self._take()) != (end or ""):
            if not char:
                raise ValueError(f"a closing {end} is missing")
            if char == "$":
                parts.append(self._variable())
            elif char == self._escape:
                parts.append(char + self._take() if keeps_escapes else self._take())
            elif char in self._quotes:
                parts.append(self._quoted(char, keeps_escapes))
            else:
                parts.append(char)
        return "".join(parts)

    def _take(self) -> str:
        self._position += 1
        return self._text[self._position - 1 : self._position]

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        taken = match[0] if match else ""
        self._position += len(taken)
        return taken

    def _quoted(self, quote: str, keeps_escapes: bool) -> str:
        parts = []
        while (char := self._take()) != quote:
            if not char:
                raise ValueError(f"a closing {quote} is missing")
            if quote == '"' and char == "$":
                char = self._variable()
            elif quote == '"' and char == self._escape and self._text.startswith(('"', "$", char), self._position):
                char = char + self._take() if keeps_escapes else self._take()
            parts.append(char)
        return "".join(parts)

    def _variable(self) -> str:
        if self._text.startswith("{", self._position):
            self._position += 1
            self._depth += 1
            if self._depth > _MAX_DEPTH:
                raise ValueError(f"variables are nested more than {_MAX_DEPTH} deep")
            value = self._in_braces()
            self._depth -= 1
        else:
            name = self._take_match(_NAME)
            value = self._variables.get(name, "") if name else "$"
        self._spend(len(value))
        return value

    def _in_braces(self) -> str:
        name, operator = self._take_match(_NAME), self._take_match(_OPERATOR)
        if not name or not operator:
            raise ValueError(f"`${{{name}` is not followed by `}}`, `:-`, `:+`, `:?`, `#`, `%` or `/`")
        value = self._variables.get(name, "")
        if operator == "}":
            return value
        if operator[0] == "/":
            pattern = self.until("/", keeps_escapes=True)
            return self._replaced(value, pattern, self.until("}", keeps_escapes=True), is_repeated=operator == "//")
        if operator[0] in "#%":
            return self._trimmed(value, self.until("}", keeps_escapes=True), operator)
        word = self.until("}")
        is_set = bool(value) if operator[0] == ":" else name in self._variables
        if operator[-1] == "+":
            return word if is_set else ""
        if operator[-1] == "?" and not is_set:
            raise ValueError(f"{name}: {word or 'it needs a value'}")
        return value if is_set else word

    def _trimmed(self, value: str, pattern: str, operator: str) -> str:
        # A suffix is found as a prefix of the reversed value.
        direction = 1 if operator[0] == "#" else -1
        value = value[::direction]
        ends = self._ends(self._compile(pattern, direction), value, 0) or [0]
        return value[ends[0] if len(operator) == 1 else ends[-1] :][::direction]

    def _replaced(self, value: str, pattern: str, replacement: str, *, is_repeated: bool) -> str:
        wildcards = self._compile(pattern, 1)
        parts: list[str] = []
        copied = 0
        for start in range(len(value) + 1):
            ends = self._ends(wildcards, value, start) if start >= copied else []
            if ends and (ends[-1] > copied or not parts):
                self._spend(len(replacement))
                parts += value[copied:start], replacement
                copied = ends[-1]
                if not is_repeated:
                    break
        return "".join(parts) + value[copied:]

    def _compile(self, pattern: str, direction: int) -> Wildcards:
        if len(pattern) > _MAX_PATTERN:
            raise ValueError(f"a pattern is longer than {_MAX_PATTERN} characters")
        self._spend(_MATCH_COST * len(pattern))
        return Wildcards(["".join(re.findall(r"(?s)\\?.", pattern)[::direction])], "variable")

    def _ends(self, wildcards: Wildcards, value: str, start: int) -> list[int]:
        """Return every position at which a match from `start` can end, in order."""
        ends, state = [], wildcards.start
        for position in range(start, len(value) + 1):
            self._spend(_MATCH_COST)
            if wildcards.matched(state):
                ends.append(position)
            if not (state := wildcards.advance(state, value[position : position + 1])):
                break
        return ends
