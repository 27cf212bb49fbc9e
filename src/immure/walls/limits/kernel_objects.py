"""List what a sandbox's processes hold besides their own pages: shared memory, pipes and sockets."""

import functools
import os
import re
import socket
import stat
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from immure.inside.core import linux
from immure.walls.limits.processes import (
    MAX_DESCRIPTORS,
    MAX_MAP_BYTES,
    MeasuredProcess,
    OpenDescriptor,
    ProcessTable,
)

#: The bytes that the kernel uses to keep track of one open file, and of one mapping.
_DESCRIPTOR_BYTES, _MAPPING_BYTES = 1024, 256


class Internal(NamedTuple):
    """One of the kernel's own file systems, which have no path."""

    device: int
    mount: int


def _internal(descriptor: int) -> Internal:
    with open(descriptor, "rb"), open(f"/proc/self/fdinfo/{descriptor}", "rb") as fields:
        return Internal(os.fstat(descriptor).st_dev, int(fields.read().partition(b"mnt_id:")[2].split()[0]))


@functools.cache
def shared_memory() -> Internal:
    """Identify the file system of memory files and of anonymous shared mappings."""
    return _internal(linux.memfd_create("immure-probe"))


@functools.cache
def pipes() -> Internal:
    reading, writing = os.pipe()
    os.close(writing)
    return _internal(reading)


@functools.cache
def sockets() -> Internal:
    return _internal(socket.socket(socket.AF_UNIX).detach())


@functools.cache
def _shared_mapping() -> re.Pattern[bytes]:
    """Return the pattern of a line of /proc/PID/maps. It skips System V segments, whose sizes are in a table."""
    device = b"%02x:%02x" % (os.major(shared_memory().device), os.minor(shared_memory().device))
    return re.compile(rb"^(\w+)-(\w+) \S+ (\w+) " + device + rb" (\d+) +(?! |/SYSV)", re.MULTILINE)


class KernelObjects:
    """A snapshot of every process's descriptors and mappings. A shared object is charged to the first holder found."""

    def __init__(self, table: ProcessTable, processes: Iterable[MeasuredProcess]) -> None:
        self._process_table = table
        #: By process, the bytes that the kernel uses to keep track of its descriptors and mappings.
        self.records: Counter[str] = Counter()
        #: By inode, the holder and the size of each memory file that is open.
        self.files: dict[int, tuple[str, int]] = {}
        #: By inode, the holder of each piece of shared memory that is mapped, and how far into it any mapping reaches.
        self.mapped: dict[int, tuple[str, int]] = {}
        #: By device and inode, the holder of each pipe and one of its ends.
        self.pipes: dict[tuple[int, int], tuple[str, OpenDescriptor]] = {}
        #: By inode, the holder of each socket.
        self.sockets: dict[int, str] = {}
        #: By process, how many descriptors are queued in its Unix sockets. The kernel does not show what they refer to.
        self.in_flight: Counter[str] = Counter()
        #: The processes that have a memory file of unknown size, or that could not be looked at in full.
        self.unreadable: set[str] = set()
        self._descriptors_left, self._map_bytes_left = MAX_DESCRIPTORS, MAX_MAP_BYTES
        for process in processes:
            self._list_descriptors(process)
            self._list_mappings(process)

    def _list_descriptors(self, process: MeasuredProcess) -> None:
        for descriptor in self._process_table.descriptors(process):
            if not self._descriptors_left:
                self.unreadable.add(process.pid)
                self.records[process.pid] += process.descriptor_slots * _DESCRIPTOR_BYTES
                return
            self._descriptors_left -= 1
            self.records[process.pid] += _DESCRIPTOR_BYTES
            if descriptor.status:
                self._add(process.pid, descriptor, descriptor.status)
            else:
                self._add_closed(process.pid, descriptor)

    def _add(self, pid: str, descriptor: OpenDescriptor, status: os.stat_result) -> None:
        if status.st_dev == shared_memory().device:
            self.files.setdefault(status.st_ino, (pid, status.st_blocks * 512))
        elif stat.S_ISFIFO(status.st_mode):
            self.pipes.setdefault((status.st_dev, status.st_ino), (pid, descriptor))
        elif stat.S_ISSOCK(status.st_mode) and status.st_ino not in self.sockets:
            self._add_socket(pid, status.st_ino, self._process_table.fdinfo_of(descriptor))

    def _add_closed(self, pid: str, descriptor: OpenDescriptor) -> None:
        """Count a descriptor of an undumpable process, for which /proc shows only the mount and the inode."""
        fields = self._process_table.fdinfo_of(descriptor)
        mount, inode = fields.get(b"mnt_id"), fields.get(b"ino", 0)
        if mount == shared_memory().mount:
            self.unreadable.add(pid)
        elif mount == pipes().mount:
            self.pipes.setdefault((pipes().device, inode), (pid, descriptor))
        elif mount == sockets().mount and inode not in self.sockets:
            self._add_socket(pid, inode, fields)

    def _add_socket(self, pid: str, inode: int, fields: dict[bytes, int]) -> None:
        self.sockets[inode] = pid
        if waiting := fields.get(b"scm_fds"):
            self.in_flight[pid] += waiting

    def _list_mappings(self, process: MeasuredProcess) -> None:
        maps = self._process_table.read(f"{process.folder}/maps", most=self._map_bytes_left)
        self._map_bytes_left -= len(maps)
        if self._map_bytes_left <= 0 or (not maps and self._process_table.is_undumpable(process)):
            self.unreadable.add(process.pid)
        self.records[process.pid] += maps.count(b"\n") * _MAPPING_BYTES
        for start, end, offset, inode in (each.groups() for each in _shared_mapping().finditer(maps)):
            holder, reach = self.mapped.get(int(inode), (process.pid, 0))
            self.mapped[int(inode)] = holder, max(reach, int(offset, 16) + int(end, 16) - int(start, 16))
