"""Which files a COPY takes from its context, and their digest."""

import os
import shutil
import socket
from pathlib import Path

import pytest

from immure.images.dockerfile import context as contexts
from immure.images.dockerfile import digests
from immure.images.dockerfile.context import Context
from immure.images.dockerfile.plan import Copy, DockerfileError, Origin


@pytest.fixture
def folder(tmp_path):
    for name in ("outside/secret", "context/a.txt", "context/b.md", "context/src/c.txt", "context/src/deep/d.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(os.path.basename(name))
    return tmp_path / "context"


def copy(*paths):
    return Copy(origin=Origin("Dockerfile", 7, "COPY"), paths=paths, destination="/")


def select(folder, *paths, **options):
    with Context(str(folder), dockerfile=f"{folder}/Dockerfile", **options) as context:
        return context.select(copy(*paths))


def taken(folder, *paths, **options):
    return [entry.real_path for source in select(folder, *paths, **options).sources for entry in source.entries]


def test_sources_are_files_folders_and_wildcards(folder):
    assert taken(folder, "/a.txt", "./src/deep/") == ["a.txt", "src/deep", "src/deep/d.txt"]
    assert taken(folder, "*.txt", "s?c/*.txt", "[b-c].*", "nothing*") == ["a.txt", "src/c.txt", "b.md"]
    (source,) = select(folder, "src").sources
    assert (source.name, source.is_folder) == ("src", True)
    assert [entry.path for entry in source.entries] == ["", "c.txt", "deep", "deep/d.txt"]
    with pytest.raises(DockerfileError, match="line 7: `nothing` is not in the context"):
        select(folder, "nothing")


def test_what_is_ignored_is_not_in_the_context(folder):
    (folder / ".dockerignore").write_text("\ufeff.*\r\n*.md\r\nsrc\r\n!**/d.txt\r\nempty\r\n")
    (folder / "empty").mkdir()
    (folder / "link").symlink_to("b.md")
    assert taken(folder, ".") == ["", "a.txt", "link", "src", "src/deep", "src/deep/d.txt"]
    for name in ("b.md", "src/c.txt", "link", "empty"):
        with pytest.raises(DockerfileError, match="is not in the context: it is"):
            select(folder, name)
    (folder / "Dockerfile.dockerignore").write_text("*\n!b.md")
    assert taken(folder, ".") == ["", "b.md"]


def test_what_the_caller_leaves_out_cannot_be_reached_by_a_link(folder):
    (folder / "link").symlink_to("src")
    assert taken(folder, "link/*.txt") == ["src/c.txt"]
    assert taken(folder, "link/*.txt", leave_out=lambda path: path == "src") == []


@pytest.mark.parametrize("source", ["../outside/secret", "up/outside/secret", "absolute", "relative", "loop"])
def test_nothing_outside_the_context_is_a_source(folder, source):
    links = {"up": "..", "absolute": folder.parent / "outside/secret", "relative": "../outside/secret", "loop": "loop"}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    assert source == "loop" or (folder / source).read_text() == "secret"
    with pytest.raises(DockerfileError, match=r"is not in the context|too many links"):
        select(folder, source)


def test_a_link_is_followed_within_the_context_only_in_a_sources_own_path(folder):
    (folder / "src/rooted").symlink_to("/a.txt")
    (folder / "src/out").symlink_to("../../outside")
    (source,) = select(folder, "src/rooted").sources
    assert (source.name, source.entries[0].real_path) == ("rooted", "a.txt")
    assert taken(folder, "src/*/secret") == []
    links = {entry.path: entry.link for entry in select(folder, "src").sources[0].entries if entry.link}
    assert links == {"rooted": "/a.txt", "out": "../../outside"}


def test_an_ignore_file_cannot_lead_outside(folder):
    (folder / ".dockerignore").symlink_to("../outside/secret")
    with pytest.raises(DockerfileError, match="leads out of the context"):
        select(folder, ".")


def swap_for_a_link(folder):
    (folder / "src").rename(folder.parent / "moved")
    (folder / "src").symlink_to(folder.parent / "moved")


def test_a_folder_that_becomes_a_link_during_the_walk_is_not_entered(folder):
    with pytest.raises(DockerfileError, match="cannot read src in the context"):
        select(folder, ".", leave_out=lambda path: path == "src" and swap_for_a_link(folder))


def swap_for_a_fifo(folder):
    (folder / "src/c.txt").unlink()
    os.mkfifo(folder / "src/c.txt")


@pytest.mark.parametrize(
    "change", [swap_for_a_link, swap_for_a_fifo, lambda at: (at / "src/c.txt").write_text("other")]
)
def test_only_the_content_that_was_digested_is_given(folder, change):
    with Context(str(folder)) as context:
        (entry,) = context.select(copy("src/c.txt")).sources[0].entries
        with context.open(entry) as file:
            assert file.read() == b"c.txt"
        change(folder)
        with pytest.raises(DockerfileError, match=r"src/c\.txt"), context.open(entry):
            pass


def test_a_fifo_is_not_read_and_a_socket_is_left_out(folder, monkeypatch):
    monkeypatch.chdir(folder / "src/deep")
    os.mkfifo("fifo")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("socket")
    assert taken(folder, "src/deep") == ["src/deep", "src/deep/d.txt", "src/deep/fifo"]


def test_a_device_is_refused():
    with Context("/dev") as context, pytest.raises(DockerfileError, match="line 7: null is a device"):
        context.select(copy("null"))


@pytest.mark.parametrize(("limit", "most"), [("MAX_ENTRIES", 3), ("MAX_BYTES", 10), ("MAX_DEPTH", 1)])
def test_limits(folder, monkeypatch, limit, most):
    monkeypatch.setattr(contexts, limit, most)
    assert taken(folder, "a.txt") == ["a.txt"]
    with pytest.raises(DockerfileError, match=f"line 7: .* than {most}"):
        select(folder, ".")


def test_the_digest_follows_content_names_and_modes_but_not_times(folder):
    seen = [select(folder, ".").digest]
    twin = shutil.copytree(folder, folder.parent / "twin")
    os.utime(twin / "a.txt", (0, 0))
    assert select(twin, ".").digest == seen[0]
    for change in (
        lambda: (folder / "a.txt").write_text("A.txt"),
        lambda: (folder / "a.txt").chmod(0o711),
        lambda: (folder / "a.txt").rename(folder / os.fsdecode(b"\xff")),
        lambda: (folder / "new").mkdir(),
        lambda: (folder / "link").symlink_to("a"),
        lambda: ((folder / "link").unlink(), (folder / "link").symlink_to("b")),
    ):
        change()
        seen.append(select(folder, ".").digest)
    assert len(set(seen)) == len(seen)


def test_a_large_file_is_read_again_only_if_it_may_have_changed(folder, monkeypatch):
    def digest_and_reading():
        def counted():
            return int(Path("/proc/thread-self/io").read_text().split()[1])

        before = counted()
        return select(folder, "large").digest, counted() - before >= size

    size = 4 << 20
    (folder / "large").write_bytes(bytes(size))
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 3600)
    first, _ = digest_and_reading()
    assert digest_and_reading() == (first, True)
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    assert [digest_and_reading(), digest_and_reading()] == [(first, True), (first, False)]
    old = (folder / "large").stat()
    while (folder / "large").stat().st_ctime_ns == old.st_ctime_ns:
        (folder / "large").write_bytes(b"x" * size)
        os.utime(folder / "large", ns=(old.st_atime_ns, old.st_mtime_ns))
    assert select(folder, "large").digest != first
