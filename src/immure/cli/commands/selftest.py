"""`immure selftest`."""

import argparse
import logging

import msgspec

from immure.cli.messages import print_json, print_table
from immure.walls.diagnosis import require_linux

_STYLES = {"pass": "green", "fail": "bold red", "untried": "yellow", "n/a": "dim"}


def main(options: argparse.Namespace) -> int:
    require_linux()
    from immure.selftest import score

    # Each probe gets a fresh environment, so each would log the warnings that `doctor` gives.
    logging.getLogger("immure").setLevel(logging.ERROR)
    rows = sorted(score.rows(options.runner), key=lambda row: _order(row.promise))
    statuses = [row.status for row in rows]
    if options.json:
        print_json(*rows)
    else:
        print_table(
            ("PROMISE", "IT TRIES TO", "RESULT", "DETAIL"), [msgspec.structs.astuple(row) for row in rows], _STYLES
        )
        print(f"\n{statuses.count('pass')} of {statuses.count('pass') + statuses.count('fail')} passed.")
    return int("fail" in statuses or "pass" not in statuses)


def _order(promise: str) -> int:
    """Return a row's sort key: the check of ordinary use first, then the numbered promises, then the rest."""
    if promise[1:].isdigit():
        return int(promise[1:])
    return 0 if promise == "use" else 99
