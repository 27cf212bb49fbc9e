"""The bounds that rest on the hour and on readings. It does no I/O."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from immure.devices import shapes
from immure.devices.plan import Action, Plan, SensorName
from immure.devices.site import Interlock, Step
from immure.devices.wires import Heard
from immure.gate import Denial
from immure.policy.tools import Argument
from immure.tools import arguments
from immure.tools.arguments import Exact


class Scene(NamedTuple):
    plan: Plan
    heard: Mapping[SensorName, Heard | None]
    #: For each thing, when its last command was over.
    settles: Mapping[str, float]
    #: On the monotonic clock.
    now: float

    def value(self, thing: str, sensor: Step | Interlock) -> Any:
        """None if it is missing, stale, or not what its description says."""
        name = sensor.reading.parts(thing)
        heard, shape = self.heard.get(name), self.plan.readings[name].part.shape
        if not (heard and shape) or heard.at < oldest(sensor, thing, self.settles, self.now):
            return None
        return None if shapes.fault(shape, heard.value) else heard.value


def oldest(sensor: Step | Interlock, thing: str, settles: Mapping[str, float], now: float) -> float:
    """When a reading must be from. One from before its thing's last command says nothing of the present."""
    return max(now - sensor.fresh, settles.get(sensor.reading.parts(thing)[0], now - sensor.fresh))


def by_hours(action: Action, local: datetime) -> Denial | None:
    if (hours := action.bounds.hours) and not any(each.has(f"{local:%H:%M}") for each in hours):
        return Denial(action.tool, "hours", f"it is allowed only during {', '.join(hours)}, and it is {local:%H:%M}")
    return None


def by_readings(action: Action, given: Mapping[str, Any], scene: Scene) -> Iterator[Denial]:
    """A reason gives no reading: the task may have no grant for it."""
    for sensor in action.bounds.sensors():
        if scene.value(action.thing, sensor) is None:
            yield Denial(action.tool, "stale", f"there is no reading of {sensor.reading} that is fresh enough")
            return
    for interlock in action.bounds.interlocks:
        if problem := arguments.fault(interlock.check(), scene.value(action.thing, interlock), {}, ()):
            yield Denial(action.tool, "interlock", f"the reading {interlock.reading} {problem}")
    for name, step in action.bounds.step.items():
        start, end, most = map(arguments.amount, (scene.value(action.thing, step), given[name], step.most))
        if start is None or end is None or most is None or not -most <= end - start <= most:
            yield Denial(action.tool, "step", f"`{name}` is more than {step.most:g} from {step.reading}")


def towards(action: Action, goal: Mapping[str, Any], scene: Scene) -> dict[str, Any]:
    """As near to the goal as one step allows."""
    given = dict(goal)
    for name, step in action.bounds.step.items():
        start, end, most = map(arguments.amount, (scene.value(action.thing, step), goal[name], step.most))
        if start is not None and end is not None and most is not None and not -most <= end - start <= most:
            reached = _one_step(action, name, start, end, most)
            given[name] = int(reached) if reached == int(reached) else float(reached)
    return given


def _one_step(action: Action, name: str, start: Exact, end: Exact, most: Exact) -> Exact:
    shape = action.part.fields()[name]
    if choices := (action.bounds.args.get(name) or Argument()).choices or shape.choices:
        amounts = (
            each for each in map(arguments.amount, choices) if each is not None and -most <= each - start <= most
        )
        nearer = [each for each in amounts if start < each < end or end < each < start]
        return (max if end > start else min)(nearer, default=end)  # With none, the step's own check refuses.
    reached = start + most if end > start else start - most
    if grain := arguments.amount(shape.multiple_of) or (1 if shape.type == "integer" else None):
        return grain * (reached // grain if end > start else -(-reached // grain))
    return reached
