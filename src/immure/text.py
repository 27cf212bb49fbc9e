"""Small helpers for messages that people read."""

from collections.abc import Iterable


def harmless(text: str) -> str:
    """Spell out control, direction and other invisible characters, so that a terminal shows them and obeys none."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most} more characters)"


def nearest(word: str, choices: Iterable[str], *, likeness: float = 0.6) -> str | None:
    """The choice that `word` is probably a misspelling of."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=likeness)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    match = nearest(word, choices)
    return f"; did you mean `{match}`?" if match else ""


def size(count: float) -> str:
    """A byte count as a policy would spell it."""
    for unit in ("B", "K", "M", "G"):
        if count < 1024:
            return f"{round(count, 1):g}{unit}"
        count /= 1024
    return f"{round(count, 1):g}T"
