"""Resolve a system call's path as the calling process would.

A mistake or a race here can only pick the wrong file, not bypass a rule. The rules are checked against the resolved
path, and the change is made through a folder that was opened by that same path, with no link followed.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.core.calls import SystemCall, refuse
from immure.inside.files.journal import inode_of
from immure.inside.files.paths import enclosing
from immure.inside.files.rules import Refused, Root, Target, WriteRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.wire import Message
    from immure.inside.files.writers import Writer, Writers

#: How a call treats the last name of its path: as an entry to make or remove, as a file, or as a link to follow.
ENTRY, NO_FOLLOW, FOLLOW = range(3)

_MAX_LINKS = 40
_CAP_SYS_CHROOT = 18
_FOLDER = os.O_PATH | os.O_DIRECTORY
_NO_LINKS_IN_ROOT = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_IN_ROOT
_COMMON = frozenset({"/dev/null", "/dev/tty", "/dev/ptmx"})


class Elsewhere:
    """A place outside the writable grants, about which the kernel decides."""

    __slots__ = ("descriptor", "path")

    def __init__(self, path: str = "", descriptor: str | None = None) -> None:
        #: The real path as the workload sees it, or "" if there is none.
        self.path = path
        #: The link under /proc by which the caller reaches it, if it is one of the caller's open files.
        self.descriptor = descriptor


class PathResolver:
    def __init__(self, rules: WriteRules, writers: Writers, view: int, config: Message) -> None:
        """`view` is the workload's root folder."""
        self._rules, self._writers, self.view = rules, writers, view
        self._may_chroot = _CAP_SYS_CHROOT in config.get("capabilities", ())
        #: The host's path for each place that shows a grant under another name. The deepest one applies.
        self._aliases: dict[str, str] = config.get("aliases", {})

    def top(self, call: SystemCall) -> str:
        """Return the folder that the caller has made its root with `chroot`, or "" if it has the sandbox's."""
        return os.readlink(f"/proc/{call.pid}/root").rstrip("/") if self._may_chroot else ""

    def _granted(self, call: SystemCall, path: str, last: int) -> Target | Elsewhere | None:
        """Return what a path without links names in a writable grant, or None if it lies in none."""
        if self._aliases and (alias := enclosing(path, self._aliases)):
            if path == alias and last == ENTRY:
                return None
            path = self._aliases[alias] + path[len(alias) :]
        root = self._rules.root_of(path)
        return self.target(call, root, path, last) if root else None

    def absolute(self, call: SystemCall, folder: int, path: str) -> str:
        if path[:1] == "/":
            return self.top(call) + path
        try:
            start = os.readlink(_descriptor_link(call, folder))
        except FileNotFoundError:
            raise refuse(errno.EBADF) from None
        if start[0] != "/":
            raise refuse(errno.ENOTDIR)
        return f"{start}/{path}" if start != "/" else f"/{path}"

    def locate(self, call: SystemCall, folder: int, path: str, last: int) -> Target | Writer | Elsewhere:
        """Resolve a call's path. With FOLLOW, the name that is found is not a link, unless it has just become one."""
        if path in _COMMON:
            return Elsewhere(path)
        if not path:
            raise refuse(errno.ENOENT)
        whole = self.absolute(call, folder, path)
        if "/./" in whole or "//" in whole or "/.." in whole or whole.endswith(("/", "/.")):
            if last == ENTRY and whole.rstrip("/").rpartition("/")[2] in ("", ".", ".."):
                return Elsewhere()
            return self._walk(call, whole.rstrip("/") if last == ENTRY else whole, last)
        try:
            if found := self._granted(call, whole, last):
                if last != FOLLOW or isinstance(found, Elsewhere) or not _is_link(found):
                    return found
            else:
                return self._elsewhere(whole, last)
        except OSError as error:
            if error.errno != errno.ELOOP:
                raise
        return self._walk(call, whole, last)

    def target(self, call: SystemCall, root: Root, path: str, last: int = NO_FOLLOW) -> Target | Elsewhere:
        """Return the `Target` for a real path, held open until the call ends."""
        parent, _, name = path.rpartition("/")
        if path == root.path:
            if last == ENTRY:
                return Elsewhere(path)
            return Target(root, path, root.descriptor, name if root.is_file else ".")
        if root.is_file:
            raise refuse(errno.ENOTDIR)
        if parent == root.path:
            return Target(root, path, root.descriptor, name)
        if self._rules.is_hidden(parent):  # Check first, or ENOENT would reveal what the folder contains.
            raise Refused("files.hidden", path, code=errno.EROFS)
        return Target(root, path, call.keep(root.open(parent, _FOLDER)), name)

    def _elsewhere(self, path: str, last: int) -> Elsewhere:
        """Return an `Elsewhere` for a path. Raises ELOOP if it has a link, which could lead into a writable grant."""
        try:
            flags = os.O_PATH | (0 if last == FOLLOW else os.O_NOFOLLOW)
            os.close(linux.openat2(self.view, path, flags, _NO_LINKS_IN_ROOT))
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise
        return Elsewhere(path)

    def of_descriptor(self, call: SystemCall, number: int) -> Target | Writer | Elsewhere:
        try:
            return self._open_file_of(call, _descriptor_link(call, number))
        except FileNotFoundError:
            raise refuse(errno.EBADF) from None

    def is_followed(self, call: SystemCall, number: int) -> bool:
        """Return whether a descriptor of the caller's is for a file that the broker opened for writing."""
        try:
            return inode_of(os.stat(f"/proc/{call.pid}/fd/{number}")) in self._writers.open
        except OSError:
            return False

    def _open_file_of(self, call: SystemCall, link: str) -> Target | Writer | Elsewhere:
        """Return the open file that a link under /proc stands for."""
        status = os.stat(link)
        if writer := self._writers.open.get(inode_of(status)):
            return writer
        path = os.readlink(link)
        if status.st_nlink and path[0] == "/" and (found := self._granted(call, path, NO_FOLLOW)):
            return found
        return Elsewhere(path if status.st_nlink and path[0] == "/" else "", link)

    def _walk(self, call: SystemCall, path: str, last: int) -> Target | Writer | Elsewhere:
        """Follow a path name by name, in the workload's own view."""
        real, top = "", self.top(call)
        pending = path.split("/")[::-1]
        followed = 0
        while pending:
            name = pending.pop()
            if name in ("", ".", ".."):
                real = real.rpartition("/")[0] if name == ".." and real != top else real
                continue
            here = f"{real}/{name}"
            if not pending and last != FOLLOW:
                real = here
                break
            if real == "/proc" and pending and (name in ("self", "thread-self") or name.isdigit()):
                link = self._process_link(call, name, pending)
                if link is None:
                    return Elsewhere("/".join([here, *reversed(pending)]))
                if not pending and last == FOLLOW:
                    return self._open_file_of(call, link)
                text: str | None = os.readlink(link) if pending else None
            else:
                text = self._link_text(here, is_last=not pending)
            if text is None:
                real = here
                continue
            if (followed := followed + 1) > _MAX_LINKS:
                raise refuse(errno.ELOOP)
            real = top if text[0] == "/" else real
            pending += text.split("/")[::-1]
        return self._granted(call, real, last) or Elsewhere(real or "/")

    def _process_link(self, call: SystemCall, process: str, pending: list[str]) -> str | None:
        """Pop `cwd`, `root`, `exe` or `fd/N` from `pending`, and return the broker's path to that link."""
        entry = f"/proc/self/fd/{self.view}/proc/{process}" if process.isdigit() else f"/proc/{call.pid}"
        if pending[-1] in ("cwd", "root", "exe"):
            return f"{entry}/{pending.pop()}"
        if pending[-1] == "fd" and len(pending) > 1 and pending[-2].isdigit():
            return f"{entry}/{pending.pop()}/{pending.pop()}"
        return None

    def _link_text(self, path: str, *, is_last: bool) -> str | None:
        try:
            mode = os.lstat(f".{path}", dir_fd=self.view).st_mode
        except FileNotFoundError:
            if is_last:
                return None
            raise
        if stat.S_ISLNK(mode):
            return os.readlink(f".{path}", dir_fd=self.view)
        if not is_last and not stat.S_ISDIR(mode):
            raise refuse(errno.ENOTDIR)
        return None


def _descriptor_link(call: SystemCall, number: int) -> str:
    return f"/proc/{call.pid}/cwd" if number == linux.AT_FDCWD else f"/proc/{call.pid}/fd/{number}"


def _is_link(target: Target) -> bool:
    # `access` reports a missing name without the cost of an exception, and most names that are opened are new.
    if not os.access(target.name, os.F_OK, dir_fd=target.folder, follow_symlinks=False):
        return False
    return (status := target.status()) is not None and stat.S_ISLNK(status.st_mode)
