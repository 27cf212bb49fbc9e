"""Read and write one version of a file or a link, by the folder that it is in. No link is followed."""

import contextlib
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from immure.inside.files import copying
from immure.inside.files.host_writer import change_in_place, temporary_name
from immure.inside.files.rules import Root, Target
from immure.workspace import trees

#: The largest file that is read, in bytes. A larger one cannot have its secrets masked singly, or be judged harmless.
MAX_LENGTH = 4 << 20

Stamp = tuple[int, ...]


class Version(NamedTuple):
    #: A file's content or a link's text. None for a file that is too long, and for a pipe or the like.
    content: bytes | None
    mode: int = 0o644
    is_link: bool = False
    #: The modification time, in nanoseconds.
    modified: int = 0

    def is_like(self, other: "Version | None") -> bool:
        """Return whether this version has `other`'s content, and adds no execute or world-write permission."""
        if other is None or self.content is None or (self.content, self.is_link) != (other.content, other.is_link):
            return False
        return self.is_link or not self.mode & ~other.mode & 0o113


@contextlib.contextmanager
def open_target(root: Root, path: str) -> Iterator[Target]:
    parent, _, name = path.rpartition("/")
    with trees.closing(root.open(parent, os.O_PATH | os.O_DIRECTORY)) as folder:
        yield Target(root, path, folder, name)


def stamp(target: Target) -> Stamp:
    """Return a value that changes whenever the file does. A held file's mount point counts as missing."""
    status = target.status()
    if status is None or trees.is_mount_point(target.folder, target.name, status):
        return ()
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns


def read(target: Target) -> Version | None:
    status = target.status()
    if status is None or stat.S_ISDIR(status.st_mode) or trees.is_mount_point(target.folder, target.name, status):
        return None
    mode = stat.S_IMODE(status.st_mode) & 0o777
    if stat.S_ISLNK(status.st_mode):
        return Version(os.readlink(os.fsencode(target.name), dir_fd=target.folder), mode, True, status.st_mtime_ns)
    content = None
    if stat.S_ISREG(status.st_mode) and status.st_size <= MAX_LENGTH:
        with copying.readable(target.folder, target.name, stat.S_IFREG) as file:
            content = os.pread(file, status.st_size, 0)
    return Version(content, mode, False, status.st_mtime_ns)


def create(target: Target, version: Version, source: Target | None = None) -> None:
    """Create a file or a link. A version that was too long to read is copied from `source`."""
    if version.content is None:
        if source is None or (status := source.status()) is None:
            raise FileNotFoundError(target.path)
        copying.duplicate_any(source, status, target.folder, target.name)
    elif version.is_link:
        os.symlink(version.content, os.fsencode(target.name), dir_fd=target.folder)
    else:
        with open(target.open(os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(version.content)
            file.flush()
            _set_mode_and_time(file.fileno(), version)


def replace(target: Target, version: Version, source: Target | None = None) -> None:
    """Put a new file at a name in one step, so that no descriptor which the workload has can reach it."""
    draft = target.beside(temporary_name())
    try:
        create(draft, version, source)
        os.rename(draft.name, target.name, src_dir_fd=target.folder, dst_dir_fd=target.folder)
    except OSError:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft.name, dir_fd=draft.folder)
        raise


def overwrite(target: Target, version: Version) -> None:
    """Change a regular file in place, so that the mount which covers it stays."""
    content = version.content or b""
    with copying.readable(target.folder, target.name, stat.S_IFREG) as handle:
        mode = os.fstat(handle).st_mode & 0o777
        os.chmod(handle, mode | 0o200)
        try:
            with open(os.open(f"/proc/self/fd/{handle}", os.O_WRONLY), "wb") as file:
                if content:
                    os.posix_fallocate(file.fileno(), 0, len(content))  # So that a full disk cannot leave half a file.
                file.write(content)
                file.truncate()
        finally:
            os.chmod(handle, mode)
    set_attributes(target, version)


def set_attributes(target: Target, version: Version) -> None:
    change_in_place(target, lambda path: _set_mode_and_time(path, version))


def _set_mode_and_time(file: int | str, version: Version) -> None:
    os.chmod(file, version.mode)
    if version.modified:
        os.utime(file, ns=(version.modified, version.modified))
