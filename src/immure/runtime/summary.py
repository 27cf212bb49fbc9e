"""What a person is told when a command ends: what it was refused, and which limits it reached."""

from collections.abc import Iterable, Iterator

from immure import text
from immure.network.terms import QUIET
from immure.policy import Policy
from immure.runtime.results import Result
from immure.walls.limits.limits import ResolvedLimits

_DENIALS_SHOWN = 10


def remarks(
    result: Result, limits: ResolvedLimits, ceilings: Iterable[Policy], task: str = "last", subject: str = "the command"
) -> Iterator[tuple[str, str | None]]:
    """Yield each message, and its fix. `task` is what the advice calls the task."""
    # A call to one of `quiet_hosts` is worth a word only if it may be why the command failed.
    denials = [each for each in result.denials if each.rule != QUIET or result.exit_code]
    for denial in denials[:_DENIALS_SHOWN]:
        times = f" ({denial.count} times)" if denial.count > 1 else ""
        yield f"denied {denial.resource}{times}: {denial.reason}", denial.fix
    if more := denials[_DENIALS_SHOWN:]:
        yield f"and {len(more)} more denials, which `immure log {task}` shows", None
    for name in result.limits_hit:
        if name == "cpus" or not (limit := getattr(limits, name)):  # The CPU limit only throttles.
            continue
        what = f"{subject} was killed at" if result.ended == name else f"{subject} reached"
        most = {each.source: value for each in ceilings if (value := getattr(each.limits, name))}
        raised = min([2 * limit.amount, *most.values()])
        fix = f"raise it with --{name} {_spelt(name, raised)}"
        if raised <= limit.amount:  # A ceiling (a policy that limits this one) caps it, and no flag can exceed that.
            fix = f"raise `limits.{name}` in {min(most, key=most.__getitem__)}"
        yield f"{what} the {name} limit of {_spelt(name, limit.amount)}", fix


def _spelt(limit: str, amount: float) -> str:
    """Format an amount in the syntax of the limit's flag."""
    return text.size(amount) if limit in ("memory", "disk") else f"{amount:g}{'s' if limit == 'time' else ''}"
