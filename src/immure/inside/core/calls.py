"""Receive and answer the system calls that a seccomp filter sends to user space (seccomp user notification).

The calling process can change its memory at any moment, so each argument is read only once.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import struct

from immure.inside.core import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from immure.inside.core.wire import Waits

    #: A handler returns the call's result, or None if it will answer later, or raises OSError.
    Handler = Callable[["SystemCall"], "int | Descriptor | None"]

#: A handler's result that lets the kernel run the call. It is safe only where the kernel itself enforces the policy.
CONTINUE = -(1 << 40)

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_SYNC_WAKE_UP, _ADD_AND_ANSWER = 1, 2
_NOTIFICATION = struct.Struct("QI4xi12x6Q")
_RESPONSE = struct.Struct("QqiI")
_ADDFD = struct.Struct("QIIII")
_PAGE, _MAX_PATH_LENGTH = 4096, 4096
_MAX_UNDELIVERED = 64


def refuse(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Descriptor:
    """A handler's result that gives the caller an open file. This process then closes its own copy."""

    __slots__ = ("closes_on_exec", "number")

    def __init__(self, number: int, *, closes_on_exec: bool) -> None:
        self.number, self.closes_on_exec = number, closes_on_exec


class SystemCall:
    """One system call that a thread is waiting in."""

    __slots__ = ("_opened", "_proc", "_seen", "_texts", "arguments", "id", "listener", "name", "pid")

    def __init__(self, listener: Listener, call_id: int, pid: int, name: str, arguments: list[int]) -> None:
        self.listener, self.id, self.pid, self.name, self.arguments = listener, call_id, pid, name, arguments
        self._opened: list[int] = []
        self._proc = -1
        #: What has been read of the caller's memory, by its address.
        self._seen: dict[int, bytes] = {}
        #: Paths that `text` returns without reading the caller's memory, by address.
        self._texts: dict[int, bytes] = {}

    def with_paths(self, paths: dict[int, str]) -> SystemCall:
        """Return a copy of this call with some path arguments replaced. `paths` is keyed by argument index."""
        changed = SystemCall(self.listener, self.id, self.pid, self.name, self.arguments.copy())
        changed._texts = self._texts.copy()
        for index, path in paths.items():
            changed.arguments[index] = ~index  # No real address is negative.
            changed._texts[~index] = os.fsencode(path)
        return changed

    def keep_path(self, index: int) -> str:
        """Read the path in an argument and cache it, so that `text` returns the same path from now on."""
        text = self._texts[self.arguments[index]] = self.text(self.arguments[index])
        return os.fsdecode(text)

    def integer(self, index: int) -> int:
        """Return an argument as the kernel reads an `int`."""
        return (self.arguments[index] + (1 << 31) & 0xFFFFFFFF) - (1 << 31)

    def keep(self, descriptor: int) -> int:
        """Close a descriptor when the handler has returned."""
        self._opened.append(descriptor)
        return descriptor

    def release(self) -> None:
        while self._opened:
            os.close(self._opened.pop())
        self._proc = -1

    def open_in_proc(self, name: str, flags: int = os.O_PATH) -> int:
        """Open something under the caller's /proc entry, until the handler has returned."""
        if self._proc < 0:
            self._proc = self.keep(os.open(f"/proc/{self.pid}", os.O_PATH | os.O_DIRECTORY))
            self.listener.require_waiting(self)  # The pid could have been reused since the call was made.
        return self.keep(os.open(name, flags, dir_fd=self._proc))

    def status_line(self, heading: bytes) -> bytes:
        """Return what follows a heading such as `Umask` in the caller's /proc/PID/status."""
        status = os.read(self.open_in_proc("status", os.O_RDONLY), 4096)
        return status.partition(b"\n" + heading + b":")[2].partition(b"\n")[0].strip()

    def descriptor(self, number: int) -> int:
        try:
            return self.open_in_proc("cwd" if number == linux.AT_FDCWD else f"fd/{number}")
        except FileNotFoundError:
            raise refuse(errno.EBADF) from None

    def read(self, address: int, length: int) -> bytes:
        """Read the caller's memory. Raises PermissionError if this process is not allowed to."""
        data = self._seen[address] = self._read(address, length)
        return data

    def _read(self, address: int, length: int) -> bytes:
        data = linux.process_vm_readv(self.pid, address, length)
        # Before Linux 5.19, a signal may have interrupted the caller, which may then have reused that memory.
        self.listener.require_waiting(self)
        if len(data) != length:
            raise refuse(errno.EFAULT)
        return data

    def write(self, address: int, data: bytes) -> None:
        """Write a result into the caller's memory."""
        self.listener.require_waiting(self)
        linux.process_vm_writev(self.pid, address, data)

    def text(self, address: int) -> bytes:
        """Read a C string, no longer than a path, from the caller's memory."""
        if address in self._texts:
            return self._texts[address]
        data = self._read(address, _PAGE - address % _PAGE)
        if (end := data.find(0)) < 0:
            data += self._read(address + len(data), _PAGE)
            if not 0 <= (end := data.find(0)) < _MAX_PATH_LENGTH:
                raise refuse(errno.ENAMETOOLONG)
        self._seen[address] = data[: end + 1]
        return data[:end]

    def repeats(self, earlier: SystemCall) -> bool:
        """Return whether this is the same call again, with the same paths and the same bytes behind its pointers."""
        if (self.name, self.arguments) != (earlier.name, earlier.arguments):
            return False
        return all(self.read(address, len(data)) == data for address, data in earlier._seen.items())

    def resolve(self, path: bytes, folder: int = linux.AT_FDCWD, *, follows: bool = True) -> int:
        """Open a path with O_PATH as the caller would resolve it. The caller must have this process's root.

        Base any decision on the returned descriptor, since the path may later lead elsewhere.
        """
        flags = os.O_PATH | (0 if follows else os.O_NOFOLLOW)
        for prefix, meaning in ((b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/")):
            if path.startswith(prefix):
                return self.open_in_proc(os.fsdecode(meaning + path[len(prefix) :]), flags)
        return self.keep(os.open(path, flags, dir_fd=None if path.startswith(b"/") else self.descriptor(folder)))


class Listener:
    """The descriptor on which a filter's calls arrive."""

    def __init__(self, descriptor: int, names: Mapping[str, str], handlers: Mapping[str, Handler]) -> None:
        """`names` gives each call's name by its number."""
        self.descriptor, self._handlers = descriptor, handlers
        self._names = {int(number): name for number, name in names.items()}
        #: The calls that were carried out but whose result could not be delivered, by thread. Before Linux 5.19 a
        #: signal can cause this, and the thread then makes the same call again.
        self._undelivered: dict[int, tuple[SystemCall, int | Descriptor]] = {}
        with contextlib.suppress(OSError):  # From Linux 6.6, switch between caller and handler on one core.
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)

    def require_waiting(self, call: SystemCall) -> None:
        """Raise FileNotFoundError if the caller has been killed or interrupted."""
        fcntl.ioctl(self.descriptor, _IS_VALID, struct.pack("Q", call.id))

    def answer_next(self) -> None:
        """Receive one call and answer it. The descriptor must be readable."""
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, notification)
        except FileNotFoundError:
            return
        call_id, pid, number, *arguments = _NOTIFICATION.unpack(notification)
        call = SystemCall(self, call_id, pid, self._names[number], arguments)
        self.answer(call, self._repeat if pid in self._undelivered else self._handlers[call.name])

    def answer(self, call: SystemCall, handler: Handler) -> None:
        try:
            result = handler(call)
        except OSError as error:
            result = -(error.errno or errno.EINVAL)
        except (ValueError, OverflowError, struct.error):
            result = -errno.EINVAL
        finally:
            call.release()
        if result is None:
            return
        try:
            self.send(call, result)
        except (FileNotFoundError, ProcessLookupError):
            # Nothing to keep: the call failed, perhaps from the interruption.
            if isinstance(result, int) and result < 0:
                return
            if len(self._undelivered) >= _MAX_UNDELIVERED:
                self.drop_undelivered()
            self._undelivered[call.pid] = call, result

    def add_descriptor(self, call: SystemCall, file: int, *, closes_on_exec: bool) -> int:
        """Add a descriptor to the caller without ending its call. Returns the descriptor's number in the caller."""
        addfd = bytearray(_ADDFD.pack(call.id, 0, file, 0, os.O_CLOEXEC if closes_on_exec else 0))
        return int(fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, addfd))

    def send(self, call: SystemCall, result: int | Descriptor) -> None:
        """End a call with this result. Raises FileNotFoundError if the caller no longer waits."""
        if isinstance(result, Descriptor):
            flags = os.O_CLOEXEC if result.closes_on_exec else 0
            addfd = bytearray(_ADDFD.pack(call.id, _ADD_AND_ANSWER, result.number, 0, flags))
            try:
                fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, addfd)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESRCH):
                    raise
                self.send(call, -errno.EMFILE)
            os.close(result.number)
        elif result == CONTINUE:
            fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call.id, 0, 0, 1))
        else:
            fcntl.ioctl(self.descriptor, _SEND, _RESPONSE.pack(call.id, max(result, 0), min(result, 0), 0))

    def _repeat(self, call: SystemCall) -> int | Descriptor | None:
        earlier, result = self._undelivered[call.pid]
        try:
            is_repeated = call.repeats(earlier)
        except OSError:
            self.require_waiting(call)  # Raises if interrupted again, which keeps the saved result.
            is_repeated = False
        del self._undelivered[call.pid]
        if is_repeated:
            return result
        if isinstance(result, Descriptor):
            os.close(result.number)
        return self._handlers[call.name](call)

    def drop_undelivered(self) -> None:
        """Discard the saved results of interrupted calls that were never repeated."""
        while self._undelivered:
            if isinstance(result := self._undelivered.popitem()[1][1], Descriptor):
                os.close(result.number)

    def serve(self) -> Waits:
        """Answer calls from init's loop, until the last process under the filter has gone."""
        poll = select.poll()
        poll.register(self.descriptor, select.POLLIN)
        while True:
            yield self.descriptor, select.POLLIN
            events = sum(each for _, each in poll.poll(0))
            if events & select.POLLIN:
                self.answer_next()
            elif events & select.POLLHUP:
                self.drop_undelivered()
                os.close(self.descriptor)
                self.descriptor = -1
                return
