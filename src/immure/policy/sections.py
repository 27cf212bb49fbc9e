"""The small tables of a policy."""

import os
from typing import Annotated, Literal

import msgspec

from immure.policy.schema import Section
from immure.policy.secrets import Argv
from immure.policy.values import Duration, HomeName, HostPath, Labels, Size, VariableName, Variables

_SMALLEST = {"memory": 16 << 20, "disk": 64 << 10}


class Workspace(Section, frozen=True):
    """The folder that commands start in. Without a path it is the current project."""

    path: HostPath | None = None
    mode: Literal["live", "review", "readonly", "empty"] = "live"
    labels: Labels = ()


class FileGrant(Section, frozen=True):
    path: HostPath
    labels: Labels = ()

    shorthand = "path"


class Files(Section, frozen=True):
    read: tuple[FileGrant, ...] = ()
    write: tuple[FileGrant, ...] = ()
    hide: tuple[HostPath, ...] = ()
    home: HomeName | None = None

    def __post_init__(self) -> None:
        if both := {grant.path for grant in self.read} & {grant.path for grant in self.write}:
            raise ValueError(f"{min(both)} is under both `read` and `write`; keep one")


class Env(Section, frozen=True):
    passed: tuple[VariableName, ...] = msgspec.field(default=(), name="pass")
    set: Variables = msgspec.field(default_factory=Variables)


class Limits(Section, frozen=True):
    """None means the default, which for memory depends on the host."""

    memory: Size | None = None
    cpus: Annotated[float, msgspec.Meta(ge=0.01, le=65536)] | None = None
    processes: Annotated[int, msgspec.Meta(ge=1, le=4_000_000)] | None = None
    disk: Size | None = None
    output: Size | None = None
    time: Duration | None = None

    def __post_init__(self) -> None:
        for name, smallest in _SMALLEST.items():
            if (value := getattr(self, name)) is not None and value < smallest:
                least = f"{smallest >> 20}M" if smallest >> 20 else f"{smallest >> 10}K"
                raise ValueError(f'`{name}` is {value} bytes, and the least is {least}; give a unit, as in "512M"')


def usual_limits() -> dict[str, int]:
    """What holds where no policy says."""
    half_of_the_host = os.sysconf("SC_PHYS_PAGES") // 2 * os.sysconf("SC_PAGE_SIZE")
    return {"memory": half_of_the_host, "processes": 4096, "disk": 16 << 30, "output": 16 << 20}


class Approvals(Section, frozen=True):
    """Having this section says that somebody will answer questions."""

    #: None means five minutes.
    wait: Duration | None = None
    unlisted_hosts: Literal["deny", "ask"] = "deny"
    #: Run on the host, with a line about the question as its last argument.
    notify: Argv = ()
    #: Where that runs: by default, the policy's folder.
    folder: HostPath | None = None

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if table.get("notify"):
            table.setdefault("folder", ".")


class Recording(Section, frozen=True):
    #: Run on the host for as long as the task, with each line and checkpoint on its standard input.
    forward: Argv = ()
    #: Where that runs: by default, the policy's folder.
    folder: HostPath | None = None

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if table.get("forward"):
            table.setdefault("folder", ".")


class Quarantine(Section, frozen=True):
    #: So many denials, its children's included, quarantine the task.
    denials: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Python(Section, frozen=True):
    """The interpreter for `run_code`."""

    #: A name on the sandbox's PATH, or a path inside.
    executable: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]{1,4096}\Z")] = "python3"
    #: Sandboxes are forked from a parent that has imported these.
    preload: tuple[Annotated[str, msgspec.Meta(pattern=r"^[^\W\d]\w{0,99}(\.\w{1,100}){0,20}\Z")], ...] = ()


class VM(Section, frozen=True):
    #: Whether the micro-VM wall may use software emulation where KVM does not work.
    emulate: bool = False
