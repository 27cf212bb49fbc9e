"""Change the real folder so that, after a crash at any moment, the work can be finished or taken back.

The plan and a backup of each file reach the disk first. Every step can be repeated, in either direction.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, Self

import msgspec

from immure.errors import Conflict, ImmureError
from immure.inside import linux
from immure.workspace import gitlinks, trees
from immure.workspace.changes import Difference, Entry, is_only_refreshed
from immure.workspace.held import CHANGED, DELETED, FORMAT_VERSION, Held, Notes, load, save

_KEPT_ATTRIBUTES = ("user.", "system.posix_acl_access")
_MOST_NAMED = 10


class Step(msgspec.Struct, frozen=True):
    root: int
    path: str
    before: Entry | None
    after: Entry | None
    stamp: str = ""
    is_guarded: bool = False
    #: It overwrites a change that was made outside.
    is_conflict: bool = False


class Plan(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    state: Literal["applying", "applied", "undoing"]
    #: The name under which each file is written before it takes its place.
    draft: str
    steps: list[Step]


class Transaction:
    def __init__(self, held: Held, notes: Notes, folder: str, plan: Plan) -> None:
        self._held, self._notes, self._folder, self.plan = held, notes, folder, plan
        self._reals: list[int] = []
        #: For each held file or backup with several names, where the first has been put.
        self._linked: dict[tuple[int, int, bool], str] = {}

    @staticmethod
    def _folders(held: Held) -> list[str]:
        names = [name for name in os.listdir(held.folder) if name.startswith("apply-")]
        found = [f"{held.folder}/{name}" for name in sorted(names, key=lambda name: int(name[6:]))]
        return [folder for folder in found if os.path.exists(f"{folder}/plan.json")]

    @classmethod
    def latest(cls, held: Held, notes: Notes) -> Self | None:
        folder = next(reversed(cls._folders(held)), None)
        return cls(held, notes, folder, load(f"{folder}/plan.json", Plan)) if folder else None

    @classmethod
    def begin(cls, held: Held, notes: Notes, changes: Sequence[Difference], guarded: Collection[Difference]) -> Self:
        """The real folder is as yet untouched. Raises `Conflict` if it is no longer as `changes` found it."""
        folder = f"{held.folder}/apply-{len(cls._folders(held)) + 1}"
        trees.remove(folder)  # One that crashed before it had a plan.
        begun = cls(held, notes, folder, Plan(state="applying", draft=f".immure-{os.urandom(6).hex()}", steps=[]))
        with begun._working("prepare for"):
            os.mkdir(folder, 0o700)
            begun.plan.steps = begun._steps(changes, guarded)
            begun._refuse_latecomers()  # A person may have taken minutes to answer.
            begun._note_originals()
            begun._back_up()
            begun._refuse_latecomers()
            begun._save("applying")
        return begun

    def _refuse_latecomers(self) -> None:
        late = [self.whole(step) for _, step in self._each() if not self._is_as_before(step)]
        refuse_conflicts([os.path.relpath(path, self._notes.roots[0]) for path in late])

    def _is_as_before(self, step: Step) -> bool:
        real, before = self._reals[step.root], step.before
        if (status := trees.status_beneath(real, step.path)) is None or before is None:
            return status is None and before is None
        with trees.open_parent(real, step.path) as parent:
            now = Entry.of(parent, os.path.basename(step.path), status)
            if now.kind == before.kind == "folder":
                return now.mode == before.mode
            return now == before or is_only_refreshed(self._notes, self.whole(step), parent, now)

    def _note_originals(self) -> None:
        """In a way that outlasts the making and removing of backups, which moves a file's change time."""
        for step in self.plan.steps:
            if step.is_conflict:
                self._notes.seen[self.whole(step)] = CHANGED if step.before else DELETED
            elif step.before and step.before.kind == "file":
                self._notes.seen[self.whole(step)] = step.before.signature
        self._held.write(self._notes)

    @contextlib.contextmanager
    def _working(self, verb: str) -> Iterator[None]:
        self._at = self._notes.roots[0]
        try:
            with contextlib.ExitStack() as stack:
                self._reals = [stack.enter_context(trees.open_real(root)) for root in self._notes.roots]
                yield
        except OSError as error:
            task, has_begun = self._held.task, verb != "prepare for"
            fix = (
                f"then `immure apply {task}` goes forward, and `immure undo {task}` back"
                if has_begun
                else "nothing has changed"
            )
            raise ImmureError(f"cannot {verb} {self._at}: {error.strerror}", fix=f"remove the cause; {fix}") from None

    def whole(self, step: Step) -> str:
        return f"{self._notes.roots[step.root]}/{step.path}"

    def _each(self, *, backwards: bool = False) -> Iterator[tuple[int, Step]]:
        numbered = list(enumerate(self.plan.steps))
        for number, step in reversed(numbered) if backwards else numbered:
            self._at = self.whole(step)
            yield number, step

    def _steps(self, changes: Sequence[Difference], guarded: Collection[Difference]) -> list[Step]:
        steps: dict[tuple[int, str], Step] = {}
        digests: dict[str, str] = {}
        for change in changes:
            after, self._at = change.after, f"{self._notes.roots[change.root]}/{change.path}"
            if after and after.kind == "file":
                if change.stamp not in digests:
                    with trees.file_beneath(self._held.upper(change.root), change.path) as file:
                        digests[change.stamp] = trees.digest(file)
                after = msgspec.structs.replace(after, digest=digests[change.stamp])
            steps[change.root, change.path] = Step(
                change.root, change.path, change.before, after, change.stamp, change in guarded, change.is_conflict
            )
        for root, folder in {(root, os.path.dirname(path)) for root, path in steps} - steps.keys():
            status = trees.status_beneath(self._reals[root], folder) if folder else None
            if status and status.st_mode & 0o700 != 0o700:  # It must be opened for a while, so its mode is in the plan.
                entry = Entry("folder", stat.S_IMODE(status.st_mode))
                steps[root, folder] = Step(root, folder, entry, entry)
        return sorted(steps.values(), key=lambda step: (step.root, step.path.split("/")))

    def _back_up(self) -> None:
        """By another name for the same file where that is possible: it costs nothing, and loses nothing."""
        first: dict[tuple[int, int], str] = {}
        with trees.open_real(self._folder) as backups:
            for number, step in self._each():
                if step.before and step.before.kind == "file":
                    with trees.open_parent(self._reals[step.root], step.path) as parent:
                        status = os.lstat(name := os.path.basename(step.path), dir_fd=parent)
                        twin = first.setdefault((status.st_dev, status.st_ino), str(number))
                        source = (parent, name) if twin == str(number) else (backups, twin)
                        _duplicate(*source, backups, str(number), step.before)
            linux.syncfs(backups)

    def _save(self, phase: Literal["applying", "applied", "undoing"]) -> None:
        self.plan.state = phase
        save(f"{self._folder}/plan.json", self.plan, durable=True)
        with trees.open_real(self._folder) as folder:
            os.fsync(folder)

    def disturbed(self) -> list[str]:
        """The paths that are neither as they were before this nor as it leaves them."""
        with self._working("prepare for"):
            return [self.whole(step) for _, step in self._each() if not self._is_expected(step)]

    def _is_expected(self, step: Step) -> bool:
        real, name = self._reals[step.root], os.path.basename(step.path)
        if (status := trees.status_beneath(real, step.path)) is None:
            changes_kind = len({each.kind == "folder" for each in (step.before, step.after) if each}) > 1
            return not (step.before and step.after) or (changes_kind and self.plan.state != "applied")
        with trees.open_parent(real, step.path) as parent:
            now = Entry.of(parent, name, status)
            if is_only_refreshed(self._notes, self.whole(step), parent, now):
                return True
            for entry in (each for each in (step.after, step.before) if each and each.kind == now.kind):
                if now.kind != "file" and now.target == entry.target:
                    return True
                if now.kind == "file" and (now.mode, now.size) == (entry.mode, entry.size):
                    with trees.opened(parent, name, stat.S_IFREG) as file:
                        if trees.digest(file) == entry.digest if entry.digest else now.modified == entry.modified:
                            return True
        return False

    def finish(self) -> None:
        with self._working("apply"):
            self._save("applying")
            self._move(forward=True)
            self._notes.applied |= {self.whole(step): step.stamp for step in self.plan.steps if step.stamp}
            self._note_times(forward=True)
            self._held.write(self._notes)
            self._save("applied")

    def take_back(self) -> None:
        with self._working("restore"):
            self._save("undoing")
            self._move(forward=False)
            for step in self.plan.steps:
                self._notes.applied.pop(self.whole(step), None)
            self._note_times(forward=False)
            self._note_originals()
            os.unlink(f"{self._folder}/plan.json")
            trees.remove(self._folder)
            self._note_times(forward=False)
            self._held.write(self._notes)

    def _note_times(self, *, forward: bool) -> None:
        """So that these changes are not later taken for somebody else's, nor somebody else's forgotten."""
        seen = self._notes.seen
        for _, step in self._each():
            if self.whole(step) == self._notes.index and (forward or not step.is_conflict):
                self._notes.staged = None
                with contextlib.suppress(OSError), trees.file_beneath(self._notes.roots[step.root], step.path) as index:
                    self._notes.staged = gitlinks.staged(index)
            for path in (step.path, os.path.dirname(step.path)):
                status = trees.status_beneath(self._reals[step.root], path or ".")
                whole = f"{self._notes.roots[step.root]}/{path}".removesuffix("/")
                if path == step.path and (forward or not step.is_conflict):
                    seen[whole] = status.st_ctime_ns if status else None
                elif path != step.path and status and stat.S_ISDIR(status.st_mode) and seen.get(whole) != CHANGED:
                    seen[whole] = status.st_ctime_ns
            if step.is_conflict and not forward and self.whole(step) == self._notes.index:
                self._notes.staged = None

    def _move(self, *, forward: bool) -> None:
        """Open the folders, remove from the leaves up, make from the top down, and then close the folders again."""
        for _, step in self._each():
            status = trees.status_beneath(self._reals[step.root], step.path)
            if status and stat.S_ISDIR(status.st_mode) and status.st_mode & 0o700 != 0o700:
                self._set_mode(step, stat.S_IMODE(status.st_mode) | 0o700)
        for root, folder in {(step.root, os.path.dirname(step.path)) for step in self.plan.steps}:
            self._remove(root, os.path.join(folder, self.plan.draft), None)
        for _, step in self._each(backwards=True):
            self._remove(step.root, step.path, step.after if forward else step.before)
        for number, step in self._each():
            if wanted := step.after if forward else step.before:
                self._make(number, step, wanted, forward=forward)
        for _, step in self._each(backwards=True):
            if (wanted := step.after if forward else step.before) and wanted.kind == "folder":
                self._set_mode(step, wanted.mode)
        for real in self._reals:
            linux.syncfs(real)

    def _set_mode(self, step: Step, mode: int) -> None:
        with trees.open_parent(self._reals[step.root], step.path) as parent:
            trees.set_mode(parent, os.path.basename(step.path), mode)

    def _remove(self, root: int, path: str, wanted: Entry | None) -> None:
        """Whatever a rename could not replace."""
        status = trees.status_beneath(self._reals[root], path)
        if status is None or (wanted and (wanted.kind == "folder") == stat.S_ISDIR(status.st_mode)):
            return
        with trees.open_parent(self._reals[root], path) as parent:
            try:
                (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(os.path.basename(path), dir_fd=parent)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or wanted:  # What others have put in a folder keeps it there.
                    raise

    def _make(self, number: int, step: Step, wanted: Entry, *, forward: bool) -> None:
        name, draft = os.path.basename(step.path), self.plan.draft
        with trees.open_parent(self._reals[step.root], step.path) as parent:
            if wanted.kind == "folder":
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o700, dir_fd=parent)
                    _give_to(parent, name, wanted)
                return
            if wanted.kind == "link":
                os.symlink(wanted.target or "", draft, dir_fd=parent)
                _give_to(parent, draft, wanted)
                os.utime(draft, ns=(wanted.modified,) * 2, dir_fd=parent, follow_symlinks=False)
            elif wanted.kind == "other":
                if not (stat.S_ISFIFO(wanted.mode) or stat.S_ISSOCK(wanted.mode)):
                    return
                os.mknod(draft, wanted.mode, dir_fd=parent)
                trees.set_mode(parent, draft, stat.S_IMODE(wanted.mode))
            elif forward:
                self._write(step, wanted, parent)
            else:
                with trees.open_real(self._folder) as backups:
                    if not self._links(step, os.lstat(str(number), dir_fd=backups), parent, is_apart=False):
                        _duplicate(backups, str(number), parent, draft, wanted)
            os.rename(draft, name, src_dir_fd=parent, dst_dir_fd=parent)
            with contextlib.suppress(FileNotFoundError):  # A rename between two names of one file does nothing.
                os.unlink(draft, dir_fd=parent)

    def _links(self, step: Step, source: os.stat_result, parent: int, *, is_apart: bool) -> bool:
        """Make the draft another name for a file that has been put in place already, if there is one."""
        key = step.root, source.st_ino, is_apart
        if source.st_nlink == 1 or (first := self._linked.setdefault(key, step.path)) == step.path:
            return False
        with trees.open_parent(self._reals[step.root], first) as holder:
            name = os.path.basename(first)
            os.link(name, self.plan.draft, src_dir_fd=holder, dst_dir_fd=parent, follow_symlinks=False)
        return True

    def _write(self, step: Step, wanted: Entry, parent: int) -> None:
        draft = self.plan.draft
        with trees.file_beneath(self._held.upper(step.root), step.path) as source:
            # An unguarded name for a guarded file would be a way round its guard in a later run.
            if self._links(step, os.fstat(source), parent, is_apart=step.is_guarded):
                return
            with _created(parent, draft, wanted) as target:
                trees.copy_content(source, target)
                if trees.digest(target) != wanted.digest:
                    raise OSError(errno.ESTALE, "the held file has changed since this apply began")
                if step.before and step.before.kind == "file":
                    with (
                        contextlib.suppress(OSError),
                        trees.opened(parent, os.path.basename(step.path), stat.S_IFREG) as old,
                    ):
                        trees.copy_attributes(old, target, _KEPT_ATTRIBUTES)


def refuse_conflicts(names: Sequence[str]) -> None:
    if names:
        listed = ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
        fix = "merge by hand, choose other paths, or say `--overwrite` (`overwrite=True`)"
        raise Conflict(f"nothing was done, because of changes made outside to {listed}", fix=fix, paths=tuple(names))


@contextlib.contextmanager
def _created(parent: int, name: str, entry: Entry) -> Iterator[int]:
    with trees.closing(os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)) as file:
        yield file
        _give_to(parent, name, entry)
        os.chmod(file, entry.mode)
        os.utime(file, ns=(entry.modified,) * 2)


def _give_to(parent: int, name: str, entry: Entry) -> None:
    with contextlib.suppress(PermissionError):
        os.chown(name, *entry.owner, dir_fd=parent, follow_symlinks=False)


def _duplicate(source: int, name: str, target: int, new_name: str, entry: Entry) -> None:
    try:
        os.link(name, new_name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.EMLINK, errno.ENOTSUP):
            raise
        with trees.opened(source, name, stat.S_IFREG) as old, _created(target, new_name, entry) as new:
            trees.copy_content(old, new)
            trees.copy_attributes(old, new, _KEPT_ATTRIBUTES)
