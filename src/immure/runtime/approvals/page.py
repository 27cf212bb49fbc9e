"""Fit a question's details to the terminal, a page at a time. It does no I/O."""

from collections.abc import Iterable, Iterator

from immure.runtime.approvals import keys

# No row of a question begins with this much space, so the rest of a long value cannot pass for another row.
_INDENT = " " * 9
_LONG_ROW = 500

#: How far each key moves, in pages and in lines.
MOVES = {
    " ": (1, 0),
    keys.PAGE_DOWN: (1, 0),
    keys.PAGE_UP: (-1, 0),
    keys.DOWN: (0, 1),
    keys.UP: (0, -1),
    keys.END: (1 << 30, 0),
    keys.HOME: (-1 << 30, 0),
}


def _fitting(text: str, width: int) -> int:
    """Return how many characters surely fit. Terminals disagree on the widths beyond ASCII, so those count as two."""
    used = 0
    for count, character in enumerate(text):
        used += 1 if character.isascii() else 2
        if used > width:
            return count
    return len(text)


def cut(text: str, width: int) -> str:
    return text[: _fitting(text, width)]


def wrapped(rows: Iterable[str], width: int) -> Iterator[str]:
    for row in rows:
        start, indent = 0, ""
        while start < len(row):
            line = row[start : start + width - len(indent)]
            line = line if line.isascii() else cut(line, width - len(indent))
            yield indent + line
            start, indent = start + len(line), _INDENT


class Pager:
    def __init__(self, rows: Iterable[str]) -> None:
        # Long values come last, so that none can push a short one out of sight.
        self._rows = sorted(rows, key=lambda row: len(row) > _LONG_ROW)
        self._lines: list[str] = []
        self._height = self._width = self._top = 0
        self.has_shown_end = False

    @property
    def is_one_page(self) -> bool:
        return len(self._lines) <= self._height

    def move(self, key: str) -> None:
        pages, lines = MOVES[key]
        self._top = self._within_text(self._top + pages * self._height + lines)

    def page(self, height: int, width: int) -> list[str]:
        """Return the lines to show, and then one that says where they are in the whole."""
        if width != self._width:
            self._lines = list(wrapped(self._rows, width))
        self._height, self._width = height, width
        self._top = self._within_text(self._top)
        shown = self._lines[self._top : self._top + height]
        bottom = self._top + len(shown)
        self.has_shown_end |= bottom == len(self._lines)
        place = f"-- lines {self._top + 1}-{bottom} of {len(self._lines)}: Space, arrows, PgUp, End --"
        return [*shown, "" if self.is_one_page else cut(place, width)]

    def _within_text(self, top: int) -> int:
        return max(min(top, len(self._lines) - self._height), 0)
