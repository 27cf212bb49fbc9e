"""What this host enforces more weakly than it might, which is announced and recorded."""

from collections.abc import Iterator

from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.walls import landlock
from immure.walls.container import Cell
from immure.walls.limits import CGROUP_FIX
from immure.workspace.layout import Layout


def of(task: Lifetime, cell: Cell, layout: Layout, *, takes_granted_ports: bool) -> Iterator[tuple[Notice, bool]]:
    """Each, and whether it touches something that the user asked for."""
    for name in ("memory", "processes"):
        limit = getattr(cell.limits, name)
        if limit.overshoot:
            message = f"is held by a watcher, not a cgroup, and can be passed by {limit.overshoot}; {CGROUP_FIX}"
            yield Notice("weaker", f"the {name} limit", message), bool(getattr(task.limits, name))
    if takes_granted_ports:
        message = "has no nf_tables tproxy, so a program inside cannot listen on a port that is granted elsewhere"
        yield Notice("weaker", "this kernel", message), False
    abi = cell.plan.landlock.abi
    if task.policy.isolation == "microvm":
        abi = max(abi, landlock.HOST_SOCKETS_ABI) if abi > 1 else abi
        message = "is emulated, since KVM does not work here: it is slow, and rests on the container around QEMU"
        yield from [(Notice("weaker", "the micro-VM", message), False)] * cell.is_emulated
    if cell.plan.process:
        yield from _without_namespaces(task, cell, layout)
        abi = max(abi, landlock.HOST_SOCKETS_ABI) if abi > 1 else abi
    if abi < landlock.HOST_SOCKETS_ABI and layout.access.grants:
        message = f"(ABI {abi}) cannot stop connections to a host socket that lies in a granted folder; hide any"
        yield Notice("weaker", "this kernel's Landlock", message), False
    if abi == 1:
        yield Notice("weaker", "this kernel's Landlock", "(ABI 1) fails each rename between two folders"), False


def _without_namespaces(task: Lifetime, cell: Cell, layout: Layout) -> Iterator[tuple[Notice, bool]]:
    message = "hides the contents of the host's files, but not whether they exist, nor their sizes and times"
    yield Notice("weaker", "the process wall", message), False
    message = f"is held by a watcher, and can be passed by {cell.limits.disk.overshoot}"
    yield Notice("weaker", "the disk limit", message), bool(task.limits.disk)
    if unguarded := layout.unguarded:
        message = "cannot keep hooks, policy files and the like read-only in a writable folder, and reports changes"
        yield Notice("weaker", "the process wall", message), True
    for path in unguarded.exposed if unguarded is not None else ():
        yield Notice("weaker", path, "holds credentials, which the process wall cannot take out of it"), True
