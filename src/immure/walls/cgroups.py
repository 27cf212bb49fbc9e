"""Make, read and remove the cgroups that hold sandboxes to their limits."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import threading
from collections.abc import Callable

from immure.inside.cgroups import remove_cgroups
from immure.walls import hierarchies
from immure.walls.hierarchies import Place, write

_PERIOD = 100_000
_NEST = re.compile(r"immure-[0-9a-f]{12}")
#: The file and the line that count how often each limit was hit, on v1 and on v2.
_COUNTERS = {
    "memory": (("memory.oom_control", b"oom_kill"), ("memory.events", b"oom_kill")),
    "pids": (("pids.events", b"max"), ("pids.events", b"max")),
    "cpu": (("cpu.stat", b"nr_throttled"), ("cpu.stat", b"nr_throttled")),
}


class Nest:
    """One supervisor's cgroup in each hierarchy, which holds a group for each of its sandboxes.

    It stays locked while the supervisor lives, which is how the next one tells what a crash left behind.
    """

    def __init__(self, launcher: int, entrust: Callable[[str], None]) -> None:
        """`entrust` is told of each folder that must be removed when this process ends."""
        self._parents = hierarchies.places(launcher)
        self._ours = {os.getpid(), launcher}
        self._entrust = entrust
        self._name = f"immure-{os.urandom(6).hex()}"
        self._places: dict[str, Place | None] = {}
        self._locks: dict[str, int] = {}
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        # In every hierarchy: the supervisor that crashed may have used one that this one never will.
        for parent in {place.folder.removesuffix(f"/{hierarchies.LEAF}") for place in self._parents.values()}:
            if os.access(parent, os.R_OK | os.W_OK):
                _sweep(parent)

    def make_room(self) -> None:
        """Before any init exists: on v2, one that is born beside the launcher would pass for a stranger's process."""
        for controller, own in self._parents.items():
            if own.version == 2:
                self.place(controller)

    def place(self, controller: str) -> Place | None:
        """Where groups with this controller go, or None if this host gives us no such place."""
        with self._lock:
            if controller not in self._places:
                try:
                    self._places[controller] = self._prepare(controller)
                except OSError as error:
                    if error.errno in (errno.EMFILE, errno.ENFILE):  # It will pass: no reason for a weaker limit.
                        raise
                    self._places[controller] = None
            return self._places[controller]

    def _prepare(self, controller: str) -> Place | None:
        own = self._parents.get(controller)
        parent = own and hierarchies.parent_for(own, self._ours)
        if not own or not parent or (own.version == 2 and controller not in hierarchies.delegate(parent)):
            return None
        folder = f"{parent}/{self._name}"
        if folder not in self._locks:
            self._entrust(folder)
            self._locks[folder] = _make_locked(folder)
        if own.version == 2:
            write(f"{folder}/cgroup.subtree_control", f"+{controller}")
        return Place(folder, own.version)

    def group(self, limits: dict[str, float]) -> "Group":
        """`limits` is by controller, and names only controllers that have a place."""
        name = next(self._numbers)
        places = {each: Place(f"{at.folder}/{name}", at.version) for each in limits if (at := self.place(each))}
        for controller in limits.keys() - places.keys():
            raise OSError(errno.ENOENT, "its cgroup has gone", controller)
        return Group(places, limits)

    def remove(self) -> None:
        """For when the launcher, which would have done this, was killed."""
        for folder in list(self._locks):
            remove_cgroups(folder)

    def let_go(self) -> None:
        while self._locks:
            os.close(self._locks.popitem()[1])


def _make_locked(folder: str) -> int:
    while True:
        os.mkdir(folder)
        with contextlib.suppress(FileNotFoundError):
            lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if os.path.isdir(folder):  # Or another supervisor's sweep took it just before the lock.
                return lock
            os.close(lock)


def _sweep(parent: str) -> None:
    for name in filter(_NEST.fullmatch, os.listdir(parent)):
        with contextlib.suppress(OSError):
            lock = os.open(f"{parent}/{name}", os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_cgroups(f"{parent}/{name}", patience=0)
            finally:
                os.close(lock)


class Group:
    """One sandbox's cgroups."""

    def __init__(self, places: dict[str, Place], limits: dict[str, float]) -> None:
        self._versions = dict(places.values())
        self._counters: dict[str, tuple[int, bytes]] = {}
        try:
            for folder in self._versions:
                os.mkdir(folder)
            for controller, place in places.items():
                _set_limit(controller, place, limits[controller])
                name, key = _COUNTERS[controller][place.version - 1]
                self._counters[controller] = os.open(f"{place.folder}/{name}", os.O_RDONLY), key
        except BaseException:
            self.remove()
            raise

    def doors(self) -> list[str]:
        """The files that init writes to in order to join. On v1, moving one thread avoids a machine-wide lock."""
        return [f"{folder}/{'tasks' if version == 1 else 'cgroup.procs'}" for folder, version in self._versions.items()]

    def hits(self) -> dict[str, int]:
        counts = {}
        for controller, (file, key) in self._counters.items():
            try:
                words = os.pread(file, 1024, 0).split()
            except OSError as error:
                if error.errno != errno.ENODEV:
                    raise
                continue  # The launcher died, and its sandboxes' cgroups have been removed.
            counts[controller] = int(words[words.index(key) + 1])
        return counts

    def remove(self) -> None:
        while self._counters:
            os.close(self._counters.popitem()[1][0])
        for folder in self._versions:
            remove_cgroups(folder)


def _set_limit(controller: str, place: Place, amount: float) -> None:
    folder, on_v1 = place.folder, place.version == 1
    if controller == "pids":
        write(f"{folder}/pids.max", int(amount))
    elif controller == "cpu":
        quota = round(amount * _PERIOD)
        write(*((f"{folder}/cpu.cfs_quota_us", quota) if on_v1 else (f"{folder}/cpu.max", f"{quota} {_PERIOD}")))
    elif on_v1:
        write(f"{folder}/memory.limit_in_bytes", int(amount))
        try:
            write(f"{folder}/memory.memsw.limit_in_bytes", int(amount))
        except FileNotFoundError:  # This kernel does not count swap.
            write(f"{folder}/memory.swappiness", 0)
    else:
        write(f"{folder}/memory.max", int(amount))
        with contextlib.suppress(FileNotFoundError):
            write(f"{folder}/memory.swap.max", 0)
