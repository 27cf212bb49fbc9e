"""Small helpers for messages that people read."""

from collections.abc import Iterable, Sequence

#: Python calls these printable, but they draw nothing: fillers, joiners, variation selectors and the blank in Braille.
_BLANK = frozenset(
    chr(code)
    for first, last in (
        *((0x34F, 0x34F), (0x115F, 0x1160), (0x17B4, 0x17B5), (0x180B, 0x180F), (0x2800, 0x2800), (0x3164, 0x3164)),
        *((0xFE00, 0xFE0F), (0xFFA0, 0xFFA0), (0xFFFC, 0xFFFC), (0x1D159, 0x1D159), (0xE0100, 0xE01EF)),
    )
    for code in range(first, last + 1)
)


def escape_controls(text: str) -> str:
    """Spell out control, direction and other invisible characters, so that a terminal shows them and obeys none."""
    if text.isprintable() and (text.isascii() or _BLANK.isdisjoint(text)):
        return text
    return "".join(char if char.isprintable() and char not in _BLANK else ascii(char)[1:-1] for char in text)


def decode(data: bytes, errors: str = "strict") -> str:
    """Read a file's bytes as people save them: UTF-8, or UTF-16 as Windows writes it. Raises UnicodeDecodeError."""
    return data.decode(encoding_of(data), errors)


def encoding_of(start: bytes) -> str:
    """Name the encoding that `decode` would use, from a file's first bytes."""
    import json

    return json.detect_encoding(start)


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}... ({len(text) - most} more characters)"


def listed(names: Sequence[str], most: int) -> str:
    """Name the first few items, and say how many more there are."""
    shown = ", ".join(names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def nearest(word: str, choices: Iterable[str], *, likeness: float = 0.6) -> str | None:
    """Return the choice that `word` is probably a misspelling of."""
    import difflib

    by_lower = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower, n=1, cutoff=likeness)
    return by_lower[matches[0]] if matches else None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    match = nearest(word, choices)
    return f"; did you mean `{match}`?" if match else ""


def size(count: float) -> str:
    """Format a byte count in a policy's notation, such as `1.5G`."""
    for unit in ("B", "K", "M", "G"):
        if count < 1024:
            return f"{round(count, 1):g}{unit}"
        count /= 1024
    return f"{round(count, 1):g}T"
