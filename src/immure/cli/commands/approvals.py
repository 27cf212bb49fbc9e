"""`immure approvals`, `immure approve` and `immure deny`."""

import argparse
import time

from immure.cli.messages import print_json, report_errors, say
from immure.errors import ImmureError
from immure.runtime.approvals import pending
from immure.text import clipped


def show(options: argparse.Namespace) -> int:
    damaged: list[ImmureError] = []
    waiting = pending.waiting(damaged)
    for question in (posted.question for posted in waiting):
        if options.json:
            print_json(question)
        else:
            print(f"{question.id}  ({max(question.expires - time.time(), 0):.0f} s left)")
            print("".join(f"  {line}\n" for line in question.lines()))
    if waiting and not options.json:
        print("Answer with `immure approve ID [--for-task]` or `immure deny ID`.")
    elif not options.json:
        say("no question is waiting")
    return report_errors(damaged)


def answer(options: argparse.Namespace) -> None:
    # Only the whole id is accepted: a prefix could match a newer question that the person has not seen.
    posted = next((each for each in pending.waiting([]) if each.id == options.id.strip().lower()), None)
    is_yes = options.verb == "approve"
    if posted is None or not pending.answer(posted, yes=is_yes, for_task=is_yes and options.for_task):
        problem = f"no question `{clipped(options.id, 80)}` is waiting"
        raise ImmureError(problem, fix="`immure approvals` lists those that are, with their ids")
