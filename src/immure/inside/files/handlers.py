"""Turn each system call that can write into one of the broker's file operations, or leave it to the kernel.

The kernel refuses all of the workload's own writes to host folders. So leaving a call to the kernel is always safe, and
a workload that races the broker can at worst make its own call fail.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.core.calls import CONTINUE, Descriptor, refuse
from immure.inside.files import attributes
from immure.inside.files.host_writer import EXCHANGE, NO_REPLACE
from immure.inside.files.resolver import ENTRY, FOLLOW, NO_FOLLOW, Elsewhere, PathResolver
from immure.inside.files.rules import Refused, Target, WriteRules
from immure.inside.files.writers import Writer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Handler, SystemCall
    from immure.inside.files.operations import Operations
    from immure.inside.files.outside import Outside

_AT_NO_FOLLOW, _AT_REMOVE_FOLDER, _AT_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_CWD = linux.AT_FDCWD
_RESOLVE_NO_XDEV = 1


class Unreadable(OSError):
    """The broker cannot read the caller's memory. That is the case for init, which is not dumpable."""


def path_argument(call: SystemCall, index: int) -> str:
    try:
        return os.fsdecode(call.text(call.arguments[index]))
    except PermissionError:
        raise Unreadable(errno.EACCES, "the call's arguments cannot be read") from None


def _folder_and_path(call: SystemCall, *, is_at: bool, first: int = 0) -> tuple[int, str]:
    """Read a call's folder and path, from argument `first` on. A call that is not an `*at` call has only a path."""
    if is_at:
        return call.integer(first), path_argument(call, first + 1)
    return _CWD, path_argument(call, first)


def open_arguments(call: SystemCall) -> tuple[int, str, int, int]:
    """Return the folder, path, flags and mode of `open`, `openat` or `creat`."""
    if call.name == "creat":
        return _CWD, path_argument(call, 0), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, call.arguments[1] & 0o7777
    first = 2 if call.name == "openat" else 1
    return *_folder_and_path(call, is_at=first == 2), call.integer(first), call.arguments[first + 1] & 0o7777


class Handlers:
    def __init__(
        self,
        rules: WriteRules,
        resolver: PathResolver,
        operations: Operations,
        outside: Outside,
        *,
        decides_set_id: bool,
    ) -> None:
        self._decides_set_id = decides_set_id
        self._rules, self._locate, self._resolver = rules, resolver.locate, resolver
        self._operations, self._outside = operations, outside
        #: Each recent caller's umask, by thread. Reading one is slow, so they are cached until any might have changed.
        self.umasks: dict[int, int] = {}
        self._umask = -1

    def table(self) -> dict[str, Handler]:
        return {
            **dict.fromkeys(("open", "openat", "creat"), self._open),
            **dict.fromkeys(("mkdir", "mkdirat"), self._make_folder),
            **dict.fromkeys(("mknod", "mknodat"), self._make_node),
            **dict.fromkeys(("unlink", "unlinkat", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "renameat", "renameat2"), self._rename),
            **dict.fromkeys(("link", "linkat"), self._link),
            **dict.fromkeys(("symlink", "symlinkat"), self._make_link),
            **dict.fromkeys(("access", "faccessat", "faccessat2"), self._check_access),
            **dict.fromkeys(attributes.CALLS, self._alter),
            "umask": self._forget_umasks,
        }

    def adopt_umask(self, call: SystemCall) -> int:
        """Give this process the caller's umask, so that the kernel applies it, or a default ACL in its place."""
        if (umask := self.umasks.get(call.pid)) is None:
            umask = self.umasks[call.pid] = int(call.status_line(b"Umask"), 8)
        if umask != self._umask:
            os.umask(umask)
            self._umask = umask
        return umask

    def _forget_umasks(self, call: SystemCall) -> int:
        self.umasks.clear()
        return CONTINUE

    def _open(self, call: SystemCall) -> int | Descriptor | None:
        folder, path, flags, mode = open_arguments(call)
        if flags & os.O_PATH or (path.endswith("/") and flags & os.O_TMPFILE != os.O_TMPFILE):
            return CONTINUE
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        found = self._locate(call, folder, path, NO_FOLLOW if is_exclusive or flags & os.O_NOFOLLOW else FOLLOW)
        if isinstance(found, Target):
            umask = self.adopt_umask(call) if flags & (os.O_CREAT | os.O_TMPFILE) else 0
            file = self._operations.open(found, flags, mode, umask)
        elif isinstance(found, Writer):
            file = os.open(f"/proc/self/fd/{found.file}", flags)
        else:
            must_exist = not flags & os.O_CREAT
            must_be_new = bool(is_exclusive)
            return self._outside.write(found, must_exist=must_exist, must_be_new=must_be_new, opens=not must_be_new)
        return None if file is None else Descriptor(file, closes_on_exec=bool(flags & os.O_CLOEXEC))

    def _new_name(self, call: SystemCall, folder: int, path: str, *, is_folder: bool = False) -> Target | None:
        found = self._locate(call, folder, path, ENTRY)
        if not isinstance(found, Target):
            self._outside.write(found, must_be_new=True)
            return None
        if path.endswith("/") and not is_folder:
            raise refuse(errno.EEXIST if found.status() else errno.ENOENT)
        return found

    def _make_folder(self, call: SystemCall) -> int:
        is_at = call.name == "mkdirat"
        if (target := self._new_name(call, *_folder_and_path(call, is_at=is_at), is_folder=True)) is None:
            return CONTINUE
        self.adopt_umask(call)
        self._operations.make_folder(target, call.arguments[2 if is_at else 1] & 0o7777)
        return 0

    def _make_node(self, call: SystemCall) -> int:
        is_at = call.name == "mknodat"
        if (target := self._new_name(call, *_folder_and_path(call, is_at=is_at))) is None:
            return CONTINUE
        mode = call.arguments[2 if is_at else 1] & 0xFFFF
        umask = self.adopt_umask(call)
        if stat.S_IFMT(mode) in (0, stat.S_IFREG):
            file = self._operations.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o7777, umask)
            if file is not None:
                os.close(file)
        elif stat.S_IFMT(mode) in (stat.S_IFIFO, stat.S_IFSOCK):
            self._operations.make_special(target, lambda: os.mknod(target.name, mode, dir_fd=target.folder))
        else:
            raise refuse(errno.EPERM)
        return 0

    def _make_link(self, call: SystemCall) -> int:
        text = path_argument(call, 0)
        if (target := self._new_name(call, *_folder_and_path(call, is_at=call.name == "symlinkat", first=1))) is None:
            return CONTINUE
        if not text:
            raise refuse(errno.ENOENT)
        self._operations.make_link(target, text)
        return 0

    def _remove(self, call: SystemCall) -> int:
        flags = {"unlink": 0, "rmdir": _AT_REMOVE_FOLDER}.get(call.name, call.integer(2))
        folder, path = _folder_and_path(call, is_at=call.name == "unlinkat")
        if flags & ~_AT_REMOVE_FOLDER:
            raise refuse(errno.EINVAL)
        found = self._locate(call, folder, path, ENTRY)
        if not isinstance(found, Target):
            return self._outside.write(found, must_exist=True)
        if path.endswith("/") and not flags and (status := found.status()):
            raise refuse(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.ENOTDIR)
        self._operations.remove(found, is_folder=bool(flags))
        return 0

    def _rename(self, call: SystemCall) -> int:
        is_at = call.name != "rename"
        flags = call.integer(4) if call.name == "renameat2" else 0
        if flags not in (0, NO_REPLACE, EXCHANGE):
            raise refuse(errno.EINVAL)
        names = _folder_and_path(call, is_at=is_at), _folder_and_path(call, is_at=is_at, first=2 if is_at else 1)
        old, new = (self._locate(call, *name, ENTRY) for name in names)
        if isinstance(old, Elsewhere) and old.path in self._rules.roots and isinstance(new, Target):
            raise Refused("files.pinned", old.path)  # On the kernel's EXDEV, `mv` would copy the grant and empty it.
        has_slash = [path.endswith("/") for _, path in names]
        if not isinstance(old, Target) or not isinstance(new, Target):
            return self._outside.rename(call, old, new, flags, has_slash)
        self._operations.rename(call, old, new, flags, has_slash)
        return 0

    def _link(self, call: SystemCall) -> int:
        is_at = call.name == "linkat"
        flags = call.integer(4) if is_at else 0
        if flags & ~(_AT_FOLLOW | _AT_EMPTY_PATH):
            raise refuse(errno.EINVAL)
        last = FOLLOW if flags & _AT_FOLLOW else NO_FOLLOW
        source = self._file(call, *_folder_and_path(call, is_at=is_at), flags, last)
        if isinstance(source, Target) and self._operations.visible(source)[1] is None:
            raise refuse(errno.ENOENT)
        folder, path = _folder_and_path(call, is_at=is_at, first=2 if is_at else 1)
        if (target := self._new_name(call, folder, path)) is None:
            if self._outside.makes_moves and isinstance(source, Elsewhere) and not path.endswith("/"):
                return self._outside.link(call, source, self._locate(call, folder, path, ENTRY))
            return CONTINUE
        if isinstance(source, Target):
            self._operations.link(source, target)
        elif isinstance(source, Writer):
            self._operations.link_open(source, target)
        else:
            raise refuse(errno.EXDEV if self._outside.exists(source) else errno.ENOENT)
        return 0

    def _file(self, call: SystemCall, folder: int, path: str, flags: int, last: int) -> Target | Writer | Elsewhere:
        if not path and flags & _AT_EMPTY_PATH:
            return self._resolver.of_descriptor(call, folder)
        return self._locate(call, folder, path, last)

    def _check_access(self, call: SystemCall) -> int:
        """Answer `access` for a writable grant, since the workload's read-only mount would always say no."""
        is_at = call.name != "access"
        flags = call.integer(3) if call.name == "faccessat2" else 0
        last = NO_FOLLOW if flags & _AT_NO_FOLLOW else FOLLOW
        found = self._file(call, *_folder_and_path(call, is_at=is_at), flags, last)
        if not isinstance(found, Target) or not self._rules.is_writable(found.path):
            return CONTINUE
        visible, status, _ = self._operations.visible(found)
        if status is None:
            raise refuse(errno.ENOENT)
        mode = call.integer(2 if is_at else 1) & 7
        if not os.access(visible.name, mode, dir_fd=visible.folder, follow_symlinks=False):
            raise refuse(errno.EACCES)
        return 0

    def _subject(self, call: SystemCall, change: attributes.AttributeChange) -> Target | Writer | Elsewhere:
        if change.descriptor is not None:
            return self._resolver.of_descriptor(call, change.descriptor)
        folder, path = _folder_and_path(call, is_at=change.is_at)
        return self._file(call, folder, path, change.flags, FOLLOW if change.follows else NO_FOLLOW)

    def _set_user_id(self, call: SystemCall, change: attributes.AttributeChange) -> int:
        """Make a set-user-id file in the image's layer, and nowhere else.

        The call is never left to the kernel, which would also make one of a host's file that is open for writing.
        """
        try:
            found = self._subject(call, change)
        except Unreadable:
            raise refuse(errno.EPERM) from None
        if not isinstance(found, Elsewhere) or not found.path:
            raise refuse(errno.EPERM)
        in_layer = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_IN_ROOT | _RESOLVE_NO_XDEV
        try:
            file = call.keep(linux.openat2(self._resolver.view, found.path, os.O_PATH, in_layer))
        except OSError as error:
            raise refuse(errno.EPERM) if error.errno == errno.EXDEV else error from None
        change.make(f"/proc/self/fd/{file}")
        return 0

    def _alter(self, call: SystemCall) -> int:
        change = attributes.AttributeChange(call)
        if self._decides_set_id and change.what == "mode" and change.mode & stat.S_ISUID:
            return self._set_user_id(call, change)
        found = self._subject(call, change)
        if isinstance(found, Writer):
            change.make(f"/proc/self/fd/{found.file}")
        elif isinstance(found, Elsewhere):
            return self._outside.write(found, must_exist=True)
        else:
            self._operations.alter(found, change)
        return 0
