"""Translate paths between the host and the workload's view, in which /tmp and a few other paths are private ones.

Nothing here is a security check. A mistake or a race can only pick the wrong file, and Landlock or init then checks
access to that file.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.core.calls import refuse
from immure.inside.files.paths import enclosing, with_ancestors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.core.wire import Message

_MAX_LINKS = 40
#: No link in the system's own folders leads to a private one. So unless one holds a writable grant, as with a project
#: in /usr/src, its paths are not searched for links.
_SYSTEM = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sys/")
_FIRST_LINE = 256


class View:
    def __init__(self, plan: Message) -> None:
        #: Maps each path that is replaced in the workload's view, such as /tmp, to the host path that replaces it.
        self._replaced: dict[str, str] = plan["replaced"]
        #: The paths beneath those that are not replaced, because they lead to a grant or a toolchain.
        self._kept = {path: path for path in plan["kept"]}
        self._inward = self._replaced | self._kept
        self._folders = {path for path, real in self._replaced.items() if os.path.isdir(real)}
        self._outward = {self._replaced[path]: path for path in self._folders} | {plan["process_list"]: "/proc"}
        #: The replaced folders, and those between them and a kept path. A path through one may return to the host's.
        self._on_the_way = self._folders | {path for path in with_ancestors(self._kept) if self.to_host(path) != path}
        #: A path with none of these names, and with no link, needs no translation.
        self._special_names = {"..", "proc", "self", "ptmx", "pts", *map(os.path.basename, self._replaced)}
        self._special_names |= {os.path.basename(each) for each in self._kept if os.path.dirname(each) in self._folders}
        #: The last names of the kept paths. The private home has a link for each, meant to be seen only in listings.
        self._kept_names = set(map(os.path.basename, self._kept))
        written = [*plan["writable"], *plan["brokered"]]
        self._system = tuple(top for top in _SYSTEM if not any(f"{path}/".startswith(top) for path in written))
        own = [os.path.dirname(plan["process_list"]), *plan["writable"]]
        self._private = {real for real in self._replaced.values() if enclosing(real, own)}
        #: Returns the path of a file's shadow, if any: the private copy that the file broker shows in its place.
        self.shadow_of: Callable[[str], str | None] = lambda _: None

    def replace_files(self, files: dict[str, str], link_names: list[str]) -> None:
        """Show other files in place of some of the system's, also through any link that has one of `link_names`."""
        self._replaced |= files
        self._inward |= files
        self._special_names.update(link_names, map(os.path.basename, files))

    def to_host(self, path: str) -> str:
        """Return the host's name for a path of the workload's. No link is followed."""
        return _rebased(path, self._inward)

    def from_host(self, real: str) -> str:
        """Return the workload's name for a real path on the host."""
        return _rebased(real, self._outward)

    def is_private(self, real: str) -> bool:
        """Return whether a host path is in a folder of the sandbox's own, where init has only a command's rights."""
        return enclosing(real, self._private) is not None

    def is_plain(self, pid: int, folder: int, path: str, *, follows: bool) -> bool:
        """Check quickly whether a path certainly needs no translation, as is true of nearly every path."""
        names = path.split("/")
        if not self._special_names.isdisjoint(names):
            kept = enclosing(path, self._kept)
            if not kept or not self._special_names.isdisjoint(names[kept.count("/") + 1 :]):
                return False
        if path[0] != "/" and names[-1] in self._kept_names:
            return False
        if path.startswith(self._system) or (len(names) == 1 and not follows and not path.isdigit()):
            return True
        if path[0] != "/":
            start = _folder_of(pid, folder)
            if start.startswith("/proc") or start in self._outward:
                return False
            path = f"{start}/{path}"
        try:
            os.close(linux.open_real(path, os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW))
        except OSError as error:
            return error.errno != errno.ELOOP
        return True

    def resolve(self, pid: int, folder: int, path: str, *, follows: bool) -> tuple[str, bool]:
        """Translate a process's path. Returns the host path, and whether the kernel alone would find another file.

        The result has no link in it, but for a last name that is not followed, or one beneath /proc/PID.
        """
        # `seen` is the place in the workload's terms, and `native` is where the kernel would be by now.
        native = "" if path[0] == "/" else _folder_of(pid, folder).rstrip("/")
        seen = self.from_host(native)
        differs = False
        pending = path.split("/")[::-1]
        followed = 0
        while pending:
            name = pending.pop()
            if name in ("", "."):
                continue
            if name == "..":
                seen = seen.rpartition("/")[0]
                native = native.rpartition("/")[0]
                continue
            if seen == "/proc" and name in ("self", "thread-self") and (pending or follows):
                pending += [str(pid), "task"] if name == "thread-self" else []
                name = str(process_of(pid))
            seen, native = f"{seen}/{name}", f"{native}/{name}"
            if pending and seen in self._on_the_way:
                continue  # The next name may be the host's again.
            real = self.to_host(seen)
            differs = differs or real != native
            try:
                text = _link_text(real, is_last=not pending) if pending or follows else None
            except OSError:
                if differs:
                    raise
                return "", False
            if text is None:
                continue
            if (followed := followed + 1) > _MAX_LINKS:
                raise refuse(errno.ELOOP)
            if seen.startswith("/proc/") and seen.split("/")[2].isdigit():
                # This is a magic link, which leads to an open file whatever its text. Follow only the caller's own.
                if not pending or text[0] != "/" or (text != "/" and seen.split("/")[2] != str(process_of(pid))):
                    return "/".join([real, *reversed(pending)]), differs
                native = text.rstrip("/")
                seen = self.from_host(native)
                continue
            seen, native = ("", "") if text[0] == "/" else (seen.rpartition("/")[0], native.rpartition("/")[0])
            pending += text.split("/")[::-1]
        real = self.to_host(seen)
        return real or "/", differs or real != native

    def program(self, pid: int, folder: int, path: str) -> tuple[str, list[str]] | None:
        """Return the host path to execute and any leading arguments, or None if the call needs no translation.

        The kernel would look up a script's interpreter without translation. So for a script this returns the
        interpreter's host path, and the words that replace the first argument.
        """
        if path.startswith(self._system) and self.is_plain(pid, folder, path, follows=True):
            return None
        real, differs = self.resolve(pid, folder, path, follows=True)
        shadow = self.shadow_of(real)
        if words := _interpreter(shadow or real):
            interpreter, also_differs = self.resolve(pid, linux.AT_FDCWD, words[0], follows=True)
            if interpreter and (differs or also_differs or shadow):
                is_named = path[0] == "/" or folder == linux.AT_FDCWD
                return self._as_named(interpreter, words[0]), [*words, path if is_named else self.from_host(real)]
        return (self._as_named(real, path), []) if differs else None

    def _as_named(self, real: str, path: str) -> str:
        """Prefer a host path with the program's own last name, which becomes the name of its process."""
        named = self.to_host(path)
        return named if path[0] == "/" and os.path.realpath(named) == real else real


def process_of(thread: int) -> int:
    with open(f"/proc/{thread}/status", "rb", buffering=0) as status:
        return int(status.read(512).partition(b"\nTgid:")[2].split()[0])


def _rebased(path: str, places: dict[str, str]) -> str:
    top = enclosing(path, places)
    return places[top] + path[len(top) :] if top else path


def _folder_of(pid: int, folder: int) -> str:
    """Return the host path of a process's open folder, or else /dev/null, beneath which no path resolves."""
    try:
        start = os.readlink(f"/proc/{pid}/cwd" if folder == linux.AT_FDCWD else f"/proc/{pid}/fd/{folder}")
    except OSError:
        return os.devnull
    return start if start[0] == "/" else os.devnull


def _link_text(real: str, *, is_last: bool) -> str | None:
    try:
        mode = os.lstat(real).st_mode
    except FileNotFoundError:
        if is_last:
            return None
        raise
    if stat.S_ISLNK(mode):
        return os.readlink(real)
    if not is_last and not stat.S_ISDIR(mode):
        raise refuse(errno.ENOTDIR)
    return None


def _interpreter(real: str) -> list[str]:
    """Return the interpreter that an executable script names, and its argument if it has one."""
    try:
        handle = linux.open_real(real)
    except OSError:
        return []
    try:
        again = f"/proc/self/fd/{handle}"
        if not stat.S_ISREG(os.fstat(handle).st_mode) or not os.access(again, os.X_OK):
            return []
        with open(again, "rb", buffering=0) as file:
            line = file.read(_FIRST_LINE).partition(b"\n")[0].partition(b"\0")[0]
    except OSError:
        return []
    finally:
        os.close(handle)
    return [os.fsdecode(word) for word in line[2:].strip().split(None, 1)] if line.startswith(b"#!") else []
