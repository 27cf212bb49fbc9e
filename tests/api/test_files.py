import errno
import hashlib
import os
import random
from pathlib import Path

import pytest

from immure import Sandbox


def names(box, path="."):
    return [entry.name for entry in box.files.list(path)]


def test_commands_and_the_files_api_see_the_same_files(box):
    box.files.write(Path("new/folder/in.txt"), "é\n")
    box.run("cp new/folder/in.txt /tmp/out.txt")
    assert box.files.read("/tmp/out.txt") == "é\n".encode()


@pytest.mark.parametrize("data", [b"short", b""])
def test_a_write_replaces_the_content_and_keeps_the_mode(box, data):
    box.files.write("file", b"something longer", mode=0o700)
    box.files.write("file", data)
    assert (box.files.read("file"), box.files.stat("file").mode) == (data, 0o700)


def test_a_big_file_is_exact_in_both_directions(box):
    data = random.Random(3).randbytes(40 << 20)
    box.files.write("big", data)
    assert box.run("sha256sum big").text.split()[0] == hashlib.sha256(data).hexdigest()
    assert box.files.read("big") == data


def test_a_read_stops_at_its_limit(box):
    box.files.write("five", b"12345")
    box.run("truncate -s 1G sparse")
    assert box.files.read("five", limit=5) == b"12345"
    # The size of a file in /proc is given as zero.
    for path, options in (("five", {"limit": 4}), ("sparse", {}), ("/proc/cpuinfo", {"limit": 4})):
        with pytest.raises(OSError, match="larger than `limit`"):
            box.files.read(path, **options)


@pytest.mark.parametrize(
    "name",
    ["two words", "-rf", "line\nbreak", "\x1b[2J", "日本語", os.fsdecode(b"\xff\xfe"), "$(id)*", "~", "x" * 255],
    ids=ascii,
)
def test_any_name_works(box, name):
    box.files.write(name, b"content")
    assert (names(box), box.files.read(name), box.files.stat(name).name) == ([name], b"content", name)
    box.files.remove(name)
    assert not box.files.exists(name)


def test_a_listing_is_sorted_and_describes_each_entry(box):
    box.run("printf abc > file; chmod 640 file; touch -d @1000 file; mkdir folder; ln -s gone link; mkfifo a-fifo")
    entries = box.files.list()
    assert [(each.name, each.kind, each.is_dir) for each in entries] == [
        ("a-fifo", "other", False),
        ("file", "file", False),
        ("folder", "folder", True),
        ("link", "link", False),
    ]
    assert (entries[1].size, entries[1].mode, entries[1].modified) == (3, 0o640, 1000)
    assert box.files.stat("file") == entries[1]


def test_a_long_listing_of_long_names_is_complete(box):
    box.run("seq -f '" + "é" * 120 + "%05g' 3000 | xargs touch")
    assert names(box) == [f"{'é' * 120}{number:05}" for number in range(1, 3001)]


@pytest.mark.parametrize("path", ["fifo", "/dev/zero"])
def test_a_fifo_or_device_is_refused_without_waiting(box, path):
    box.run("mkfifo fifo")
    with pytest.raises(OSError, match="Not a regular file"):
        box.files.read(path)
    with pytest.raises(OSError, match="Not a regular file"):
        box.files.write(path, bytes(1 << 20))


def test_a_link_is_followed_inside_the_wall(box, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("dummy secret")
    box.run(f"echo inside > real; ln -s real near; ln -s {outside} far")
    assert box.files.read("near") == b"inside\n"
    with pytest.raises(FileNotFoundError):
        box.files.read("far")
    with pytest.raises(FileNotFoundError):
        box.files.write("far", b"changed")
    assert outside.read_text() == "dummy secret"


def test_removing_a_tree_does_not_follow_its_links(box):
    box.run("mkdir -p tree/a/b kept; touch tree/a/b/c kept/file; ln -s ../../kept tree/a/link; ln -s kept top")
    box.files.remove("tree", recursive=True)
    box.files.remove("top/", recursive=True)
    assert (names(box), names(box, "kept")) == (["kept"], ["file"])


def test_removing_through_a_link_and_dot_dot_takes_the_folder_that_a_command_would(box):
    box.run("mkdir -p deep/er deep/name name; touch deep/name/doomed name/kept; ln -s deep/er link")
    box.files.remove("link/../name", recursive=True)
    assert (names(box, "deep"), names(box, "name")) == (["er"], ["kept"])


@pytest.mark.parametrize("path", ["", "/", ".", "./", "folder/..", "folder/."])
def test_a_path_that_names_no_entry_removes_nothing(box, path):
    box.files.write("folder/file", b"kept")
    with pytest.raises(OSError, match="No such file" if path == "" else "cannot be removed"):
        box.files.remove(path, recursive=True)
    assert box.files.read("folder/file") == b"kept"


def test_a_write_makes_any_depth_of_folders(box):
    path = "a/" * 1500 + "file"
    box.files.write(path, b"deep")
    assert box.files.read(path) == b"deep"


@pytest.mark.parametrize(
    ("method", "arguments", "code"),
    [
        ("read", ["missing"], errno.ENOENT),
        ("stat", ["missing"], errno.ENOENT),
        ("list", ["missing"], errno.ENOENT),
        ("remove", ["missing"], errno.ENOENT),
        ("read", ["folder"], errno.EISDIR),
        ("write", ["folder", b""], errno.EISDIR),
        ("write", ["folder/file/below", b""], errno.ENOTDIR),
        ("write", ["folder/file/far/below", b""], errno.ENOTDIR),
        ("list", ["folder/file"], errno.ENOTDIR),
        ("remove", ["folder"], errno.ENOTEMPTY),
        ("read", ["loop"], errno.ELOOP),
        ("read", ["x" * 256], errno.ENAMETOOLONG),
    ],
)
def test_a_failure_is_the_usual_oserror_with_the_path(box, method, arguments, code):
    box.run("mkdir folder; touch folder/file; ln -s loop loop")
    with pytest.raises(OSError, match=os.strerror(code)) as raised:
        getattr(box.files, method)(*arguments)
    assert (raised.value.errno, raised.value.filename) == (code, arguments[0])


def test_a_readonly_workspace_is_readonly_here_too(project):
    with Sandbox({"workspace": {"path": project, "mode": "readonly"}}) as box:
        assert box.files.read("README") == b"hello\n"
        with pytest.raises(OSError, match=r"Read-only|Permission"):
            box.files.write("README", b"changed")
        with pytest.raises(OSError, match=r"Read-only|Permission"):
            box.files.remove("README")
    assert (project / "README").read_text() == "hello\n"


def test_a_write_past_the_disk_limit_fails_and_the_sandbox_still_works():
    with Sandbox({"limits": {"disk": "1M"}}) as box:
        with pytest.raises(OSError, match="No space"):
            box.files.write("big", bytes(8 << 20))
        box.files.remove("big")
        assert box.run("echo ok > small").exit_code == 0


def test_bad_arguments_raise_before_anything_is_written(box):
    for error, call in (
        (TypeError, lambda: box.files.write("file", 5)),
        (TypeError, lambda: box.files.write(None, b"")),
        (ValueError, lambda: box.files.write("file", b"", mode=0o4755)),
        (ValueError, lambda: box.files.write("a\0b", b"")),
        (ValueError, lambda: box.files.read("file", limit=-1)),
    ):
        with pytest.raises(error):
            call()
    assert names(box) == []
