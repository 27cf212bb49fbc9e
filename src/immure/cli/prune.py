"""`immure prune`."""

import argparse

from immure.api import housekeeping
from immure.cli.speech import print_json, say
from immure.errors import ImmureError
from immure.policy.values import Duration


def main(options: argparse.Namespace) -> int:
    try:
        seconds = 0 if options.older_than.strip() in ("0", "0s", "0d") else Duration.read(options.older_than)
    except ValueError as error:
        raise ImmureError(f"--older-than: {error}") from None
    if not options.dry_run:
        list(housekeeping.recover(at_once=True))
    old = list(housekeeping.old_tasks(seconds, with_evidence=options.evidence))
    doomed = [each.task for each in old if not each.kept_for]
    record = housekeeping.prune(doomed) if doomed and not options.dry_run else None
    for each in old:
        if options.json:
            print_json({"task": each.task, "removed": bool(record and not each.kept_for), "kept_for": each.kept_for})
        elif each.kept_for:
            say(f"kept {each.task}: {each.kept_for}")
        elif options.dry_run:
            print(each.task)
    if record and not options.json:
        say(f"removed {len(doomed)} task{'s' * (len(doomed) > 1)}; `immure log {record}` lists what went")
    elif not old and not options.json:
        say(f"no ended task is older than {options.older_than}")
    return 0
