"""The configuration file of a device site: which devices ("things") are exposed, to whom, and within which bounds."""

import re
import zoneinfo
from typing import Annotated, Any, Literal, Self

import msgspec

from immure.policy.schema import Section
from immure.policy.sections.basic import Approvals, Recording
from immure.policy.sections.devices import Name
from immure.policy.sections.secrets import Stored
from immure.policy.sections.tools import Argument, Arguments, ToolBudget, read_name
from immure.policy.values import Duration, HostPath, Table

_FRESH = Duration(10)


class Hours(str):
    """A span of the day, such as "07:00-22:00", which may run past midnight."""

    @classmethod
    def read(cls, value: object) -> Self:
        clock = r"\s*([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)\s*"
        match = re.fullmatch(f"{clock}[-\u2013]{clock}", value) if isinstance(value, str) else None
        if not match or (int(match[1]), match[2]) == (int(match[3]), match[4]):
            raise ValueError(f'{value!r} is not a span of the day; write it like "07:00-22:00"')
        return cls("{:0>2}:{}-{:0>2}:{}".format(*match.groups()))

    def has(self, clock: str) -> bool:
        start, end = self.split("-")
        return start <= clock < end if start < end else clock >= start or clock < end


class Zone(str):
    @classmethod
    def read(cls, value: object) -> Self:
        try:
            return cls(zoneinfo.ZoneInfo(str(value).strip()).key)
        except (ValueError, LookupError, OSError):
            raise ValueError(f'{value!r} is not a time zone that this machine knows, such as "Europe/Oslo"') from None


class Sensor(str):
    """The name of a reading: `property` for one of the same device, or `thing.property` for another's."""

    @classmethod
    def read(cls, value: object) -> Self:
        return cls(".".join(map(Name.read, value.split(".", 1) if isinstance(value, str) else [value])))

    def parts(self, own: str) -> tuple[str, str]:
        thing, _, name = self.rpartition(".")
        return thing or own, name


class Step(Section, frozen=True):
    """A limit on how far an argument may be from a current reading."""

    most: Annotated[float, msgspec.Meta(gt=0, le=1e300)]
    reading: Sensor = msgspec.field(name="from")
    fresh: Duration = _FRESH


class Steps(Table[Step]):
    section = Step
    most = 20
    read_name = staticmethod(read_name)


class Interlock(Section, frozen=True):
    """A condition that a reading must meet before an action is allowed."""

    reading: Sensor
    equals: str | bool | int | float | None = msgspec.field(default=None, name="is")
    min: int | float | None = None
    max: int | float | None = None
    fresh: Duration = _FRESH

    def __post_init__(self) -> None:
        if self.check() == Argument():
            raise ValueError("it needs `is`, `min` or `max`")

    def check(self) -> Argument:
        return Argument(min=self.min, max=self.max, choices=None if self.equals is None else (self.equals,))


class Bounds(Section, frozen=True):
    args: Arguments = msgspec.field(default_factory=Arguments)
    step: Steps = msgspec.field(default_factory=Steps)
    budget: ToolBudget = msgspec.field(default_factory=ToolBudget)
    hours: Annotated[tuple[Hours, ...], msgspec.Meta(min_length=1)] | None = None
    interlocks: tuple[Interlock, ...] = ()
    irreversible: bool = False
    #: How long a command lasts. After that, the device must drop the command, and its outcome is unknown.
    expires: Duration = Duration(5)

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(table.get("hours"), str):
            table["hours"] = [table["hours"]]

    def __post_init__(self) -> None:
        if (self.budget.calls is not None or self.budget.sum) and not self.budget.per:
            raise ValueError('a budget of `calls` or `sum` needs its window, as in `per = "24h"`')
        if any(each.trusted or each.beneath or each.hashed or each.max_items for each in self.args.values()):
            raise ValueError("a site's `args` have no `trusted`, `beneath`, `hashed` or `max_items`")
        if self.expires > 600:
            raise ValueError("`expires` is at most 10m")

    def sensors(self) -> list[Step | Interlock]:
        return [*self.step.values(), *self.interlocks]


class Actions(Table[Bounds]):
    section = Bounds
    most = 100
    read_name = Name.read


class SafeCommand(Section, frozen=True):
    action: Name
    args: dict[str, Any] = msgspec.field(default_factory=dict)

    shorthand = "action"


class Thing(Section, frozen=True):
    description: HostPath
    read: tuple[Name, ...] = ()
    actions: Actions = msgspec.field(default_factory=Actions)
    #: The commands that are sent in order once the last task that commanded the device ends, and at an emergency stop.
    safe: tuple[SafeCommand, ...] = ()
    username: str | None = None
    password: Stored | None = None
    #: A bearer token, for HTTP.
    token: Stored | None = None
    ca: HostPath | None = None

    def __post_init__(self) -> None:
        if self.password and not self.username:
            raise ValueError("`password` needs `username`")


class Things(Table[Thing]):
    section = Thing
    most = 200
    read_name = Name.read


class Client(Section, frozen=True):
    key: Stored
    #: The devices that this client may use. By default, it may use all.
    things: tuple[Name, ...] | None = None


class Clients(Table[Client]):
    section = Client
    most = 1000
    read_name = Name.read


class Site(Section, frozen=True):
    #: The name under which the site's spending and its emergency stop are kept.
    name: Name
    things: Things
    clients: Clients
    version: Literal[1] = 1
    timezone: Zone | None = None
    #: How long a token lasts, and so how soon the gateway notices that a task has vanished.
    token_ttl: Duration = Duration(30)
    approvals: Approvals = msgspec.field(default_factory=Approvals)
    record: Recording = msgspec.field(default_factory=Recording)

    def __post_init__(self) -> None:
        if not 1 <= self.token_ttl <= 3600:
            raise ValueError("`token_ttl` is from 1s to 1h")
        if not self.timezone and any(each.hours for thing in self.things.values() for each in thing.actions.values()):
            raise ValueError("`hours` need the site's `timezone`")
