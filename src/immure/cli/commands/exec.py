"""`immure exec`. It is run often and for little, so it imports almost nothing: the supervisor does the work."""

from __future__ import annotations

import contextlib
import os
import sys

from immure.cli import current_folder
from immure.cli.messages import say
from immure.cli.report import report_to
from immure.errors import ImmureError

TYPE_CHECKING = False
if TYPE_CHECKING:
    import argparse


def main(options: argparse.Namespace) -> int:
    if sys.platform != "linux":
        from immure.walls.diagnosis import require_linux

        require_linux()
    from immure.cli.terminal.descriptors import Descriptors
    from immure.cli.terminal.foreground import run_in_foreground
    from immure.cli.terminal.remote import OthersSandbox
    from immure.record.tasks import find_running

    env = _variables(options.env)
    further = Descriptors(options.command, options.fd, [options.report or ""])
    task = find_running(options.task)
    shell = {
        "name": task if options.task == "last" else options.task,
        "folder": current_folder(),
        "terminal_env": _terminal_variables(),
        "passed": [each for each in options.env if "=" not in each],
    }
    launch = {"argv": options.command, "env": env, "cwd": options.cwd}
    if options.user is not None:
        launch["user"] = options.user
    with (
        report_to(options.report) as report,
        contextlib.closing(OthersSandbox(task, options.service or options.sandbox, launch, shell)) as target,
    ):
        try:
            run_in_foreground(target, further)
        except ValueError as error:  # The supervisor has found the command malformed, or too long.
            raise ImmureError(str(error)) from None
        for subject, message in further.notices():
            say(f"{subject} {message}")
        for message, fix in target.remarks:
            say(message, fix=fix)
        report({"task": task, **target.result})
    status: int = target.result["exit_code"]
    return status


def _variables(flags: list[str]) -> dict[str, str]:
    """Return the variables that `--env` sets or passes in. One that is to be passed in and is not set is left out."""
    given: dict[str, str | None] = {}
    for flag in flags:
        name, has_value, text = flag.partition("=")
        if not name:
            raise ImmureError(f"--env {flag}: that has no name", fix="write NAME or NAME=VALUE")
        value = text if has_value else os.environ.get(name)
        if given.setdefault(name, value) != value:
            raise ImmureError(f"--env: {name} was given twice", fix="keep the one that you mean")
    return {name: value for name, value in given.items() if value is not None}


def _terminal_variables() -> dict[str, str]:
    """Return what describes this terminal. The sandbox's own variables describe the one in which it was started."""
    names = ("TERM", "COLORTERM") if any(map(os.isatty, range(3))) else ()
    return {name: os.environ[name] for name in names if name in os.environ}
