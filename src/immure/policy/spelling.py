"""Tell a typo of a known name from a different name that is merely similar."""

from collections.abc import Iterable

#: Shorter names that differ by one letter are often different things, as `.env` and `.venv` are.
_LONG_ENOUGH = 6


def misspelt(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` is almost certainly meant to be. None if it is itself known."""
    known = sorted(known)
    if name in known:
        return None
    return next((each for each in known if _is_slip(name.strip().casefold(), each.casefold())), None)


def _is_slip(typed: str, meant: str) -> bool:
    """Whether two names differ at most by a plural `s`, two swapped letters, or one extra letter in a long name."""
    if typed == meant or f"{typed}s" == meant or typed == f"{meant}s":
        return True
    if len(typed) == len(meant):
        swaps = (place for place in range(len(typed) - 1) if typed[place : place + 2].isalpha())
        return any(typed[:place] + typed[place + 1] + typed[place] + typed[place + 2 :] == meant for place in swaps)
    shorter, longer = sorted((typed, meant), key=len)
    if len(shorter) < _LONG_ENOUGH or len(longer) != len(shorter) + 1:
        return False
    return any(
        letter.isalpha() and longer[:place] + longer[place + 1 :] == shorter for place, letter in enumerate(longer)
    )
