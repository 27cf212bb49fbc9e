"""`immure selftest`."""

import argparse
import logging

import msgspec

from immure.cli.speech import print_json, print_table
from immure.walls.diagnosis import require_linux

_STYLES = {"pass": "green", "fail": "bold red", "untried": "yellow", "n/a": "dim"}


def main(options: argparse.Namespace) -> int:
    require_linux()
    from immure.selftest import score

    logging.getLogger("immure").setLevel(logging.ERROR)  # Each scene is new, so each would repeat `doctor`'s notices.
    rows = sorted(score.rows(options.runner), key=lambda row: _order(row.promise))
    statuses = [row.status for row in rows]
    if options.json:
        for row in rows:
            print_json(msgspec.to_builtins(row))
    else:
        print_table(
            ("PROMISE", "IT TRIES TO", "RESULT", "DETAIL"), [msgspec.structs.astuple(row) for row in rows], _STYLES
        )
        print(f"\n{statuses.count('pass')} of {statuses.count('pass') + statuses.count('fail')} passed.")
    return int("fail" in statuses or "pass" not in statuses)


def _order(promise: str) -> int:
    return int(promise[1:]) if promise[1:].isdigit() else 0 if promise == "use" else 99
