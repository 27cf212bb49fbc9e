"""What a download does with streams that a hostile init could send."""

import contextlib
import errno
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from immure.inside.core.tree_stream import Entry, Parser, encode
from immure.runtime.download_target import DownloadTarget
from immure.runtime.withheld import PolicyPaths


def folder(depth, name):
    return Entry(depth, name, stat.S_IFDIR | 0o755, 0, 0)


def file(depth, name, mode=stat.S_IFREG | 0o644):
    return Entry(depth, name, mode, 0, 0)


def link(depth, name, target):
    return Entry(depth, name, stat.S_IFLNK | 0o777, 0, 0, target)


TOP = folder(0, "")


def receive(path, *items):
    with contextlib.closing(DownloadTarget(str(path), 1000, 1000)) as target:
        target.stage(b"".join(map(encode, items)))
        return target.install(PolicyPaths.of([]), guarded=False)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a").write_text("original")
    return tmp_path / "out"


def is_untouched(out):
    return (os.listdir(out.parent), os.listdir(out), (out / "a").read_text()) == (["out"], ["a"], "original")


FORGED = {
    "a parent": [folder(1, ".."), file(2, "x"), None],
    "a path": [file(1, "b/../../x"), None],
    "no name": [file(1, ""), None],
    "a file in a link": [link(1, "b", ".."), file(2, "x"), None],
    "a name twice": [link(1, "b", ".."), folder(1, "b"), file(2, "x"), None],
    "a second top": [TOP, None],
    "a missing level": [file(3, "x"), None],
    "content for a link": [link(1, "b", "../x"), b"data", None],
    "empty content": [b"", None],
    "too deep": [*(folder(depth, "d") for depth in range(1, 202)), None],
    "more after the end": [None, file(1, "b")],
    "no end": [],
}


@pytest.mark.parametrize("name", FORGED)
def test_a_forged_stream_changes_nothing(out, name):
    start = TOP, file(1, "a"), b"new"
    with pytest.raises(OSError) as caught:
        receive(out, *start, *FORGED[name])
    assert caught.value.errno == errno.EPROTO and is_untouched(out)
    receive(out, *start, None)
    assert (out / "a").read_text() == "new"


def test_no_device_is_made(out):
    tally = receive(out, TOP, file(1, "block", stat.S_IFBLK | 0o666), file(1, "char", stat.S_IFCHR | 0o666), None)
    assert len(tally.skipped) == 2 and is_untouched(out)


def test_set_id_bits_on_the_wire_are_dropped(out):
    entry = file(0, "")
    entry.mode = 0o6755
    receive(out / "a", entry, None)
    assert stat.S_IMODE((out / "a").stat().st_mode) == 0o755


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_failure_while_placing_puts_the_originals_back(out, monkeypatch, has_hard_links):
    rename = os.rename

    def full_at_c(source, target, **folders):
        if target == "c":
            raise OSError(errno.ENOSPC, "No space left on device")
        rename(source, target, **folders)

    def unsupported(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "rename", full_at_c)
    if not has_hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    with pytest.raises(OSError, match=r"No space left on device: .*out/c"):
        receive(out, TOP, file(1, "a"), b"new", file(1, "b"), file(1, "c"), None)
    assert is_untouched(out)


@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4), st.integers(1, 50))
def test_a_damaged_stream_is_refused_or_stays_beneath_its_top(damage, step):
    items = TOP, folder(1, ".a"), file(2, "b"), b"data", link(2, "c", ".."), file(1, "d"), None
    data = bytearray(b"".join(map(encode, items)))
    for position, byte in damage:
        data[position % len(data)] = byte
    parser = Parser()
    try:
        found = [each for at in range(0, len(data), step) for each in parser.feed(bytes(data[at : at + step]))]
    except OSError as error:
        assert damage and error.errno == errno.EPROTO
        return
    for entry in (each for each in found if isinstance(each, Entry)):
        assert os.path.normpath(f"/top{entry.path}") == f"/top{entry.path}"
