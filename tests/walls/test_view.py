"""From grants to the steps that build a root."""

from immure.walls import user, view
from immure.walls.plan import Bind, Mask, Scratch
from immure.walls.toolchains import Toolchains
from immure.walls.view import Access

NO_TOOLS = Toolchains((), {}, (), {})


def beneath(folder, access, tools=NO_TOOLS):
    return [step for step in view.build(access, tools, user.current()) if step.target.startswith(str(folder))]


def test_with_no_grants_no_host_folder_is_writable(home):
    steps = beneath("/", Access())
    assert not [step for step in steps if isinstance(step, Bind) and step.writable]
    assert {str(home), "/tmp", "/dev/shm", "/workspace"} <= {step.target for step in steps if isinstance(step, Scratch)}


def test_a_grant_that_repeats_the_one_around_it_adds_no_mount():
    assert beneath("/data", Access(grants={"/data/a": True, "/data": True})) == [Bind("/data", "/data", True)]


def test_an_inner_grant_comes_later_makes_no_mount_point_and_pins_its_parents(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    outer, inner = str(tmp_path), f"{tmp_path}/a/b"
    assert beneath(outer, Access(grants={inner: False, outer: True})) == [
        Bind(outer, outer, True, pinned=(f"{outer}/a",)),
        Bind(inner, inner, create=False),
    ]


def test_a_hidden_path_drops_the_grants_in_it_and_is_masked_only_where_it_would_show():
    access = Access(grants={"/data": False, "/data/a/b": True}, hidden={"/data/a", "/data-unseen"})
    assert beneath("/data", access) == [Bind("/data", "/data"), Mask("/data/a")]


def test_a_toolchains_credentials_are_masked_unless_they_are_granted():
    tools = Toolchains(("/tool",), {}, ("/tool/pip.conf",), {})
    assert Mask("/tool/pip.conf") in beneath("/tool", Access(), tools)
    assert Mask("/tool/pip.conf") not in beneath("/tool", Access(grants={"/tool/pip.conf": False}), tools)


def test_a_grant_of_the_root_leaves_out_the_kernels_folders_and_the_hosts_sockets():
    sources = {step.source for step in beneath("/", Access(grants={"/": False})) if isinstance(step, Bind)}
    assert "/var" in sources
    assert not sources & {"/", "/proc", "/sys", "/dev", "/run", "/tmp"}
