"""What sandboxes have reserved of a node, whichever driver they belong to."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from immure.record.tasks import is_locked
from immure.text import size

_ENTRY = struct.Struct("<qq")


class Room(NamedTuple):
    #: In whole numbers, so that shares add up exactly.
    millicpus: int = 0
    memory: int = 0

    @classmethod
    def of(cls, cpus: float, memory: float) -> "Room":
        return cls(round(cpus * 1000), int(memory))

    def holds(self, other: "Room") -> bool:
        return other.millicpus <= self.millicpus and other.memory <= self.memory

    def share_of(self, whole: "Room") -> float:
        """That of the scarcer resource."""
        return max(part / max(amount, 1) for part, amount in zip(self, whole, strict=True))

    def __str__(self) -> str:
        return f"{self.millicpus / 1000:g} cpus and {size(self.memory)}"


def total(rooms: Iterable[Room]) -> Room:
    return Room(*map(sum, zip(*rooms, strict=True)))


class Ledger:
    """A folder with a file for each actor on the node. One counts while it is locked, and so dies with its actor."""

    def __init__(self, folder: str, capacity: Room) -> None:
        self._folder, self._capacity = folder, capacity
        self._name = os.urandom(8).hex()
        self._claims: dict[str, Room] = {}
        with self._turn():
            self._file = os.open(os.path.join(folder, self._name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._publish()

    def claim(self, key: str, need: Room, *, even_if_full: bool = False) -> bool:
        with self._turn():
            if not (even_if_full or self._capacity.holds(total([*self._others(), *self._claims.values(), need]))):
                return False
            self._claims[key] = need
            self._publish()
            return True

    def free(self, key: str) -> None:
        if self._claims.pop(key, None) is not None:
            with self._turn():
                self._publish()

    def others(self) -> Room:
        with self._turn():
            return total(self._others())

    def close(self) -> None:
        with self._turn():
            os.unlink(os.path.join(self._folder, self._name))
            os.close(self._file)

    def _publish(self) -> None:
        os.pwrite(self._file, _ENTRY.pack(*total(self._claims.values())), 0)

    def _others(self) -> Iterator[Room]:
        for name in set(os.listdir(self._folder)) - {self._name}:
            if is_locked(path := os.path.join(self._folder, name)):
                with open(path, "rb") as file:
                    yield Room(*_ENTRY.unpack(file.read()))
            else:
                os.unlink(path)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)
