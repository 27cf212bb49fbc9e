"""A system call that a command is waiting in. Its memory can change at any moment, so each argument is read once."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import select
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    #: It returns the call's result, or None if it has answered already, or raises OSError.
    Handler = Callable[["Call"], int | None]

#: For a handler to return: let the kernel go on. Only where the arguments are numbers, which cannot change.
CONTINUE = -(1 << 40)

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTICE, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PAGE, _LONGEST_PATH = -100, 4096, 4096


def refuse(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def lies_within(place: str, folders: list[str]) -> bool:
    return any(f"{place}/".startswith(f"{folder}/") for folder in folders)


class Call:
    def __init__(self, listener: int, number: int, pid: int, arguments: list[int], names: dict[str, str], call: int):
        self._listener, self._id, self.pid, self.arguments = listener, number, pid, arguments
        self.name = names.get(str(call), "")
        self._opened: list[int] = []
        self._proc = -1

    def integer(self, place: int) -> int:
        """As the kernel reads an `int`."""
        return (self.arguments[place] + (1 << 31) & 0xFFFFFFFF) - (1 << 31)

    def _open(self, path: str | bytes, flags: int, folder: int | None) -> int:
        self._opened.append(os.open(path, flags, dir_fd=folder))
        return self._opened[-1]

    def own(self, name: str, flags: int = os.O_PATH) -> int:
        """Something under its /proc entry, open until the call ends."""
        if self._proc < 0:
            self._proc = self._open(f"/proc/{self.pid}", os.O_PATH | os.O_DIRECTORY, None)
            fcntl.ioctl(self._listener, _IS_VALID, struct.pack("Q", self._id))  # Or its id may be another's by now.
        return self._open(name, flags, self._proc)

    def descriptor(self, number: int) -> int:
        try:
            return self.own("cwd" if number == _AT_FDCWD else f"fd/{number}")
        except FileNotFoundError:
            raise refuse(errno.EBADF) from None

    def read(self, address: int, length: int) -> bytes:
        memory = self.own("mem", os.O_RDONLY)
        try:
            data = os.pread(memory, length, address)
        except (OSError, OverflowError):
            raise refuse(errno.EFAULT) from None
        if len(data) != length:
            raise refuse(errno.EFAULT)
        return data

    def text(self, address: int) -> bytes:
        data = self.read(address, _PAGE - address % _PAGE)
        if b"\0" not in data:
            data += self.read(address + len(data), _PAGE)
        if not 0 <= data.find(b"\0") < _LONGEST_PATH:
            raise refuse(errno.ENAMETOOLONG)
        return data.partition(b"\0")[0]

    def resolve(self, path: bytes, folder: int = _AT_FDCWD, *, follows: bool = True) -> int:
        """What the caller would reach by that path. Decisions are about this descriptor, and never about the path."""
        flags = os.O_PATH | (0 if follows else os.O_NOFOLLOW)
        for prefix, meaning in ((b"/proc/self/", b""), (b"/proc/thread-self/", b""), (b"/dev/fd/", b"fd/")):
            if path.startswith(prefix):
                return self.own(os.fsdecode(meaning + path[len(prefix) :]), flags)
        return self._open(path, flags, None if path.startswith(b"/") else self.descriptor(folder))

    def give(self, descriptor: int, *, closes_on_exec: bool) -> None:
        """Answer with a copy of a descriptor."""
        request = struct.pack("QIIII", self._id, 2, descriptor, 0, os.O_CLOEXEC * closes_on_exec)
        fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(request))

    def answer(self, handler: Handler) -> None:
        value, code = 0, 0
        try:
            if (result := handler(self)) is None:
                return
            value = result
        except OSError as error:
            code = error.errno or errno.EINVAL
        except (ValueError, OverflowError, struct.error):
            code = errno.EINVAL
        finally:
            while self._opened:
                os.close(self._opened.pop())
        response = _RESPONSE.pack(self._id, 0 if value == CONTINUE else value, -code, value == CONTINUE)
        with contextlib.suppress(FileNotFoundError):  # It has been killed or interrupted.
            fcntl.ioctl(self._listener, _SEND, response)


def serve(listener: int, names: dict[str, str], handlers: dict[str, Handler]) -> Iterator[tuple[int, int]]:
    """Until the last process of its command has gone."""
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    while True:
        yield listener, select.POLLIN
        events = sum(each for _, each in poll.poll(0))
        if events & select.POLLIN:
            notice = bytearray(_NOTICE.size)
            with contextlib.suppress(FileNotFoundError):
                fcntl.ioctl(listener, _RECEIVE, notice)
                number, pid, _, kind, _, _, *arguments = _NOTICE.unpack(notice)
                call = Call(listener, number, pid, arguments, names, kind)
                call.answer(handlers[call.name])
        elif events & select.POLLHUP:
            os.close(listener)
            return
