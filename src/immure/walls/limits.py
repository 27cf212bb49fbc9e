"""Settle each limit's amount, and the strongest mechanism that this host has for it."""

import itertools
import os
from collections.abc import Callable

import msgspec

from immure.errors import HostUnsupported
from immure.policy import Limits
from immure.policy.model import usual_limits
from immure.walls.hierarchies import Place

CGROUP_FIX = "run under a systemd user session, or as the only process of a delegated cgroup (Delegate=yes)"

_turns = itertools.count(os.getpid())


class Limit(msgspec.Struct, frozen=True, omit_defaults=True):
    amount: float
    mechanism: str
    #: How far use can pass the amount. None where the kernel holds it exactly.
    overshoot: str | None = None

    @property
    def by_cgroup(self) -> bool:
        return self.mechanism.startswith("cgroup")


class Settled(msgspec.Struct, frozen=True, omit_defaults=True):
    memory: Limit
    processes: Limit
    disk: Limit
    output: Limit
    cpus: Limit | None = None
    time: Limit | None = None

    def for_cgroups(self) -> dict[str, float]:
        wanted = {"memory": (self.memory, 0), "pids": (self.processes, 1), "cpu": (self.cpus, 0)}  # One more for init.
        return {name: limit.amount + extra for name, (limit, extra) in wanted.items() if limit and limit.by_cgroup}

    def rlimits(self) -> dict[str, int]:
        processes = (
            {}
            if self.processes.by_cgroup or self.disk.mechanism == "watcher"
            else {"RLIMIT_NPROC": int(self.processes.amount) + 1}
        )
        return {"RLIMIT_CORE": 0, **processes}

    @property
    def scratch_bytes(self) -> int:
        """Files in a tmpfs are memory that no kill frees, so they may not take all of it: `rm` must still run."""
        memory = int(self.memory.amount)
        return min(int(self.disk.amount), memory - max(memory // 8, 8 << 20))

    def cores(self) -> tuple[int, ...]:
        """The cores that hold the CPU limit where no cgroup does. Successive sandboxes get different ones."""
        if self.cpus is None or self.cpus.by_cgroup:
            return ()
        usable, count, turn = sorted(os.sched_getaffinity(0)), int(self.cpus.amount), next(_turns)
        return tuple({usable[(turn * count + step) % len(usable)] for step in range(min(count, len(usable)))})


def settle(asked: Limits, place: Callable[[str], Place | None], *, kept_home: bool, is_root: bool) -> Settled:
    def held(controller: str, amount: float, otherwise: Callable[[float], Limit]) -> Limit:
        found = place(controller)
        return Limit(amount, f"cgroup v{found.version}") if found else otherwise(amount)

    usual = usual_limits()
    disk = int(asked.disk or usual["disk"])
    return Settled(
        memory=held("memory", int(asked.memory or usual["memory"]), _watched_memory),
        processes=held("pids", asked.processes or usual["processes"], _watched_processes if is_root else _rlimit),
        disk=Limit(
            disk, "tmpfs size and a watcher", "what its folders on the disk gain between two checks, 0.1 s apart"
        )
        if kept_home
        else Limit(disk, "tmpfs size"),
        output=Limit(int(asked.output or usual["output"]), "supervisor"),
        cpus=held("cpu", asked.cpus, _affinity) if asked.cpus else None,
        time=Limit(float(asked.time), "supervisor and init") if asked.time else None,
    )


def without_namespaces(settled: Settled) -> Settled:
    """The private folders are then on a disk, and RLIMIT_NPROC would count all the user's processes."""
    processes = settled.processes if settled.processes.by_cgroup else _watched_processes(settled.processes.amount)
    disk = Limit(settled.disk.amount, "watcher", "what is written between two checks, 0.1 s apart")
    return msgspec.structs.replace(settled, processes=processes, disk=disk)


def _watched_memory(amount: float) -> Limit:
    unseen = "the kernel's own buffers, and shared memory that a hostile workload hides from /proc"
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
