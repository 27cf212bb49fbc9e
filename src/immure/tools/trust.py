"""Which values came from the user or from a source that vouches, and not from whatever the model has read."""

import hashlib
import re
from collections.abc import Iterable, Iterator

from immure.tools.arguments import amount

#: How many values a task tree remembers as vouched for, and as written.
MOST_REMEMBERED = 500_000

_QUOTED = re.compile(
    r"""(?<!\w)(?:"([^"]+)"|'((?:[^']|(?<=\w)'(?=\w))+)'|`([^`]+)`|\u201c([^\u201d]+)\u201d|\u2018([^\u2019]+)\u2019)(?!\w)"""
)
_BEFORE, _AFTER = "([{<\"'`\u201c\u2018", ".,;:!?)]}>\"'`\u201d\u2019"
_NUMBER = re.compile(r"[$\u00a3\u20ac]?(-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?)[$\u00a3\u20ac]?")


def _key(value: object) -> bytes | None:
    """Equal for equal values. None for one that is empty, or that cannot be trusted."""
    if isinstance(value, str) and value.strip():
        text = f"s{value}"
    elif (number := amount(value)) is not None:
        text = f"n{number}"
    else:
        return None
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _spellings(value: object) -> Iterator[object]:
    """A value, and what a store may give back for it."""
    yield value
    if isinstance(value, str):
        yield value.strip().casefold()
        yield from _numbers(value.strip())
    elif isinstance(value, int | float):
        yield str(value)


def _numbers(word: str) -> Iterator[int | float]:
    if match := _NUMBER.fullmatch(word):
        digits = match[1].replace(",", "")
        yield float(digits) if "." in digits else int(digits)


def _named_in(purpose: str) -> Iterator[object]:
    for word in purpose.split():
        bare = word.lstrip(_BEFORE).rstrip(_AFTER)
        yield from (bare, *_numbers(bare))
        if bare.strip("./"):  # On their own, these are paths that nobody typed.
            yield word
    for match in _QUOTED.finditer(purpose):
        yield next(filter(None, match.groups()))


def _keys(values: Iterable[object]) -> set[bytes]:
    return set(filter(None, map(_key, values)))


class Trust:
    """One task tree's. Its users hold the tree's lock."""

    def __init__(self, purpose: str) -> None:
        self._typed = _keys(_named_in(purpose))
        self._vouched: set[bytes] = set()
        self._written: set[bytes] = set()

    def holds(self, value: object) -> bool:
        key = _key(value)
        return key in self._typed or key in self._vouched

    def note_written(self, values: Iterable[object]) -> None:
        """What the tree gives to a tool that changes something may come back from one that vouches."""
        if len(self._written) < MOST_REMEMBERED:
            self._written |= _keys(_parts(values))

    def vouch(self, result: Iterable[object], arguments: Iterable[object]) -> None:
        if max(len(self._written), len(self._vouched)) >= MOST_REMEMBERED:  # What was written is no longer all known.
            return
        echoes = _keys(_parts(arguments))
        for value in result:
            spellings = _keys(_spellings(value))
            if spellings.isdisjoint(echoes) and spellings.isdisjoint(self._written):
                self._vouched |= _keys([value])


def _parts(values: Iterable[object]) -> Iterator[object]:
    """A tool may split what it is given: "a@example.com, b@example.com" can come back as two fields."""
    for value in values:
        yield from _spellings(value)
        if isinstance(value, str) and len(parts := re.split(r"""[\s,;<>()"']+""", value, maxsplit=MOST_REMEMBERED)) > 1:
            yield from (spelling for part in {*parts, *value.splitlines()} for spelling in _spellings(part))
