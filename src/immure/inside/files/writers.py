"""Track the files that the workload has open for writing, and count how much it adds to the host's disk.

The broker is not told when a file is closed. But the kernel grants a read lease only on a file that no descriptor or
mapping can write, so asking for a lease shows whether the workload has finished.
"""

from __future__ import annotations

import fcntl
import os
import stat

from immure.inside.files.journal import Inode, Journal, inode_of
from immure.inside.files.rules import Root

#: Even an empty file takes an inode, and a host can run out of those.
_LEAST_COST = 1024
#: On a file system without leases, this many files are tracked, and older ones are assumed to be closed.
_MAX_UNSURE = 256


class Writer:
    """A file that the workload may still be writing."""

    __slots__ = ("blocks", "file", "inode", "is_closed", "is_counted", "paths", "root", "shadow_of")

    def __init__(self, file: int, status: os.stat_result, root: Root, *, is_counted: bool) -> None:
        self.root = root
        #: The broker's own descriptor for it, which cannot write.
        self.file = file
        self.inode = inode_of(status)
        self.blocks = status.st_blocks
        self.is_counted = is_counted
        self.is_closed = False
        #: The file's paths, whose new state is journalled once it is closed.
        self.paths: set[str] = set()
        #: The path at which the workload sees it, if it is a shadow and not the host's file.
        self.shadow_of: str | None = None


class Writers:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.open: dict[Inode, Writer] = {}
        self._by_path: dict[str, Writer] = {}
        #: The bytes that the workload has added to each file that still exists.
        self._added: dict[Inode, int] = {}
        self.growth = 0

    def follow(self, opened: int, root: Root, *, is_counted: bool) -> Writer:
        """Start following the file of a descriptor that the workload is about to get."""
        status = os.fstat(opened)
        if (writer := self.open.get(inode_of(status))) is None:
            try:
                own = os.open(f"/proc/self/fd/{opened}", os.O_RDONLY | os.O_NONBLOCK)
            except PermissionError:
                own = os.open(f"/proc/self/fd/{opened}", os.O_PATH)
            writer = self.open[inode_of(status)] = Writer(own, status, root, is_counted=is_counted)
        return writer

    def record_after(self, path: str, status: os.stat_result | None, text: str | None = None) -> None:
        """Journal a path's new state. If the workload is still writing the file, wait until it is closed."""
        if earlier := self._by_path.pop(path, None):
            earlier.paths.discard(path)
        if status and (writer := self.open.get(inode_of(status))):
            self.attach(path, writer)
        else:
            self._journal.record_after(path, status, text)

    def attach(self, path: str, writer: Writer) -> None:
        writer.paths.add(path)
        self._by_path[path] = writer

    def is_open(self, status: os.stat_result) -> bool:
        if writer := self.open.get(inode_of(status)):
            self.sweep([writer])
        return inode_of(status) in self.open

    def count_new(self, inode: Inode, blocks: int) -> None:
        self._count(inode, max(blocks * 512, _LEAST_COST))

    def count_removed(self, status: os.stat_result) -> None:
        """Subtract what the workload added to a removed file. The original content is kept, so it frees no space."""
        if status.st_nlink == 1 or stat.S_ISDIR(status.st_mode):
            self.growth -= self._added.pop(inode_of(status), 0)
            if writer := self.open.get(inode_of(status)):
                writer.is_counted = False  # The supervisor counts open files that have no name.

    def _count(self, inode: Inode, more: int) -> None:
        before = self._added.get(inode, 0)
        self._added[inode] = max(before + more, 0)
        self.growth += self._added[inode] - before

    def sweep(self, writers: list[Writer]) -> None:
        """Count how much these files have grown, and stop tracking those that are now closed."""
        unsure = []
        for writer in writers:
            is_closed = _is_closed(writer.file)
            status = os.fstat(writer.file)
            if writer.is_counted and status.st_blocks != writer.blocks:
                self._count(writer.inode, (status.st_blocks - writer.blocks) * 512)
            writer.blocks = status.st_blocks
            if is_closed:
                self._finish(writer, status)
            elif is_closed is None:
                unsure.append(writer)
        for writer in unsure[:-_MAX_UNSURE]:
            self._finish(writer, os.fstat(writer.file))

    def _finish(self, writer: Writer, status: os.stat_result) -> None:
        del self.open[writer.inode]
        os.close(writer.file)
        writer.is_closed = True
        for path in writer.paths:
            if self._by_path.get(path) is writer:
                del self._by_path[path]
                self._journal.record_after(path, status)


def _is_closed(file: int) -> bool | None:
    """Check that nobody can write a file, or return None if unknown. A broken lease sends SIGIO, which is blocked."""
    try:
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        return True if os.fstat(file).st_nlink == 0 else None
    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True
