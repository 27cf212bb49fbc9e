import os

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
