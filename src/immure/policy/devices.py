"""`[[devices]]`: what a task may read and do at a site. To the gate, each reading and each action is a tool."""

import re
from collections.abc import Iterator, Sequence
from typing import Self

import msgspec

from immure.policy.schema import Section
from immure.policy.secrets import Endpoint, Stored
from immure.policy.servers import JOINT
from immure.policy.tools import Arguments, Tool, ToolBudget, Tools
from immure.policy.values import HostPath, Labels, Table

#: What comes before a property's name, in the name of its tool.
READING, SETTING = "read_", "set_"


class Name(str):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]|_(?=[A-Za-z0-9])){0,49}", value):
            rule = "use up to 50 letters, digits, dashes and single underscores"
            raise ValueError(f"{str(value)[:100]!r} is not a name: {rule}")
        return cls(value)


def tool_name(thing: str, what: str) -> str:
    return f"{thing}{JOINT}{what}"


class ActionGrant(Section, frozen=True):
    args: Arguments = msgspec.field(default_factory=Arguments)
    budget: ToolBudget = msgspec.field(default_factory=ToolBudget)
    ask: bool = False


class ActionGrants(Table[ActionGrant]):
    section, most, read_name = ActionGrant, 100, Name.read


class DeviceGrant(Section, frozen=True):
    thing: Name
    #: Only a root task needs these three.
    gateway: Endpoint | None = None
    key: Stored | None = None
    ca: HostPath | None = None
    read: tuple[Name, ...] = ()
    actions: ActionGrants = msgspec.field(default_factory=ActionGrants)
    labels: Labels = ()
    accepts: Labels = ()

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(listed := table.get("actions"), list) and all(isinstance(each, str) for each in listed):
            table["actions"] = {name: {} for name in listed}

    def __post_init__(self) -> None:
        if not (self.read or self.actions):
            raise ValueError("it grants nothing; give `read`, `actions` or both")
        if bool(self.gateway) != bool(self.key) or (self.ca and not self.gateway):
            raise ValueError("`gateway` and `key` go together")

    @property
    def site(self) -> tuple[str | None, Stored | None, str | None]:
        return self.gateway, self.key, self.ca

    def tools(self) -> Iterator[tuple[str, Tool]]:
        for reading in self.read:
            yield tool_name(self.thing, READING + reading), Tool("read", labels=self.labels, accepts=self.accepts)
        for name, each in self.actions.items():
            tool = Tool("actuate", each.args, each.budget, self.labels, self.accepts, ask=each.ask)
            yield tool_name(self.thing, name), tool


def with_tools_of(grants: Sequence[DeviceGrant], tools: Tools, servers: Sequence[str]) -> Tools:
    """Raises ValueError where two things would have one name."""
    found, things = dict(tools), [*servers, *(grant.thing for grant in grants)]
    for grant in grants:
        if things.count(grant.thing) > 1:
            raise ValueError(f"devices: `{grant.thing}` is granted twice, or is also the name of an MCP server")
        for name, tool in grant.tools():
            if found.setdefault(name, tool) != tool:
                raise ValueError(f"tools.{name} is also granted under [[devices]]; keep that one")
    return Tools(found)
