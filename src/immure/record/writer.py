"""Append to a task's log, and sign it."""

import functools
import json
import os
import threading
import time
import weakref
from collections.abc import Sequence
from typing import Protocol

import msgspec

from immure.errors import ImmureError
from immure.record import checkpoints, keys, merkle, notary, state
from immure.record.signing import Signer
from immure.record.tasks import LOG_NAME

FORMAT_VERSION = 2
#: A record is sealed when its checkpoint covers a line with this operation.
LAST_OPERATION = "task.end"
#: The operation of the line that has the evidence of an attested task.
ATTESTATION = "attestation"

_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
# ASCII only, so that whatever text a workload supplies stays on one inert line.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_sync = getattr(os, "fdatasync", os.fsync)
_open_records: "weakref.WeakSet[Record]" = weakref.WeakSet()


def new_task_id() -> str:
    """Microseconds, then chance: ids sort by age."""
    number = time.time_ns() // 1000 << 28 | int.from_bytes(os.urandom(4)) >> 4
    return "".join(_DIGITS[number >> shift & 31] for shift in range(75, -1, -5))


def is_task_id(name: str) -> bool:
    return len(name) == 16 and set(name) <= set(_DIGITS)


class Copy(Protocol):
    """Somewhere else that gets every line and checkpoint."""

    #: Why it is no longer whole, once it is not.
    fault: str | None

    def send(self, line: bytes) -> None: ...


class Record:
    """One task's log. A line is whole or absent, and the file stays locked for as long as the task runs."""

    def __init__(
        self, agent: str, task: str | None = None, signers: Sequence[Signer] | None = None, copies: Sequence[Copy] = ()
    ) -> None:
        """By default, the state folder's own keys sign it."""
        self.task = task or new_task_id()
        self.folder = os.path.join(state.ensure("tasks"), self.task)
        self.signers, self.copies = tuple(keys.signers() if signers is None else signers), copies
        if not self.signers:
            raise ValueError("a record needs at least one signer")
        self._keys = keys.publish(self.signers)
        self._agent, self._pid = agent, os.getpid()
        #: `_signing` is taken first.
        self._signing, self._lock = threading.RLock(), threading.RLock()
        # The tree is of what was written, not of what is in the file: a change to that is never signed.
        self._tree = merkle.Tree()
        self._length = 0
        self._is_due = self._is_over = False
        self._unsigned: str | None = None
        try:
            os.mkdir(self.folder, 0o700)
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | getattr(os, "O_BINARY", 0)
            self._file = os.open(os.path.join(self.folder, LOG_NAME), flags, 0o600)
            _hold(self._file)
        except OSError as error:
            raise self._failure(error) from None
        _open_records.add(self)

    @property
    def fault(self) -> str | None:
        """Why lines, although written, are not being signed or copied. No effect may happen meanwhile."""
        if notary.is_stuck():
            return f"cannot sign the record: a signer or the disk has not answered for {notary.PATIENCE:g} s"
        return self._unsigned or (
            next(filter(None, (each.fault for each in self.copies)), None) if self.copies else None
        )

    def begin(self, resource: str, **details: object) -> None:
        """The first line."""
        self.append(
            "task.start",
            resource,
            format=FORMAT_VERSION,
            user=os.geteuid() if hasattr(os, "geteuid") else None,
            pid=os.getpid(),
            keys=[key.label for key in self._keys],
            **details,
        )

    def append(self, operation: str, resource: str, **details: object) -> int:
        """Returns the line's `seq`. Raises if the line cannot be written: its effect must then not happen."""
        with self._lock:
            entry = {
                "seq": self._tree.size,
                "time": _timestamp(),
                "task": self.task,
                "agent": self._agent,
                "operation": operation,
                "resource": resource,
            }
            self._write(line := _line(entry, details))
            for copy in self.copies:
                copy.send(line)
            if not self._is_due:
                self._is_due = True
                notary.soon(functools.partial(_sign_if_alive, weakref.ref(self)))
            return self._tree.size - 1

    def _write(self, line: bytes) -> None:
        if self._file < 0 or self._is_over:
            raise ImmureError(f"the record of task {self.task} is closed")
        size, end = self._tree.size, self._length + len(line)
        try:
            rest = line
            while rest:
                rest = rest[os.write(self._file, rest) :]
            self._tree.add(merkle.leaf_hash(line[:-1]))
        except OSError as error:
            raise self._failure(error) from None
        finally:  # Ctrl-C can land anywhere, and a line that is in the file but not the tree would pass for a forgery.
            if self._tree.size > size:
                self._length = end
            else:
                self._take_back()

    def _take_back(self) -> None:
        try:
            os.ftruncate(self._file, self._length)
        except OSError:  # Nothing may follow half a line.
            self._is_over = True

    def _failure(self, error: OSError) -> ImmureError:
        return ImmureError(
            f"cannot write the record in {self.folder}: {error.strerror}",
            fix="make room there, or set IMMURE_HOME to another folder",
        )

    def checkpoint(self) -> None:
        """Sign every line so far. They reach the disk first, so that no checkpoint outlasts what it covers."""
        with self._signing:
            with self._lock:
                if self._file < 0:
                    return
                self._is_due, reached = False, checkpoints.Checkpoint(self.task, self._tree.size, self._tree.root())
            try:
                note = reached.signed(self.signers)
            except checkpoints.Forged as error:
                raise ImmureError(f"cannot sign the record: its checkpoint {error}") from None
            except Exception as error:
                raise ImmureError(f"cannot sign the record: the signer raised {type(error).__name__}") from error
            try:
                _sync(self._file)
                os.replace(self._draft(note), os.path.join(self.folder, checkpoints.NAME))
            except OSError as error:
                raise self._failure(error) from None
            for copy in self.copies:
                copy.send(f"{_encode({'checkpoint': note, 'task': self.task})}\n".encode())

    def _draft(self, note: str) -> str:
        path = os.path.join(self.folder, checkpoints.DRAFT)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(note.encode())
        return path

    def _sign_meanwhile(self) -> None:
        try:
            self.checkpoint()
            self._unsigned = None
        except ImmureError as error:
            self._unsigned, self._is_due = error.message, True
            notary.soon(functools.partial(_sign_if_alive, weakref.ref(self)))

    def seal(self, **details: object) -> None:
        """Write the last line, sign it, and close. If this raises, the record is closed and unsealed."""
        with self._signing:
            try:
                with self._lock:
                    self._draft("")  # It tells a crash in the next moment from the removal of the seal.
                    self.append(LAST_OPERATION, self.task, **details)
                    self._is_over = True
                self.checkpoint()
            except OSError as error:
                raise self._failure(error) from None
            finally:
                self.close()

    def close(self) -> None:
        with self._signing, self._lock:
            if self._file >= 0 and os.getpid() == self._pid:
                _hold(self._file, is_held=False)  # A fork at the wrong moment may have a copy that it knows nothing of.
            file, self._file = self._file, -1
            if file >= 0:
                os.close(file)


def _sign_if_alive(reference: "weakref.ref[Record]") -> None:
    if record := reference():
        record._sign_meanwhile()


def _line(entry: dict[str, object], details: dict[str, object]) -> bytes:
    try:
        entry = dict(**entry, **details)  # Unlike `|`, this refuses a repeated key.
        return (_quickly(entry) or _encode(entry).encode()) + b"\n"
    except (TypeError, ValueError) as error:
        raise ImmureError(f"cannot record {entry['operation']}: {error}") from None


def _quickly(entry: dict[str, object]) -> bytes | None:
    """None where msgspec would not do as `_encode` does: it leaves Unicode as it is, and writes NaN as null."""
    try:
        line = msgspec.json.encode(entry)
    except (TypeError, ValueError):
        return None
    return line if line.isascii() and b"null" not in line and b"\x7f" not in line else None


def _timestamp() -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    return f"{_second(seconds)}.{nanoseconds // 1000:06}Z"


@functools.lru_cache(maxsize=1)
def _second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def _hold(file: int, *, is_held: bool = True) -> None:
    if os.name == "posix":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if is_held else fcntl.LOCK_UN)


def _let_go_after_fork() -> None:
    """A forked child neither writes to its parent's logs nor keeps them locked."""
    for record in list(_open_records):
        record._signing, record._lock = threading.RLock(), threading.RLock()
        record.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_let_go_after_fork)
