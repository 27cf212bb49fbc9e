"""`immure prune`."""

import argparse
import sys

from immure.cli.amounts import read_amount
from immure.cli.messages import print_json, say
from immure.policy.values import Duration
from immure.runtime import housekeeping


def main(options: argparse.Namespace) -> None:
    is_zero = options.older_than.strip() in ("0", "0s", "0d")
    seconds = 0 if is_zero else read_amount("--older-than", Duration, options.older_than)
    if not options.dry_run:
        list(housekeeping.recover(at_once=True))
    old = list(housekeeping.old_tasks(seconds, with_evidence=options.evidence))
    removable = [each.task for each in old if not each.kept_for]
    record = housekeeping.prune(removable) if removable and not options.dry_run else None
    for each in old:
        if options.json:
            print_json({"task": each.task, "removed": bool(record and not each.kept_for), "kept_for": each.kept_for})
        elif each.kept_for:
            say(f"kept {each.task}: {each.kept_for}")
        elif options.dry_run:
            print(each.task)
    if record and not options.json:
        say(f"removed {len(removable)} task{'s' if len(removable) > 1 else ''}; `immure log {record}` lists what went")
    elif not old and not options.json:
        say(f"no ended task is older than {options.older_than}")
    if sys.platform == "linux":
        _prune_caches(seconds, options)


def _prune_caches(seconds: float, options: argparse.Namespace) -> None:
    from immure.workspace.packages import project_cache

    if not options.dry_run:
        project_cache.remove_remains()
    for name in project_cache.unused_for(seconds):
        is_removed = not options.dry_run and project_cache.remove(name)
        if options.json:
            print_json({"cache": name, "removed": is_removed})
        elif is_removed or options.dry_run:
            say(f"{'removed' if is_removed else 'would remove'} the package cache {project_cache.path_of(name)}")
