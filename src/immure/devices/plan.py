"""A site's file and its descriptions, checked against each other. Nothing outside the result exists for a task."""

import os
from typing import Any, NamedTuple

import msgspec

from immure.devices import description, shapes
from immure.devices.description import Part, Place, Surface
from immure.devices.shapes import Shape
from immure.devices.site import Bounds, SafeCommand, Site
from immure.errors import PolicyError
from immure.policy import Policy, document, schema
from immure.policy.devices import READING, tool_name
from immure.policy.tools import Argument, Tool, Tools
from immure.text import did_you_mean
from immure.tools import arguments
from immure.tools.sites import Offer

#: A thing, and one of its properties.
SensorName = tuple[str, str]


class Action(NamedTuple):
    thing: str
    name: str
    part: Part
    place: Place
    bounds: Bounds

    @property
    def tool(self) -> str:
        return tool_name(self.thing, self.name)

    def fault(self, given: dict[str, Any]) -> str | None:
        """By its description. An argument that the site bounds is needed, or the device's own default would pass."""
        fields = self.part.fields()
        for name in sorted(given.keys() - fields.keys()):
            return f"it takes no argument `{name[:100]}`"
        needed = [*self.part.required(), *self.bounds.step, *self.bounds.budget.sum]
        for name in [*needed, *(name for name, check in self.bounds.args.items() if not check.optional)]:
            if name not in given:
                return f"it needs the argument `{name}`"
        found = (
            f"`{name}` {problem}" for name, value in given.items() if (problem := shapes.fault(fields[name], value))
        )
        return next(found, None)

    def payload(self, given: dict[str, Any]) -> bytes:
        if not self.part.fields():
            return b""
        return msgspec.json.encode(given if self.part.shape and self.part.shape.type == "object" else given["value"])

    def offer(self) -> Offer:
        fields = {name: _json_schema(each, self.bounds.args.get(name)) for name, each in self.part.fields().items()}
        said = [self.part.about, "A person at the site must approve each use." * self.bounds.irreversible]
        said += [
            f"`{name}` may be at most {each.most:g} from {each.reading}." for name, each in self.bounds.step.items()
        ]
        whole = {
            "type": "object",
            "properties": fields,
            "required": self.part.required(),
            "additionalProperties": False,
        }
        return Offer(" ".join(filter(None, said)), whole)


class Reading(NamedTuple):
    part: Part
    place: Place


class Plan(NamedTuple):
    site: Site
    #: By the name of their tool.
    actions: dict[str, Action]
    exposed: dict[str, SensorName]
    #: Those, and the ones that only bounds use.
    readings: dict[SensorName, Reading]
    safe: dict[str, list[tuple[Action, dict[str, Any]]]]

    def policy(self) -> Policy:
        """The gateway's own, which every token is under."""
        tools = dict.fromkeys(self.exposed, Tool("read"))
        tools |= {name: Tool("actuate", each.bounds.args, each.bounds.budget) for name, each in self.actions.items()}
        site = self.site
        purpose = f"the devices of the site {site.name}"
        return Policy(
            agent="devices", purpose=purpose, tools=Tools(tools), approvals=site.approvals, record=site.record
        )

    def offer(self, tool: str) -> Offer:
        if tool in self.actions:
            return self.actions[tool].offer()
        part = self.readings[self.exposed[tool]].part
        return Offer(f"{part.about} Gives {part.shape}.".strip(), {"type": "object", "additionalProperties": False})


def _json_schema(shape: Shape, check: Argument | None) -> dict[str, Any]:
    check = check or Argument()
    lowest = max((each for each in (shape.lowest, check.min) if each is not None), default=None)
    highest = min((each for each in (shape.highest, check.max) if each is not None), default=None)
    found: dict[str, Any] = {
        "type": shape.type,
        "minimum": lowest,
        "maximum": highest,
        "enum": check.choices or shape.choices,
    }
    found |= {"maxLength": check.max_length or shape.max_length, "description": shape.unit or None}
    return {key: value for key, value in found.items() if value is not None}


def load(path: str) -> Plan:
    site = schema.convert(document.read(path), Site, base=os.path.dirname(os.path.abspath(path)), origin=path)
    surfaces = {name: description.load(thing.description) for name, thing in site.things.items()}
    try:
        return _Planner(site, surfaces).plan
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None


class _Planner:
    def __init__(self, site: Site, surfaces: dict[str, Surface]) -> None:
        self._surfaces, self.plan = surfaces, Plan(site, {}, {}, {}, {})
        for name, thing in site.things.items():
            for read in thing.read:
                self.plan.exposed[tool_name(name, READING + read)] = self._reading(f"things.{name}.read", (name, read))
            for each, bounds in thing.actions.items():
                action = self._action(f"things.{name}.actions.{each}", name, each, bounds)
                self.plan.actions[action.tool] = action
            self.plan.safe[name] = [self._safe(f"things.{name}.safe", name, each) for each in thing.safe]
        for tool in self.plan.actions.keys() & self.plan.exposed.keys():
            raise ValueError(f"an action and a reading would both be named {tool}")
        for name, client in site.clients.items():
            for each in set(client.things or ()) - site.things.keys():
                raise ValueError(f"clients.{name}.things: there is no thing `{each}`{did_you_mean(each, site.things)}")

    def _usable(self, where: str, name: str, known: dict[str, Part]) -> tuple[Part, Place]:
        if (part := known.get(name)) is None:
            raise ValueError(f"{where}: the description has no `{name}`{did_you_mean(name, known)}")
        if part.gaps:
            raise ValueError(f"{where}: it is unbounded, since {part.gaps[0]}; bound it in the description")
        if part.place is None:
            raise ValueError(f"{where}: `{name}` has no form for JSON over HTTP or MQTT, at a fixed address")
        return part, part.place

    def _reading(self, where: str, name: SensorName) -> SensorName:
        if name[0] not in self._surfaces:
            raise ValueError(f"{where}: there is no thing `{name[0]}`{did_you_mean(name[0], self._surfaces)}")
        self.plan.readings[name] = Reading(*self._usable(where, name[1], self._surfaces[name[0]].readings))
        return name

    def _action(self, where: str, thing: str, name: str, bounds: Bounds) -> Action:
        action = Action(thing, name, *self._usable(where, name, self._surfaces[thing].actions), bounds)
        fields = action.part.fields()
        whole = action.part.shape
        if whole and whole.type == "object" and (whole.choices or whole.one_of):
            raise ValueError(f"{where}: the gateway takes no `enum`, `const` or `oneOf` on an object; bound each field")
        if not all(each.is_scalar for each in fields.values()):
            raise ValueError(f"{where}: the gateway takes only numbers, texts and booleans, alone or in one object")
        for each in {*bounds.args, *bounds.step, *bounds.budget.sum} - fields.keys():
            raise ValueError(f"{where}: it has no argument `{each}`; it has {', '.join(fields) or 'none'}")
        for each in (each for each in bounds.step if fields[each].type not in ("number", "integer")):
            raise ValueError(f"{where}.step: `{each}` is not a number")
        for sensor in bounds.sensors():
            shape = self.plan.readings[self._reading(where, sensor.reading.parts(thing))].part.shape
            if not (shape and shape.is_scalar):
                raise ValueError(f"{where}: the reading {sensor.reading} is not a number, a text or a boolean")
        return action

    def _safe(self, where: str, thing: str, command: SafeCommand) -> tuple[Action, dict[str, Any]]:
        """Its action need not be exposed."""
        action = self.plan.actions.get(tool_name(thing, command.action))
        action = action or self._action(where, thing, command.action, Bounds())
        faults = (arguments.fault(each, command.args.get(name), {}, ()) for name, each in action.bounds.args.items())
        if problem := action.fault(command.args) or next((f"an argument {each}" for each in faults if each), None):
            raise ValueError(f"{where}: {problem}")
        if action.bounds.irreversible:
            raise ValueError(f"{where}: `{command.action}` is irreversible, and a safe state waits for nobody")
        return action, command.args
