"""Apply an image's layers, one over another, to a single folder. A layer is hostile input.

Every file belongs to the caller, who can read and write it. Owners, set-id bits, extended attributes and devices are
left out, so nothing in the result carries privilege, or means anything to an overlay.
"""

import os
import shutil
import stat
import tarfile
from collections.abc import Callable
from typing import IO

from immure.images import streams, tree
from immure.images.formats import BadImage, OwnerChanges, Ownership, require_digest
from immure.text import clipped

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_DEEPEST = 128
_LATEST_TIME = 2**33
_DISK_BLOCK = 4096
#: The limit on the total length of all paths, since they are kept in memory.
_MAX_PATH_TEXT = 256 << 20
#: Limits on the files that root does not own. Restoring a file's owner copies it into each sandbox's overlay.
_MAX_OWNED, _MAX_OWNED_BYTES = 4000, 16 << 20
#: Limits on the total of all the layers of one image.
MAX_BYTES, MAX_ENTRIES = 32 << 30, 2_000_000


class Unpacker:
    def __init__(self, root: str, tick: Callable[[], None]) -> None:
        """`root` is an empty folder that nobody else can reach. `tick` is called often, and may raise."""
        self._root, self._tick = root, tick
        self._entries = self._written = self._read = self._path_text = 0
        #: The paths that the current layer has made, and their ancestors. The layer's own whiteouts do not remove them.
        self._in_this_layer: set[str] = set()
        self._folder_times: dict[str, float] = {}
        self._owners: dict[str, tuple[int, int]] = {}

    def apply(self, layer: IO[bytes], diff_id: str) -> None:
        self._in_this_layer.clear()
        with streams.reading("a layer"):
            source = streams.Metered(streams.decompressed(layer), MAX_BYTES - self._read)
            for archive, member in streams.entries(source, in_order=True):
                self._count(member)
                try:
                    self._entry(archive, member)
                except OSError as error:
                    raise BadImage(f"cannot unpack {clipped(member.name, 200)}: {error.strerror or error}") from None
            require_digest(source.digest(), diff_id)
        self._read += source.count

    def finish(self) -> Ownership:
        """Set the folders' times. Return the files' owners, or if those are too many, the paths where they change."""
        for path, time in self._folder_times.items():
            if self._exists(path):
                os.utime(self._root + path, (time, time), follow_symlinks=False)
        owned = [path for path, owner in self._owners.items() if any(owner) and self._exists(path)]
        if len(owned) > _MAX_OWNED or not all(map(str.isprintable, owned)):
            return None, self._owner_changes()
        size = sum(os.lstat(self._root + path).st_size for path in owned)
        if size > _MAX_OWNED_BYTES:
            return None, self._owner_changes()
        return tuple((path, *self._owners[path]) for path in owned), None

    def _owner_changes(self) -> OwnerChanges:
        return tuple(
            (os.fsencode(path), *owner)
            for path, owner in self._owners.items()
            if owner != self._owners.get(path.rpartition("/")[0], (0, 0))
        )

    def _exists(self, path: str) -> bool:
        """Return whether a path still exists. A later entry may have put a link in the place of a folder above it."""
        folder = path.rpartition("/")[0] or "/"
        return tree.resolve(self._root, folder) == folder and tree.kind_of(self._root + path) is not None

    def _note_owner(self, path: str, user: int, group: int) -> None:
        self._in_this_layer.add(path)
        self._owners[path] = (user, group) if 0 <= user < 2**32 and 0 <= group < 2**32 else (0, 0)
        self._path_text += len(path)
        if self._path_text > _MAX_PATH_TEXT:
            raise BadImage("its paths are too long in all")

    def _count(self, member: tarfile.TarInfo | None) -> None:
        """Count an entry against the limits by its declared size, which for a sparse file exceeds its stored size."""
        self._tick()
        self._entries += 1
        self._written += max(member.size if member else 0, _DISK_BLOCK)
        if self._entries > MAX_ENTRIES:
            raise BadImage(f"it has more than {MAX_ENTRIES:,} entries")
        if self._written > MAX_BYTES:
            raise BadImage("it unpacks to more than the size limit")

    def _entry(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> None:
        folder, name = self._split(member.name)
        if not name or f"/{_WHITEOUT}" in folder:  # The root itself, or AUFS metadata.
            return
        if name == _OPAQUE:
            self._clear_older(folder)
        elif name.startswith(_WHITEOUT):
            self._white_out(folder, name.removeprefix(_WHITEOUT))
        else:
            self._make_folders(folder)
            self._make(archive, member, f"{folder}/{name}")
            self._note_owner(f"{folder}/{name}", member.uid, member.gid)

    def _split(self, path: str) -> tuple[str, str]:
        """Split an entry's path into its real folder, which is empty for the root, and its last name."""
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
            self._note_owner(folder, 0, 0)
        while folder:
            self._in_this_layer.add(folder)
            folder = folder.rpartition("/")[0]

    def _white_out(self, folder: str, name: str) -> None:
        if name in ("", ".", ".."):
            raise BadImage("a layer has a whiteout that names no file")
        if (path := f"{folder}/{name}") in self._in_this_layer:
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
        real = self._root + path
        time = member.mtime if 0 <= member.mtime <= _LATEST_TIME else 0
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
        source = self._root + "/".join(self._split(original))
        if tree.kind_of(source) not in (stat.S_IFREG, stat.S_IFLNK):
            raise BadImage(f"a layer has a hard link to {clipped(original, 200)}, which is not a file of the image")
        os.link(source, real, follow_symlinks=False)

    def _write(self, content: IO[bytes], real: str, mode: int) -> None:
        with open(real, "xb") as file:
            while block := content.read(streams.BLOCK):
                self._tick()
                file.write(block)
            os.fchmod(file.fileno(), mode)
