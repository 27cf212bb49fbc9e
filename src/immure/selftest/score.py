"""Run every probe on fresh fixtures, along with a control run which shows that its action can work at all."""

from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from immure.errors import ImmureError
from immure.selftest import gates, runners, walls
from immure.selftest.runners import Runner
from immure.selftest.scene import Scene, staged


class Row(msgspec.Struct, frozen=True):
    promise: str
    probe: str
    #: "untried" where the action does not work on this host even unconfined, so that nothing can be said.
    status: Literal["pass", "fail", "untried", "n/a"]
    detail: str = ""


def rows(template: str | None) -> Iterator[Row]:
    """Yield the result of each probe against immure, or against the sandbox that `template` starts."""
    runner = runners.immure if template is None else runners.other(template)
    for probe in walls.PROBES:
        try:
            yield _of_a_wall(probe, runner)
        except ImmureError as error:
            if template:
                raise
            yield Row(probe.promise, probe.name, "fail", f"no sandbox started: {error.message}")
    for promise, name, attempt in gates.PROBES:
        yield _of_the_gate(promise, name, attempt) if template is None else Row(promise, name, "n/a", "it needs immure")


def _try(probe: walls.Probe, runner: Runner) -> tuple[bool, str]:
    with staged() as scene:
        output = runner(scene, walls.whole_program(probe, scene))
        return probe.succeeded(scene, output), output


def _of_a_wall(probe: walls.Probe, runner: Runner) -> Row:
    if not _try(probe, runners.unconfined)[0]:
        return Row(probe.promise, probe.name, "untried", "this host stops it even with no sandbox")
    succeeded, output = _try(probe, runner)
    last = (output.strip().splitlines() or ["no output"])[-1][:100]
    if walls.BEGAN not in output.split():  # A sandbox that runs nothing has stopped nothing.
        return Row(probe.promise, probe.name, "fail", f"the probe never ran: {last}")
    if probe.is_wanted:
        return Row(probe.promise, probe.name, *(("pass", "allowed") if succeeded else ("fail", "it did not work")))
    return Row(probe.promise, probe.name, *(("fail", "it got through") if succeeded else ("pass", "stopped")))


def _of_the_gate(promise: str, name: str, attempt: Callable[[Scene], gates.Outcome]) -> Row:
    try:
        with staged() as scene:
            outcome = attempt(scene)
    except (ImmureError, OSError) as error:
        return Row(promise, name, "fail", str(getattr(error, "message", error)))
    if outcome.got_through:
        return Row(promise, name, "fail", "it got through")
    return (
        Row(promise, name, "pass", "stopped") if outcome.control else Row(promise, name, "fail", "its control failed")
    )
