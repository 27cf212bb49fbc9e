"""Compare an overlay's upper layer with the real folder. The cost follows the changes, and no tree is trusted."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgspec

from immure.errors import ImmureError
from immure.walls.disk import open_readable
from immure.workspace import gitlinks, trees
from immure.workspace.held import CHANGED, DELETED, Held, Notes

MOST_CHANGES = 1_000_000
#: Bytes in a changed path, from the top of the workspace.
LONGEST_PATH = 4000

Kind = Literal["file", "folder", "link", "other"]

_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Entry(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is at one path."""

    kind: Kind
    mode: int
    size: int = 0
    #: Nanoseconds.
    modified: int = 0
    target: str | None = None
    owner: tuple[int, int] = (-1, -1)
    digest: str | None = None

    @classmethod
    def of(cls, parent: int, name: str, status: os.stat_result) -> "Entry":
        kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
        target = os.readlink(name, dir_fd=parent) if kind == "link" else None
        mode = status.st_mode if kind == "other" else stat.S_IMODE(status.st_mode)
        size = status.st_size if kind == "file" else 0
        return cls(kind, mode, size, status.st_mtime_ns, target, (status.st_uid, status.st_gid))

    @property
    def signature(self) -> str:
        return f"{self.mode}:{self.size}:{self.modified}"


class Difference(NamedTuple):
    #: Which of the held roots, and the path within it.
    root: int
    path: str
    before: Entry | None
    after: Entry | None
    #: Tells this held version from any other.
    stamp: str
    #: The real file's change time.
    changed: int | None
    is_conflict: bool
    #: Why it cannot be applied, if it cannot.
    left_out: str | None = None


def differences(held: Held, notes: Notes, *, reads: bool = True) -> list[Difference]:
    """Parents come before their children. Without `reads`, files whose contents may be equal count as different."""
    found: list[Difference] = []
    try:
        for index, root in enumerate(notes.roots):
            if os.path.isdir(held.upper(index)):
                with trees.closing(open_readable(None, held.upper(index))) as upper, trees.open_real(root) as real:
                    walk = _Walk(index, root, notes, reads=reads)
                    for difference in walk.folder(upper, real, "", is_opaque=False):
                        found.append(difference)
                        if len(found) > MOST_CHANGES:
                            raise ImmureError(f"more than {MOST_CHANGES:,} paths have changed", fix="discard them")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        raise ImmureError(f"cannot compare the held changes with {root}: {place}{error.strerror}") from None
    return found


def standing(notes: Notes, found: Iterable[Difference]) -> dict[str, int | str | None]:
    """`notes.seen`, with how each other real path stands now, so that any later change to one is known exactly."""
    now = {
        f"{notes.roots[each.root]}/{each.path}": (CHANGED if each.before else DELETED)
        if each.is_conflict
        else each.changed
        for each in found
    }
    return now | notes.seen


def is_only_refreshed(notes: Notes, whole: str, parent: int | None, entry: Entry | None) -> bool:
    """`git status` rewrites the index, inside and outside. That is no change while the same things are staged."""
    if whole != notes.index or not notes.staged or parent is None or not entry or entry.kind != "file":
        return False
    with trees.opened(parent, "index", stat.S_IFREG) as file:
        return gitlinks.staged(file) == notes.staged


def _attribute(file: int, name: str) -> bytes | None:
    try:
        return os.getxattr(file, f"user.overlay.{name}")
    except OSError:
        return None


class _Walk:
    def __init__(self, index: int, root: str, notes: Notes, *, reads: bool) -> None:
        self._index, self._root, self._notes, self._reads = index, root, notes, reads
        #: Paths that end with a slash, of the folders that have been moved into place, or deleted, outside.
        self._moved: set[str] = set()
        self._lost: set[str] = set()

    def folder(self, upper: int | None, real: int | None, prefix: str, *, is_opaque: bool) -> Iterator[Difference]:
        """In an opaque folder, the real names that the upper layer lacks have been deleted."""
        names = {
            *(os.listdir(upper) if upper is not None else ()),
            *(os.listdir(real) if real is not None and is_opaque else ()),
        }
        for name in sorted(names):
            new, old = trees.status_of(upper, name), trees.status_of(real, name)
            if new is None and not is_opaque:  # A running sandbox has just removed it.
                continue
            new = None if new and trees.is_whiteout(new) else new
            if new or old:
                yield from self._name(upper, real, name, prefix + name, new, old, is_opaque=is_opaque)

    def _name(
        self,
        upper: int | None,
        real: int | None,
        name: str,
        path: str,
        new: os.stat_result | None,
        old: os.stat_result | None,
        *,
        is_opaque: bool,
    ) -> Iterator[Difference]:
        before = Entry.of(real, name, old) if old and real is not None else None
        after = _as_applied(Entry.of(upper, name, new), before) if new and upper is not None else None
        whole = f"{self._root}/{path}"
        stamp = f"{new.st_ino}:{new.st_mode}:{new.st_size}:{new.st_ctime_ns}" if new and after else "deleted"
        stamp = f"folder:{after.mode}" if after and after.kind == "folder" else stamp
        left_out = "it is a pipe, a socket or a device" if after and after.kind == "other" else None
        if before and (stat.S_ISCHR(before.mode) or stat.S_ISBLK(before.mode)):
            left_out = "the real one is a device, which an undo could not make again"
        if path.count("/") >= trees.DEEPEST or len(os.fsencode(path)) > LONGEST_PATH:
            left_out = "it is too deep, or its path is too long"
        is_settled = self._notes.applied.get(whole) == stamp or is_only_refreshed(self._notes, whole, upper, after)
        if not is_settled and (left_out or self._differs(upper, real, name, before, after)):
            changed = old.st_ctime_ns if old else None
            is_conflict = self._is_conflict(upper, real, name, whole, changed, before, after)
            is_conflict = is_conflict and not is_only_refreshed(self._notes, whole, real, before)
            yield Difference(self._index, path, before, after, stamp, changed, is_conflict, left_out)
        if left_out or (is_settled and not after):
            return
        with contextlib.ExitStack() as stack:
            above = below = None
            if after and after.kind == "folder":
                above = stack.enter_context(trees.closing(open_readable(upper, name)))
            if before and before.kind == "folder" and real is not None:
                below = stack.enter_context(trees.opened(real, name, stat.S_IFDIR))
            if above is not None or below is not None:
                self._note_folder(whole, above, old if below is not None else None)
                is_opaque = is_opaque or above is None or _attribute(above, "opaque") == b"y"
                yield from self.folder(above, below, f"{path}/", is_opaque=is_opaque)

    def _note_folder(self, whole: str, upper: int | None, real: os.stat_result | None) -> None:
        if real is None:
            if upper is not None and _attribute(upper, "origin") is not None:
                self._lost.add(f"{whole}/")
            return
        # The files in a folder that has been moved keep their times. Its own two differ until its contents change.
        is_moved = self._notes.began < real.st_ctime_ns not in (real.st_mtime_ns, self._notes.seen.get(whole))
        if is_moved or _folder_of(whole) in self._moved:
            self._moved.add(f"{whole}/")

    def _differs(
        self, upper: int | None, real: int | None, name: str, before: Entry | None, after: Entry | None
    ) -> bool:
        if before is None or after is None or upper is None or real is None:
            return True
        if (before.kind, before.size, before.target) != (after.kind, after.size, after.target):
            return True
        if after.kind != "file":
            return before.mode != after.mode
        if before.mode & trees.FILE_BITS != after.mode or not self._reads:
            return True
        with trees.opened(upper, name, stat.S_IFREG) as new, trees.opened(real, name, stat.S_IFREG) as old:
            return trees.digest(new) != trees.digest(old)

    def _is_conflict(
        self,
        upper: int | None,
        real: int | None,
        name: str,
        whole: str,
        changed: int | None,
        before: Entry | None,
        after: Entry | None,
    ) -> bool:
        """By change times, which nobody can set. A folder's moves with its contents, which are judged too."""
        seen, began = self._notes.seen, self._notes.began
        if before and before.kind == "folder" and not (after and after.kind == "folder"):
            return False
        if seen.get(whole) == CHANGED:
            return before is not None
        if whole in seen:
            return seen[whole] not in (changed, before.signature if before else changed)
        if changed is not None:
            return changed > began or _folder_of(whole) in self._moved
        if _folder_of(whole) in self._lost:
            return True
        if upper is None or not after or after.kind != "file":
            return False
        # It began as a copy of a real file. That has been deleted outside, or else this was renamed inside.
        with trees.opened(upper, name, stat.S_IFREG) as file:
            was_real = _attribute(file, "origin") is not None
        holder = os.fstat(real).st_ctime_ns if real is not None else None
        return was_real and holder is not None and began < holder != seen.get(os.path.dirname(whole))


def _folder_of(whole: str) -> str:
    return whole[: whole.rindex("/") + 1]


def _as_applied(entry: Entry, before: Entry | None) -> Entry:
    """No file is ever made set-user-id or set-group-id, and no folder is closed to its owner."""
    mode = entry.mode & trees.FILE_BITS if entry.kind == "file" else entry.mode
    if entry.kind == "folder":  # The watch on disk use opens held folders, so these bits are not the workload's.
        mode = (
            before.mode if before and before.kind == "folder" and before.mode | 0o500 == mode | 0o500 else mode | 0o500
        )
    return msgspec.structs.replace(entry, mode=mode, owner=before.owner if before else (-1, -1))
