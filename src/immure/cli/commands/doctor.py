"""`immure doctor`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING

from immure.cli.messages import print_json, print_table
from immure.errors import HostUnsupported, ImmureError
from immure.text import escape_controls
from immure.walls.diagnosis import require_linux

if TYPE_CHECKING:
    from immure.cli.probes import Check

_STYLES = {"ok": "green", "weaker": "yellow", "failed": "bold red", "untried": "dim"}
_DOCKER_PROFILES = {"seccomp": "immure-seccomp.json", "apparmor": "immure-docker"}


def main(options: argparse.Namespace) -> int:
    if options.yes and options.fix is None and not options.revert:
        raise ImmureError("`--yes` answers the questions of `--fix` or `--revert`", fix="add one of those")
    if options.print:
        print((resources.files("immure.walls") / "docker" / _DOCKER_PROFILES[options.print]).read_text(), end="")
        return 0
    try:
        require_linux()
    except HostUnsupported as error:
        if not options.json:
            raise
        print_json({"layer": "system", "status": "failed", "detail": error.message, "fix": error.fix})
        return 1
    if (options.fix is not None or options.revert) and os.geteuid() == 0 and os.environ.get("SUDO_UID", "0") != "0":
        raise ImmureError("under sudo, this would be for root and not for you", fix="leave out `sudo`; it is asked for")
    if options.revert:
        return _revert(assume_yes=options.yes)
    from immure.cli.probes import examine

    checks = examine(with_process_wall=options.fix == "process")
    if options.json:
        print_json(*checks)
    else:
        print_table(("LAYER", "STATUS", "DETAIL"), [(each.layer, each.status, each.detail) for each in checks], _STYLES)
        for fix in dict.fromkeys(check.fix for check in checks if check.fix):
            print(f"\nfix for {', '.join(check.layer for check in checks if check.fix == fix)}: {escape_controls(fix)}")
    if options.fix is not None and _fix(checks, options.fix or None, assume_yes=options.yes):
        return _examine_afresh()
    return int(any(check.status == "failed" for check in checks))


def _fix(checks: "Sequence[Check]", named: str | None, *, assume_yes: bool) -> bool:
    """Apply the first fix that the user accepts, and return whether one was applied."""
    from immure.cli import fixes

    offers = fixes.offers(checks, named)
    for change in offers:
        if fixes.is_accepted(change, assume_yes=assume_yes):
            change.apply()
            return True
    if offers:
        _require_terminal()
    print("\nNothing was changed." if offers else "\nThere is nothing here that `--fix` can change.")
    return False


def _revert(*, assume_yes: bool) -> int:
    from immure.cli import fixes

    reversals = fixes.reversals()
    for change in reversals:
        if fixes.is_accepted(change, assume_yes=assume_yes):
            change.apply()
            print("Done.")
    if not reversals:
        print("No fix is in place.")
    elif not assume_yes:
        _require_terminal()
    return 0


def _require_terminal() -> None:
    from immure.cli import fixes

    if not fixes.can_ask():
        raise ImmureError("there is no terminal to ask on, so nothing was changed", fix="add `--yes`")


def _examine_afresh() -> int:
    """Run `doctor` in a new process, since this one's launcher was started before the fix."""
    print("\nDone. This machine now:\n", flush=True)
    return subprocess.run([sys.executable, "-P", "-m", "immure", "doctor"], check=False).returncode
