import os

import pytest

from immure.walls.limits import hierarchies
from immure.walls.limits.hierarchies import LEAF, Hierarchy


def mounted(point, kind="cgroup2", options="rw", root="/"):
    return f"30 20 0:26 {root} {point} rw,nosuid shared:4 - {kind} {kind} {options}\n"


@pytest.fixture
def cgroup(tmp_path):
    """A v2 cgroup, as plain files, that holds process 7."""
    files = {"type": "domain", "procs": "7\n", "subtree_control": "", "controllers": "io memory pids"}
    for name, text in files.items():
        (tmp_path / f"cgroup.{name}").write_text(text)
    return tmp_path


def test_v2_has_one_place_for_every_controller():
    found = hierarchies.parse("0::/user.slice/app.scope\n", mounted("/cg"))
    assert found == dict.fromkeys(hierarchies.CONTROLLERS, Hierarchy("/cg/user.slice/app.scope", 2))


def test_a_controller_on_v1_is_not_looked_for_on_v2():
    mounts = mounted("/cg/cpu", "cgroup", "rw,cpu,cpuacct") + mounted("/cg/set", "cgroup", "rw,cpuset") + mounted("/u")
    found = hierarchies.parse("2:cpu,cpuacct:/job\n1:cpuset:/other\n0::/\n", mounts)
    assert found == {"cpu": Hierarchy("/cg/cpu/job", 1), "memory": Hierarchy("/u", 2), "pids": Hierarchy("/u", 2)}


def test_a_mount_of_a_subtree_is_followed_and_its_name_unescaped():
    found = hierarchies.parse("0::/docker/abc/job\n", mounted(r"/my\040cg", root="/docker/abc"))
    assert found["memory"] == Hierarchy("/my cg/job", 2)


@pytest.mark.parametrize(("own", "root"), [("/docker/abcdef", "/docker/abc"), ("/../outside", "/")])
def test_a_cgroup_that_the_mount_does_not_show_is_no_place(own, root):
    assert hierarchies.parse(f"0::{own}\n", mounted("/cg", root=root)) == {}


def test_a_v2_cgroup_is_used_only_if_every_process_in_it_is_ours(cgroup):
    assert hierarchies.parent_for(Hierarchy(str(cgroup), 2), {7}) == str(cgroup)
    assert hierarchies.parent_for(Hierarchy(str(cgroup), 2), {8}) is None


def test_a_supervisor_that_has_moved_to_its_leaf_uses_the_cgroup_above(cgroup):
    assert hierarchies.parent_for(Hierarchy(f"{cgroup}/{LEAF}", 2), {7}) == str(cgroup)


def test_delegating_moves_our_processes_aside_and_enables_only_what_is_needed(cgroup):
    (cgroup / LEAF).mkdir()
    (cgroup / LEAF / "cgroup.procs").touch()
    assert hierarchies.delegate(str(cgroup)) == {"memory", "pids"}
    assert (cgroup / LEAF / "cgroup.procs").read_text() == "7"
    assert (cgroup / "cgroup.subtree_control").read_text() == "+memory +pids"


def test_the_root_cgroups_settings_are_left_alone(cgroup):
    (cgroup / "cgroup.type").unlink()
    assert hierarchies.delegate(str(cgroup)) == set()
    assert (cgroup / "cgroup.subtree_control").read_text() == ""


@pytest.mark.parametrize(
    ("has_systemd", "marks", "wants_scope"),
    [(True, [], True), (True, ["user.delegate"], False), (True, ["trusted.delegate"], False), (False, [], False)],
)
def test_a_cgroup_that_systemd_has_not_delegated_is_passed_over(cgroup, monkeypatch, has_systemd, marks, wants_scope):
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    with monkeypatch.context() as patch:
        patch.setattr(hierarchies, "places", lambda: {"memory": Hierarchy(str(cgroup), 2)})
        patch.setattr(os, "listxattr", lambda _: marks)
        patch.setattr(os.path, "exists", lambda path: has_systemd or "systemd" not in path)
        command = hierarchies.scope_command()
    assert ("--scope" in command) == wants_scope
