"""Track which values came from the user or from a trusted tool, and not from something that the model has read.

A tool "vouches" if the policy says that the values in its results may be used as `trusted` arguments.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator

from immure.gate.scope import Purpose
from immure.tools.arguments import amount

#: The most values that a task tree remembers as vouched for, and the most that it remembers as written by tools.
MAX_REMEMBERED = 500_000

_QUOTED = re.compile(
    r"""(?<!\w)(?:"([^"]+)"|'((?:[^']|(?<=\w)'(?=\w))+)'|`([^`]+)`|\u201c([^\u201d]+)\u201d|\u2018([^\u2019]+)\u2019)(?!\w)"""
)
_BEFORE, _AFTER = "([{<\"'`\u201c\u2018", ".,;:!?)]}>\"'`\u201d\u2019"
_NUMBER = re.compile(r"[$\u00a3\u20ac]?(-?(?:\d{1,3}(?:,\d{3}){1,9}|\d{1,30})(?:\.\d{1,30})?)[$\u00a3\u20ac]?")


def _key(value: object) -> bytes | None:
    """Return a digest that is equal for equal values, or None for one that is empty or cannot be trusted."""
    if isinstance(value, str) and value.strip():
        text = f"s{value}"
    elif (number := amount(value)) is not None:
        text = f"n{number}"
    else:
        return None
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _spellings(value: object) -> Iterator[object]:
    """Yield a value, and the normalised forms in which a database or another store might return it."""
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
        if bare.strip("./"):  # Skip `.`, `..` and `/`, which would become trusted paths that the user never meant.
            yield word
    for match in _QUOTED.finditer(purpose):
        yield next(quoted for quoted in match.groups() if quoted)


def trusted_values(purpose: Purpose) -> list[object]:
    """Return the distinct values that satisfy a `trusted` argument before any tool has vouched for more."""
    values = _named_in(purpose.text) if purpose.trusted is None else purpose.trusted
    by_key = {key: value for value in values if (key := _key(value))}
    kept = set(by_key).intersection(*map(_keys, purpose.bounds))
    return [value for key, value in by_key.items() if key in kept]


def _keys(values: Iterable[object]) -> set[bytes]:
    return {key for key in map(_key, values) if key is not None}


class Trust:
    """The values that one task tree trusts. Callers hold the tree's lock."""

    def __init__(self, purpose: Purpose) -> None:
        self._from_purpose = _keys(trusted_values(purpose))
        self._vouched: set[bytes] = set()
        self._written: set[bytes] = set()

    def holds(self, value: object) -> bool:
        key = _key(value)
        return key in self._from_purpose or key in self._vouched

    def note_written(self, values: Iterable[object]) -> None:
        """Remember values that were given to a tool that writes, so that reading them back earns no trust."""
        if len(self._written) < MAX_REMEMBERED:
            self._written |= _keys(_parts(values))

    def vouch(self, result: Iterable[object], arguments: Iterable[object]) -> None:
        # Past the limit, written values are no longer all remembered, so nothing more can be trusted.
        if max(len(self._written), len(self._vouched)) >= MAX_REMEMBERED:
            return
        given = _keys(_parts(arguments))
        for value in result:
            spellings = _keys(_spellings(value))
            if spellings.isdisjoint(given) and spellings.isdisjoint(self._written):
                self._vouched |= _keys([value])


def _parts(values: Iterable[object]) -> Iterator[object]:
    """Yield values and their parts, since a tool may return "a@example.com, b@example.com" as two fields."""
    for value in values:
        yield from _spellings(value)
        if isinstance(value, str) and len(parts := re.split(r"""[\s,;<>()"']+""", value, maxsplit=MAX_REMEMBERED)) > 1:
            yield from (spelling for part in {*parts, *value.splitlines()} for spelling in _spellings(part))
