"""From grants to the steps that build a root."""

import os

from immure.walls.plan import Bind, Mask, Scratch
from immure.walls.rootfs import user, view
from immure.walls.rootfs.toolchains import Toolchains
from immure.walls.rootfs.view import Access

NO_TOOLS = Toolchains((), {}, (), {})


def beneath(folder, access, tools=NO_TOOLS):
    return [step for step in view.build(access, tools, user.current()) if step.target.startswith(str(folder))]


def test_with_no_grants_no_host_folder_is_writable(home):
    steps = beneath("/", Access())
    assert not [step for step in steps if isinstance(step, Bind) and step.writable]
    assert {str(home), "/tmp", "/dev/shm", "/workspace"} <= {step.target for step in steps if isinstance(step, Scratch)}


def test_a_writable_grant_is_a_read_only_mount_and_one_within_it_adds_none():
    for inner in (True, False):
        steps = beneath("/data", Access(grants={"/data/a": inner, "/data": True}))
        assert steps == [Bind("/data", "/data", writable=False, is_brokered=True)]


def test_a_pipe_within_a_grant_is_mounted_writable_and_gets_no_mount_point(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    outer, inner = str(tmp_path), f"{tmp_path}/pipe"
    assert beneath(outer, Access(grants={inner: True, outer: False})) == [
        Bind(outer, outer),
        Bind(inner, inner, writable=True, create=False),
    ]


def test_a_hidden_path_drops_the_grants_in_it_and_is_masked_only_where_it_would_show():
    access = Access(grants={"/data": False, "/data/a/b": True}, hidden={"/data/a", "/data-unseen"})
    assert beneath("/data", access) == [Bind("/data", "/data"), Mask("/data/a")]


def test_a_toolchains_credentials_are_masked_unless_they_are_granted():
    tools = Toolchains(("/tool",), {}, ("/tool/pip.conf",), {})
    assert Mask("/tool/pip.conf", "") in beneath("/tool", Access(), tools)
    assert Mask("/tool/pip.conf", "") not in beneath("/tool", Access(grants={"/tool/pip.conf": False}), tools)


def test_a_grant_of_the_root_leaves_out_the_kernels_folders_and_the_hosts_sockets():
    sources = {step.source for step in beneath("/", Access(grants={"/": False})) if isinstance(step, Bind)}
    assert "/var" in sources
    assert not sources & {"/", "/proc", "/sys", "/dev", "/run", "/tmp"}
