"""The rules for where a workload may write. Every path here is absolute and has its links resolved."""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.files.guards import Guards
from immure.inside.files.paths import enclosing, with_ancestors
from immure.inside.files.patterns import Patterns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.wire import Message

#: The longest path, in bytes, that a workload may create. A change to a longer one could not be undone.
MAX_PATH_LENGTH = 4000
#: The `detail` of a refusal of a call that only opens a file. Granting that one file would then be enough.
OPENS = "open"

#: Each rule under which a write is refused, and the error that the workload gets.
REFUSALS = {
    "files.ungranted": errno.EROFS,
    "files.read_only": errno.EROFS,
    "files.hidden": errno.EACCES,
    "files.pinned": errno.EBUSY,
    "files.reserved": errno.EBUSY,
    "files.guarded": errno.EPERM,
    "files.linked": errno.EXDEV,
    "files.unsaved": errno.ENOSPC,
    "files.too_many": errno.ENOSPC,
    "files.too_long": errno.ENAMETOOLONG,
}

_CONFINED = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_BENEATH


class Refused(OSError):
    """The broker will not make a change, and the user is to be told."""

    def __init__(self, rule: str, path: str, detail: str = "", code: int | None = None) -> None:
        super().__init__(code or REFUSALS[rule], rule)
        self.rule, self.path, self.detail = rule, path, detail


class Root:
    """An outermost writable grant, which is a folder or a single file."""

    def __init__(self, path: str, descriptor: int, *, is_live: bool, is_file: bool) -> None:
        """For a single file, `descriptor` is the folder that holds it."""
        self.path, self.descriptor, self.is_file = path, descriptor, is_file
        #: False for a review workspace, whose changes go to a copy-on-write view and need no journal.
        self.is_live = is_live

    def open(self, path: str, flags: int) -> int:
        """Open a path at or beneath this folder. Raises ELOOP if a link is in the way."""
        return linux.openat2(self.descriptor, path[len(self.path) + 1 :] or ".", flags, _CONFINED)

    def status(self, path: str) -> os.stat_result | None:
        try:
            if self.is_file:
                return os.lstat(self.path.rpartition("/")[2], dir_fd=self.descriptor)
            file = self.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            return None
        try:
            return os.fstat(file)
        finally:
            os.close(file)


class Target:
    """A path in a writable grant, as a descriptor for its parent folder and a name within that folder."""

    __slots__ = ("folder", "name", "path", "root")

    def __init__(self, root: Root, path: str, folder: int, name: str) -> None:
        self.root, self.path, self.folder, self.name = root, path, folder, name

    @classmethod
    def in_folder(cls, folder: int, name: str, path: str) -> Target:
        """Make a target that is in no grant, such as one in the state folder. `path` is only for messages."""
        return cls(Root("", folder, is_live=False, is_file=False), path, folder, name)

    def status(self) -> os.stat_result | None:
        try:
            return os.lstat(self.name, dir_fd=self.folder)
        except FileNotFoundError:
            return None

    def beside(self, name: str) -> Target:
        return Target(self.root, f"{self.path.rpartition('/')[0]}/{name}", self.folder, name)

    def open(self, flags: int, mode: int = 0) -> int:
        return os.open(self.name, flags | os.O_NOFOLLOW | os.O_NOCTTY, mode, dir_fd=self.folder)


class WriteRules:
    def __init__(self, config: Message, roots: list[Root]) -> None:
        self.roots = {root.path: root for root in roots}
        self._tops = set(self.roots)
        self._grants: dict[str, bool] = config["grants"]
        # Some file systems treat `.ENV` and `.env` as one name, so refusals ignore letter case.
        self._hidden = {path.casefold() for path in config["hidden"]}
        self._patterns = Patterns(config["patterns"]) if config["patterns"] else None
        self._nested = {path.casefold(): writable for path, writable in self._grants.items()}
        self._has_limits = bool(self._hidden) or not all(self._grants.values())
        read_only = [path for path, writable in self._grants.items() if not writable]
        self._pinned = with_ancestors(
            [*self._hidden, *(path.casefold() for path in (*read_only, *self.roots, *config["pinned"]))]
        )
        self.guards = Guards(self.roots, config)
        #: Folders that may not move, since a git configuration in them includes a file by a relative path.
        self._anchored = with_ancestors(path.casefold() for path in config["anchored"])

    def root_of(self, path: str) -> Root | None:
        top = enclosing(path, self._tops)
        return self.roots[top] if top else None

    def is_hidden(self, path: str) -> bool:
        return enclosing(path.casefold(), self._hidden) is not None or self._matches(path)

    def _matches(self, path: str) -> bool:
        return self._patterns is not None and self._patterns.hides(path, self._is_folder)

    def _is_folder(self, path: str) -> bool:
        root = self.root_of(path)
        status = root.status(path) if root else None
        return status is not None and stat.S_ISDIR(status.st_mode)

    def require_writable(self, path: str) -> None:
        """Raise `Refused` unless this path, which is beneath a root, may be written."""
        if len(path) > MAX_PATH_LENGTH // 4 and len(os.fsencode(path)) > MAX_PATH_LENGTH:
            raise Refused("files.too_long", path)
        if self._matches(path):
            raise Refused("files.hidden", path)
        if self._has_limits:
            folded = path.casefold()
            if hidden := enclosing(folded, self._hidden):
                raise Refused("files.hidden", path, code=errno.EACCES if hidden == folded else errno.EROFS)
            for spelling, grants in ((path, self._grants), (folded, self._nested)):
                if not grants.get(enclosing(spelling, grants) or ""):
                    raise Refused("files.read_only", path)

    def is_writable(self, path: str) -> bool:
        try:
            self.require_writable(path)
        except Refused:
            return False
        return True

    def require_movable(self, path: str) -> None:
        """Refuse to move or remove a hidden or read-only path, or a folder above one, since it would lose its rule."""
        if path.casefold() in self._pinned:
            raise Refused("files.pinned", path)
        self.require_writable(path)
        if self._holds_a_match(path):
            raise Refused("files.pinned", path)

    def _holds_a_match(self, top: str) -> bool:
        """Return whether a pattern matches something in a folder. The host may have put it there since the start."""
        root = self.root_of(top)
        patterns = self._patterns
        if not (root and patterns and self._is_folder(top)):
            return False
        return patterns.holds_a_match(top, lambda path: root.open(path, os.O_RDONLY | os.O_DIRECTORY))

    def require_unanchored(self, folder: str) -> None:
        if folder.casefold() in self._anchored:
            raise Refused("files.guarded", folder, "its git configuration includes a file by a relative path")

    def exists(self, path: str) -> bool:
        root = self.root_of(path)
        return root is not None and root.status(path) is not None
