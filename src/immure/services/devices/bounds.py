"""Check a device action against the site's limits that depend on the time of day or on sensor readings, without I/O.

An interlock requires a reading to have a certain value or range. A step limits how far an argument may be from a
reading.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from immure.gate import Denial
from immure.policy.sections.tools import Argument
from immure.services.devices import schemas
from immure.services.devices.plan import PlannedAction, SensorName, SitePlan
from immure.services.devices.site import Interlock, Step
from immure.services.devices.transports import Sample
from immure.tools import arguments
from immure.tools.arguments import Exact


class Conditions(NamedTuple):
    plan: SitePlan
    samples: Mapping[SensorName, Sample | None]
    #: For each device, the time after which its last command could no longer take effect.
    settles: Mapping[str, float]
    #: The present time, on the monotonic clock.
    now: float

    def value(self, thing: str, sensor: Step | Interlock) -> Any:
        """Return a sensor's value, or None if it is missing, stale, or does not fit its description."""
        name = sensor.reading.parts(thing)
        sample = self.samples.get(name)
        shape = self.plan.readings[name].affordance.shape
        if not (sample and shape) or sample.at < oldest(sensor, thing, self.settles, self.now):
            return None
        return None if schemas.fault(shape, sample.value) else sample.value


def oldest(sensor: Step | Interlock, thing: str, settles: Mapping[str, float], now: float) -> float:
    """Return the earliest time of a usable reading, which is never before its device's last command."""
    return max(now - sensor.fresh, settles.get(sensor.reading.parts(thing)[0], now - sensor.fresh))


def by_hours(action: PlannedAction, local: datetime) -> Denial | None:
    if (hours := action.bounds.hours) and not any(each.has(f"{local:%H:%M}") for each in hours):
        return Denial(action.tool, "hours", f"it is allowed only during {', '.join(hours)}, and it is {local:%H:%M}")
    return None


def by_readings(action: PlannedAction, given: Mapping[str, Any], conditions: Conditions) -> Iterator[Denial]:
    """Check interlocks and steps. No denial quotes a reading, since the task may have no grant for it."""
    for sensor in action.bounds.sensors():
        if conditions.value(action.thing, sensor) is None:
            yield Denial(action.tool, "stale", f"there is no reading of {sensor.reading} that is fresh enough")
            return
    for interlock in action.bounds.interlocks:
        if problem := arguments.fault(interlock.check(), conditions.value(action.thing, interlock), {}, ()):
            yield Denial(action.tool, "interlock", f"the reading {interlock.reading} {problem}")
    for name, step in action.bounds.step.items():
        start, end, most = map(arguments.amount, (conditions.value(action.thing, step), given[name], step.most))
        if start is None or end is None or most is None or not -most <= end - start <= most:
            yield Denial(action.tool, "step", f"`{name}` is more than {step.most:g} from {step.reading}")


def towards(action: PlannedAction, goal: Mapping[str, Any], conditions: Conditions) -> dict[str, Any]:
    """Return the arguments that come as near to the goal as one step allows."""
    given = dict(goal)
    for name, step in action.bounds.step.items():
        start, end, most = map(arguments.amount, (conditions.value(action.thing, step), goal[name], step.most))
        if start is not None and end is not None and most is not None and not -most <= end - start <= most:
            reached = _one_step(action, name, start, end, most)
            given[name] = int(reached) if reached == int(reached) else float(reached)
    return given


def _one_step(action: PlannedAction, name: str, start: Exact, end: Exact, most: Exact) -> Exact:
    shape = action.affordance.fields()[name]
    if choices := (action.bounds.args.get(name) or Argument()).choices or shape.choices:
        amounts = [each for each in map(arguments.amount, choices) if each is not None]
        if end > start:  # If no choice is in reach, the step's own check refuses `end`.
            return max((each for each in amounts if start < each < end and each - start <= most), default=end)
        return min((each for each in amounts if end < each < start and start - each <= most), default=end)
    reached = start + most if end > start else start - most
    if increment := arguments.amount(shape.multiple_of) or (1 if shape.type == "integer" else None):
        return increment * (reached // increment if end > start else -(-reached // increment))
    return reached
