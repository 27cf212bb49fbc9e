"""How immure speaks: on standard error, with nothing in the text that a terminal would obey."""

import json
import sys
from collections.abc import Sequence

from immure.text import harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from rich.console import Console


def say(message: str, *, fix: str | None = None) -> None:
    try:
        print(
            f"immure: {harmless(message)}" + (f"\n  fix: {harmless(fix)}" if fix else ""), file=sys.stderr, flush=True
        )
    except OSError:  # Nobody is listening, and the exit status must still be true.
        return


def print_json(value: object) -> None:
    print(json.dumps(value))


def console() -> "Console":
    from rich.console import Console

    # Into a pipe, a row stays on one line.
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], styles: dict[str, str] | None = None) -> None:
    """`styles` colours the cells that begin with each word. Only the last column wraps."""
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in rows:
        table.add_row(*(Text(harmless(cell), (styles or {}).get(cell.partition(" ")[0], "")) for cell in row))
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))
