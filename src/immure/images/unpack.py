"""Write a new layer over those that are already in the cache. What goes into it is hostile input.

Every file belongs to the caller, who can read and write it. Owners and set-id bits go into a table, and extended
attributes and devices are left out, so nothing in a layer carries privilege. The layers beneath are never changed.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Sequence
from typing import IO

from immure import paths
from immure.images import attributes, layers, streams, tree
from immure.images.attributes import DEEPEST, Attributes
from immure.images.formats import BadImage, require_digest
from immure.text import clipped

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_LATEST_TIME = 2**33
_DISK_BLOCK = 4096
#: The limit on the total length of a layer's paths, since they are kept in memory.
_MAX_PATH_TEXT = 256 << 20
#: Limits on the total of all the layers of one image.
MAX_BYTES, MAX_ENTRIES = 32 << 30, 2_000_000


class NewLayer:
    """A layer that is being written, with what it counts towards its image's limits."""

    def __init__(self, draft: str, below: Sequence[layers.Layer], tick: Callable[[], None]) -> None:
        """`draft` comes from `layers.draft`. `tick` is called often, and may raise."""
        self._draft, self._root, self._tick = draft, f"{draft}/root", tick
        self._below = layers.tree_of(below)
        self._table: attributes.Table = {}
        #: The times to give each folder once nothing more is written in it.
        self._folder_times: dict[str, float] = {}
        self._entries = self._written = self._read = self._path_text = 0
        self._entries_left = MAX_ENTRIES - sum(layer.facts.entries for layer in below)
        self._writing_left = MAX_BYTES - sum(layer.facts.written for layer in below)
        self._reading_left = MAX_BYTES - sum(layer.facts.read for layer in below)

    def limit_to(self, size: int) -> None:
        """Lower the limit on the bytes that are still to be written."""
        self._writing_left = min(self._writing_left, size)

    def finish(self) -> layers.Facts:
        """Set the folders' times, and write the table of owners."""
        own = tree.Tree([self._root])  # A later entry may have removed a path, or put a link above it.
        for path, time in self._folder_times.items():
            if own.kind(path) == stat.S_IFDIR:
                os.utime(self._root + path, (time, time))
        if table := {path: true for path, true in self._table.items() if own.kind(path)}:
            with open(f"{self._draft}/{attributes.TABLE}", "xb") as file:
                file.write(attributes.encode(table))
        highest_id = max((max(true.user, true.group) for true in table.values()), default=0)
        return layers.Facts(highest_id=highest_id, entries=self._entries, written=self._written, read=self._read)

    def _count(self, path: str, size: int = 0) -> None:
        """Count an entry against the limits by its declared size, which for a sparse file exceeds its stored size."""
        self._tick()
        self._entries += 1
        self._written += max(size, _DISK_BLOCK)
        self._path_text += len(path)
        if self._entries > self._entries_left:
            raise BadImage(f"it has more than {MAX_ENTRIES:,} entries")
        if self._written > self._writing_left:
            raise BadImage("it unpacks to more than the size limit")
        if self._path_text > _MAX_PATH_TEXT:
            raise BadImage("its paths are too long in all")

    def _hide(self, path: str) -> None:
        """Hide what the layers beneath have at a path where this one has nothing."""
        if self._below.kind(path):
            self._count(path)
            os.mknod(self._root + path, tree.WHITEOUT)


class Unpacker(NewLayer):
    """Makes a layer from the entries of a tar archive."""

    def __init__(self, draft: str, below: Sequence[layers.Layer], tick: Callable[[], None]) -> None:
        super().__init__(draft, below, tick)
        self._merged = tree.Tree([self._root, *self._below.folders])
        #: The paths that entries have made, and their ancestors. The layer's own whiteouts do not remove them.
        self._made: set[str] = set()

    def apply(self, layer: IO[bytes], diff_id: str) -> None:
        """Unpack an OCI layer, and check its digest."""
        with streams.reading("a layer"):
            source = streams.Metered(streams.decompressed(layer), self._reading_left)
            for archive, member in streams.entries(source, in_order=True):
                self.add(member, archive.extractfile(member) if member.isreg() else None, has_whiteouts=True)
            require_digest(source.digest(), diff_id)
        self._read = source.count

    def add(self, member: tarfile.TarInfo, content: IO[bytes] | None, *, has_whiteouts: bool = False) -> None:
        try:
            folder, name = self._split(member.name)
            self._count(f"{folder}/{name}", member.size)
            if not name or (has_whiteouts and f"/{_WHITEOUT}" in folder):  # The root itself, or AUFS metadata.
                return
            if has_whiteouts and name == _OPAQUE:
                self._clear_older(folder)
            elif has_whiteouts and name.startswith(_WHITEOUT):
                self._white_out(folder, name.removeprefix(_WHITEOUT))
            else:
                self._make(member, content, f"{folder}/{name}")
        except OSError as error:
            raise BadImage(f"cannot unpack {clipped(member.name, 200)}: {error.strerror or error}") from None

    def _split(self, path: str) -> tuple[str, str]:
        """Split an entry's path into its real folder, which is empty for the root, and its last name."""
        names = [name for name in path.split("/") if name not in ("", ".")]
        if ".." in names:
            raise BadImage(f"a layer has `..` in the path {clipped(path, 200)}")
        folder = tree.resolve(self._merged, "/".join(names[:-1][:DEEPEST])).rstrip("/")
        if max(len(names), folder.count("/")) > DEEPEST:
            raise BadImage(f"a layer has a path that is more than {DEEPEST} folders deep")
        return folder, names[-1] if names else ""

    def _white_out(self, folder: str, name: str) -> None:
        if name in ("", ".", ".."):
            raise BadImage("a layer has a whiteout that names no file")
        if (path := f"{folder}/{name}") in self._made:
            self._clear_older(path)
        elif self._merged.kind(path):
            self._own_folder(folder)
            self._clear(path)
            self._hide(path)

    def _clear_older(self, folder: str) -> None:
        for name in self._merged.names(folder):
            self._tick()
            self._white_out(folder, name)

    def _clear(self, path: str) -> None:
        """Remove what this layer has at a path, whose folder it has, so that something else can be put there."""
        if self._merged.kind(path) == stat.S_IFDIR:
            self._merged.forget()
        if (kind := tree.kind_of(self._root + path)) == stat.S_IFDIR:
            shutil.rmtree(self._root + path)
        elif kind:
            os.unlink(self._root + path)

    def _own_folder(self, folder: str) -> None:
        """Make sure that this layer has a folder, and those above it. One from beneath keeps its attributes."""
        if not folder:
            return
        kind = self._merged.kind(folder)
        if kind == stat.S_IFDIR and self._merged.locate(folder) == self._root + folder:
            return
        if kind not in (stat.S_IFDIR, None):
            raise NotADirectoryError(0, f"{clipped(folder, 200)} is not a folder")
        self._own_folder(folder.rpartition("/")[0])
        self._count(folder)
        self._make_folder(folder)
        if kind:
            self._set(folder, kind, self._below.attributes(folder), os.lstat(self._below.locate(folder)).st_mtime)
        else:
            self._set(folder, stat.S_IFDIR, Attributes(0, 0, 0o755), None)

    def _make_folder(self, path: str) -> None:
        if (own := tree.kind_of(self._root + path)) == stat.S_IFDIR:
            return
        if own:
            os.unlink(self._root + path)
        os.mkdir(self._root + path)
        self._merged.forget(path)
        if own:  # The new folder would merge with one that the whiteout or file was hiding.
            for name in self._below.names(path):
                self._hide(f"{path}/{name}")

    def _make(self, member: tarfile.TarInfo, content: IO[bytes] | None, path: str) -> None:
        self._own_folder(path.rpartition("/")[0])
        self._made.update(paths.lineage(path))
        real = self._root + path
        if member.isdir():
            self._make_folder(path)
            kind = stat.S_IFDIR
        elif member.islnk():
            self._link(member.linkname, path)
            return
        else:
            self._clear(path)
            if member.issym():
                os.symlink(member.linkname, real)
                kind = stat.S_IFLNK
            elif member.isfifo():
                os.mkfifo(real)
                kind = stat.S_IFIFO
            elif member.isreg():
                self._write(content, real)
                kind = stat.S_IFREG
            else:
                self._hide(path)
                return
        owners = (member.uid, member.gid) if 0 <= member.uid < 2**32 and 0 <= member.gid < 2**32 else (0, 0)
        true = Attributes(*owners, 0o777 if member.issym() else member.mode & 0o7777)
        self._set(path, kind, true, member.mtime if 0 <= member.mtime <= _LATEST_TIME else 0)

    def _set(self, path: str, kind: int, true: Attributes, time: float | None) -> None:
        attributes.note(self._table, path, kind, true)
        if kind != stat.S_IFLNK:
            os.chmod(self._root + path, attributes.stored_mode(kind, true.mode))
        if time is None:
            return
        if kind == stat.S_IFDIR:
            self._folder_times[path] = time
        else:
            os.utime(self._root + path, (time, time), follow_symlinks=False)

    def _link(self, original: str, path: str) -> None:
        source = "/".join(self._split(original))
        kind = self._merged.kind(source)
        if kind is None or kind == stat.S_IFDIR or paths.within(source, path):
            raise BadImage(f"a layer has a hard link to {clipped(original, 200)}, which is not a file of the image")
        if self._merged.locate(source) != self._root + source:
            self._copy_up(source, kind)
        self._clear(path)
        os.link(self._root + source, self._root + path, follow_symlinks=False)
        self._table.pop(path, None)
        if source in self._table:
            self._table[path] = self._table[source]

    def _copy_up(self, path: str, kind: int) -> None:
        """Copy a file from a layer beneath, since a link to it would change that layer."""
        status = os.lstat(lower := self._below.locate(path))
        self._count(path, status.st_size)
        self._own_folder(path.rpartition("/")[0])
        shutil.copyfile(lower, self._root + path, follow_symlinks=False)
        self._set(path, kind, self._below.attributes(path), status.st_mtime)

    def _write(self, content: IO[bytes] | None, real: str) -> None:
        with open(real, "xb") as file:
            while content and (block := content.read(streams.BLOCK)):
                self._tick()
                file.write(block)
