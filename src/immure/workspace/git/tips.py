"""Note which commits a repository's refs and reflogs name, by plain file reads that never block or follow a link."""

import contextlib
import itertools
import os
import re
import stat
from collections.abc import Iterator

from immure.inside.core import linux
from immure.workspace import trees

#: Past either limit, the remaining refs are left out.
_MAX_NAMES = 5000
_MAX_BYTES = 32 << 20
#: Only the end of a longer file is read, which is where a reflog has its newest entries.
_MAX_READ_BYTES = 8 << 20

_ID = rb"([0-9a-f]{64}|[0-9a-f]{40})"
#: An id begins a line, and in a reflog a second follows it. Any later one is part of a name or a message.
_IDS_OF_A_LINE = re.compile(rb"^%s(?: %s(?= ))?(?=\s|\Z)" % (_ID, _ID), re.MULTILINE)
_FILES_OF_A_WORK_TREE = ("HEAD", "ORIG_HEAD", "FETCH_HEAD", "logs/HEAD")


class Tips:
    """The files that name a repository's commits, read when this object is created and parsed only on demand."""

    def __init__(self, common_folder: str) -> None:
        self._texts: list[bytes] = []
        self._names_left, self._bytes_left = _MAX_NAMES, _MAX_BYTES
        with contextlib.suppress(OSError, ValueError), trees.open_real(common_folder) as top:
            for path in self._paths(top):
                with contextlib.suppress(OSError):
                    self._read(top, path)

    def ids(self) -> Iterator[str]:
        """Yield each id, perhaps more than once. HEAD's and the newest of each reflog's come first."""
        for text in self._texts:
            for old_and_new in reversed(_IDS_OF_A_LINE.findall(text)):
                yield from (each.decode() for each in reversed(old_and_new) if each.strip(b"0"))

    def _paths(self, top: int) -> Iterator[str]:
        yield from _FILES_OF_A_WORK_TREE
        yield from ("logs/refs/stash", "packed-refs")
        for worktree, _ in self._list(top, "worktrees"):
            yield from (f"{worktree}/{name}" for name in _FILES_OF_A_WORK_TREE)
        folders = ["refs"]
        while folders:
            for path, is_folder in self._list(top, folders.pop(0)):
                if is_folder:
                    folders.append(path)
                else:
                    yield path

    def _list(self, top: int, folder: str) -> list[tuple[str, bool]]:
        """Return each path in a folder, and whether it is a folder itself."""
        try:
            with _open(top, folder, os.O_RDONLY | os.O_DIRECTORY) as descriptor, os.scandir(descriptor) as entries:
                found = [
                    (f"{folder}/{entry.name}", entry.is_dir(follow_symlinks=False))
                    for entry in itertools.islice(entries, self._names_left)
                ]
        except OSError:
            return []
        self._names_left -= len(found)
        return sorted(found)

    def _read(self, top: int, path: str) -> None:
        with _open(top, path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY) as file:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                return
            count = min(status.st_size, _MAX_READ_BYTES, self._bytes_left)
            text = os.pread(file, count, status.st_size - count)
        self._bytes_left -= count
        self._texts.append(text if count == status.st_size else text.partition(b"\n")[2])


def _open(top: int, path: str, flags: int) -> contextlib.AbstractContextManager[int]:
    return trees.closing(linux.openat2(top, path, flags, linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH))
