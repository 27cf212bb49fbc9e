"""One sandbox's held changes: the upper layers of its review workspace, and what is needed to judge them later."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import msgspec

from immure.errors import HostUnsupported, ImmureError, name_shortage
from immure.record import state, store
from immure.walls.plan import Overlay
from immure.workspace import trees

T = TypeVar("T")

FORMAT_VERSION = 1
#: In `Notes.seen`, for a path that is known to have changed outside.
CHANGED, DELETED = "changed", "deleted"


class Notes(msgspec.Struct, kw_only=True):
    format: int = FORMAT_VERSION
    #: The real folders: the workspace, and then its git folder if that lies elsewhere.
    roots: list[str]
    #: Nanoseconds. A real file whose status changed later has changed outside, unless `seen` says otherwise.
    began: int
    #: For finding the guarded paths: the caller's HOME, `core.hooksPath`, the folders to survey, and others to guard.
    home: str
    hooks_path: str | None
    surveyed: list[str]
    protected: list[str]
    #: Of each layer over the task, from the root in: the agent, tools and rules that later decisions must pass.
    policies: list[dict[str, Any]] = []
    #: By real path: its change time, or None for its absence, when it was last known not to have changed outside.
    #: While a backup is being linked to it, which moves that time, it is its `signature`.
    seen: dict[str, int | str | None] = {}
    #: By real path: the stamp of the held file that has been applied there.
    applied: dict[str, str] = {}
    #: The real path of the repository's index, and what that had staged when it was last known not to have changed.
    index: str | None = None
    staged: str | None = None
    is_quarantined: bool = False


def save(path: str, value: object, *, durable: bool) -> None:
    # Not msgspec's encoder, which refuses the lone surrogates that stand for bytes in a name.
    store.write(path, json.dumps(msgspec.to_builtins(value, enc_hook=str)).encode(), durable=durable)


def load(path: str, model: type[T]) -> T:
    try:
        with open(path, "rb") as file:
            data = json.load(file)
        if data["format"] != FORMAT_VERSION:
            raise ImmureError(f"{path}: unknown format {data['format']}", fix="upgrade immure")
        return msgspec.convert(data, model)
    except (OSError, ValueError, LookupError, TypeError) as error:
        name_shortage(error)
        raise ImmureError(f"{path} cannot be read, or is damaged") from None


class Held:
    def __init__(self, task: str, number: int) -> None:
        """`number` is that of the sandbox that began them. It stays the same through rollbacks."""
        self.task, self.number = task, number
        self.folder = os.path.join(os.path.realpath(state.folder()), state.HELD, task, str(number))

    @classmethod
    def of(cls, task: str) -> list[Self]:
        try:
            names = os.listdir(os.path.join(state.folder(), state.HELD, task))
        except FileNotFoundError:
            return []
        return [each for number in sorted(map(int, filter(str.isdigit, names))) if (each := cls(task, number)).exists]

    @property
    def exists(self) -> bool:
        return os.path.exists(f"{self.folder}/notes.json")

    def read(self) -> Notes:
        return load(f"{self.folder}/notes.json", Notes)

    def write(self, notes: Notes, *, durable: bool = True) -> None:
        save(f"{self.folder}/notes.json", notes, durable=durable)

    def upper(self, index: int) -> str:
        return f"{self.folder}/upper-{index}"

    def create(self, notes: Notes) -> None:
        for root in notes.roots:
            if os.path.commonpath([root, self.folder]) == root:
                problem = f"changes to {root} cannot be held in {state.folder()}, which lies within it"
                raise HostUnsupported(problem, fix="set IMMURE_HOME to a folder outside the workspace")
        state.ensure(state.HELD, self.task, str(self.number))
        try:
            os.setxattr(self.folder, "user.immure", b"")
        except OSError as error:
            raise HostUnsupported(
                f"changes cannot be held in {state.folder()}, which takes no extended attributes: {error.strerror}",
                fix="set IMMURE_HOME to a folder on ext4, XFS or btrfs",
            ) from None
        self.write(notes, durable=False)

    def make_uppers(self, roots: list[str]) -> None:
        for index, root in enumerate(roots):
            if not os.path.isdir(upper := self.upper(index)):
                os.mkdir(upper)
                os.chmod(upper, os.stat(root).st_mode & 0o3777)  # The view's top folder has its upper's mode.

    def overlays(self, roots: list[str], sandbox: int) -> tuple[Overlay, ...]:
        """For one mounting. The kernel uses each work folder only once."""
        self.make_uppers(roots)
        found = [Overlay(root, self.upper(n), f"{self.folder}/work-{sandbox}-{n}") for n, root in enumerate(roots)]
        for overlay in found:
            os.mkdir(overlay.work, 0o700)
        return tuple(found)

    def take_next(self) -> None:
        """Put each `next-upper` in the place of its upper layer."""
        for name in os.listdir(self.folder):
            if name.startswith("next-"):
                os.rename(present := f"{self.folder}/{name[5:]}", f"{self.folder}/last-{name[5:]}")
                os.rename(f"{self.folder}/{name}", present)

    def clear(self, *prefixes: str) -> None:
        for name in os.listdir(self.folder) if os.path.isdir(self.folder) else ():
            if name.startswith(prefixes):
                trees.remove(f"{self.folder}/{name}")

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{self.folder}/notes.json")
        trees.remove(self.folder)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(self.folder))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Held by a sandbox for as long as it runs, and by whoever applies, undoes or discards."""
        handle = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"the changes of task {self.task} are in use: by its sandbox, or by another command"
                raise ImmureError(problem, fix=f"wait, or end it with `immure stop {self.task}`") from None
            try:
                yield
            finally:
                fcntl.flock(handle, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.
        finally:
            os.close(handle)
