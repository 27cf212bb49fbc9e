import os

import pytest

from immure import HostUnsupported, Policy
from immure.walls.limits import limits
from immure.walls.limits.hierarchies import Hierarchy

MIB = 1 << 20


def settle(*controllers, kept_home=False, is_root=False, **asked):
    places = dict.fromkeys(controllers, Hierarchy("/cg", 2))
    return limits.resolve(Policy.from_dict({"limits": asked}).limits, places.get, kept_home=kept_home, is_root=is_root)


def test_everything_but_cpu_and_time_has_a_default():
    settled = settle()
    assert (settled.cpus, settled.time) == (None, None)
    assert all(limit.amount > 0 for limit in (settled.memory, settled.processes, settled.disk, settled.output))


def test_cgroups_hold_what_they_can_and_leave_room_for_init():
    settled = settle("memory", "pids", "cpu", memory="64M", processes=10, cpus=0.5)
    assert settled.for_cgroups() == {"memory": 64 * MIB, "pids": 11, "cpu": 0.5}
    assert (settled.rlimits(), settled.cores(), settled.memory.overshoot) == ({"RLIMIT_CORE": 0}, (), None)


def test_each_missing_controller_falls_back_by_itself():
    settled = settle("memory", processes=10)
    assert list(settled.for_cgroups()) == ["memory"]
    assert settled.rlimits()["RLIMIT_NPROC"] == 11


def test_root_is_watched_because_the_kernel_exempts_it_from_the_rlimit():
    assert settle(is_root=True).processes.mechanism == "watcher"
    assert settle(is_root=False).processes.mechanism == "RLIMIT_NPROC"


def test_only_a_kept_home_can_overshoot_the_disk_limit():
    assert settle(kept_home=True).disk.overshoot
    assert not settle().disk.overshoot


@pytest.mark.parametrize(("memory", "disk", "mebibytes"), [("1G", "4M", 4), ("1G", "4G", 896), ("16M", "4G", 8)])
def test_private_files_never_take_all_the_memory(memory, disk, mebibytes):
    assert settle(memory=memory, disk=disk).scratch_bytes == mebibytes * MIB


def test_affinity_rounds_down_and_takes_turns(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 6, 7})
    first, second = settle(cpus=2.9).cores(), settle(cpus=2.9).cores()
    assert len(first) == 2 and sorted(first + second) == [2, 3, 6, 7]
    assert sorted(settle(cpus=64).cores()) == [2, 3, 6, 7]


def test_part_of_a_core_needs_a_cgroup():
    with pytest.raises(HostUnsupported, match="only whole cores"):
        settle(cpus=0.5)
