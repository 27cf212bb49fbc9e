"""A plan: everything that init will do, as plain data."""

from typing import Any

import msgspec


class Step(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    """One change to the root under construction, at the path `target`."""

    target: str


class Folder(Step, frozen=True):
    pass


class File(Step, frozen=True):
    content: str


class Link(Step, frozen=True):
    to: str


class Bind(Step, frozen=True):
    """A host file or folder. `pinned` names beneath it can be neither renamed nor removed."""

    source: str
    writable: bool = False
    devices: bool = False
    #: False where the target lies in a host folder, in which immure never makes anything.
    create: bool = True
    pinned: tuple[str, ...] = ()


class Scratch(Step, frozen=True):
    """A private writable folder. All of them share one tmpfs, and so one size limit."""

    name: str
    mode: int = 0o755
    files: dict[str, str] = {}


class Mask(Step, frozen=True):
    """Cover a folder with an empty one, or a file with one that cannot be opened."""


class Redirect(Step, frozen=True):
    """Cover a file with a symbolic link."""

    to: str


class Proc(Step, frozen=True):
    pass


class Terminals(Step, frozen=True):
    pass


class Overlay(msgspec.Struct, frozen=True):
    """A copy-on-write view, which covers a real folder before any step is taken."""

    real: str
    upper: str
    work: str


class LandlockRules(msgspec.Struct, frozen=True):
    abi: int
    handled: int
    scopes: int
    for_files: int
    paths: dict[str, int]


class Doors(msgspec.Struct, frozen=True):
    """The destinations that must lead to the supervisor."""

    #: Addresses, each with a prefix length, that are granted as such and not by name.
    routes: tuple[tuple[str, int], ...] = ()
    #: Every port that is granted on another host.
    ports: tuple[int, ...] = ()
    #: The loopback addresses and ports that stand for the host's own.
    local: tuple[tuple[str, int], ...] = ()


class Furnishing(msgspec.Struct, frozen=True):
    """What a sandbox is given so that its programs can use its network."""

    doors: Doors = Doors()
    files: dict[str, str] = {}
    #: Host files, each to be covered by a link to one of `files`.
    replaced: dict[str, str] = {}
    variables: dict[str, str] = {}


class ProcessPlan(msgspec.Struct, frozen=True):
    """What init needs where it has no namespaces."""

    #: The sandbox's own, on the host's loopback.
    address: str
    #: The folder whose sockets stand for abstract ones.
    abstract: str
    writable: tuple[str, ...]
    #: The host's, each granted by name.
    sockets: tuple[str, ...]
    #: The two layers that each command adds, and the name of each call that the second hands to init.
    landlock: LandlockRules
    seccomp: str
    calls: dict[str, str]


class Plan(msgspec.Struct, frozen=True):
    mounts: tuple[Step, ...]
    doors: Doors
    scratch_bytes: int
    landlock: LandlockRules
    seccomp: str
    rlimits: dict[str, int]
    cores: tuple[int, ...]
    #: Whether the supervisor measures memory itself, for lack of a cgroup.
    watched: bool
    hostname: str
    folder: str
    environment: dict[str, str]
    seconds: float | None
    overlays: tuple[Overlay, ...] = ()
    #: The root, where that is an image under a writable layer.
    image: Overlay | None = None
    #: By number. There are some only where the sandbox has subordinate ids.
    capabilities: tuple[int, ...] = ()
    #: Paths of the image, each with the user and the group that it is given to.
    owners: tuple[tuple[str, int, int], ...] = ()
    process: ProcessPlan | None = None
    #: In a guest, the folder at which the host serves the whole root.
    served: str | None = None

    def to_message(self) -> dict[str, Any]:
        message: dict[str, Any] = msgspec.to_builtins(self)
        return message
