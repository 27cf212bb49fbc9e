"""Handle opens for reading behind the process wall, which has no mounts to put a shadow in a file's place.

A shadow is the private copy that the workload sees in place of a guarded or credential file.

Landlock cannot exclude one file from a folder that it grants. So if the project has credential files, init opens every
file itself. It cannot check a path and leave the call to the kernel, since the path could change in between.
"""

from __future__ import annotations

import errno
import os
import select
import stat

from immure.inside.core import descendants, linux
from immure.inside.core.calls import CONTINUE, Descriptor, refuse
from immure.inside.files import credentials
from immure.inside.files.handlers import open_arguments
from immure.inside.files.paths import enclosing
from immure.inside.files.resolver import FOLLOW, NO_FOLLOW, Elsewhere
from immure.inside.files.writers import Writer
from immure.inside.process import describing
from immure.inside.process.path_calls import PATH_CALLS, read_path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Handler, SystemCall
    from immure.inside.core.wire import Message
    from immure.inside.files.broker import Broker

_WRITING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_FIRST_PTS_MAJOR = 136


class Reads:
    def __init__(self, config: Message, broker: Broker) -> None:
        self._broker = broker
        self._write = broker.handlers()["openat"]
        self._read = broker.supervised(self._open_to_read)
        self._has_secrets: bool = config["has_secrets"]
        self._shadow_folder: str = config["shadows"]
        #: The paths that may have a shadow, and their last names.
        self._shadowed: tuple[set[str], set[str]] = set(), set()
        self._forbidden: list[str] = [config["store"], config["shadows"]]
        #: What a command may read of /proc and /dev, beside what `redirects` has opened for it already.
        self._shared: list[str] = config["shared"]
        #: The pipes that were opened for calls which still wait for a writer.
        self._pipes: dict[int, int] = {}

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(("open", "openat"), self._open) | dict.fromkeys(describing.CALLS, self._describe)

    def shadow_of(self, real: str) -> str | None:
        """Return the path of a file's shadow, if it has one."""
        shadow = self._broker.shadows.existing(real) if real in self._broker.shadows.paths else None
        return self._shadow_folder + shadow.path if shadow else None

    def _describe(self, call: SystemCall) -> int:
        """Answer `stat` and the like from a file's shadow, since the shadow is what opening the file gives."""
        if (paths := self._broker.shadows.paths) != self._shadowed[0]:
            self._shadowed = paths.copy(), {path.rpartition("/")[2] for path in paths}
        if not paths:
            return CONTINUE
        folder, path, follows = read_path(call, PATH_CALLS[call.name][0])
        if path.rpartition("/")[2] not in self._shadowed[1]:
            return CONTINUE
        found = self._broker.resolver.locate(call, folder, path, FOLLOW if follows else NO_FOLLOW)
        shadow = None if isinstance(found, Writer) else self.shadow_of(found.path)
        if shadow is None or (follows and os.path.islink(shadow)):
            return CONTINUE
        return describing.describe(call, shadow)

    def _open(self, call: SystemCall) -> int | Descriptor | None:
        flags = call.integer(2 if call.name == "openat" else 1)
        if flags & os.O_PATH:
            return CONTINUE
        if flags & _WRITING and ((result := self._write(call)) != CONTINUE or flags & os.O_ACCMODE):
            return result
        if flags & os.O_DIRECTORY:
            return CONTINUE
        result = self._read(call)
        if result == CONTINUE and self._has_secrets:
            raise refuse(errno.EACCES)
        return result

    def _open_to_read(self, call: SystemCall) -> int | Descriptor | None:
        folder, path, flags, mode = open_arguments(call)
        shadows = self._broker.shadows
        if not (self._has_secrets or shadows.has_any or credentials.format_of(path.rpartition("/")[2])):
            return CONTINUE
        found = self._broker.resolver.locate(call, folder, path, NO_FOLLOW if flags & os.O_NOFOLLOW else FOLLOW)
        file: int | None
        if isinstance(found, Writer):
            file = os.open(f"/proc/self/fd/{found.file}", flags)
        elif self._broker.rules.is_hidden(found.path) or enclosing(found.path, self._forbidden):
            raise refuse(errno.EACCES)
        elif shadows.is_for_credentials(found.path) and (shadow := shadows.existing(found.path)):
            file = shadow.open(flags & ~_WRITING)
        elif not self._has_secrets:
            return CONTINUE
        else:
            link = found.descriptor if isinstance(found, Elsewhere) else None
            file = self._open_for_caller(call, found.path, link, flags, mode)
        return None if file is None else Descriptor(file, closes_on_exec=bool(flags & os.O_CLOEXEC))

    def _open_for_caller(self, call: SystemCall, path: str, link: str | None, flags: int, mode: int) -> int | None:
        """Open a file with init's rights, less those that a command's own Landlock rules would take away."""
        if call.id in self._pipes:
            file = self._pipes.pop(call.id)
        elif link and not path:
            file = _reopen_unnamed(call, link, flags)
        else:
            path = self._permitted(call, path)
            if flags & os.O_CREAT:
                self._create(call, path, flags, mode)
            unblocked = flags & ~(os.O_CREAT | os.O_EXCL | os.O_TRUNC) | os.O_NONBLOCK | os.O_NOCTTY
            file = _open_real(path, unblocked)
        if not flags & os.O_NONBLOCK:
            if path and stat.S_ISFIFO(os.fstat(file).st_mode) and not has_had_writer(file):
                self._pipes[call.id] = file
                return None
            os.set_blocking(file, True)
        return file

    def _create(self, call: SystemCall, path: str, flags: int, mode: int) -> None:
        """Create a file outside the grants. Programs make lock files by opening them to read, with O_CREAT."""
        parent, _, name = path.rpartition("/")
        if self._broker.rules.root_of(path) is None:
            self._broker.adopt_umask(call)
            folder = call.keep(_open_real(parent or "/", os.O_PATH))
            creating = os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | flags & os.O_EXCL
            os.close(os.open(name, creating, mode, dir_fd=folder))

    def _permitted(self, call: SystemCall, path: str) -> str:
        if not path.startswith(("/proc", "/dev/")):
            return path
        device = terminal_of(call.pid)
        terminal = f"/dev/pts/{(os.major(device) - _FIRST_PTS_MAJOR) * 256 + os.minor(device)}"
        if path in ("/dev/tty", terminal):
            if not device:
                raise refuse(errno.ENXIO)
            return terminal
        if not enclosing(path, self._shared):
            raise refuse(errno.EACCES)
        return path


def terminal_of(pid: int) -> int:
    """Return the device number of a process's controlling terminal, or 0 if it has none."""
    if not (fields := descendants.stat_fields(pid)):
        raise refuse(errno.ESRCH)
    return int(fields[4])


def _open_real(path: str, flags: int) -> int:
    known = os.O_NONBLOCK | os.O_NOCTTY | os.O_NOFOLLOW | os.O_NOATIME | os.O_DIRECT | os.O_PATH
    return linux.open_real(path, flags & known)


def _reopen_unnamed(call: SystemCall, link: str, flags: int) -> int:
    """Reopen a pipe or a memory file of the caller's. A deleted file is refused, since it may have held a secret."""
    if not link.startswith(f"/proc/{call.pid}/fd/"):
        raise refuse(errno.EACCES)
    handle = call.keep(os.open(link, os.O_PATH))
    text = os.readlink(f"/proc/self/fd/{handle}")
    if not text.startswith(("pipe:", "/memfd:")) or (text[0] == "/" and os.fstat(handle).st_nlink):
        raise refuse(errno.EACCES)
    return os.open(f"/proc/self/fd/{handle}", flags & ~_WRITING | os.O_NONBLOCK)


def has_had_writer(pipe: int) -> bool:
    """Return whether a blocking open of this pipe for reading would have ended by now."""
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    return bool(poll.poll(0)) or _has_writer(pipe)


def _has_writer(pipe: int) -> bool:
    """Return whether a pipe has data or a writer. This probes with `tee`, which consumes no data."""
    reader, writer = os.pipe()
    try:
        return linux.tee(pipe, writer, 1) > 0
    except BlockingIOError:
        return True
    finally:
        os.close(reader)
        os.close(writer)
