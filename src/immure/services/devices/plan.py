"""Check a site's configuration against its devices' Thing Descriptions, and combine them into a `SitePlan`.

A "thing" is a device. A task can reach only the actions and readings that the plan exposes.
"""

import os
from typing import Any, NamedTuple

import msgspec

from immure.errors import PolicyError
from immure.policy import Policy, document, schema
from immure.policy.sections.devices import READING, tool_name
from immure.policy.sections.tools import Argument, Tool, Tools
from immure.services.devices import description, schemas
from immure.services.devices.description import Affordance, Endpoint, Interface
from immure.services.devices.schemas import DataSchema
from immure.services.devices.site import Bounds, SafeCommand, Site
from immure.text import did_you_mean
from immure.tools import arguments
from immure.tools.device_protocol import Offer

#: A device's name, and the name of one of its properties.
SensorName = tuple[str, str]


class PlannedAction(NamedTuple):
    thing: str
    name: str
    affordance: Affordance
    endpoint: Endpoint
    bounds: Bounds

    @property
    def tool(self) -> str:
        return tool_name(self.thing, self.name)

    def fault(self, given: dict[str, Any]) -> str | None:
        """Return what is wrong with the arguments. A bounded one is required: the device's default is unchecked."""
        fields = self.affordance.fields()
        if unknown := given.keys() - fields.keys():
            return f"it takes no argument `{min(unknown)[:100]}`"
        needed = [*self.affordance.required(), *self.bounds.step, *self.bounds.budget.sum]
        for name in [*needed, *(name for name, check in self.bounds.args.items() if not check.optional)]:
            if name not in given:
                return f"it needs the argument `{name}`"
        for name, value in given.items():
            if problem := schemas.fault(fields[name], value):
                return f"`{name}` {problem}"
        return None

    def payload(self, given: dict[str, Any]) -> bytes:
        if not self.affordance.fields():
            return b""
        is_object = self.affordance.shape and self.affordance.shape.type == "object"
        return msgspec.json.encode(given if is_object else given["value"])

    def offer(self) -> Offer:
        fields = {
            name: _json_schema(each, self.bounds.args.get(name)) for name, each in self.affordance.fields().items()
        }
        sentences = [self.affordance.about] if self.affordance.about else []
        if self.bounds.irreversible:
            sentences.append("A person at the site must approve each use.")
        sentences += [
            f"`{name}` may be at most {each.most:g} from {each.reading}." for name, each in self.bounds.step.items()
        ]
        input_schema = {
            "type": "object",
            "properties": fields,
            "required": self.affordance.required(),
            "additionalProperties": False,
        }
        return Offer(" ".join(sentences), input_schema)


class Reading(NamedTuple):
    affordance: Affordance
    endpoint: Endpoint


class SitePlan(NamedTuple):
    site: Site
    #: The actions, by the name of their tool.
    actions: dict[str, PlannedAction]
    exposed: dict[str, SensorName]
    #: The exposed readings, and those that only bounds use.
    readings: dict[SensorName, Reading]
    safe: dict[str, list[tuple[PlannedAction, dict[str, Any]]]]

    def policy(self) -> Policy:
        """Return the gateway's own policy, which bounds what any task's token can allow."""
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
        affordance = self.readings[self.exposed[tool]].affordance
        about = f"{affordance.about} Gives {affordance.shape}.".strip()
        return Offer(about, {"type": "object", "additionalProperties": False})


def _json_schema(shape: DataSchema, check: Argument | None) -> dict[str, Any]:
    check = check or Argument()
    lowest = max((each for each in (shape.lowest, check.min) if each is not None), default=None)
    highest = min((each for each in (shape.highest, check.max) if each is not None), default=None)
    found: dict[str, Any] = {
        "type": shape.type,
        "minimum": lowest,
        "maximum": highest,
        "enum": check.choices or shape.choices,
        "maxLength": check.max_length or shape.max_length,
        "description": shape.unit or None,
    }
    return {key: value for key, value in found.items() if value is not None}


def load(path: str) -> SitePlan:
    site = schema.convert(document.read(path), Site, base=os.path.dirname(os.path.abspath(path)), origin=path)
    interfaces = {name: description.load(thing.description) for name, thing in site.things.items()}
    try:
        return _Planner(site, interfaces).plan
    except ValueError as error:
        raise PolicyError(f"{path}: {error}") from None


class _Planner:
    def __init__(self, site: Site, interfaces: dict[str, Interface]) -> None:
        self._interfaces = interfaces
        self.plan = SitePlan(site, {}, {}, {}, {})
        for name, thing in site.things.items():
            for read in thing.read:
                self.plan.exposed[tool_name(name, READING + read)] = self._reading(f"things.{name}.read", (name, read))
            for each, bounds in thing.actions.items():
                action = self._action(f"things.{name}.actions.{each}", name, each, bounds)
                self.plan.actions[action.tool] = action
            self.plan.safe[name] = [self._safe(f"things.{name}.safe", name, each) for each in thing.safe]
        if shared := self.plan.actions.keys() & self.plan.exposed.keys():
            raise ValueError(f"an action and a reading would both be named {min(shared)}")
        for name, client in site.clients.items():
            for each in set(client.things or ()) - site.things.keys():
                raise ValueError(f"clients.{name}.things: there is no thing `{each}`{did_you_mean(each, site.things)}")

    def _usable(self, key: str, name: str, known: dict[str, Affordance]) -> tuple[Affordance, Endpoint]:
        if (affordance := known.get(name)) is None:
            raise ValueError(f"{key}: the description has no `{name}`{did_you_mean(name, known)}")
        if affordance.gaps:
            raise ValueError(f"{key}: it is unbounded, since {affordance.gaps[0]}; bound it in the description")
        if affordance.endpoint is None:
            raise ValueError(f"{key}: `{name}` has no form for JSON over HTTP or MQTT, at a fixed address")
        return affordance, affordance.endpoint

    def _reading(self, key: str, name: SensorName) -> SensorName:
        if name[0] not in self._interfaces:
            raise ValueError(f"{key}: there is no thing `{name[0]}`{did_you_mean(name[0], self._interfaces)}")
        self.plan.readings[name] = Reading(*self._usable(key, name[1], self._interfaces[name[0]].readings))
        return name

    def _action(self, key: str, thing: str, name: str, bounds: Bounds) -> PlannedAction:
        action = PlannedAction(thing, name, *self._usable(key, name, self._interfaces[thing].actions), bounds)
        fields = action.affordance.fields()
        input_schema = action.affordance.shape
        if input_schema and input_schema.type == "object" and (input_schema.choices or input_schema.one_of):
            raise ValueError(f"{key}: the gateway takes no `enum`, `const` or `oneOf` on an object; bound each field")
        if not all(each.is_scalar for each in fields.values()):
            raise ValueError(f"{key}: the gateway takes only numbers, texts and booleans, alone or in one object")
        if unknown := {*bounds.args, *bounds.step, *bounds.budget.sum} - fields.keys():
            raise ValueError(f"{key}: it has no argument `{min(unknown)}`; it has {', '.join(fields) or 'none'}")
        for each in bounds.step:
            if fields[each].type not in ("number", "integer"):
                raise ValueError(f"{key}.step: `{each}` is not a number")
        for sensor in bounds.sensors():
            shape = self.plan.readings[self._reading(key, sensor.reading.parts(thing))].affordance.shape
            if not (shape and shape.is_scalar):
                raise ValueError(f"{key}: the reading {sensor.reading} is not a number, a text or a boolean")
        return action

    def _safe(self, key: str, thing: str, command: SafeCommand) -> tuple[PlannedAction, dict[str, Any]]:
        """Check a safe command, whose action need not be exposed to tasks."""
        action = self.plan.actions.get(tool_name(thing, command.action))
        action = action or self._action(key, thing, command.action, Bounds())
        faults = (arguments.fault(each, command.args.get(name), {}, ()) for name, each in action.bounds.args.items())
        if problem := action.fault(command.args) or next((f"an argument {each}" for each in faults if each), None):
            raise ValueError(f"{key}: {problem}")
        if action.bounds.irreversible:
            raise ValueError(f"{key}: `{command.action}` is irreversible, and a safe state waits for nobody")
        return action, command.args
