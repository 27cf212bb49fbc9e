"""Notice each limit that a sandbox hits, and hold those that the kernel is not holding."""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from immure import steps
from immure.walls.census import Census, Member, host_shared_memory
from immure.walls.cgroups import Group
from immure.walls.disk import KeptFolder, Walker
from immure.walls.limits import Settled

_POLICY_NAMES = {"memory": "memory", "pids": "processes", "cpu": "cpus"}
_HOLDING_INTERVAL, _NOTICING_INTERVAL, _DISK_INTERVAL = 0.01, 0.1, 0.1
_LINGER = 0.5
# Any fork makes a queue for a moment. One that lasts this many checks is the CPU limit at work.
_LASTING_QUEUE = 5
# What a kept home that is already over its limit may gain, so that a shell can still run `rm` in it.
_ROOM_TO_TIDY = 1 << 20


class Reading(NamedTuple):
    """How often each limit has been hit so far, and how often that killed a process."""

    hits: Counter[str]
    kills: Counter[str]
    #: The limit that has no room left, which explains a command's failure.
    full: str | None


class Metering(Protocol):
    def wake(self) -> None: ...

    def read(self, *, thorough: bool = False) -> Reading: ...

    def close(self) -> None: ...


class Meter:
    def __init__(
        self,
        limits: Settled,
        group: Group,
        handles: dict[str, int],
        kept: Sequence[str],
        *,
        kill_workload: Callable[[], None],
        end_sandbox: Callable[[str], None],
        pids: Callable[[], list[str] | None],
        walker: Walker | None = None,
    ) -> None:
        self._limits = limits
        self._group = group
        self._scratch = handles["scratch"]
        self._census = Census(handles["proc"], handles.get("segments"), pids)
        self._is_in_memory = limits.disk.mechanism != "watcher"
        self._kept = KeptFolder(*kept, walker=walker) if kept else None
        self._kill_workload = kill_workload
        self._end_sandbox = end_sandbox
        self._holds = not all(limit.by_cgroup for limit in (limits.memory, limits.processes, limits.cpus) if limit)
        self._lock = threading.RLock()
        self._hits: Counter[str] = Counter()
        self._kills: Counter[str] = Counter()
        self._full: str | None = None
        self._threads = 0
        self._queued_checks = 0
        self._dying: dict[str, float] = {}
        self._disk_ceiling: float | None = None
        self._counted = threading.Event()
        self._closed = False
        self._ticking = False
        self._awake_until = 0.0
        if self._kept:
            # A small home is counted before anything runs. A large one is not allowed to delay the start.
            watcher = threading.Thread(target=self._watch_disk, name="immure-disk", daemon=True)
            watcher.start()
            self._counted.wait(_DISK_INTERVAL)

    def wake(self) -> None:
        """A command or a write is starting: keep watch for as long as the sandbox has any process."""
        with self._lock:
            self._awake_until = time.monotonic() + _LINGER
            if not self._ticking:
                self._ticking = True
                steps.in_background(self._tick())

    def read(self, *, thorough: bool = False) -> Reading:
        """`thorough` also looks at what is otherwise checked on a timer, for the end of a command."""
        if thorough and self._kept:
            self._check_disk(wait=False)
        with self._lock:
            crowded = None
            if not self._closed:
                used = self._check_scratch()
                if thorough and self._holds:
                    self._hold(used)
                    # RLIMIT_NPROC counts no refusals, and a command that gave up at one has just freed its own place.
                    crowded = "processes" if 0 < self._threads >= self._limits.processes.amount - 1 else None
                self._count_cgroup_hits()
            return Reading(self._hits.copy(), self._kills.copy(), self._full or crowded)

    def close(self) -> None:
        with self._lock:
            self.read()
            self._closed = True
        if self._kept:
            self._kept.abandon()

    def _count_cgroup_hits(self) -> None:
        for controller, count in self._group.hits().items():
            if controller == "memory":
                self._hits["memory"] += count - self._kills["memory"]
                self._kills["memory"] = count
            else:
                self._hits[_POLICY_NAMES[controller]] = count

    def _tick(self) -> steps.Steps[None]:
        interval = _HOLDING_INTERVAL if self._holds else _NOTICING_INTERVAL
        pause = interval
        while True:
            yield steps.Wait(until=time.monotonic() + pause)
            began = time.monotonic()
            with self._lock:
                if self._closed:
                    return
                try:
                    used = self._check_scratch()
                    busy = self._hold(used) if self._holds else bool(self._census.pids())
                except Exception:
                    self._end_sandbox("unwatched")
                    return
                if busy:  # One count can miss a process that forks and exits, so only a quiet spell ends the watch.
                    self._awake_until = time.monotonic() + _LINGER
                elif began > self._awake_until:
                    self._ticking = False
                    return
            # A crowded sandbox takes longer to count, and must not have this thread to itself.
            pause = max(interval, 4 * (time.monotonic() - began))

    def _check_scratch(self) -> int:
        if not self._is_in_memory:
            return 0
        space = os.fstatvfs(self._scratch)
        cause = "disk" if self._limits.scratch_bytes >= self._limits.disk.amount else "memory"
        full = cause if space.f_bavail == 0 or space.f_favail == 0 else None
        if full and not self._full:
            self._hits[full] += 1
        self._full = full
        return (space.f_blocks - space.f_bfree) * space.f_frsize

    def _hold(self, scratch_used: int) -> bool:
        """Returns whether the sandbox has any process."""
        members = self._census.members()
        if not self._limits.processes.by_cgroup:
            self._hold_processes(sum(member.threads for member in members))
        if not self._limits.memory.by_cgroup:
            self._hold_memory(members, self._limits.memory.amount - scratch_used - self._census.segment_bytes())
        if self._limits.cpus and not self._limits.cpus.by_cgroup:
            self._notice_queue(sum(member.runnable for member in members), int(self._limits.cpus.amount))
        return bool(members)

    def _notice_queue(self, runnable: int, cores: int) -> None:
        self._queued_checks = self._queued_checks + 1 if runnable > cores else 0
        if self._queued_checks >= _LASTING_QUEUE:
            self._hits["cpus"] += 1

    def _hold_processes(self, count: int) -> None:
        most = self._limits.processes.amount
        if count > most:
            self._kills["processes"] += 1
            self._kill_workload()
        if count > most or self._threads < count == most:
            self._hits["processes"] += 1
        self._threads = count

    def _hold_memory(self, members: list[Member], room: float) -> None:
        # One that is already killed takes a while to give its memory back; a second need not die for it.
        self._dying = {pid: until for pid, until in self._dying.items() if until > time.monotonic()}
        members = [member for member in members if member.pid not in self._dying]
        resident = sum(member.resident for member in members)
        if not members or resident + host_shared_memory() <= room:
            return
        held = Counter(self._census.unnamed_files(members, scratch=None))
        if resident + held.total() <= room:
            return
        held.update({member.pid: self._census.share_of(member) for member in members})
        excess = held.total() - room
        for pid, size in held.most_common():
            if excess <= 0:
                break
            self._hits["memory"] += 1
            self._kills["memory"] += 1
            self._dying[pid] = time.monotonic() + 1
            self._census.kill(pid)
            excess -= size

    def _watch_disk(self) -> None:
        while not self._closed:
            if self._ticking or self._disk_ceiling is None:
                self._check_disk(wait=True)
                self._counted.set()
            time.sleep(_DISK_INTERVAL)

    def _check_disk(self, *, wait: bool) -> None:
        try:
            self._hold_disk(wait=wait)
        except Exception:
            self._end_sandbox("unwatched")

    def _hold_disk(self, *, wait: bool) -> None:
        limit = self._limits.disk.amount
        with self._lock:
            if self._closed or self._kept is None:
                return
            unnamed = self._census.unnamed_files(
                self._census.members(), scratch=os.fstat(self._scratch).st_dev if self._is_in_memory else -1
            )
            elsewhere = self._check_scratch() + sum(unnamed.values())
        size = self._kept.size(enough=(self._disk_ceiling or limit) - elsewhere, wait=wait)
        with self._lock:
            if size is None or self._closed:
                return
            if self._disk_ceiling is None:
                initial = self._kept.initial or 0
                self._disk_ceiling = limit if initial <= limit else initial + _ROOM_TO_TIDY
            if size + elsewhere <= limit:
                self._disk_ceiling = limit
            elif size + elsewhere > self._disk_ceiling:
                self._hits["disk"] += 1
                self._kills["disk"] += 1
                self._end_sandbox("disk")
