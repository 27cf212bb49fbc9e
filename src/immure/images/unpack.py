"""Apply an image's layers, one over another, to a single folder. A layer is hostile input.

Every file belongs to the caller, who can read and write it. Owners, set-id bits, extended attributes and devices are
left out, so nothing in the result carries privilege, or means anything to an overlay.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO, NamedTuple

from immure.images import streams, tree
from immure.images.formats import BadImage, Owners, require_digest
from immure.text import clipped

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_DEEPEST = 128
_LATEST_TIME = 2**33
_DISK_BLOCK = 4096
#: Paths are remembered, so their length in all is bounded too.
_MOST_PATH_TEXT = 256 << 20
#: What may be copied into each sandbox's layer to give it its owner.
_MOST_OWNED, _MOST_OWNED_BYTES = 4000, 16 << 20


class Bounds(NamedTuple):
    """Over all the layers of one image."""

    size: int = 32 << 30
    entries: int = 2_000_000


class Unpacker:
    def __init__(self, root: str, bounds: Bounds, tick: Callable[[], None] = lambda: None) -> None:
        """`root` is an empty folder that nobody else can reach. `tick` is called often, and may raise."""
        self._root, self._bounds, self._tick = root, bounds, tick
        self._entries = self._written = self._read = self._path_text = 0
        #: What the present layer has made, and the folders above that. Its whiteouts spare these.
        self._fresh: set[str] = set()
        self._folder_times: dict[str, float] = {}
        self._owners: dict[str, tuple[int, int]] = {}

    def apply(self, layer: IO[bytes], diff_id: str) -> None:
        self._fresh.clear()
        with streams.reading("a layer"):
            source = streams.Metered(streams.decompressed(layer), self._bounds.size - self._read)
            for archive, member in streams.entries(source, in_order=True):
                self._count(member)
                try:
                    self._entry(archive, member)
                except OSError as error:
                    raise BadImage(f"cannot unpack {clipped(member.name, 200)}: {error.strerror or error}") from None
            require_digest(source.digest(), diff_id)
        self._read += source.count

    def finish(self) -> Owners | None:
        """Gives the owners that were left out, unless they are too many to restore."""
        for path, time in self._folder_times.items():
            if self._is_there(path):
                os.utime(self._root + path, (time, time), follow_symlinks=False)
        owned = [path for path, owner in self._owners.items() if any(owner) and self._is_there(path)]
        if len(owned) > _MOST_OWNED or not all(map(str.isprintable, owned)):
            return None
        size = sum(os.lstat(self._root + path).st_size for path in owned)
        return tuple((path, *self._owners[path]) for path in owned) if size <= _MOST_OWNED_BYTES else None

    def _is_there(self, path: str) -> bool:
        """A later entry may have put a link in the place of a folder above it."""
        folder = path.rpartition("/")[0] or "/"
        return tree.resolve(self._root, folder) == folder and tree.kind_of(self._root + path) is not None

    def _note(self, path: str, user: int, group: int) -> None:
        self._fresh.add(path)
        self._owners[path] = (user, group) if 0 <= user < 2**32 and 0 <= group < 2**32 else (0, 0)
        self._path_text += len(path)
        if self._path_text > _MOST_PATH_TEXT:
            raise BadImage("its paths are too long in all")

    def _count(self, member: tarfile.TarInfo | None) -> None:
        """By the size that it claims, which for a sparse file is far more than the layer holds."""
        self._tick()
        self._entries += 1
        self._written += max(member.size if member else 0, _DISK_BLOCK)
        if self._entries > self._bounds.entries:
            raise BadImage(f"it has more than {self._bounds.entries:,} entries")
        if self._written > self._bounds.size:
            raise BadImage("it unpacks to more than the size limit")

    def _entry(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        folder, name = self._place(member.name)
        if not name or f"/{_WHITEOUT}" in folder:  # The root itself, or the workings of the AUFS that built it.
            return
        if name == _OPAQUE:
            self._clear_older(folder)
        elif name.startswith(_WHITEOUT):
            self._white_out(folder, name.removeprefix(_WHITEOUT))
        else:
            self._make_folders(folder)
            self._make(archive, member, f"{folder}/{name}")
            self._note(f"{folder}/{name}", member.uid, member.gid)

    def _place(self, path: str) -> tuple[str, str]:
        """The real folder, which is empty for the root, and the last name."""
        names = [name for name in path.split("/") if name not in ("", ".")]
        if ".." in names:
            raise BadImage(f"a layer has `..` in the path {clipped(path, 200)}")
        folder = tree.resolve(self._root, "/".join(names[:-1][:_DEEPEST])).rstrip("/")
        if max(len(names), folder.count("/")) > _DEEPEST:
            raise BadImage(f"a layer has a path that is more than {_DEEPEST} folders deep")
        return folder, names[-1] if names else ""

    def _make_folders(self, folder: str) -> None:
        if folder and tree.kind_of(self._root + folder) != stat.S_IFDIR:
            self._make_folders(folder.rpartition("/")[0])
            self._count(None)
            os.mkdir(self._root + folder)
            os.chmod(self._root + folder, 0o755)
            self._note(folder, 0, 0)
        while folder:
            self._fresh.add(folder)
            folder = folder.rpartition("/")[0]

    def _white_out(self, folder: str, name: str) -> None:
        if name in ("", ".", ".."):
            raise BadImage("a layer has a whiteout that names no file")
        if (path := f"{folder}/{name}") in self._fresh:
            self._clear_older(path)
        else:
            self._remove(path)

    def _clear_older(self, folder: str) -> None:
        if tree.kind_of(self._root + folder) == stat.S_IFDIR:
            for name in os.listdir(self._root + folder):
                self._tick()
                self._white_out(folder, name)

    def _remove(self, path: str) -> None:
        if (kind := tree.kind_of(self._root + path)) == stat.S_IFDIR:
            shutil.rmtree(self._root + path)
        elif kind:
            os.unlink(self._root + path)

    def _make(self, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
        real, time = self._root + path, member.mtime if 0 <= member.mtime <= _LATEST_TIME else 0
        if not (member.isdir() and tree.kind_of(real) == stat.S_IFDIR):
            self._remove(path)
        if member.isdir():
            os.makedirs(real, exist_ok=True)
            os.chmod(real, member.mode & 0o1777 | 0o700)
            self._folder_times[path] = time
        elif member.islnk():
            self._link(member.linkname, real)
        elif member.issym():
            os.symlink(member.linkname, real)
            os.utime(real, (time, time), follow_symlinks=False)
        elif member.isreg() and (content := archive.extractfile(member)):
            self._write(content, real, member.mode & 0o777 | 0o600)
            os.utime(real, (time, time))

    def _link(self, original: str, real: str) -> None:
        source = self._root + "/".join(self._place(original))
        if tree.kind_of(source) not in (stat.S_IFREG, stat.S_IFLNK):
            raise BadImage(f"a layer has a hard link to {clipped(original, 200)}, which is not a file of the image")
        os.link(source, real, follow_symlinks=False)

    def _write(self, content: IO[bytes], real: str, mode: int) -> None:
        with open(real, "xb") as file:
            while block := content.read(streams.BLOCK):
                self._tick()
                file.write(block)
            os.fchmod(file.fileno(), mode)
