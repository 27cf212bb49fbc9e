"""Read the caller's settings files from the host, and note what was read and what was left out."""

import os
import shlex
from collections.abc import Collection
from typing import NamedTuple

from immure import paths
from immure.inside.core import linux
from immure.text import decode
from immure.walls.rootfs.system import PROGRAMS
from immure.walls.rootfs.toolchains import Toolchains
from immure.walls.rootfs.untrusted import UntrustedFolders
from immure.walls.rootfs.view import Access


class Omission(NamedTuple):
    """A setting or file that was left out of the sandbox. `resource` followed by `message` makes a sentence."""

    resource: str
    message: str
    #: Whether the omission affects this project. If not, it is only recorded.
    matters: bool = True
    #: Whether the user is told on every run, as when one of their checks is skipped. Otherwise they are told once.
    is_repeated: bool = False


def read_flag(path: str) -> str:
    """Return the `--read` flag that would make a path visible, formatted for a message."""
    return f"`--read {shlex.quote(path)}`"


class Reader:
    def __init__(self, home: str, access: Access, moved: Collection[str] = ()) -> None:
        """`moved` are the credential files that tasks have given other names."""
        self.home = os.path.realpath(home)
        self.access = access
        self.moved = moved
        writable = [path for path, writes in access.grants.items() if writes]
        self.writable = [*writable, *access.distrusted]
        self.untrusted = UntrustedFolders(self.home, self.writable)
        #: The files that have been read so far, and what has been left out.
        self.sources: list[str] = []
        self.omissions: list[Omission] = []

    def is_hidden(self, path: str) -> bool:
        return paths.enclosing(os.path.realpath(path), self.access.hidden) is not None

    def is_shown(self, path: str, tools: Toolchains | None = None) -> bool:
        """Return whether a sandbox with the host's programs and these toolchains sees a path."""
        real = os.path.realpath(path)
        is_toolchain = tools and paths.enclosing(real, tools.shown) and not paths.enclosing(real, tools.hidden)
        is_in_sight = is_toolchain or paths.enclosing(real, (*self.access.grants, *PROGRAMS))
        return bool(is_in_sight) and not self.is_hidden(real)

    def note_desktop_editor(self, setting: str) -> None:
        message = "names an editor that needs the desktop, so it did not come in; `--env EDITOR=nano` sets another"
        self.omissions.append(Omission(setting, message, matters=os.isatty(0)))

    def content(
        self, path: str, traced: paths.Traced | None = None, within: str | None = None, mebibytes: int = 1
    ) -> bytes | None:
        """Return a file's content, unless it is hidden, or is reached through a link that a task may have planted.

        If `within` is given, no link may lead out of that folder.
        """
        traced = traced or (paths.trace_if_there(path) if os.path.isfile(path) else None)
        if traced is None or paths.enclosing(traced.real, self.access.hidden):
            return None
        if self.may_be_another_file(traced) or (within and not paths.within(traced.real, within)):
            message = "is a link or a renamed file that a task or a repository may have made, so it did not come in"
            self.omissions.append(Omission(path, f"{message}; put a copy of the file there"))
            return None
        try:
            file = linux.open_real(traced.real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:  # The tool could not read it outside either.
            return None
        try:
            text = paths.read_open(file, mebibytes << 20)
        finally:
            os.close(file)
        if text is None:
            self.omissions.append(Omission(path, f"is larger than {mebibytes} MiB, so it did not come in"))
        return None if text is None else os.fsencode(text)

    def may_be_another_file(self, traced: paths.Traced) -> bool:
        """Return whether a task can have put a private file here, such as a `.env` that it saw only stand-ins of."""
        if traced.real in self.moved or self.untrusted.leads_out(traced):
            return True
        try:
            has_other_names = os.stat(traced.real).st_nlink > 1 and not os.path.isdir(traced.real)
        except OSError:
            return False
        other_names = [traced.real] if has_other_names else []
        return any(map(self.untrusted.was_granted, (*traced.links, *other_names)))

    def text(
        self, path: str, traced: paths.Traced | None = None, within: str | None = None, mebibytes: int = 1
    ) -> str | None:
        content = self.content(path, traced, within, mebibytes)
        return None if content is None else decode(content, "replace").replace("\r\n", "\n").replace("\r", "\n")
