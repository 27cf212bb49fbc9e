"""`immure stop`."""

import argparse
import os

from immure.api import control
from immure.cli.speech import say
from immure.errors import ImmureError
from immure.record.tasks import find_task, is_running, log_path


def main(options: argparse.Namespace) -> int:
    task = find_task(options.task)
    if not is_running(task):
        if options.quarantine:
            raise ImmureError(f"task {task} has ended already, and its private files with it")
        say(f"task {task} has ended already")
        return 0
    control.stop(task, quarantine=options.quarantine)
    if os.path.isdir(evidence := os.path.join(os.path.dirname(log_path(task)), "evidence")):
        say(f"the evidence is in {evidence}")
    return 0
