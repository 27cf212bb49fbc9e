"""Show programs the memory and CPU limits that a policy sets, so that they do not size themselves for the host.

Runtimes look in different places, and several find a cgroup only through /proc/self/mountinfo, which cannot be
replaced. The files and variables here enforce nothing, and are the same whether or not a cgroup enforces the limits.
"""

import functools
import math
import os
from collections.abc import Iterator

import msgspec

from immure import paths
from immure.policy import Limits
from immure.walls.limits.limits import next_cores
from immure.walls.plan import Bind, File, Mask, MountStep, Plan, ProcessPlan
from immure.walls.rootfs.system import CPUS

MEMINFO, CPUINFO, ONLINE, CGROUP = "/proc/meminfo", "/proc/cpuinfo", f"{CPUS}/online", "/sys/fs/cgroup"

_PERIOD = 100_000


def with_limits_shown(plan: Plan, limits: Limits) -> Plan:
    """Return a finished plan with the files, the variables and the cores that show its limits."""
    memory = int(limits.memory or 0)
    cores = len(plan.cores) or min(math.ceil(limits.cpus or 0), len(os.sched_getaffinity(0)))
    texts = (_memory_files(memory) if memory else {}) | (_cpu_files(limits.cpus, cores) if limits.cpus else {})
    plan = msgspec.structs.replace(
        plan,
        environment=_with_variables(plan.environment, memory) if memory else plan.environment,
        # `nproc`, the JVM, Go, .NET, Node and Rust count the cores that they may run on.
        preferred_cores=() if plan.cores else next_cores(cores),
    )
    if plan.process:
        return msgspec.structs.replace(plan, process=_with_replacements(plan.process, texts))
    return msgspec.structs.replace(plan, mounts=(*plan.mounts, *_steps(plan.mounts, texts)))


def _with_variables(environment: dict[str, str], memory: int) -> dict[str, str]:
    """Add variables for the runtimes that read none of the files. The policy's own variables take precedence."""
    ours = {
        "DOTNET_GCTotalPhysicalMemory": f"{memory:#x}",
        "GOMEMLIMIT": str(memory * 9 // 10),  # It counts only what Go's runtime has mapped.
    }
    java = f"-XX:MaxRAM={memory} {environment.get('JAVA_TOOL_OPTIONS', '')}".rstrip()
    return ours | environment | {"JAVA_TOOL_OPTIONS": java}


def _memory_files(memory: int) -> dict[str, str]:
    # libuv reads both limits, of whichever version /proc/self/cgroup shows.
    names = ("memory.max", "memory.high", "memory/memory.limit_in_bytes", "memory/memory.soft_limit_in_bytes")
    return {MEMINFO: _meminfo(memory), **{f"{CGROUP}/{name}": f"{memory}\n" for name in names}}


def _cpu_files(cpus: float, cores: int) -> dict[str, str]:
    return {
        CPUINFO: _cpuinfo(cores),
        ONLINE: f"0-{cores - 1}\n" if cores > 1 else "0\n",  # For `sysconf`, and so Python's `os.cpu_count`.
        f"{CGROUP}/cpu.max": f"{round(cpus * _PERIOD)} {_PERIOD}\n",
    }


def _steps(mounts: tuple[MountStep, ...], texts: dict[str, str]) -> Iterator[MountStep]:
    """Yield the mount steps that show `texts`, leaving out the files that this root has no place for."""
    hidden = {step.target for step in mounts if isinstance(step, Mask)}
    bound = {step.target for step in mounts if isinstance(step, Bind)}
    has_hosts_cgroups = any(paths.within(CGROUP, path) or paths.within(path, CGROUP) for path in bound)
    has_online = paths.enclosing(ONLINE, bound) and not paths.enclosing(ONLINE, hidden) and paths.exists(ONLINE)
    for path, text in texts.items():
        if paths.within(path, CGROUP):
            if not has_hosts_cgroups:
                yield File(path, text)
        elif path != ONLINE or has_online:
            yield Mask(path, text)


def _with_replacements(plan: ProcessPlan, texts: dict[str, str]) -> ProcessPlan:
    """Write `texts` into the process wall's folder of readable files, and have init open those instead."""
    folder = f"{os.path.dirname(plan.process_list)}/files"
    places = {path: f"{folder}/limit-{os.path.basename(path)}" for path in texts}
    for path, place in places.items():
        with open(place, "x") as file:
            file.write(texts[path])
    return msgspec.structs.replace(plan, replaced=plan.replaced | places)


def _meminfo(memory: int) -> str:
    """Return /proc/meminfo for an idle machine with this much memory. The file is static, so it cannot show usage."""
    amounts = dict.fromkeys(("MemTotal", "MemFree", "MemAvailable", "CommitLimit"), memory >> 10)
    amounts |= dict.fromkeys(("Buffers", "Cached", "SwapCached", "Active", "Inactive", "SwapTotal", "SwapFree"), 0)
    amounts |= dict.fromkeys(("Shmem", "Slab", "SReclaimable", "Committed_AS"), 0)
    return "".join(f"{name + ':':<16}{amount:>8} kB\n" for name, amount in amounts.items())


@functools.cache
def _cpuinfo(cores: int) -> str:
    with open(CPUINFO) as file:
        processors = file.read().split("\n\n")
    return "".join(f"{each}\n\n" for each in processors[:cores] if each)
