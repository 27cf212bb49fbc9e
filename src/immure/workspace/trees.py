"""Read and copy folders that a workload has written. No link is followed, and nothing is opened but plain files."""

import contextlib
import errno
import hashlib
import os
import stat
from collections.abc import Iterator

from immure.inside import linux
from immure.walls.disk import open_readable

#: Folders within folders.
DEEPEST = 200
#: The bits of a file's mode that a copy has: all but set-user-id and set-group-id.
FILE_BITS = 0o1777

_BLOCK, _PAGE = 1 << 16, 1 << 12
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_real(path: str) -> contextlib.AbstractContextManager[int]:
    """A folder whose path has no link in it."""
    return closing(linux.openat2(linux.AT_FDCWD, path, os.O_RDONLY | os.O_DIRECTORY, linux.RESOLVE_NO_SYMLINKS))


def open_parent(top: int, path: str) -> contextlib.AbstractContextManager[int]:
    """The folder that holds a relative path. Raises if a link or `..` is in the way."""
    confined = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH
    return closing(linux.openat2(top, os.path.dirname(path) or ".", os.O_PATH | os.O_DIRECTORY, confined))


def open_folder(parent: int, name: str) -> contextlib.AbstractContextManager[int]:
    return closing(os.open(name, _FOLDER, dir_fd=parent))


def status_of(parent: int | None, name: str) -> os.stat_result | None:
    try:
        return None if parent is None else os.lstat(name, dir_fd=parent)
    except FileNotFoundError:
        return None


def status_beneath(top: int, path: str) -> os.stat_result | None:
    """None also where a file or a link stands in the place of a folder above it."""
    try:
        with open_parent(top, path) as parent:
            return status_of(parent, os.path.basename(path))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise


def is_whiteout(status: os.stat_result) -> bool:
    """How an overlay's upper layer says that a name was deleted."""
    return stat.S_ISCHR(status.st_mode) and status.st_rdev == 0


def set_mode(parent: int, name: str, mode: int) -> None:
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as handle:
        os.chmod(f"/proc/self/fd/{handle}", mode)


@contextlib.contextmanager
def opened(parent: int, name: str, kind: int) -> Iterator[int]:
    """A file or a folder, to read, even if it is closed to its owner. `kind` is S_IFREG or S_IFDIR."""
    with closing(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)) as handle, contextlib.ExitStack() as stack:
        mode, path = os.fstat(handle).st_mode, f"/proc/self/fd/{handle}"
        if stat.S_IFMT(mode) != kind:
            raise OSError(errno.ESTALE, "it changed while it was being read", name)
        needs, bits = (os.R_OK, 0o400) if kind == stat.S_IFREG else (os.R_OK | os.X_OK, 0o500)
        if mode & bits != bits and not os.access(path, needs):
            os.chmod(path, stat.S_IMODE(mode) | bits)
            stack.callback(os.chmod, path, stat.S_IMODE(mode))
        yield stack.enter_context(closing(os.open(path, os.O_RDONLY | os.O_NONBLOCK)))


@contextlib.contextmanager
def file_beneath(top: str, path: str) -> Iterator[int]:
    with (
        open_real(top) as folder,
        open_parent(folder, path) as parent,
        opened(parent, os.path.basename(path), stat.S_IFREG) as file,
    ):
        yield file


def blocks(file: int) -> Iterator[tuple[int, bytes]]:
    """Each aligned block that is not all zeros, and its offset. A vast hole costs nothing."""
    offset, size = 0, os.fstat(file).st_size
    while offset < size:
        try:
            offset = os.lseek(file, offset, os.SEEK_DATA) // _BLOCK * _BLOCK if size > _BLOCK else 0
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
        if (block := os.pread(file, min(_BLOCK, size - offset), offset)).strip(b"\0"):
            yield offset, block
        offset += _BLOCK


def digest(file: int) -> str:
    """Equal for files with equal contents, however much of each is holes."""
    total = hashlib.sha256(os.fstat(file).st_size.to_bytes(8))
    for offset, block in blocks(file):
        total.update(offset.to_bytes(8) + block)
    return total.hexdigest()


def copy_content(source: int, target: int) -> None:
    """The copy takes no more room than the source."""
    status = os.fstat(source)
    os.ftruncate(target, status.st_size)
    step = _PAGE if status.st_blocks * 512 < status.st_size else _BLOCK
    for start, block in blocks(source):
        for offset in range(start, start + len(block), step):
            piece = block[offset - start : offset - start + step].rstrip(b"\0")
            while piece:
                count = os.pwrite(target, piece, offset)
                offset, piece = offset + count, piece[count:]


def copy_attributes(source: int, target: int, prefixes: tuple[str, ...]) -> None:
    try:
        for name in os.listxattr(source):
            if name.startswith(prefixes):
                os.setxattr(target, name, os.getxattr(source, name))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise


class Copier:
    """Copies folders into one target as they are, marks of an overlay included."""

    def __init__(self, target: int) -> None:
        self._top = target
        #: Where the first copy of each file with several names is.
        self._linked: dict[int, str] = {}

    def copy_one(self, source: int, name: str, new_name: str) -> None:
        """A folder. A name that the target has already is kept, and a folder is merged: it may be a mount point."""
        self._folder(source, name, self._top, new_name, new_name)

    def _folder(self, source: int, name: str, target: int, new_name: str, path: str) -> None:
        status = os.lstat(name, dir_fd=source)
        with contextlib.suppress(FileExistsError):
            os.mkdir(new_name, 0o700, dir_fd=target)
        with opened(source, name, stat.S_IFDIR) as old, open_folder(target, new_name) as new:
            self._contents(old, new, path)
            _finish(old, new, stat.S_IMODE(status.st_mode), (status.st_atime_ns, status.st_mtime_ns))

    def _contents(self, source: int, target: int, path: str) -> None:
        if path.count("/") > DEEPEST:
            raise OSError(errno.ENAMETOOLONG, f"it is more than {DEEPEST} folders deep", path[:200])
        for name in os.listdir(source):
            with contextlib.suppress(FileNotFoundError, FileExistsError):
                self._entry(source, target, name, f"{path}/{name}")

    def _entry(self, source: int, target: int, name: str, path: str) -> None:
        status = os.lstat(name, dir_fd=source)
        kind, times = stat.S_IFMT(status.st_mode), (status.st_atime_ns, status.st_mtime_ns)
        if kind == stat.S_IFDIR:
            self._folder(source, name, target, name, path)
        elif kind == stat.S_IFREG and not (status.st_nlink > 1 and self._links(status, target, name, path)):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with opened(source, name, kind) as old, closing(os.open(name, flags, 0o600, dir_fd=target)) as new:
                copy_content(old, new)
                _finish(old, new, status.st_mode & FILE_BITS, times)
        elif kind == stat.S_IFLNK:
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            os.utime(name, ns=times, dir_fd=target, follow_symlinks=False)
        elif kind in (stat.S_IFIFO, stat.S_IFSOCK) or is_whiteout(status):
            os.mknod(name, status.st_mode & ~0o7000, dir_fd=target)

    def _links(self, status: os.stat_result, target: int, name: str, path: str) -> bool:
        if (first := self._linked.setdefault(status.st_ino, path)) == path:
            return False
        with open_parent(self._top, first) as parent:
            os.link(os.path.basename(first), name, src_dir_fd=parent, dst_dir_fd=target, follow_symlinks=False)
        return True


def _finish(old: int, new: int, mode: int, times: tuple[int, int]) -> None:
    copy_attributes(old, new, ("user.",))
    os.chmod(new, mode)
    os.utime(new, ns=times)


def remove(path: str) -> None:
    """A folder of any depth and with any modes, if it is there. Each is moved up to the top before it is emptied."""
    with contextlib.suppress(FileNotFoundError):
        with _unlocked(None, path) as top:
            waiting = ["."]
            while waiting:
                with _unlocked(top, name := waiting.pop()) as folder:
                    for child in os.listdir(folder):
                        with contextlib.suppress(FileNotFoundError):
                            waiting += _remove_or_lift(folder, child, top)
                if name != ".":
                    os.rmdir(name, dir_fd=top)
        os.rmdir(path)


def _remove_or_lift(folder: int, name: str, top: int) -> list[str]:
    try:
        os.unlink(name, dir_fd=folder)
    except IsADirectoryError:
        with _unlocked(folder, name):  # To move a folder is to write its `..`.
            os.rename(name, lifted := f".{os.urandom(8).hex()}", src_dir_fd=folder, dst_dir_fd=top)
        return [lifted]
    return []


@contextlib.contextmanager
def _unlocked(parent: int | None, name: str) -> Iterator[int]:
    """By descriptor, because a task that shares a kept home can swap a folder for a link meanwhile."""
    with closing(open_readable(parent, name)) as folder:
        os.fchmod(folder, 0o700)
        yield folder
