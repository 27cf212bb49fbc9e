"""The weaknesses that several kinds of wall can have."""

from collections.abc import Iterator

from immure.walls import landlock
from immure.walls.base import Weakness
from immure.walls.init import Init
from immure.walls.limits.limits import CGROUP_FIX, ResolvedLimits
from immure.walls.rootfs.view import Access

#: The subject of the weakness that `of_ports` finds.
KERNEL = "this kernel"


def of_limits(settled: ResolvedLimits) -> Iterator[Weakness]:
    for name, limit in (("memory", settled.memory), ("processes", settled.processes)):
        if limit.overshoot:
            message = (
                f"is held by a watcher, not a cgroup, so a burst can briefly pass it; to prevent that, {CGROUP_FIX}"
            )
            yield Weakness(f"the {name} limit", message, name)


def of_ports(init: Init) -> Iterator[Weakness]:
    """Yield a weakness if init listens on each granted port itself. Call it before the network takes those sockets."""
    if any(name.startswith("outbound-port-") for name in init.handles):
        message = "has no nf_tables tproxy, so a program inside cannot listen on a port that is granted elsewhere"
        yield Weakness(KERNEL, message)


def of_landlock(abi: int, access: Access, *, can_reach_sockets: bool) -> Iterator[Weakness]:
    """Yield an old Landlock's weaknesses. Without `can_reach_sockets`, something else guards the host's sockets."""
    if abi < landlock.HOST_SOCKETS_ABI and access.grants and can_reach_sockets:
        message = f"(ABI {abi}) cannot stop connections to a host socket that lies in a granted folder; hide any"
        yield Weakness("this kernel's Landlock", message)
