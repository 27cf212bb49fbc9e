"""Print messages, tables and JSON, with terminal control characters escaped."""

import json
import os
import sys
from collections.abc import Sequence

from immure.text import escape_controls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.errors import ImmureError

#: Wrapping and colouring a row takes about a millisecond, so a longer table is printed plainly.
_MOST_WRAPPED_ROWS = 500


def say(message: str, *, fix: str | None = None) -> None:
    """Print a message of immure's own on standard error."""
    advice = f"\n  fix: {escape_controls(fix)}" if fix else ""
    try:
        print(f"immure: {escape_controls(message)}{advice}", file=sys.stderr, flush=True)
    except OSError:  # Standard error is closed, which must not change the exit status.
        return


def report_errors(errors: "Sequence[ImmureError]") -> int:
    """Print the errors that did not stop a command, and return its exit status."""
    for error in errors:
        say(error.message, fix=error.fix)
    return 1 if errors else 0


def styled(text: str, code: str | None) -> str:
    """Return text in the style of an ANSI code, if standard output is a terminal that takes colour."""
    return f"\x1b[{code}m{text}\x1b[0m" if code and sys.stdout.isatty() and not os.environ.get("NO_COLOR") else text


def print_json(*values: object) -> None:
    """Print each value as one line of JSON. A value may be, or hold, a msgspec struct."""
    import msgspec

    for value in values:
        print(json.dumps(value, default=msgspec.to_builtins))


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], styles: dict[str, str] | None = None) -> None:
    """Print a table in which only the last column wraps. `styles` maps a cell's first word to its colour."""
    if not sys.stdout.isatty() or len(rows) > _MOST_WRAPPED_ROWS:
        _print_plain_table([[escape_controls(cell) for cell in row] for row in (headings, *rows)])
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls(cell), (styles or {}).get(cell.partition(" ")[0], "")) for cell in row))
    out = Console(markup=False, highlight=False, emoji=False)
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _print_plain_table(rows: list[list[str]]) -> None:
    """Print each row on one line."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
