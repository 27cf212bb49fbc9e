"""A plan: everything that init will do, as plain data."""

from typing import Any

import msgspec


class MountStep(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    """One change to the root under construction, at the path `target`."""

    target: str


class Folder(MountStep, frozen=True):
    """A folder, which is made with this mode if it is missing."""

    mode: int = 0o755


class File(MountStep, frozen=True):
    """A read-only file. One that begins with `#!` is executable."""

    content: str


class Link(MountStep, frozen=True):
    to: str


class Bind(MountStep, frozen=True):
    """A host file or folder."""

    source: str
    #: Whether the workload can write there directly. A writable grant is mounted read-only, with `is_brokered` set.
    writable: bool = False
    devices: bool = False
    #: False where the target lies in a host folder, in which immure never makes anything.
    create: bool = True
    #: Whether the file broker writes at or beneath it.
    is_brokered: bool = False


class Volume(Bind, frozen=True):
    """A folder of a task's own, which its sandboxes share."""

    #: Whether it starts with what the image has at `target`, if it is empty.
    copies: bool = True


class Alias(Bind, frozen=True):
    """A second place for what the sandbox sees at `source`, with all that is or will be mounted within it."""


class Scratch(MountStep, frozen=True):
    """A private writable folder. All of them share one size limit."""

    name: str
    mode: int = 0o755
    #: The bytes that it may hold, which are then set aside from that limit.
    size: int | None = None


class Mask(MountStep, frozen=True):
    """Cover a folder with an empty one, or a file with one that cannot be opened."""

    #: If given, a file is covered with a read-only one that holds this.
    stand_in: str | None = None


class Redirect(MountStep, frozen=True):
    """Cover a file with a symbolic link."""

    to: str


class Proc(MountStep, frozen=True):
    pass


class Terminals(MountStep, frozen=True):
    pass


class Overlay(msgspec.Struct, frozen=True):
    """A copy-on-write view, which is mounted over a real folder before any `MountStep` is applied."""

    real: str
    upper: str
    work: str
    #: Only for an image whose user is not root: the paths, outermost first, where that user can or cannot write.
    #: The root is then read-only.
    places: tuple[tuple[str, bool], ...] | None = None
    #: More read-only layers beneath `real`, topmost first.
    below: tuple[str, ...] = ()


class LandlockRules(msgspec.Struct, frozen=True):
    abi: int
    handled: int
    scopes: int
    for_files: int
    paths: dict[str, int]


class Listeners(msgspec.Struct, frozen=True):
    """The network destinations whose connections must be routed to the supervisor."""

    #: The address ranges that are granted by address and not by name, each with its prefix length.
    routes: tuple[tuple[str, int], ...] = ()
    #: Every port that is granted on another host.
    ports: tuple[int, ...] = ()
    #: The loopback addresses and ports that stand for the host's own.
    local: tuple[tuple[str, int], ...] = ()


class NetworkConfiguration(msgspec.Struct, frozen=True):
    """What a sandbox is given so that its programs can use its network."""

    listeners: Listeners = Listeners()
    files: dict[str, str] = {}
    #: Host files, each to be covered by a link to one of `files`.
    replaced: dict[str, str] = {}
    variables: dict[str, str] = {}


class NetworkChange(msgspec.Struct, frozen=True):
    """What a running sandbox is given when its task is allowed another host. Nothing is taken away."""

    listeners: Listeners
    #: Whether only to find out if the loopback ports in `listeners` are free.
    is_trial: bool = False
    #: Read-only files, by their paths within the wall's `late_folder`.
    files: dict[str, str] = {}
    #: Files inside, each with the one of `files` that takes its place if it exists.
    replaced: dict[str, str] = {}
    #: Variables for the commands that start from now on.
    variables: dict[str, str] = {}


class ProcessPlan(msgspec.Struct, frozen=True):
    """The extra settings that init needs behind the process wall, which has no namespaces."""

    #: The sandbox's own address on the host's loopback.
    address: str
    #: The folder of Unix sockets that are used in place of abstract ones.
    abstract: str
    #: The folder that is listed in place of /proc.
    process_list: str
    #: The private file or folder that stands for each of some paths, such as /tmp.
    replaced: dict[str, str]
    #: The names within those folders that stay the host's, because they lead to a grant or a toolchain.
    kept: tuple[str, ...]
    #: The paths that commands write directly, and those that the file broker writes for them.
    writable: tuple[str, ...]
    brokered: tuple[str, ...]
    #: The host's Unix sockets that are granted, each by its path.
    sockets: tuple[str, ...]
    #: The Landlock rules and the seccomp filter that each command adds, and by number the name of each system call that
    #: the filter hands to init.
    landlock: LandlockRules
    seccomp: str
    calls: dict[str, str]
    #: More Landlock rules for commands, used when init is also the file broker and so may write where they may not.
    command_landlock: LandlockRules | None = None


class Plan(msgspec.Struct, frozen=True):
    mounts: tuple[MountStep, ...]
    listeners: Listeners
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
    #: The capabilities to keep, by number. There are none unless the sandbox has subordinate ids.
    capabilities: tuple[int, ...] = ()
    #: What is made for the image's user, such as a HOME: each path with the user and the group that it is given to.
    owners: tuple[tuple[str, int, int], ...] = ()
    #: Whether the image's set-user-id and set-group-id programs take effect.
    allows_set_id: bool = False
    #: Whether every user may listen on low ports, and ping.
    opens_low_ports: bool = False
    #: Whether the file broker must decide each `chmod` that sets the set-user-id bit, since the filter allows those.
    brokers_set_id: bool = False
    process: ProcessPlan | None = None
    #: The filter that hands calls to the file broker, where that is a process of its own.
    brokering: str = ""
    #: In a guest, the folder at which the host serves the whole root.
    served: str | None = None
    #: The cores that commands start on when a cgroup enforces the CPU limit, so that programs see only that many.
    preferred_cores: tuple[int, ...] = ()

    @property
    def written_in_place(self) -> tuple[str, ...]:
        """The host paths that commands write directly, under the host's own names, because the wall has no mounts."""
        return self.process.writable if self.process else ()

    def to_message(self) -> dict[str, Any]:
        message: dict[str, Any] = msgspec.to_builtins(self)
        return message
