"""Making images from other images, and naming them."""

import contextlib
import functools
import io
import json
import os
import shutil
import socket
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import immure
from support.images import Image, file, folder, hard_link, layer, symlink

from immure import ImmureError, state
from immure.images import built, cache, layers
from immure.images.formats import Healthcheck, Settings
from immure.images.pull import use
from immure.policy.sections.image import ImageName
from immure.workspace import subordinate_ids

#: Nothing listens there, so a name that is not found fails without leaving the machine.
NAME = ImageName("127.0.0.1:1/app:1")


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def making(*entries, parent=None, **settings):
    return built.with_entries(parent, Settings(**settings), [(member, io.BytesIO(data)) for member, data in entries])


def paths_of(image):
    return list(image.root.walk("/"))[1:]


def stored():
    return os.listdir(layers.path_of("v2/layers"))


@pytest.fixture
def upper():
    place = Path(state.ensure("layers"), "upper")
    place.mkdir()
    return place


def test_entries_keep_their_owners_and_modes_when_copied_between_images(keep):
    entries = [folder("a", uid=5, mode=0o2770), file("a/su", "x", gid=6, mode=0o4111), symlink("a/l", "su")]
    first = keep(making(*entries, hard_link("a/too", "a/su"), file("a/.wh.plain")))
    second = keep(built.with_entries(None, Settings(), built.entries_of(first, "/a")))
    assert {path: second.root.attributes(path) for path in paths_of(second)} == {
        "/a": (5, 0, 0o2770),
        "/a/.wh.plain": (0, 0, 0o644),
        "/a/l": (0, 0, 0o777),
        "/a/su": (0, 6, 0o4111),
        "/a/too": (0, 6, 0o4111),
    }
    assert Path(second.root.locate("/a/su")).read_text() == "x"
    assert os.path.samefile(second.root.locate("/a/su"), second.root.locate("/a/too"))
    assert stat.S_IMODE(os.stat(second.root.locate("/a/su")).st_mode) == 0o711


def test_an_id_fixes_the_files_and_the_settings(keep):
    variants = [making(file("a", "1")), making(file("a", "2")), making(file("a", "1", uid=1))]
    ids = [keep(each).id for each in (*variants, making(file("a", "1"), user="x"), making(file("a", "1")))]
    assert len(set(ids)) == 4 and ids[0] == ids[-1]


def test_settings_are_kept_and_cost_no_layer(keep):
    settings = Settings(cmd=["a"], healthcheck=Healthcheck(["CMD", "b"], retries=2), volumes={"/v": {}})
    image = keep(built.with_settings(keep(making(file("a"))), settings))
    assert keep(use(built.name_of(image))).settings == settings
    assert len(stored()) == 1


@pytest.mark.parametrize(
    "failing", [{"entries": [file("a"), file("../b")]}, {"entries": [file("a")], "cmd": ["\0"]}], ids=["path", "text"]
)
def test_a_failure_leaves_nothing(keep, failing):
    with pytest.raises(ImmureError, match="cannot store the image"):
        keep(making(*failing["entries"], cmd=failing.get("cmd")))
    assert not stored() and not cache.entries()


def test_whiteouts_and_opaque_folders_hide_the_parents_files(keep, upper):
    parent = keep(making(file("gone"), file("stays"), file("d/old"), file("d/sub/old"), file("socket")))
    os.mknod(upper / "gone", stat.S_IFCHR)
    (upper / "d/sub").mkdir(parents=True)
    (upper / "d/new").touch()
    os.setxattr(upper / "d", "user.overlay.opaque", b"y")
    os.setxattr(upper / "d/sub", "user.overlay.redirect", b"/etc")
    with socket.socket(socket.AF_UNIX) as listener, contextlib.chdir(upper):
        listener.bind("socket")
    image = keep(built.with_changes(parent, Settings(), str(upper), helper=None))
    assert paths_of(image) == ["/d", "/d/new", "/d/sub", "/stays"]
    assert not [name for path in ("/d", "/d/sub") for name in os.listxattr(image.root.locate(path)) if "user." in name]
    assert len(paths_of(parent)) == 7


def test_what_immure_made_is_left_out_and_no_link_is_followed(keep, upper, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "hosts").touch(0o400)
    for name in ("run/immure", "home", "etc"):
        (upper / name).mkdir(parents=True)
    for name in ("home/mine", "etc/hosts", "etc/replaced"):
        (upper / name).write_text("new")
    (upper / "etc/bundle").symlink_to("/ours")
    (upper / "out").symlink_to(outside)
    made = dict.fromkeys(["/run/immure", "/home", "/etc/hosts", "/out/hosts"])
    made |= {"/etc/bundle": "/ours", "/etc/replaced": "/ours"}
    parent = keep(making(file("etc/hosts", "old")))
    image = keep(built.with_changes(parent, Settings(), str(upper), helper=None, leave_out=made))
    assert paths_of(image) == ["/etc", "/etc/hosts", "/etc/replaced", "/home", "/home/mine", "/out"]
    assert Path(image.root.locate("/etc/hosts")).read_text() == "old"
    assert stat.S_IMODE((outside / "hosts").stat().st_mode) == 0o400


def test_with_one_id_a_changed_cache_keeps_its_owner(keep, upper):
    parent = keep(making(folder("var"), folder("var/cache", uid=5, mode=0o2755)))
    (upper / "var/cache/shut").mkdir(parents=True)
    (upper / "var/cache/shut/in").touch(0)
    (upper / "var/cache/shut").chmod(0)
    (upper / "var/cache").chmod(0o755)
    image = keep(built.with_changes(parent, Settings(), str(upper), helper=None))
    assert [image.root.attributes(path) for path in paths_of(image)[1:]] == [(5, 0, 0o2755), (0, 0, 0), (0, 0, 0)]


def test_changes_are_bounded(keep, upper):
    with (upper / "sparse").open("wb") as sparse:
        sparse.truncate(1 << 40)
    with pytest.raises(ImmureError, match="size limit"):
        keep(built.with_changes(None, Settings(), str(upper), helper=None))
    assert not stored()


@pytest.mark.suite("system")
def test_a_sandbox_sees_true_owners_and_its_changes_keep_theirs(keep, shell, tmp_path, sandbox):
    if not (helper := subordinate_ids.find()):
        pytest.skip("the caller has no subordinate ids")
    many = [file(f"many/{number}", uid=1000) for number in range(4100)]
    base = keep(use(ImageName(Image(shell, layer(*many), compress=bytes).write(tmp_path / "layout"))))
    parent = keep(making(folder("d", uid=7, gid=8, mode=0o2750), file("d/su", mode=0o4755), parent=base))
    script = "cd /d; echo 1 > a; ln a b; chown 9:10 a; chmod 6710 a; mkfifo p; rm -r /etc/motd"
    box = sandbox(built.name_of(parent))
    assert box.run(script).exit_code == 0
    (live,) = Path(state.folder()).glob("layers/*/*/d")
    with contextlib.ExitStack() as stack:
        source, target = (os.open(each, os.O_RDONLY) for each in (live.parents[1], state.ensure("copy")))
        stack.callback(os.close, source)
        stack.callback(os.close, target)
        helper.copy(source, live.parent.name, target)
    image = keep(built.with_changes(parent, Settings(), f"{state.folder()}/copy/{live.parent.name}", helper=helper))
    shown = sandbox(built.name_of(image)).run("cd /d; stat -c %u:%g:%a:%h a b su /many/4099 /etc/motd; stat -c %u:%a .")
    assert shown.text.split() == ["9:10:6710:2", "9:10:6710:2", "0:0:4755:1", "1000:0:644:1", "7:2750"]


@pytest.mark.suite("system")
def test_files_of_other_users_are_pruned(named):
    name = named(folder("shut", uid=1000, mode=0o700), file("shut/in", uid=1000))
    assert immure("run", "--image", name, "--", "true").returncode == 0
    assert immure("image", "prune").returncode == 0
    assert not stored()


def test_of_many_who_want_a_step_one_makes_it():
    made, waiting = [], threading.Event()

    def make():
        made.append(waiting.wait(60))
        return making(file("a", str(len(made))))

    def build(_):
        with built.step("key", make, on_wait=waiting.set) as image:
            return image.id

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(build, range(3)))) == 1
    assert made == [True]


def test_a_step_is_made_again_when_fresh_pruned_or_in_another_namespace():
    def content(text, **options):
        with built.step("key", functools.partial(making, file("a", text)), **options) as image:
            return Path(image.root.locate("/a")).read_text()

    assert [content("1"), content("2"), content("3", namespace="a"), content("4", fresh=True)] == ["1", "1", "3", "4"]
    assert "removed 3 cached steps" in immure("image", "prune").stderr
    assert content("5") == "5"


def test_a_built_name_comes_before_a_pulled_one_within_its_namespace(keep, tmp_path):
    def found(namespace=None):
        with use(NAME, namespace=namespace) as image:
            return paths_of(image)

    pulled = keep(use(ImageName(Image(layer(file("pulled"))).write(tmp_path))))
    cache.save_name(cache.Name(str(NAME), pulled.digest, pulled.id))
    built.tag(keep(making(file("private"))), NAME, "a")
    assert [found(), found("a"), found("b")] == [["/pulled"], ["/private"], ["/pulled"]]
    built.tag(keep(making(file("public"))), NAME)
    assert [found(), found("a"), found("b")] == [["/public"], ["/private"], ["/public"]]
    assert "kept its image: it is in use" in immure("image", "remove", NAME).stderr
    assert immure("image", "remove", NAME, "--namespace", "b").returncode == 1
    assert [found(), found("a")] == [["/pulled"], ["/private"]]


def test_steps_are_not_listed_as_images(keep):
    step = keep(making(file("a")))
    keep(making(file("unused", bytes(1 << 20))))
    built.tag(image := keep(making(file("b"), parent=step)), NAME)
    (row,) = map(json.loads, immure("image", "list", "--json").stdout.splitlines())
    assert (row["names"], row["built"], row["shared_size"]) == ({NAME: image.id}, True, 0)
    assert "1M is build cache" in immure("image", "list").stderr


def test_a_built_image_that_is_gone_is_not_looked_for_in_a_registry():
    with making(file("a")) as image:
        built.tag(image, NAME)
    shutil.rmtree(cache.folder_of(image.id))
    for name in (NAME, built.name_of(image)):
        with pytest.raises(ImmureError, match="no longer in the cache"), use(name):
            pass
