"""The file operations that a workload may ask for, each with the rules that it must pass.

A path is "judged" if it is a guarded or credential file. A write to one goes to a private copy, its shadow, and the
supervisor decides what reaches the host (see `shadows`). Other writes go straight to `HostWriter`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from immure.inside.core.calls import SystemCall, refuse
from immure.inside.files import copying, mover, reservations
from immure.inside.files.guards import GIT_ROLE, GIT_SHAPE, is_git_folder
from immure.inside.files.host_writer import EXCHANGE, NO_REPLACE, HostWriter
from immure.inside.files.journal import MOUNT_POINT, link_text
from immure.inside.files.rules import Refused, Root, Target, WriteRules
from immure.inside.files.shadows import Shadows, require_entry_rights

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from immure.inside.files.attributes import AttributeChange
    from immure.inside.files.copying import Listed
    from immure.inside.files.writers import Writer


class Operations:
    def __init__(self, rules: WriteRules, host: HostWriter, shadows: Shadows) -> None:
        self._rules, self._host, self._shadows = rules, host, shadows

    def visible(self, target: Target) -> tuple[Target, os.stat_result | None, bool]:
        """Return what the workload sees at a name, its status, and whether the supervisor judges a change to it."""
        status = target.status()
        if status and stat.S_ISDIR(status.st_mode):
            return target, status, False
        if self._shadows.applies(target.root, target.path, is_link=bool(status and stat.S_ISLNK(status.st_mode))):
            return *self._shadows.visible(target), True
        return target, status, False

    def _existing(self, target: Target) -> tuple[Target, os.stat_result, bool]:
        visible, status, is_judged = self.visible(target)
        if status is None:
            raise refuse(errno.ENOENT)
        return visible, status, is_judged

    def _require_free(self, target: Target) -> bool:
        """Check that a name can be created. Returns whether the supervisor would judge a file with that name."""
        _, status, is_judged = self.visible(target)
        if status:
            raise refuse(errno.EEXIST)
        self._require_creatable(target)
        return is_judged

    def _require_creatable(self, target: Target) -> None:
        self._rules.require_writable(target.path)
        if target.name.casefold() in GIT_SHAPE and target.root.is_live:
            self._require_no_new_git_folder(target)
        elif target.name.casefold() == ".git" and target.root.is_live:
            for hooks in (target.beside(name).path for name in self._rules.guards.hook_folders):
                if self._rules.exists(hooks) and not self._rules.guards.is_named(hooks):
                    raise Refused("files.guarded", target.path, f"it would make git run the hooks in {hooks}")

    def _require_no_new_git_folder(self, target: Target) -> None:
        """Refuse a name that turns its folder into a git folder, if git would then obey what is there already."""
        folder = target.path.rpartition("/")[0]

        def with_it(path: str) -> bool:
            return path.casefold() == target.path.casefold() or self._rules.exists(path)

        if not is_git_folder(folder, with_it) or is_git_folder(folder, self._rules.exists):
            return
        for inner, status, text in list(copying.contents(target.folder, ".")):
            path, is_link = folder + inner, text is not None
            role = None if stat.S_ISDIR(status.st_mode) else self._rules.guards.role(path, with_it, is_link=is_link)
            if role and role != self._shadows.role(target.root, path, is_link=is_link):
                source = Target(target.root, path, target.folder, inner[1:])
                if not self._shadows.is_harmless(source, status, role):
                    raise Refused("files.guarded", target.path, f"it would make git obey {path}")

    def open(self, target: Target, flags: int, mode: int, umask: int) -> int | None:
        """Open a file for the workload. Return None if it is a pipe that has no reader yet."""
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            self._rules.require_writable(target.path)
            return self._host.open_unnamed(target, flags, mode)
        if self._rules.is_hidden(target.path):
            raise Refused("files.hidden", target.path)
        status = target.status()
        for _ in range(_OPEN_RETRIES if flags & os.O_CREAT and not flags & os.O_EXCL else 0):
            try:
                return self._open_as_found(target, status, flags, mode, umask)
            except OSError as error:
                before = status
                status = target.status()
                # Retry if another process has removed or replaced the file since `status` was read.
                is_unchanged = status == before and error.errno != errno.EEXIST
                if is_unchanged or error.errno not in (errno.ENOENT, errno.EACCES, errno.EEXIST):
                    raise
        return self._open_as_found(target, status, flags, mode, umask)

    def _open_as_found(
        self, target: Target, status: os.stat_result | None, flags: int, mode: int, umask: int
    ) -> int | None:
        kind = stat.S_IFMT(status.st_mode) if status else None
        if kind != stat.S_IFDIR and self._shadows.applies(target.root, target.path):
            if status is None:
                self._require_creatable(target)
            return self._shadows.open(target, flags, mode & 0o777 & ~umask)
        if status is None:
            if not flags & os.O_CREAT:
                raise refuse(errno.ENOENT)
            self._require_creatable(target)
            return self._host.create_file(target, flags, mode)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            raise refuse(errno.EEXIST)
        if kind == stat.S_IFREG and not flags & (os.O_ACCMODE | os.O_TRUNC):
            return target.open(flags & ~os.O_CREAT)
        if kind == stat.S_IFREG:
            self._rules.require_writable(target.path)
            return self._host.open_file(target, status, flags)
        if kind == stat.S_IFIFO:
            self._rules.require_writable(target.path)
            return _open_pipe(target, flags)
        raise refuse(_NOT_WRITABLE.get(kind or 0, errno.EACCES))

    def make_folder(self, target: Target, mode: int) -> None:
        self._require_free(target)
        self._host.create(target, lambda: os.mkdir(target.name, mode, dir_fd=target.folder))

    def make_special(self, target: Target, make: Callable[[], object]) -> None:
        """Make a pipe or a socket. A guarded name is refused, since the host would read unjudged data from it."""
        if self._require_free(target):
            raise Refused("files.guarded", target.path, "only files and links can have that name")
        self._host.create(target, make)

    def make_link(self, target: Target, text: str) -> None:
        self._require_free(target)
        # `git init` tests for symbolic links by making a dangling one like this, which it removes at once.
        is_probe = text == "testing" and len(target.name) == 7 and target.name[0] == "t"
        with _unreserved(target, stat.S_IFLNK):
            if self._shadows.applies(target.root, target.path, is_link=not is_probe):
                self._shadows.put(self._shadows.link_draft(text), target)
            else:
                self._host.create(target, lambda: os.symlink(text, target.name, dir_fd=target.folder))

    def link(self, source: Target, target: Target) -> None:
        visible, status, is_judged = self._existing(source)
        if source.root is not target.root:
            raise refuse(errno.EXDEV)
        self._require_free(target)
        if not self._rules.is_writable(source.path):
            raise Refused("files.linked", source.path)
        if stat.S_ISDIR(status.st_mode):
            require_entry_rights(target)
            raise refuse(errno.EPERM)
        with _unreserved(target, status.st_mode):
            if is_judged or self._shadows.applies(target.root, target.path, is_link=stat.S_ISLNK(status.st_mode)):
                self._shadows.put(self._shadows.draft(visible, status, target.path), target)
            else:
                self._host.link(source, status, target)

    def link_open(self, writer: Writer, target: Target) -> None:
        """Give a name to a file that the workload has open for writing, such as one made with O_TMPFILE."""
        if writer.root is not target.root or writer.shadow_of:
            raise refuse(errno.EXDEV)
        source = Target(target.root, "", target.folder, f"/proc/self/fd/{writer.file}")
        if self._require_free(target):
            self._shadows.put(self._shadows.draft(source, os.fstat(writer.file), target.path), target)
            return
        self._host.create(
            target, lambda: mover.link(source.folder, source.name, target.folder, target.name, follows=True)
        )
        writer.is_counted = target.root.is_live

    def remove(self, target: Target, *, is_folder: bool) -> None:
        _, status, is_judged = self._existing(target)
        if stat.S_ISDIR(status.st_mode) != is_folder:
            require_entry_rights(target)
            raise refuse(errno.ENOTDIR if is_folder else errno.EISDIR)
        self._rules.require_movable(target.path)
        if is_judged:
            self._shadows.remove(target, status)
        else:
            self._host.remove(target, status, is_folder=is_folder)

    def alter(self, target: Target, change: AttributeChange) -> None:
        """Change a mode, an owner, times, a length or an attribute."""
        _, status, is_judged = self._existing(target)
        self._rules.require_writable(target.path)
        if change.changes_nothing(status):
            return
        if target.name == "." and change.what == "mode" and change.mode & 0o500 != 0o500:
            raise Refused("files.pinned", target.path, code=errno.EPERM)  # An undo could not enter the grant.
        if is_judged:
            self._shadows.alter(target, change.make)
        else:
            self._host.alter(target, status, change.make, is_saved=not change.is_reversible)

    def rename(self, call: SystemCall, old: Target, new: Target, flags: int, has_slash: list[bool]) -> None:
        """Rename or exchange two names. `has_slash` says, for each of the two paths, whether it ends with a slash."""
        if old.root is not new.root:
            raise refuse(errno.EXDEV)
        visible, status, is_judged = self._existing(old)
        _, replaced, replaces_judged = self.visible(new)
        _require_names(status, replaced, flags, has_slash)
        if replaced and (old.path == new.path or os.path.samestat(status, replaced)):
            return
        self._rules.require_movable(old.path)
        self._rules.require_movable(new.path)
        _require_compatible(old, status, new, replaced, flags)
        if replaced is None:
            self._require_creatable(new)
        is_folder = stat.S_ISDIR(status.st_mode)
        if not is_folder:
            is_judged = is_judged or self._shadows.applies(new.root, new.path, is_link=stat.S_ISLNK(status.st_mode))
        with _unreserved(new, status.st_mode):
            if flags & EXCHANGE and replaced:
                with _unreserved(old, replaced.st_mode):
                    self._exchange(old, status, new, replaced, is_judged=is_judged or replaces_judged)
            elif is_folder:
                self._rename_folder(call, old, status, new, flags)
            elif is_judged or replaces_judged:
                require_entry_rights(old)
                self._shadows.put(self._shadows.draft(visible, status, new.path), new, old.path)
                self.remove(old, is_folder=False)
            else:
                self._host.rename(old, new, [("", status, link_text(old, status))], [], flags)

    def _listing(self, source: Target, status: os.stat_result, destination: str) -> list[Listed]:
        listing: list[Listed] = [("", status, link_text(source, status))]
        if stat.S_ISDIR(status.st_mode) and source.root.is_live:
            self._rules.require_unanchored(source.path)
            for entry in copying.contents(source.folder, source.name):
                self._rules.require_writable(destination + entry[0])
                listing.append(entry)
        return listing

    def _changing_roles(self, root: Root, old: str, new: str, listing: list[Listed]) -> list[str]:
        """Return the files and links in a listing whose guard role or meaning to the host would change in a move."""
        if not root.is_live:
            return []
        inners = {inner for inner, _, _ in listing}

        def afterwards(path: str) -> bool:
            return path[len(new) :] in inners if f"{path}/".startswith(f"{new}/") else self._rules.exists(path)

        # Behind the process wall, a new file's shadow has no mount point on the host, so the listing misses it.
        unlisted = {path[len(old) :] for path in self._shadows.paths if path.startswith(f"{old}/")} - inners
        files = [(inner, text) for inner, status, text in listing if not stat.S_ISDIR(status.st_mode)]
        changing = []
        for inner, text in (*files, *((inner, None) for inner in unlisted)):
            is_link = text not in (None, MOUNT_POINT)
            role = self._rules.guards.role(new + inner, afterwards, is_link=is_link)
            is_pointer = role is not None and (is_link or role == f"{GIT_ROLE}.git")  # Its target can be relative.
            if is_pointer or role != self._shadows.role(root, old + inner, is_link=is_link):
                changing.append(inner)
        return changing

    def _exchange(
        self, old: Target, status: os.stat_result, new: Target, other: os.stat_result, *, is_judged: bool
    ) -> None:
        going, coming = self._listing(old, status, new.path), self._listing(new, other, old.path)
        has_shadows = any(path.startswith((f"{old.path}/", f"{new.path}/")) for path in self._shadows.paths)
        sides = ((old.path, new.path, going), (new.path, old.path, coming))
        if is_judged or has_shadows or any(self._changing_roles(old.root, *side) for side in sides):
            raise Refused("files.guarded", new.path, "it cannot be swapped in one step", errno.EINVAL)
        self._host.rename(old, new, going, coming, EXCHANGE)

    def _rename_folder(self, call: SystemCall, old: Target, status: os.stat_result, new: Target, flags: int) -> None:
        """Rename a folder. Files whose guard role would change are removed first, then put back as if they were new."""
        listing = self._listing(old, status, new.path)
        drafts: dict[str, Target] = {}
        location = old.path
        try:
            for inner in self._changing_roles(old.root, old.path, new.path, listing):
                source = _beneath(call, old.root, old.path + inner)
                visible, inner_status, _ = self.visible(source)
                if inner_status:
                    drafts[inner] = self._shadows.draft(visible, inner_status, new.path + inner)
                    self.remove(source, is_folder=False)
            self._host.rename(old, new, self._listing(old, status, new.path) if drafts else listing, [], flags)
            location = new.path
            self._shadows.moved(old.path, new.path)
        finally:
            for inner, draft in drafts.items():
                self._shadows.put(draft, _beneath(call, old.root, location + inner), old.path + inner)


#: How often a call that may create a file looks at the name again, if another writer has changed it meanwhile.
_OPEN_RETRIES = 3
_NOT_WRITABLE = {stat.S_IFDIR: errno.EISDIR, stat.S_IFLNK: errno.ELOOP, stat.S_IFSOCK: errno.ENXIO}


@contextlib.contextmanager
def _unreserved(target: Target, mode: int) -> Iterator[None]:
    """Wrap the creation of a name. Refuse a link or a folder on a path that is reserved (see `reservations`)."""
    root = target.root
    if not (stat.S_ISLNK(mode) or stat.S_ISDIR(mode)) or root.is_file or not root.is_live:
        yield
        return
    folder = root.open(root.path, os.O_RDONLY | os.O_DIRECTORY)
    path = target.path[len(root.path) :].lstrip("/")
    try:
        reservations.take(folder, path, reservations.ARRIVING)
        if reservations.is_taken(folder, path, reservations.NO_LINK if stat.S_ISLNK(mode) else reservations.NO_FOLDER):
            raise Refused("files.reserved", target.path)
        yield
    finally:
        os.close(folder)


def _beneath(call: SystemCall, root: Root, path: str) -> Target:
    parent, _, name = path.rpartition("/")
    return Target(root, path, call.keep(root.open(parent, os.O_PATH | os.O_DIRECTORY)), name)


def _open_pipe(target: Target, flags: int) -> int | None:
    try:
        pipe = target.open(flags & ~(os.O_CREAT | os.O_TRUNC) | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO and not flags & os.O_NONBLOCK:
            return None
        raise
    os.set_blocking(pipe, not flags & os.O_NONBLOCK)
    return pipe


def _require_names(status: os.stat_result, replaced: os.stat_result | None, flags: int, has_slash: list[bool]) -> None:
    """Make the kernel's first checks of a rename."""
    if flags & NO_REPLACE and replaced:
        raise refuse(errno.EEXIST)
    if flags & EXCHANGE and not replaced:
        raise refuse(errno.ENOENT)
    at_new = replaced if replaced and flags & EXCHANGE else status
    if (has_slash[0] and not stat.S_ISDIR(status.st_mode)) or (has_slash[1] and not stat.S_ISDIR(at_new.st_mode)):
        raise refuse(errno.ENOTDIR)


def _require_compatible(
    old: Target, status: os.stat_result, new: Target, replaced: os.stat_result | None, flags: int
) -> None:
    """Make the kernel's other checks of a rename, in its order, so that only likely changes are journalled."""
    if new.path.startswith(f"{old.path}/"):
        raise refuse(errno.EINVAL)
    if old.path.startswith(f"{new.path}/"):
        raise refuse(errno.EINVAL if flags & EXCHANGE else errno.ENOTEMPTY)
    require_entry_rights(old)
    require_entry_rights(new)
    if replaced is None or flags & EXCHANGE:
        return
    if stat.S_ISDIR(status.st_mode) != stat.S_ISDIR(replaced.st_mode):
        raise refuse(errno.EISDIR if stat.S_ISDIR(replaced.st_mode) else errno.ENOTDIR)
    if stat.S_ISDIR(replaced.st_mode):
        changes_parent = old.path.rpartition("/")[0] != new.path.rpartition("/")[0]
        if changes_parent and not os.access(old.name, os.W_OK, dir_fd=old.folder):
            raise refuse(errno.EACCES)
        with copying.readable(new.folder, new.name, stat.S_IFDIR) as folder:
            if os.listdir(folder):
                raise refuse(errno.ENOTEMPTY)
