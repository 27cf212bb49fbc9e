"""`immure prune`."""

import argparse
import contextlib
import sys
import time
from collections.abc import Sequence

from immure import text
from immure.cli.amounts import read_amount
from immure.cli.messages import print_json, say
from immure.errors import ImmureError
from immure.policy.values import Duration
from immure.runtime import housekeeping
from immure.runtime.pruning import removal


def main(options: argparse.Namespace) -> None:
    if options.auto and (options.older_than or options.evidence):
        problem = "`--auto` goes by the rule of automatic pruning alone"
        raise ImmureError(problem, fix="leave out `--auto`, or else `--older-than` and `--evidence`")
    age = "30d" if options.older_than is None else options.older_than
    seconds = 0 if age.strip() in ("0", "0s", "0d") else read_amount("--older-than", Duration, age)
    if not options.dry_run:
        list(housekeeping.recover(at_once=True))
    with contextlib.nullcontext() if options.dry_run else removal.alone():
        if options.auto:
            _by_rule(options)
        else:
            _by_age(age, seconds, options)
        if not options.dry_run:
            removal.empty_trash()
    if sys.platform == "linux" and not options.auto:
        _prune_caches(seconds, options)


def _by_age(age: str, seconds: float, options: argparse.Namespace) -> None:
    old = list(removal.old_tasks(seconds, with_evidence=options.evidence))
    removable = [each.task for each in old if not each.kept_for]
    removed = removal.prune(removable) if removable and not options.dry_run else None
    _report(old, removed, options)
    if removed and not options.json:
        say(str(removed))
    elif not old and not options.json:
        say(f"no ended task is older than {age}")


def _by_rule(options: argparse.Namespace) -> None:
    from immure.runtime.pruning import automatic, choice, rule

    if (chosen := rule.load()).off_in:
        say(f"automatic pruning is turned off in {chosen.off_in}")
        return
    found = choice.Choice(chosen, time.time())
    old = [member for task in found.candidates() for member in found.family_of(task)]
    removable, images = [each.task for each in old if not each.kept_for], list(found.images())
    removed = automatic.remove(found, removable, images) if (removable or images) and not options.dry_run else None
    if not options.dry_run:
        automatic.remove_old_steps(found)
        automatic.sweep_images()
    _report(old, removed, options)
    for entry in images:
        if options.json:
            print_json({"image": entry.id, "size": entry.size, "removed": bool(removed and entry in removed.images)})
        elif options.dry_run:
            say(f"would remove the image {entry.names[0].name}, {text.size(entry.size)}")
    if removed and not options.json:
        say(str(removed))
    elif not (removable or images or options.json):
        say(f"nothing is due: the rule takes {chosen}")


def _report(old: Sequence[removal.Old], removed: removal.Removed | None, options: argparse.Namespace) -> None:
    gone = set(removed.tasks if removed else ())
    for task, kept_for in old:
        if not (kept_for or options.dry_run or task in gone):
            kept_for = "it is in use"
        if options.json:
            print_json({"task": task, "removed": task in gone, "kept_for": kept_for})
        elif kept_for:
            say(f"kept {task}: {kept_for}")
        elif options.dry_run:
            print(task)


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
