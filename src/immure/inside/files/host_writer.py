"""Make one change to a host folder: journal it, save what it would lose, make it, and journal the outcome.

A "live" root is a real folder of the host's. The other kind, a review workspace, is an overlay whose changes reach the
host only when they are applied. An "original" is a file's content from before the task changed it.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core.calls import refuse
from immure.inside.files import copying, mover, overlay
from immure.inside.files.hard_links import HardLinks
from immure.inside.files.journal import Journal, inode_of, link_text
from immure.inside.files.rules import Refused, Root, Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from typing import TypeVar

    from immure.inside.files.copying import Listed
    from immure.inside.files.supervisor import SupervisorConnection
    from immure.inside.files.writers import Writers

    T = TypeVar("T")

NO_REPLACE, EXCHANGE = 1, 2


def temporary_name() -> str:
    return f".immure-{os.urandom(6).hex()}"


class HostWriter:
    """Makes changes that the caller has already checked. In a review workspace nothing is journalled or saved."""

    def __init__(
        self,
        journal: Journal,
        writers: Writers,
        is_ordinary: Callable[[Root, str], bool],
        supervisor: SupervisorConnection,
    ) -> None:
        """`is_ordinary` says whether a path is writable and is neither a guarded nor a credential file."""
        self._supervisor = supervisor
        self._journal, self._writers, self._is_ordinary = journal, writers, is_ordinary
        self._links = HardLinks()

    def _record_before(self, target: Target, status: os.stat_result | None) -> None:
        if target.root.is_live:
            self._journal.record_before(target.path, status, link_text(target, status))
            self._journal.flush(target.path)

    def _report_replacement(self, target: Target, status: os.stat_result | None) -> None:
        """Tell the supervisor that a file in a review workspace is being removed or replaced.

        Once a new file has that path, the overlay does not show that the old one was removed.
        """
        if status and not target.root.is_live and not stat.S_ISDIR(status.st_mode):
            self._supervisor.notify({"kind": "replacing", "path": target.path})

    def record_after(self, target: Target) -> os.stat_result | None:
        status = target.status()
        if target.root.is_live:
            self._writers.record_after(target.path, status, link_text(target, status))
        return status

    def save_original(self, target: Target) -> None:
        """Prepare for the supervisor to change a path in any way. `record_after` must follow."""
        self._record_before(target, status := target.status())
        self._report_replacement(target, status)
        if status and target.root.is_live and stat.S_ISREG(status.st_mode):
            self._journal.save_by_copy(target, status)

    def create(self, target: Target, make: Callable[[], object]) -> None:
        """Call `make` to create an entry at a name that is free, and journal it."""
        self._make_name(target, make)
        status = self.record_after(target)
        if status and target.root.is_live:
            self._links.note(target.path, status)
            is_new = status.st_nlink == 1 or stat.S_ISDIR(status.st_mode)
            self._writers.count_new(inode_of(status), status.st_blocks if is_new else 0)

    def create_file(self, target: Target, flags: int, mode: int) -> int:
        """Create a file. If somebody else has made one since the caller looked, open that, as the kernel would."""
        try:
            file = self._make_name(target, lambda: target.open(flags | os.O_EXCL, mode))
        except FileExistsError:
            status = target.status()
            if flags & os.O_EXCL or status is None or not stat.S_ISREG(status.st_mode):
                raise
            if flags & (os.O_ACCMODE | os.O_TRUNC):
                return self.open_file(target, status, flags)
            return target.open(flags & ~os.O_CREAT)
        self._track(file, target, [target.path], is_new=True)
        return file

    def _make_name(self, target: Target, make: Callable[[], T]) -> T:
        """Journal that a name is absent, and call `make`. If that succeeds, the caller records the result."""
        self._record_before(target, None)
        try:
            return make()
        except FileExistsError:  # Another process has just made it, so an undo must not remove it.
            if target.root.is_live:
                self._writers.record_after(target.path, None)
            raise
        except BaseException:
            self.record_after(target)
            raise

    def open_file(self, target: Target, status: os.stat_result, flags: int) -> int:
        """Open an existing regular file for writing."""
        # Check first, to avoid saving a copy for nothing.
        if not os.access(target.name, os.W_OK, dir_fd=target.folder):
            raise refuse(errno.EACCES)
        paths = self._prepare(target, status, loses_content=True)
        flags &= ~os.O_CREAT  # If it has just been removed, the caller must create it, with its mode.
        try:
            file = target.open(flags & ~os.O_TRUNC if flags & os.O_ACCMODE else flags)
        except OSError:
            self._record_after_all(target, paths)
            raise
        self._track(file, target, paths, is_new=False)
        if flags & os.O_TRUNC and flags & os.O_ACCMODE:  # Truncate after `_track` has noted the former size.
            os.ftruncate(file, 0)
        return file

    def open_unnamed(self, folder: Target, flags: int, mode: int) -> int:
        file = folder.open(flags, mode)
        self._track(file, folder, (), is_new=False)
        return file

    def _track(self, file: int, target: Target, paths: Collection[str], *, is_new: bool) -> None:
        is_live = target.root.is_live
        try:
            writer = self._writers.follow(file, target.root, is_counted=is_live and bool(paths))
        except OSError:
            os.close(file)
            raise
        for path in paths if is_live else ():
            self._writers.attach(path, writer)
        if is_new and is_live:
            self._writers.count_new(writer.inode, 0)

    def alter(self, target: Target, status: os.stat_result, change: Callable[[str], object], *, is_saved: bool) -> None:
        """Change a file in place. With `is_saved`, copy it first, because a journal entry could not undo the change."""
        paths = self._prepare(target, status, loses_content=is_saved)
        try:
            change_in_place(target, change)
        finally:
            self._record_after_all(target, paths)

    def _record_after_all(self, target: Target, paths: Collection[str]) -> None:
        status = self.record_after(target)
        for path in paths:
            if path != target.path:
                self._writers.record_after(path, status)

    def _prepare(self, target: Target, status: os.stat_result, *, loses_content: bool) -> Collection[str]:
        """Journal an in-place change under each of the file's hard links that it will affect, and return those."""
        if not target.root.is_live:
            return ()
        paths = {target.path}
        if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
            names = self._links.names(target.root, target.path, status)
            if len(names) == status.st_nlink and all(self._is_ordinary(target.root, name) for name in names):
                paths = names
            else:
                status = self._detach(target, status)
        for path in paths:
            self._journal.record_before(path, status, link_text(target, status))
        self._journal.flush(target.path)
        if loses_content and stat.S_ISREG(status.st_mode):
            self._journal.save_by_copy(target, status)
        return paths

    def _detach(self, target: Target, status: os.stat_result) -> os.stat_result:
        """Replace a hard link with a copy of the file, so that a change does not reach the file's other links."""
        if target.root.is_file or not stat.S_ISREG(status.st_mode):
            raise Refused("files.linked", target.path, code=errno.EACCES)
        try:
            self.replace(target, status, target)
        except PermissionError:
            raise Refused("files.linked", target.path, code=errno.EACCES) from None
        return os.lstat(target.name, dir_fd=target.folder)

    def replace(self, source: Target, status: os.stat_result, target: Target) -> None:
        """Put a new copy of a file or a link at a name, in one step."""
        draft = target.beside(temporary_name())
        self.create(draft, lambda: copying.duplicate_any(source, status, draft.folder, draft.name))
        made = os.lstat(draft.name, dir_fd=draft.folder)
        try:
            self.rename(draft, target, [("", made, link_text(draft, made))], [], 0)
        except OSError:
            self.remove(draft, made, is_folder=False)
            raise

    def link(self, source: Target, status: os.stat_result, target: Target) -> None:
        # Journal the source too, so that the journal knows that the new name has the same original content.
        self._record_before(source, status)
        try:
            self.create(target, lambda: mover.link(source.folder, source.name, target.folder, target.name))
        finally:
            if linked := self.record_after(source):
                self._links.note(source.path, linked)

    def remove(self, target: Target, status: os.stat_result, *, is_folder: bool) -> None:
        self._record_before(target, status)
        self._report_replacement(target, status)
        delete = os.rmdir if is_folder else os.unlink
        try:
            self._drop_name(target, status, lambda: delete(target.name, dir_fd=target.folder))
        except OSError:
            self.record_after(target)
            raise
        if target.root.is_live:
            self._writers.record_after(target.path, None)

    def _drop_name(self, target: Target, status: os.stat_result | None, act: Callable[[], object]) -> None:
        """Call `act`, which unlinks or replaces a file. Save the original first, unless the grant has another link."""
        if status is None or not target.root.is_live:
            act()
            return
        is_saved_now = self._journal.is_unsaved(status) and not self._has_another_name(target, status)
        if is_saved_now:
            self._journal.save_by_link(target, status)
        try:
            act()
        except OSError:
            if is_saved_now:
                self._journal.unsave(status)
            raise
        self._writers.count_removed(status)

    def _has_another_name(self, target: Target, status: os.stat_result) -> bool:
        """Journal a file's other hard links in the grant, and return whether it has any.

        Such a file is not saved by a link in the store, which would later look like a link outside the grant.
        """
        others = self._links.names(target.root, target.path, status) - {target.path} if status.st_nlink > 1 else ()
        for path in others:
            self._journal.record_before(path, status)
            self._writers.record_after(path, status)
        self._journal.flush(target.path)
        return bool(others)

    def rename(self, old: Target, new: Target, at_old: Sequence[Listed], at_new: Sequence[Listed], flags: int) -> None:
        """Rename `old` to `new`. `at_old` lists `old` and its contents. `at_new` lists `new`, for an exchange only."""

        def act() -> None:
            mover.rename(old.folder, old.name, new.folder, new.name, flags)

        if not old.root.is_live:
            for side in (old, new):
                self._report_replacement(side, side.status())
            overlay.rename(old.folder, old.name, act)
            return
        replaced = new.status()
        moves = [(old.path, new.path, at_old), (new.path, old.path, at_new)]
        before: dict[str, tuple[os.stat_result | None, str | None]] = {}
        after: dict[str, tuple[os.stat_result | None, str | None]] = {}
        for source, target, entries in moves:
            for inner, status, text in entries:
                before[source + inner] = after[target + inner] = status, text
        before.setdefault(new.path, (replaced, link_text(new, replaced)))
        outcome = before
        try:
            for path in {**before, **after}:
                self._journal.record_before(path, *before.get(path, (None, None)))
            self._journal.flush(old.path)
            self._drop_name(new, None if at_new else replaced, act)
            outcome = after
        finally:
            for path in {**before, **after}:
                now, text = outcome.get(path, (None, None))
                if self._journal.is_changing(path):
                    self._writers.record_after(path, now, text)
                if now and not stat.S_ISDIR(now.st_mode):
                    self._links.note(path, now)


def change_in_place(target: Target, change: Callable[[str], object]) -> None:
    """Call `change` with a /proc path for the target itself. If the target is a link, the link is not followed."""
    handle = target.open(os.O_PATH)
    try:
        change(f"/proc/self/fd/{handle}")
    finally:
        os.close(handle)
