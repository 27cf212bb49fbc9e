"""Append to a task's log."""

import functools
import json
import os
import threading
import time
import weakref

from immure.errors import ImmureError
from immure.record import state

FORMAT_VERSION = 1
LOG_NAME = "log.jsonl"

_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
# ASCII only, so that whatever text a workload supplies stays on one inert line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_open_records: "weakref.WeakSet[Record]" = weakref.WeakSet()


def new_task_id() -> str:
    """Microseconds, then chance: ids sort by age."""
    number = time.time_ns() // 1000 << 28 | int.from_bytes(os.urandom(4)) >> 4
    return "".join(_DIGITS[number >> shift & 31] for shift in range(75, -1, -5))


class Record:
    """One task's log. A line is whole or absent, and the file stays locked for as long as the task runs."""

    def __init__(self, agent: str, task: str | None = None) -> None:
        self.task = task or new_task_id()
        self.folder = os.path.join(state.ensure("tasks"), self.task)
        self._agent = agent
        self._lock = threading.RLock()
        self._seq = 0
        self._length = 0
        try:
            os.mkdir(self.folder, 0o700)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._file = os.open(os.path.join(self.folder, LOG_NAME), flags, 0o600)
            _hold(self._file)
        except OSError as error:
            raise self._failure(error) from None
        _open_records.add(self)

    def append(self, operation: str, resource: str, **details: object) -> int:
        """Returns the line's `seq`. Raises if the line cannot be written: its effect must then not happen."""
        with self._lock:
            entry = {
                "seq": self._seq,
                "time": _timestamp(),
                "task": self.task,
                "agent": self._agent,
                "operation": operation,
                "resource": resource,
            }
            self._write(_line(entry, details))
            self._seq += 1
            return self._seq - 1

    def _write(self, line: bytes) -> None:
        if self._file < 0:
            raise ImmureError(f"the record of task {self.task} is closed")
        try:
            rest = line
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError as error:
            try:
                os.ftruncate(self._file, self._length)
            except OSError:  # Nothing may follow half a line.
                self.close()
            raise self._failure(error) from None
        self._length += len(line)

    def _failure(self, error: OSError) -> ImmureError:
        return ImmureError(
            f"cannot write the record in {self.folder}: {error.strerror}",
            fix="make room there, or set IMMURE_HOME to another folder",
        )

    def close(self) -> None:
        with self._lock:
            if self._file >= 0:
                os.close(self._file)
                self._file = -1


def _line(entry: dict[str, object], details: dict[str, object]) -> bytes:
    try:
        return f"{_encode(dict(**entry, **details))}\n".encode()  # Unlike `|`, this refuses a repeated key.
    except (TypeError, ValueError) as error:
        raise ImmureError(f"cannot record {entry['operation']}: {error}") from None


def _timestamp() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{_second(seconds)}.{nanoseconds // 1000:06}Z"


@functools.lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _hold(file: int) -> None:
    if os.name == "posix":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX)


def _let_go_after_fork() -> None:
    """A forked child neither writes to its parent's logs nor keeps them locked."""
    for record in list(_open_records):
        record._lock = threading.RLock()
        record.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
