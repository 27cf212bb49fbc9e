import os
import shutil

import pytest
from support.leaks import no_descriptor_free

from immure.inside.core import wire
from immure.inside.core.cgroups import remove_cgroups
from immure.walls import launcher
from immure.walls.limits import cgroups, hierarchies
from immure.walls.limits.hierarchies import Hierarchy


def test_a_v2_cgroup_is_claimed_before_an_init_can_be_born_in_it(tmp_path, monkeypatch):
    events = []
    monkeypatch.setattr(hierarchies, "places", lambda *_: {"memory": Hierarchy(str(tmp_path), 2)})
    monkeypatch.setattr(cgroups.SupervisorCgroups, "_prepare", lambda _, controller: events.append(controller))
    monkeypatch.setattr(launcher, "_spawn", lambda *_: os.getpid())
    monkeypatch.setattr(wire, "send", lambda _, order, *__: events.append(order["op"]))
    unstarted = launcher.Launcher([])
    for _ in range(2):
        unstarted.start_init().close()
    unstarted.disown()
    assert events == ["memory", "start", "start"]


def test_removing_a_sandboxs_cgroup_needs_no_descriptor(tmp_path):
    (folder := tmp_path / "group").mkdir()
    with no_descriptor_free():
        remove_cgroups(str(folder), timeout=0)
    assert not folder.exists()


M = 1 << 20
#: Each holds 60M of its own, 8M in a tmpfs and 32M of cached files. Both versions count the tmpfs as cache.
READINGS = {
    1: {
        "memory.usage_in_bytes": f"{100 * M}\n",
        "memory.stat": f"cache {40 * M}\nrss {60 * M}\nshmem {8 * M}\nhierarchical_memory_limit 9223372036854771712\n",
        "memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n",
    },
    2: {
        "memory.current": f"{100 * M}\n",
        "memory.stat": f"anon {59 * M}\nfile {40 * M}\nkernel {M}\nshmem {8 * M}\nfile_mapped 4096\nshmem_thp 0\n",
        "memory.events": "low 0\nhigh 0\nmax 0\noom 0\noom_kill 0\n",
        "cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\ncore_sched.force_idle_usec 0\n",
    },
}


@pytest.mark.parametrize(("version", "seconds"), [(1, None), (2, 2.5)])
def test_a_groups_memory_and_cpu_time_are_read_from_the_kernels_files(tmp_path, monkeypatch, version, seconds):
    folder = tmp_path / "group"

    def fill(*_):
        for name, text in READINGS[version].items():
            (folder / name).write_text(text)

    monkeypatch.setattr(cgroups, "_set_limit", fill)
    group = cgroups.Group({"memory": Hierarchy(str(folder), version)}, {"memory": 512 * M})
    try:
        assert (group.memory(), group.shared_bytes(), group.cpu_seconds()) == ((68 * M, 32 * M), 8 * M, seconds)
    finally:
        shutil.rmtree(folder)
        group.remove()
    assert group.memory() == (0, 0)
