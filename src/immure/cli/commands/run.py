"""`immure run`."""

import argparse
import os
import time
from collections.abc import Iterable

import msgspec

from immure import text
from immure.cli.flags import policy_from
from immure.cli.messages import say
from immure.cli.report import report_to
from immure.errors import Denied, SandboxGone
from immure.network.terms import QUIET
from immure.policy import Policy
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.results import Result
from immure.walls.diagnosis import require_linux
from immure.walls.limits.limits import ResolvedLimits

_DENIALS_SHOWN = 10


def main(options: argparse.Namespace) -> int:
    return run(policy_from(options), options.command, options)


def run(policy: Policy, command: list[str], options: argparse.Namespace) -> int:
    """Run a command in the foreground, say what it was refused, and return its exit status."""
    require_linux()
    from immure.cli.terminal.descriptors import Descriptors
    from immure.cli.terminal.foreground import run_in_foreground
    from immure.runtime.features.workspace import Workspace
    from immure.runtime.launch import Launch

    further = Descriptors(command, options.fd, [*options.policy, options.report or ""])
    with report_to(options.report) as report:
        task = start_task(policy, logs=False)
        printed, failed, held = 0, True, None
        try:
            sandbox = start_sandbox(task, current_folder())
            printed = len(task.notices)
            held = sandbox.feature(Workspace).held
            for notice in task.notices:
                if notice.kind != "installation":
                    say(str(notice))
            launch = Launch.of(command, None, None, None)
            result = run_in_foreground(sandbox, launch, policy.terminal.allow, further)
            failed = result.exit_code != 0
            for notice in further.notices():
                task.tell(notice)
        except (Denied, SandboxGone):
            if task.stopped:
                result = Result(137, "stopped")
            elif time.monotonic() < task.deadline:
                raise
            else:
                say("the time limit passed before the command started")
                result = Result(124, "time", limits_hit=("time",))
        else:
            _summarise(result, sandbox.limits, task.scope.ceilings)
        finally:
            task.close()
            for number, notice in enumerate(task.notices):
                # The notice that immure's own folder is read-only is shown only if the command failed.
                is_due = failed if notice.kind == "installation" else number >= printed
                if is_due:
                    say(str(notice))
        report({"task": task.record.task, **result.report(), "notices": msgspec.to_builtins(task.notices)})
    if held and held.exists and held.has_uppers:
        from immure.cli.commands.review import offer

        offer(held)
    return result.exit_code


def current_folder() -> str | None:
    """Return the current folder, or None if it has been removed."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _summarise(result: Result, limits: ResolvedLimits, ceilings: Iterable[Policy]) -> None:
    # A call to one of `quiet_hosts` is worth a word only if it may be why the command failed.
    denials = [each for each in result.denials if each.rule != QUIET or result.exit_code]
    for denial in denials[:_DENIALS_SHOWN]:
        times = f" ({denial.count} times)" if denial.count > 1 else ""
        say(f"denied {denial.resource}{times}: {denial.reason}", fix=denial.fix)
    if more := denials[_DENIALS_SHOWN:]:
        say(f"and {len(more)} more denials, which `immure log last` shows")
    for name in result.limits_hit:
        amount = getattr(limits, name).amount
        if name != "cpus":  # The CPU limit only throttles, so reaching it is not worth reporting.
            what = "the command was killed at" if result.ended == name else "the command reached"
            most = {each.source: value for each in ceilings if (value := getattr(each.limits, name))}
            raised = min([2 * amount, *most.values()])
            fix = f"raise it with --{name} {_spelt(name, raised)}"
            if raised <= amount:  # A ceiling (a policy that limits this one) caps it, and no flag can exceed that.
                fix = f"raise `limits.{name}` in {min(most, key=most.__getitem__)}"
            say(f"{what} the {name} limit of {_spelt(name, amount)}", fix=fix)


def _spelt(limit: str, amount: float) -> str:
    """Format an amount in the syntax of the limit's flag."""
    return text.size(amount) if limit in ("memory", "disk") else f"{amount:g}{'s' if limit == 'time' else ''}"
