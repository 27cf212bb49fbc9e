"""`immure stop`."""

import argparse
import os
from collections.abc import Iterator

from immure.cli.messages import say
from immure.errors import ImmureError
from immure.record.tasks import find_task, is_running, log_path
from immure.runtime.supervisor import Supervisor


def main(options: argparse.Namespace) -> int:
    task = find_task(options.task)
    if not is_running(task):
        if options.quarantine:
            raise ImmureError(f"task {task} has ended already, and its private files with it")
        say(f"task {task} has ended already")
        return 0
    Supervisor(task).stop(quarantine=options.quarantine)
    if options.quarantine:
        _report_quarantine(task)
    return 0


def _report_quarantine(task: str) -> None:
    from immure.record import reader

    for each in _with_descendants(task):
        if os.path.isdir(evidence := os.path.join(os.path.dirname(log_path(each)), "evidence")):
            say(f"the evidence is in {evidence}")
    if reader.summarise(task).state != "quarantined":
        raise ImmureError(f"task {task} ended before it could be quarantined")


def _with_descendants(task: str) -> Iterator[str]:
    """Yield the ids of a task and its descendants. Each keeps its quarantined files beside its own record."""
    from immure.record import reader

    if os.path.exists(log_path(task)):
        yield task
        for entry in reader.entries(task):
            if entry["operation"] == "task.delegate" and entry.get("decision") == "allow":
                yield from _with_descendants(entry["resource"])
