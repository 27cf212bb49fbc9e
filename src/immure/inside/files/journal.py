"""Record each path's state before it changes, and save its original content, so that the change can be undone.

The journal has one JSON array on each line. A line is written before the change that it announces:

    ["journal", 1]            the format; each broker that adds to the file starts with it
    ["before", path, entry]   the path is about to change, from a state that the journal does not have yet
    ["again", path]           it is about to change from the state in its last `after`
    ["after", path, entry]    it has changed, and nothing inside has it open for writing

An entry is null for nothing, or [mode, size, mtime in nanoseconds, detail]. A link's detail is its text. A file's is
the name of the original whose content it has, or null. An original is in `originals/` under that name, unless the very
file still lies at some path whose `after` has the name. The name ends with the file's inode number, by which it can
be found if the broker was killed before it could say where the file had gone.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable
from json.encoder import encode_basestring_ascii as _quoted

from immure.inside.files import copying, mover
from immure.inside.files.rules import Refused, Target

Inode = tuple[int, int]
_Stamp = tuple[int, ...]

FORMAT_VERSION = 1
JOURNAL, ORIGINALS = "journal", "originals"
#: Paths that one sandbox may change. Each costs the broker some memory.
MAX_PATHS = 1_000_000
#: Bytes of originals that one sandbox may save by copying. Those saved by a hard link take no space.
MAX_COPIED = 10 << 30

#: The target of a dangling link that is put on the host for a new file that is held for review. The link gives the
#: sandbox a mount point for the file, and leads nowhere, on the host or anywhere else.
MOUNT_POINT = "/proc/immure/a change to this path is held for review"

_ABSENT: _Stamp = ()
_CHANGING: _Stamp = (0,)


def inode_of(status: os.stat_result) -> Inode:
    return status.st_dev, status.st_ino


def link_text(target: Target, status: os.stat_result | None) -> str | None:
    return os.readlink(target.name, dir_fd=target.folder) if status and stat.S_ISLNK(status.st_mode) else None


class Journal:
    def __init__(self, store: int, prefix: str, before_first: Callable[[], object]) -> None:
        """`store` is the folder for the journal and the originals, whose names will start with `prefix`.

        Nothing is made there until the first change, before which `before_first` is called.
        """
        self._store, self._before_first = store, before_first
        self._file = self._originals = -1
        self._prefix, self._count = prefix, 0
        self._lines: list[str] = []
        self._stamps: dict[str, _Stamp] = {}
        #: The files that still have an original's content, each with that original's name.
        self._names: dict[Inode, str] = {}
        self._saved: set[str] = set()
        self._copied = 0
        self._length = 0
        #: The bytes that this broker has added to the journal.
        self.size = 0

    def record_before(self, path: str, status: os.stat_result | None, text: str | None = None) -> None:
        """Note that a path is about to change. `flush` must follow before it does."""
        known = self._stamps.get(path)
        if known is _CHANGING:
            return
        if text == MOUNT_POINT:
            status = None
        if known == _stamp(status):
            self._lines.append(f'["again",{_quoted(path)}]\n')
        else:
            if known is None and len(self._stamps) >= MAX_PATHS:
                raise Refused("files.too_many", path)
            if status and stat.S_ISREG(status.st_mode):
                self._name_original(status, is_changed_outside=known is not None)
            self._lines.append(f'["before",{_quoted(path)},{self._entry(status, text)}]\n')
        self._stamps[path] = _CHANGING

    def is_changing(self, path: str) -> bool:
        return self._stamps.get(path) is _CHANGING

    def _name_original(self, status: os.stat_result, *, is_changed_outside: bool) -> None:
        if is_changed_outside or inode_of(status) not in self._names:
            self._count += 1
            self._names[inode_of(status)] = f"{self._prefix}-{self._count}-{status.st_ino}"

    def record_after(self, path: str, status: os.stat_result | None, text: str | None = None) -> None:
        """Record a path's state after a change."""
        if text == MOUNT_POINT:
            status = None
        self._stamps[path] = _stamp(status)
        self._lines.append(f'["after",{_quoted(path)},{self._entry(status, text)}]\n')

    def _entry(self, status: os.stat_result | None, text: str | None) -> str:
        if status is None:
            return "null"
        detail = text or self._names.get((status.st_dev, status.st_ino))
        return f"[{status.st_mode},{status.st_size},{status.st_mtime_ns},{_quoted(detail) if detail else 'null'}]"

    def flush(self, path: str = "") -> None:
        """Write the queued lines. If that fails they stay queued, and `path` must not change."""
        if not self._lines:
            return
        try:
            if self._file < 0:
                self._begin()
            data = "".join(self._lines).encode()
            if os.write(self._file, data) < len(data):
                os.ftruncate(self._file, self._length + self.size)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise Refused("files.unsaved", path, f"cannot write the journal: {error.strerror}") from None
        self._lines.clear()
        self.size += len(data)

    def _begin(self) -> None:
        self._before_first()
        if self._originals < 0:
            with contextlib.suppress(FileExistsError):
                os.mkdir(ORIGINALS, 0o700, dir_fd=self._store)
            self._originals = os.open(ORIGINALS, os.O_PATH | os.O_DIRECTORY, dir_fd=self._store)
        self._file = os.open(JOURNAL, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600, dir_fd=self._store)
        self._length = os.fstat(self._file).st_size
        self._lines.insert(0, f'["journal",{FORMAT_VERSION}]\n')

    def touch(self) -> None:
        """Update the journal's mtime, which after a crash tells the workload's writes from the user's later ones."""
        if self._file >= 0:
            os.utime(self._file)

    def is_unsaved(self, status: os.stat_result) -> bool:
        name = self._names.get(inode_of(status))
        return name is not None and name not in self._saved

    def save_by_link(self, target: Target, status: os.stat_result) -> None:
        """Save the original of a file that is about to be unlinked. If the unlink then fails, call `unsave`."""
        name = self._names[inode_of(status)]
        try:
            mover.link(target.folder, target.name, self._originals, name)
        except OSError:
            self._copy(target, status, name)
            if status.st_nlink == 1:  # Its inode number may soon be reused by another file.
                del self._names[inode_of(status)]
        self._saved.add(name)

    def unsave(self, status: os.stat_result) -> None:
        """Undo `save_by_link` for a file that was not unlinked after all, so that it keeps no extra hard link."""
        if name := self._names.get(inode_of(status)):
            os.unlink(name, dir_fd=self._originals)
            self._saved.remove(name)

    def save_by_copy(self, target: Target, status: os.stat_result) -> None:
        """Save the original of a file whose content is about to change."""
        if self.is_unsaved(status):
            self._copy(target, status, name := self._names[inode_of(status)])
            self._saved.add(name)
        self._names.pop(inode_of(status), None)

    def _copy(self, target: Target, status: os.stat_result, name: str) -> None:
        try:
            draft = f"{name}.part"  # A kill must not leave half a file under an original's name.
            self._copied += copying.duplicate(target, status, self._originals, draft, MAX_COPIED - self._copied)
            os.rename(draft, name, src_dir_fd=self._originals, dst_dir_fd=self._originals)
        except OSError as error:
            raise Refused("files.unsaved", target.path, error.strerror or "") from None


def _stamp(status: os.stat_result | None) -> _Stamp:
    if status is None:
        return _ABSENT
    if stat.S_ISDIR(status.st_mode):  # Its size and times follow its contents.
        return status.st_ino, status.st_mode
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns
