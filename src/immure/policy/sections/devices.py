"""`[[devices]]`: the physical devices that a task may read and operate. To the gate, each reading or action is a tool.

A *thing* is one device, and a *site* is the gateway through which it is reached, with the key to that gateway.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

import msgspec

from immure.policy import joins, keys
from immure.policy.keys import Finding, Key, Pair, PolicySection
from immure.policy.sections.secrets import Endpoint, Stored
from immure.policy.sections.servers import SEPARATOR
from immure.policy.sections.tools import Arguments, Tool, ToolBudget, Tools
from immure.policy.values import HostPath, Labels, Table

#: The prefixes that turn a property's name into the names of the tools that read it and set it.
READING, SETTING = "read_", "set_"

_AS_TOOLS = "Each reading and each action is compared as a tool."
_WITH_GATEWAY = Key("`gateway` compares it.", join=joins.require_equal, portable="A cluster has no devices.")


class Name(str):
    @classmethod
    def read(cls, value: object) -> Self:
        if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]|_(?=[A-Za-z0-9])){0,49}", value):
            rule = "use up to 50 letters, digits, dashes and single underscores"
            raise ValueError(f"{str(value)[:100]!r} is not a name: {rule}")
        return cls(value)


def tool_name(thing: str, what: str) -> str:
    return f"{thing}{SEPARATOR}{what}"


class ActionGrant(PolicySection, frozen=True):
    args: Arguments = msgspec.field(default_factory=Arguments)
    budget: ToolBudget = msgspec.field(default_factory=ToolBudget)
    ask: Annotated[bool, Key(_AS_TOOLS, join=joins.greatest)] = False

    compared_elsewhere = _AS_TOOLS


class ActionGrants(Table[ActionGrant]):
    section = ActionGrant
    most = 100
    read_name = Name.read


def _site_widens(pair: "Pair[DeviceGrant]") -> Iterator[str]:
    if pair.new.site != pair.old.site:
        yield f"it has the device {pair.subject}, at another site or with another key"


def _site_within(pair: "Pair[DeviceGrant]") -> Iterator[str]:
    """Report a site that differs from the outer policy's. A child may omit it, and a ceiling may leave it open."""
    new, old = pair.new, pair.old
    agrees = old.gateway in (None, new.gateway) if pair.comparison.is_ceiling else old.site == new.site
    if new.gateway and not agrees:
        yield f"{pair.comparison.old_name} has another site or key for it"


class DeviceGrant(PolicySection, frozen=True):
    thing: Annotated[Name, Key("Entries are paired by it, and one without a partner is a finding.")]
    #: The site's gateway, the key to it and its certificate authority. Only a root task needs these three.
    gateway: Annotated[Endpoint | None, Key(_site_widens, _site_within, joins.require_equal)] = None
    key: Annotated[Stored | None, _WITH_GATEWAY] = None
    ca: Annotated[HostPath | None, _WITH_GATEWAY] = None
    read: tuple[Name, ...] = ()
    actions: ActionGrants = msgspec.field(default_factory=ActionGrants)
    labels: Labels = ()
    accepts: Labels = ()

    compared_elsewhere = _AS_TOOLS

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


def _compare_devices(pair: "Pair[Any]") -> Iterator[Finding]:
    old = {grant.thing: grant for grant in pair.old.devices}
    for number, grant in enumerate(pair.new.devices):
        if grant.thing in old:
            yield from pair.descend(grant, old[grant.thing], f"[{number}]", grant.thing)
        else:
            yield pair.new_entry(f"[{number}]", f"it has the device {grant.thing}", f"does not grant `{grant.thing}`")


DEVICES = Key(
    _compare_devices, join=joins.entries(lambda grant: grant["thing"], DeviceGrant.join), portable=keys.node_state
)


def with_tools_of(grants: Sequence[DeviceGrant], tools: Tools, servers: Sequence[str]) -> Tools:
    """Return `tools` with those of the devices. Raises ValueError where two would have one name."""
    found = dict(tools)
    names = [*servers, *(grant.thing for grant in grants)]
    for grant in grants:
        if names.count(grant.thing) > 1:
            raise ValueError(f"devices: `{grant.thing}` is granted twice, or is also the name of an MCP server")
        for name, tool in grant.tools():
            if found.setdefault(name, tool) != tool:
                raise ValueError(f"tools.{name} is also granted under [[devices]]; keep that one")
    return Tools(found)
