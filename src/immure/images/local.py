"""An image on this machine: an OCI layout, as a folder or an archive, or what `docker save` writes."""

import contextlib
import io
import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from typing import IO

import msgspec

from immure.images import formats, streams
from immure.images.formats import BadImage, Blob, Descriptor, Found
from immure.policy.sections.image import Local
from immure.text import clipped

_NAME_KEYS = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
_MAX_MEMBERS = 10_000
_MAX_NAME_LENGTH = 1000


class _DockerSaveEntry(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str]
    repo_tags: list[str] | None = None


def _open_regular(path: str) -> IO[bytes]:
    """Open a regular file, and refuse a device or a FIFO without opening it."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise BadImage(f"{path} is not a plain file")
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


class _Folder:
    def __init__(self, path: str) -> None:
        self._path = os.path.realpath(path)

    def has(self, name: str) -> bool:
        return os.path.lexists(f"{self._path}/{name}")

    def open(self, name: str) -> IO[bytes]:
        if not (real := os.path.realpath(f"{self._path}/{name}")).startswith(f"{self._path}/"):
            raise BadImage(f"{clipped(name, 200)} leads out of its folder")
        return _open_regular(real)


class _Archive:
    def __init__(self, file: IO[bytes]) -> None:
        self._members: dict[str, tarfile.TarInfo] = {}
        listed = streams.entries(streams.Metered(streams.decompressed(file)), in_order=False)
        for count, (archive, member) in enumerate(listed):
            if count >= _MAX_MEMBERS or len(member.name + member.linkname) > _MAX_NAME_LENGTH or member.issparse():
                raise BadImage("the archive has too many entries, or one that no image has")
            member.pax_headers = {}
            self._archive, self._members[posixpath.normpath(member.name)] = archive, member

    def has(self, name: str) -> bool:
        return name in self._members

    def open(self, name: str) -> IO[bytes]:
        member = self._members.get(posixpath.normpath(name))
        if member and member.issym():  # How `docker save` writes a layer that it has twice.
            member = self._members.get(posixpath.normpath(posixpath.join(posixpath.dirname(name), member.linkname)))
        if not (member and member.isreg() and (content := self._archive.extractfile(member))):
            raise BadImage(f"the archive has no file {clipped(name, 200)}")
        return content


class _Layout:
    def __init__(self, files: _Folder | _Archive) -> None:
        self._files = files

    def open_blob(self, digest: str) -> IO[bytes]:
        return self._files.open(f"blobs/{digest.replace(':', '/')}")

    open_manifest = open_blob


@contextlib.contextmanager
def find(place: Local) -> Iterator[Found]:
    with contextlib.ExitStack() as stack, streams.reading("the archive"):
        is_folder = os.path.isdir(place.path)
        files = _Folder(place.path) if is_folder else _Archive(stack.enter_context(_open_regular(place.path)))
        if files.has("index.json"):
            yield _in_layout(files, place)
        elif files.has("manifest.json"):
            yield _in_saved(files, place)
        else:
            raise BadImage("it is neither an OCI layout nor the output of `docker save`")


def _in_layout(files: _Folder | _Archive, place: Local) -> Found:
    layout = _Layout(files)
    digest = place.digest
    if digest is None:
        index = formats.parse(formats.read_document(files.open("index.json")), formats.Manifest, "index")
        listed = index.manifests or []
        chosen = _choose([_names(each) for each in listed], place.tag)
        digest = formats.for_this_machine([listed[number] for number in chosen]).digest
    return formats.descend(layout, formats.read_document(layout.open_manifest(digest), digest))


def _names(entry: Descriptor) -> list[str]:
    return [name for key, name in (entry.annotations or {}).items() if key in _NAME_KEYS]


def _in_saved(files: _Folder | _Archive, place: Local) -> Found:
    listed = formats.parse(formats.read_document(files.open("manifest.json")), list[_DockerSaveEntry], "manifest")
    saved = listed[_choose([each.repo_tags or [] for each in listed], place.tag)[0]]
    config = formats.read_document(files.open(saved.config), place.digest)
    layers = [_saved_layer(files, name) for name in saved.layers[: formats.MAX_LAYERS + 1]]
    return Found(formats.digest_of(config), config, layers)


def _saved_layer(files: _Folder | _Archive, name: str) -> Blob:
    with files.open(name) as file:
        return Blob(lambda: files.open(name), file.seek(0, io.SEEK_END), None)


def _choose(names: list[list[str]], tag: str | None) -> list[int]:
    """Return the indexes of the entries with this tag. Several may share one, each for a platform."""
    chosen = [n for n, own in enumerate(names) if tag is None or any(f":{each}".endswith(f":{tag}") for each in own)]
    if chosen and len({tuple(names[number]) for number in chosen}) == 1:
        return chosen
    known = clipped(", ".join(sorted({name for own in names for name in own})), 300) or "none"
    problem = "it holds several images, so add `:TAG`" if chosen else "it holds no such image"
    raise BadImage(f"{problem}; its tags are {known}")
