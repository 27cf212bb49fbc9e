"""Measure a sandbox's processes from outside, through its own /proc. It stands in for a missing cgroup."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

from immure.inside import linux

_PAGE = os.sysconf("SC_PAGE_SIZE")
_MOST_DESCRIPTORS = 50_000


class Member(NamedTuple):
    pid: str
    threads: int
    resident: int
    #: Whether its first thread is on a core or waiting for one.
    runnable: bool = False


class Census:
    def __init__(self, proc: int, segments: int | None, pids: Callable[[], list[str] | None] = lambda: None) -> None:
        """`pids` names the sandbox's processes where `proc` is the host's, and is otherwise None."""
        self._pids = pids
        self._proc = proc
        self._segments = segments

    def pids(self) -> list[str]:
        """Every process but init."""
        if (named := self._pids()) is not None:
            return named
        return [name for name in os.listdir(self._proc) if name.isdigit() and name != "1"]

    def members(self) -> list[Member]:
        found = []
        for pid in self.pids():
            fields = self._read(f"{pid}/stat").rpartition(b")")[2].split()
            if len(fields) > 21:
                threads, resident = int(fields[17]), int(fields[21]) * _PAGE
                if fields[0] == b"Z" and threads > 1:  # Its first thread has left, and the others have its memory.
                    resident = self.share_of(Member(pid, threads, 0))
                found.append(Member(pid, threads, resident, runnable=fields[0] == b"R"))
        return found

    def share_of(self, member: Member) -> int:
        """The memory that cannot be dropped, with each shared page split between its users. It is slow."""
        for folder in self._views_of(member.pid):
            if words := self._read(f"{folder}/smaps_rollup").split():
                keys = [key for key in (b"Pss_Anon:", b"Pss_Shmem:", b"SwapPss:") if key in words]
                return sum(int(words[words.index(key) + 1]) for key in keys) * 1024
        # Until it executes a program, a child of init has init's memory, which is closed to us and is not its own.
        inits = self._read("1/statm").split() if self._pids() is None else []
        return max(member.resident - int(inits[1]) * _PAGE, 0) if inits else member.resident

    def _views_of(self, pid: str) -> Iterator[str]:
        yield pid
        names = []
        with contextlib.suppress(OSError), self._folder(f"{pid}/task") as threads:
            names = os.listdir(threads)[-1:]
        yield from (f"{pid}/task/{name}" for name in names)

    def unnamed_files(self, members: list[Member], *, scratch: int | None) -> dict[str, int]:
        """For each process, the bytes in open files that have no name: memory files, or else those on a disk.

        For the second, `scratch` is the device of the private folders, which count their own.
        """
        sizes: dict[str, int] = {}
        seen: set[tuple[int, int]] = set()
        budget = _MOST_DESCRIPTORS
        for member in members:
            with contextlib.suppress(OSError), self._folder(f"{member.pid}/fd") as folder:
                names = os.listdir(folder)[:budget]
                budget -= len(names)
                for status in _unnamed(folder, names, scratch):
                    if (status.st_dev, status.st_ino) not in seen:
                        seen.add((status.st_dev, status.st_ino))
                        sizes[member.pid] = sizes.get(member.pid, 0) + status.st_blocks * 512
        return sizes

    def segment_bytes(self) -> int:
        """System V shared memory, which outlives the process that made it."""
        if self._segments is None:
            return 0
        with open(self._segments, "rb", buffering=0, closefd=False) as file:
            file.seek(0)
            table = file.readall()
        return sum(int(row[-2]) + int(row[-1]) for row in map(bytes.split, table.splitlines()[1:]))

    def kill(self, pid: str) -> None:
        with contextlib.suppress(OSError), self._folder(pid) as process:
            if pid in self.pids():  # In the host's /proc, its id may have passed to a stranger since it was counted.
                linux.pidfd_send_signal(process, signal.SIGKILL)

    @contextlib.contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
        try:
            yield folder
        finally:
            os.close(folder)

    def _read(self, path: str) -> bytes:
        try:
            file = os.open(path, os.O_RDONLY, dir_fd=self._proc)
            try:
                return os.read(file, 4096)
            finally:
                os.close(file)
        except (FileNotFoundError, ProcessLookupError, PermissionError):  # It has just ended.
            return b""


def _unnamed(folder: int, names: list[str], scratch: int | None) -> Iterator[os.stat_result]:
    for name in names:
        try:
            if (scratch is None) != os.readlink(name, dir_fd=folder).startswith("/memfd:"):
                continue
            status = os.stat(name, dir_fd=folder)
        except OSError:
            continue
        if status.st_nlink == 0 and status.st_dev != scratch:
            yield status


def host_shared_memory() -> int:
    """An upper bound on any sandbox's memory files."""
    with open("/proc/meminfo", "rb", buffering=0) as file:
        words = file.read(4096).split()
    return int(words[words.index(b"Shmem:") + 1]) * 1024
