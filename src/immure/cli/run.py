"""`immure run`."""

import argparse
import os
import time

import msgspec

from immure import text
from immure.api.lifetime import Lifetime
from immure.api.result import Result
from immure.cli.flags import policy_from
from immure.cli.report import report_to
from immure.cli.speech import say
from immure.errors import Denied, SandboxGone
from immure.walls.diagnosis import require_linux
from immure.walls.limits import Settled

_DENIALS_SHOWN = 10


def main(options: argparse.Namespace) -> int:
    policy = policy_from(options)
    require_linux()
    from immure.api.job import Launch
    from immure.api.session import Session
    from immure.cli.foreground import run_in_foreground

    with report_to(options.report) as report:
        task = Lifetime(policy, logs=False)
        said, failed, held = 0, True, None
        try:
            session = Session.open(task, start=_current_folder())
            said, held = len(task.notices), session.held
            for notice in task.notices:
                if notice.kind != "installation":
                    say(str(notice))
            result = run_in_foreground(session, Launch.of(options.command, None, None, None))
            failed = result.exit_code != 0
        except (Denied, SandboxGone):
            if task.stopped:
                result = Result(137, "stopped")
            elif time.monotonic() < task.deadline:
                raise
            else:
                say("the time limit passed before the command started")
                result = Result(124, "time", limits_hit=("time",))
        else:
            _summarise(result, session.cell.limits)
        finally:
            task.close()
            for number, notice in enumerate(task.notices):
                # Why immure's own folder is read-only matters only if something went wrong.
                if failed if notice.kind == "installation" else number >= said:
                    say(str(notice))
        report({"task": task.record.task, **result.report(), "notices": msgspec.to_builtins(task.notices)})
    if held:
        from immure.cli.review import offer

        offer(held)
    return result.exit_code


def _current_folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _summarise(result: Result, limits: Settled) -> None:
    for denial in result.denials[:_DENIALS_SHOWN]:
        times = f" ({denial.count} times)" if denial.count > 1 else ""
        say(f"denied {denial.resource}{times}: {denial.reason}", fix=denial.fix)
    if more := result.denials[_DENIALS_SHOWN:]:
        say(f"and {len(more)} more denials, which `immure log last` shows")
    for name in result.limits_hit:
        amount = getattr(limits, name).amount
        shown = text.size(amount) if name in ("memory", "disk") else f"{amount:g}{'s' if name == 'time' else ''}"
        if name != "cpus":  # Being slowed down is what that limit is for.
            what = "the command was killed at" if result.ended == name else "the command reached"
            say(f"{what} the {name} limit of {shown}", fix=f"raise it with --{name}")
