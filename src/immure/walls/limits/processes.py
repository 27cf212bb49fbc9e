"""Measure a sandbox's processes from outside, through the sandbox's /proc, where there is no cgroup to do so."""

import contextlib
import fcntl
import itertools
import os
import re
import signal
import stat
import struct
import termios
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from immure.inside.core import linux

#: The most descriptors, and the most bytes of memory maps, that one count reads across all processes.
MAX_DESCRIPTORS, MAX_MAP_BYTES = 50_000, 32 << 20

_PAGE = os.sysconf("SC_PAGE_SIZE")
_BLOCK = 65536
#: The kernel's stack and records for one thread.
_THREAD_BYTES = 24 << 10
_STATUS = re.compile(rb"\n(State|FDSize|VmRSS|RssAnon|VmPTE|VmSwap|Threads|Seccomp_filters):\s+(\w+)")
_DESCRIPTOR_FACTS = re.compile(rb"\n(mnt_id|ino|scm_fds):\s+(\d+)")


class MeasuredProcess(NamedTuple):
    pid: str
    threads: int
    #: Bytes in its page tables or in swap, including those that it shares.
    resident: int
    #: Whether its first thread is on a core or waiting for one.
    runnable: bool = False
    #: The bytes that the kernel uses for its page tables and its threads.
    overhead: int = 0
    #: The folder in /proc that shows its memory and descriptors, or None if it has released them in exiting.
    folder: str | None = None
    #: The size of its table of descriptors.
    descriptor_slots: int = 0


class Share(NamedTuple):
    """A process's memory that cannot be dropped, with each page split between its users."""

    private: int
    shared: int = 0


class OpenDescriptor(NamedTuple):
    #: Its link, beneath /proc.
    path: str
    #: None if the process is undumpable or another user's.
    status: os.stat_result | None


class Measurer(Protocol):
    """Measures what belongs to a sandbox's subordinate ids, which the supervisor cannot open."""

    def size(self, folders: Sequence[str]) -> float: ...

    def deleted_file_bytes(self, proc: int, ignored_devices: Sequence[int]) -> int: ...


class ProcessTable:
    def __init__(self, proc: int, pids: Callable[[], list[str] | None], init: int | None = None) -> None:
        """`pids` returns the sandbox's pids if `proc` is the host's /proc, and otherwise None. `init` is a pidfd."""
        self._pids, self._init = pids, init
        self._proc = proc

    def pids(self) -> list[str]:
        """List every process of the sandbox but init."""
        if (named := self._pids()) is not None:
            return named
        with self._folder(".") as proc:  # Reopen /proc, since threads that list one descriptor would share its offset.
            return [name for name in os.listdir(proc) if name.isdigit() and name != "1"]

    def init_pid(self) -> str:
        if self._pids() is None:
            return "1"
        return self.read(f"self/fdinfo/{self._init}").partition(b"Pid:")[2].split()[0].decode()

    def measure(self) -> list[MeasuredProcess]:
        return [process for pid in self.pids() if (process := self._measure_one(pid))]

    def _measure_one(self, pid: str) -> MeasuredProcess | None:
        if not (first := self._status(pid)):
            return None
        threads = int(first[b"Threads"])
        folder = pid
        fields = first
        if b"VmRSS" not in first and threads > 1:  # The main thread has exited, so read the memory from another thread.
            for name in reversed(self._names(f"{pid}/task")):
                folder = f"{pid}/task/{name}"
                if b"VmRSS" in (fields := self._status(folder)):
                    break
        if b"VmRSS" not in fields:
            return MeasuredProcess(pid, threads, 0)
        resident = (int(fields[b"VmRSS"]) + int(fields.get(b"VmSwap", 0))) * 1024
        overhead = int(fields[b"VmPTE"]) * 1024 + threads * _THREAD_BYTES
        is_runnable = first[b"State"] == b"R"
        return MeasuredProcess(pid, threads, resident, is_runnable, overhead, folder, int(fields[b"FDSize"]))

    def _status(self, folder: str) -> dict[bytes, bytes]:
        fields = dict(_STATUS.findall(self.read(f"{folder}/status")))
        return fields if b"Threads" in fields else {}

    def share_of(self, process: MeasuredProcess) -> Share:
        """Measure a process's share of its pages. This is slow, since the kernel walks every page."""
        if words := self.read(f"{process.folder}/smaps_rollup").split():
            own, swapped, shared = (
                int(words[words.index(key) + 1]) * 1024 if key in words else 0
                for key in (b"Pss_Anon:", b"SwapPss:", b"Pss_Shmem:")
            )
            return Share(own + swapped, shared)
        # smaps_rollup is unreadable, or the process has just ended and has no memory. Fall back on its status.
        private = _private_bytes(self._status(process.folder or process.pid))
        # Until it executes a program, a child of init has init's memory, which is not its own.
        return Share(max(private - _private_bytes(self._status("1")), 0) if self._pids() is None else private)

    def is_undumpable(self, process: MeasuredProcess) -> bool:
        """Return whether a process whose memory map is unreadable belongs to the workload, and not to init.

        This arises only behind the process wall: the owner of a user namespace can read even an undumpable process in
        it.
        """
        if self._init is None or self._pids() is None:
            return False
        init = self.init_pid()
        fields = self._status(process.folder or process.pid)
        # Each command adds a seccomp filter to init's, so only init's helpers have the same number as init.
        return b"VmRSS" in fields and fields.get(b"Seccomp_filters") != self._status(init).get(b"Seccomp_filters")

    def descriptors(self, process: MeasuredProcess) -> Iterator[OpenDescriptor]:
        try:
            with self._folder(f"{process.folder}/fd") as folder:
                for name in os.listdir(folder):
                    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # It has just been closed.
                        yield OpenDescriptor(f"{process.folder}/fd/{name}", _status_if_open_to_us(name, folder))
        except PermissionError:
            for name in self._names(f"{process.folder}/fdinfo"):
                yield OpenDescriptor(f"{process.folder}/fd/{name}", None)
        except (FileNotFoundError, ProcessLookupError):
            return

    def fdinfo_of(self, descriptor: OpenDescriptor) -> dict[bytes, int]:
        """Return a descriptor's `mnt_id` and `ino`, and for a Unix socket `scm_fds`, the descriptors in its queue."""
        text = self.read(descriptor.path.replace("/fd/", "/fdinfo/"), most=_PAGE)
        return {name: int(number) for name, number in _DESCRIPTOR_FACTS.findall(text)}

    def unread_in(self, pipe: OpenDescriptor, pipes_device: int) -> int | None:
        """Return the bytes in an anonymous pipe, or None for anything else, which opening could disturb."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            stack.callback(os.close, handle := os.open(pipe.path, os.O_PATH, dir_fd=self._proc))
            if os.fstat(handle).st_dev == pipes_device:
                stack.callback(os.close, end := os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK))
                return int(struct.unpack("i", fcntl.ioctl(end, termios.FIONREAD, bytes(4)))[0])
        return None

    def deleted_file_bytes(self, ignored_devices: Sequence[int], helper: Measurer | None = None) -> int:
        """Return the size of the files that have no name, and that a process has open.

        If any process is another user's, the `helper` counts them all instead.
        """
        sizes: dict[tuple[int, int], int] = {}
        everything = (each for process in self.measure() if process.folder for each in self.descriptors(process))
        for _, status in itertools.islice(everything, MAX_DESCRIPTORS):
            if helper and not status:
                return helper.deleted_file_bytes(self._proc, ignored_devices)
            if status and stat.S_ISREG(status.st_mode) and not status.st_nlink and status.st_dev not in ignored_devices:
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
        return sum(sizes.values())

    def kill(self, pid: str) -> None:
        with contextlib.suppress(OSError), self._folder(pid) as process:
            if pid in self.pids():  # In the host's /proc, the pid may have been reused since it was counted.
                linux.pidfd_send_signal(process, signal.SIGKILL)

    @contextlib.contextmanager
    def _folder(self, path: str) -> Iterator[int]:
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._proc)
        try:
            yield folder
        finally:
            os.close(folder)

    def _names(self, path: str) -> list[str]:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError), self._folder(path) as folder:
            return os.listdir(folder)
        return []

    def read(self, path: str, *, most: int = 1 << 20) -> bytes:
        """Read a file beneath /proc, and stop once there are `most` bytes. It is empty if its process has ended."""
        content = bytearray()
        with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            file = os.open(path, os.O_RDONLY, dir_fd=self._proc)
            try:
                while len(content) < most and (block := os.read(file, _BLOCK)):
                    content += block
            finally:
                os.close(file)
        return bytes(content)


def _private_bytes(status: dict[bytes, bytes]) -> int:
    return (int(status.get(b"RssAnon", 0)) + int(status.get(b"VmSwap", 0))) * 1024


def _status_if_open_to_us(name: str, folder: int) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=folder)
    except (FileNotFoundError, ProcessLookupError):
        raise
    except OSError:
        return None
