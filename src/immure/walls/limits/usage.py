"""Measure what a sandbox uses now: from its cgroups where they count it, and otherwise from its processes."""

import os
from typing import NamedTuple

from immure.walls.limits.cgroups import Group
from immure.walls.limits.processes import ProcessTable


class Consumption(NamedTuple):
    #: Since the sandbox started.
    cpu_seconds: float
    #: The bytes that cannot be dropped, files in private folders included.
    memory: int
    #: The bytes of cached files, which only a cgroup counts.
    cache: int
    disk: int


def measure(group: Group, table: ProcessTable, unreclaimable: int, disk: int) -> Consumption:
    """`unreclaimable` is the memory that belongs to no process."""
    cpu_seconds = group.cpu_seconds()
    if cpu_seconds is None:
        cpu_seconds = sum(_ticks(table, pid) for pid in (table.init_pid(), *table.pids())) / os.sysconf("SC_CLK_TCK")
    if counted := group.memory():
        return Consumption(cpu_seconds, *counted, disk)
    own = sum(table.share_of(process).private + process.overhead for process in table.measure() if process.folder)
    return Consumption(cpu_seconds, own + unreclaimable, 0, disk)


def _ticks(table: ProcessTable, pid: str) -> int:
    """Return the user and system time of a process, and of the children that it has waited for."""
    after_name = table.read(f"{pid}/stat").rpartition(b")")[2].split()
    return sum(map(int, after_name[11:15]))
