"""`immure doctor`."""

import argparse

import msgspec

from immure.cli.speech import print_json, print_table
from immure.errors import HostUnsupported
from immure.text import harmless
from immure.walls.diagnosis import require_linux

_STYLES = {"ok": "green", "weaker": "yellow", "failed": "bold red", "untried": "dim"}


def main(options: argparse.Namespace) -> int:
    try:
        require_linux()
    except HostUnsupported as error:
        if not options.json:
            raise
        print_json({"layer": "system", "status": "failed", "detail": error.message, "fix": error.fix})
        return 1
    from immure.cli.probes import examine

    checks = examine()
    if options.json:
        for check in checks:
            print_json(msgspec.to_builtins(check))
    else:
        print_table(("LAYER", "STATUS", "DETAIL"), [(each.layer, each.status, each.detail) for each in checks], _STYLES)
        for fix in dict.fromkeys(check.fix for check in checks if check.fix):
            print(f"\nfix for {', '.join(check.layer for check in checks if check.fix == fix)}: {harmless(fix)}")
    return int(any(check.status == "failed" for check in checks))
