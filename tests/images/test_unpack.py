"""A layer is hostile input."""

import gzip
import os
import stat
import tarfile
from pathlib import Path

import pytest
from support.images import Image, entry, file, folder, hard_link, layer, symlink

from immure import ImmureError
from immure.images import unpack as unpacking
from immure.images.streams import zstd


@pytest.fixture
def unpack(tmp_path, pull, monkeypatch):
    def run(*layers, most_bytes=unpacking.MAX_BYTES, most_entries=unpacking.MAX_ENTRIES, **options):
        monkeypatch.setattr(unpacking, "MAX_BYTES", most_bytes)
        monkeypatch.setattr(unpacking, "MAX_ENTRIES", most_entries)
        made = [each if isinstance(each, bytes) else layer(*each) for each in layers]
        return pull(Image(*made, **options).write(tmp_path / "layout"))

    return run


@pytest.fixture
def outside(tmp_path):
    """A folder of the host's, which must end as it began."""
    place = tmp_path / "outside"
    place.mkdir()
    (place / "precious").write_text("kept")

    def state():
        return {path.name: path.lstat().st_ctime_ns for path in (place, *place.iterdir())}

    before = state()
    yield place
    assert state() == before


def names(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd.compress], ids=["plain", "gzip", "zstd"])
def test_each_kind_of_layer_unpacks(unpack, compress):
    entries = [file("./a/run", "text", mode=0o755, mtime=1000), hard_link("b", "a/run"), symlink("c", "/a/run")]
    root = unpack([folder("a", mtime=2000), *entries], compress=compress)
    assert (root / "a/run").read_text() == "text"
    assert (root / "b").samefile(root / "a/run") and os.readlink(root / "c") == "/a/run"
    assert [(root / name).stat().st_mtime for name in ("a/run", "a")] == [1000, 2000]


def test_a_whiteout_removes_only_what_is_below(unpack):
    below = [file("gone"), file("tree/deep/file"), file("stays"), file("again/old")]
    above = [file(".wh.gone"), file(".wh.tree"), file("again/new"), file(".wh.again"), file(".wh.never-there")]
    assert names(unpack(below, above)) == ["again", "again/new", "stays"]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_an_opaque_folder_keeps_its_own_layer_wherever_the_mark_comes(unpack, place):
    above = [file("a/new"), file("a/sub/new")]
    above.insert(place, file("a/.wh..wh..opq"))
    root = unpack([file("a/old"), file("a/sub/old"), file("b")], above)
    assert names(root) == ["a", "a/new", "a/sub", "a/sub/new", "b"]


def test_an_entry_replaces_one_of_another_kind_and_spares_its_other_names(unpack):
    root = unpack(
        [file("a/b"), file("c"), file("d", "1"), hard_link("e", "d")], [file("a"), folder("c"), file("d", "2")]
    )
    assert (root / "a").is_file() and (root / "c").is_dir()
    assert [(root / name).read_text() for name in "de"] == ["2", "1"]


@pytest.mark.parametrize("climb", ["", "../" * 30])
def test_a_link_is_followed_only_within_the_image(unpack, outside, climb):
    link = symlink("link", f"{climb}{outside}")
    root = unpack([link, file("link/precious", "new")], [file("link/more"), folder("link/sub", mode=0o777)])
    assert (root / str(outside)[1:] / "precious").read_text() == "new"


@pytest.mark.parametrize("mark", ["link/.wh.precious", "link/.wh..wh..opq", ".wh.link"])
def test_a_whiteout_does_not_pass_through_a_link(unpack, outside, mark):
    root = unpack([symlink("link", outside), file(f"{outside}/precious")], [file(mark)])
    assert (root / str(outside)[1:] / "precious").exists() == (mark == ".wh.link")


def test_an_entry_replaces_a_link_and_not_its_target(unpack, outside):
    below = [symlink("a", outside / "precious"), symlink("b", outside), folder("c/precious", mtime=5)]
    root = unpack(below, [file("a", "new"), folder("b", mode=0o777), symlink("c", outside)])
    assert (root / "a").read_text() == "new" and not (root / "b").is_symlink()


def test_a_hard_link_cannot_reach_a_host_file(unpack, outside):
    for original in (outside / "precious", "link/precious", f"{'../' * 30}{outside}/precious"):
        with pytest.raises(ImmureError, match=r"hard link|`\.\.`"):
            unpack([symlink("link", outside), hard_link("copy", original)])
    assert (unpack([symlink("link", outside / "precious"), hard_link("copy", "link")]) / "copy").is_symlink()


@pytest.mark.parametrize(
    "name", ["../out", "a/../../out", "..", "a/.wh...", "a/.wh..", ".wh.", "a/" * 200 + "b", "x" * 300], ids=range(8)
)
def test_a_bad_name_refuses_the_image_and_leaves_nothing(unpack, name):
    with pytest.raises(ImmureError, match="cannot use the image"):
        unpack([file("a/first"), file(name)])
    assert not list(Path(os.environ["IMMURE_HOME"]).glob("images/v2/[il]*/*"))


def test_a_loop_of_links_is_an_error(unpack):
    with pytest.raises(ImmureError, match="levels of symbolic links"):
        unpack([symlink("a", "b"), symlink("b", "a"), file("a/file")])


def test_nothing_with_privilege_is_made(unpack):
    attributes = {"SCHILY.xattr.user.overlay.redirect": "/etc", "SCHILY.xattr.security.capability": "x"}
    root = unpack(
        [
            *(entry(f"node-{n}", kind) for n, kind in enumerate((tarfile.CHRTYPE, tarfile.BLKTYPE))),
            file("su", mode=0o6755, uid=1234, gid=1234, pax_headers=attributes),
            folder("shut", mode=0o2000),
            file("shut/in", mode=0),
        ]
    )
    assert names(root) == ["shut", "shut/in", "su"]
    assert [stat.S_IMODE((root / name).stat().st_mode) for name in names(root)] == [0o700, 0o600, 0o755]
    assert (root / "su").stat().st_uid == os.geteuid()
    assert not [name for name in os.listxattr(root / "su") if name != "security.selinux"]


SPARSE = {"GNU.sparse.map": "0,1", "GNU.sparse.size": str(4 << 20)}


@pytest.mark.parametrize(
    "layers",
    [
        [layer(file("big", bytes(4 << 20)))],
        [layer(file(f"part-{number}", bytes(800 << 10))) for number in range(4)],
        [layer(file("small")) + bytes(4 << 20)],
        [layer(file("sparse", "x", pax_headers=SPARSE))],
    ],
    ids=["one file", "several layers", "padding", "a sparse file"],
)
def test_the_size_is_bounded(unpack, layers):
    with pytest.raises(ImmureError, match="size limit"):
        unpack(*layers, most_bytes=2 << 20)
    assert unpack(*layers, most_bytes=8 << 20)


@pytest.mark.parametrize(
    "entries", [[file(str(n)) for n in range(60)], [file("a/" * 60 + "b")]], ids=["listed", "implied"]
)
def test_the_count_is_bounded(unpack, entries):
    with pytest.raises(ImmureError, match="more than 50 entries"):
        unpack(entries, most_entries=50)
    assert unpack(entries, most_entries=70)


def test_a_vast_header_is_not_held_in_memory(unpack):
    with pytest.raises(ImmureError, match="oversized header"):
        unpack([file("a"), file("b", pax_headers={"comment": "x" * (4 << 20)})])
    assert unpack([file("a"), file("b", pax_headers={"comment": "x" * 4000})])


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress], ids=["gzip", "zstd"])
def test_a_damaged_stream_is_an_error(unpack, compress):
    with pytest.raises(ImmureError, match="damaged"):
        unpack([file("a", os.urandom(50_000))], compress=lambda data: compress(data)[:-100])


def test_an_absurd_time_is_dropped(unpack):
    root = unpack([file(name, pax_headers={"mtime": name}) for name in ("nan", "1e300", "-5")])
    assert {path.stat().st_mtime for path in root.iterdir()} == {0}
