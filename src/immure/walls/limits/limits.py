"""Decide each limit's amount, and choose the strongest mechanism that this host has to enforce it."""

import itertools
import os
from collections.abc import Callable

import msgspec

from immure.errors import HostUnsupported
from immure.policy import Limits
from immure.policy.sections.basic import usual_limits
from immure.walls.limits.hierarchies import Hierarchy

CGROUP_FIX = "run under a systemd user session, or as the only process of a delegated cgroup (Delegate=yes)"

_core_rotation = itertools.count(os.getpid())


class Limit(msgspec.Struct, frozen=True, omit_defaults=True):
    amount: float
    mechanism: str
    #: How far usage can exceed the amount, in words. None where the kernel enforces the limit exactly.
    overshoot: str | None = None

    @property
    def by_cgroup(self) -> bool:
        return self.mechanism.startswith("cgroup")


class ResolvedLimits(msgspec.Struct, frozen=True, omit_defaults=True):
    memory: Limit
    processes: Limit
    disk: Limit
    output: Limit
    cpus: Limit | None = None
    time: Limit | None = None

    def for_cgroups(self) -> dict[str, float]:
        wanted = {"memory": (self.memory, 0), "pids": (self.processes, 1), "cpu": (self.cpus, 0)}  # One more for init.
        return {name: limit.amount + extra for name, (limit, extra) in wanted.items() if limit and limit.by_cgroup}

    def rlimits(self, helpers: int = 0) -> dict[str, int]:
        """Return the resource limits. RLIMIT_NPROC also counts init, and the `helpers` in its user namespace."""
        if self.processes.by_cgroup or self.disk.mechanism == "watcher":
            return {"RLIMIT_CORE": 0}
        return {"RLIMIT_CORE": 0, "RLIMIT_NPROC": int(self.processes.amount) + 1 + helpers}

    @property
    def scratch_bytes(self) -> int:
        """The size of the private tmpfs. No kill frees its files, so it must leave enough memory for `rm` to run."""
        memory = int(self.memory.amount)
        return min(int(self.disk.amount), memory - max(memory // 8, 8 << 20))

    def cores(self) -> tuple[int, ...]:
        """Choose the cores that the sandbox is pinned to when no cgroup enforces its CPU limit."""
        return () if self.cpus is None or self.cpus.by_cgroup else next_cores(int(self.cpus.amount))


def next_cores(count: int) -> tuple[int, ...]:
    """Choose this many of the caller's cores. Successive sandboxes get different ones."""
    usable = sorted(os.sched_getaffinity(0))
    rotation = next(_core_rotation)
    return tuple({usable[(rotation * count + step) % len(usable)] for step in range(min(count, len(usable)))})


def resolve(
    asked: Limits, place: Callable[[str], Hierarchy | None], *, kept_home: bool, is_root: bool
) -> ResolvedLimits:
    def by_cgroup_or(controller: str, amount: float, otherwise: Callable[[float], Limit]) -> Limit:
        found = place(controller)
        return Limit(amount, f"cgroup v{found.version}") if found else otherwise(amount)

    usual = usual_limits()
    disk = Limit(int(asked.disk or usual["disk"]), "tmpfs size")
    if kept_home:
        overshoot = "what its folders on the disk gain between two checks, 0.1 s apart"
        disk = Limit(disk.amount, "tmpfs size and a watcher", overshoot)
    return ResolvedLimits(
        memory=by_cgroup_or("memory", int(asked.memory or usual["memory"]), _watched_memory),
        processes=by_cgroup_or(
            "pids", asked.processes or usual["processes"], _watched_processes if is_root else _rlimit
        ),
        disk=disk,
        output=Limit(int(asked.output or usual["output"]), "supervisor"),
        cpus=by_cgroup_or("cpu", asked.cpus, _affinity) if asked.cpus else None,
        time=Limit(float(asked.time), "supervisor and init") if asked.time else None,
    )


def without_namespaces(settled: ResolvedLimits) -> ResolvedLimits:
    """Adapt limits to the process wall. Its private folders are on a disk, and RLIMIT_NPROC would be user-wide."""
    processes = settled.processes if settled.processes.by_cgroup else _watched_processes(settled.processes.amount)
    disk = Limit(settled.disk.amount, "watcher", "what is written between two checks, 0.1 s apart")
    return msgspec.structs.replace(settled, processes=processes, disk=disk)


def _watched_memory(amount: float) -> Limit:
    unseen = "some of the kernel's own records, and what a hostile workload moves while it is being counted"
    return Limit(amount, "watcher", f"what is allocated between two checks, 10 ms apart, {unseen}")


def _watched_processes(amount: float) -> Limit:
    return Limit(amount, "watcher", "what is started between two checks, 10 ms apart")


def _rlimit(amount: float) -> Limit:
    return Limit(amount, "RLIMIT_NPROC")


def _affinity(amount: float) -> Limit:
    if amount < 1:
        raise HostUnsupported(
            f"cannot hold the limit of {amount:g} cpus: without a cpu cgroup, only whole cores can be given",
            fix=f"ask for 1 or more, or {CGROUP_FIX}",
        )
    return Limit(amount, "CPU affinity")
