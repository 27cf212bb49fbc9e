"""Checkpoints: copies of all that a sandbox has written to its private folders, its image and its review workspace."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from immure.errors import ImmureError
from immure.record import state
from immure.walls.container import Cell
from immure.walls.plan import Scratch
from immure.walls.view import COPIES
from immure.workspace import steward, trees

FOLDER = "checkpoints"
#: The name of what a sandbox has written over its image.
LAYER = "layer"


class Checkpoint:
    """A sandbox's files at one moment. It lasts until its task ends, or until `discard`."""

    def __init__(self, task: str) -> None:
        self.id = os.urandom(5).hex()
        self._task = task
        self._folder = os.path.join(os.path.realpath(state.ensure(state.HELD, task, FOLDER)), self.id)
        #: The real folders whose held changes it has.
        self._roots: tuple[str, ...] = ()
        #: Whether its files may belong to subordinate ids.
        self._has_owners = False

    def discard(self) -> None:
        """Free its room on the disk."""
        steward.remove(self._folder)

    def _copy(self, source: int, name: str, target: int) -> None:
        if self._has_owners:
            steward.current().copy(source, name, target)
        else:
            trees.Copier(target).copy_one(source, name, name)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.id} of task {self._task}>"


def _private_names(cell: Cell) -> list[str]:
    return [step.name for step in cell.plan.mounts if isinstance(step, Scratch) and step.name != COPIES]


@contextlib.contextmanager
def _copying(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        place = f"{error.filename}: " if isinstance(error.filename, str) else ""
        raise ImmureError(f"cannot {what}: {place}{error.strerror}") from None


def take(mark: Checkpoint, cell: Cell, *, with_held: bool = True) -> None:
    """The workload is paused meanwhile."""
    overlays = cell.plan.overlays if with_held else ()
    mark._roots = tuple(overlay.real for overlay in overlays)
    mark._has_owners = bool(cell.plan.capabilities)
    with (
        _copying("copy the sandbox's files"),
        contextlib.ExitStack() as undo,
        cell.handle("scratch") as scratch,
        cell.paused(),
    ):
        if scratch is None:
            raise cell.gone()
        os.mkdir(mark._folder, 0o700)
        undo.callback(mark.discard)
        with trees.open_real(mark._folder) as target:
            for name in _private_names(cell):
                mark._copy(scratch, name, target)
            for index, overlay in enumerate(overlays):
                with trees.open_real(os.path.dirname(overlay.upper)) as holder:
                    trees.Copier(target).copy_one(holder, os.path.basename(overlay.upper), f"upper-{index}")
            if cell.plan.image:
                with trees.open_real(os.path.dirname(cell.plan.image.upper)) as holder:
                    mark._copy(holder, LAYER, target)
        undo.pop_all()


def require_usable(mark: object, task: str, roots: Sequence[str]) -> None:
    if not isinstance(mark, Checkpoint):
        raise TypeError("expected what `checkpoint` returned")
    if mark._task != task or mark._roots != tuple(roots):
        raise ImmureError(f"checkpoint {mark.id} is of another task or another workspace")
    if not os.path.isdir(mark._folder):
        raise ImmureError(f"checkpoint {mark.id} has been discarded")


def restore_held(mark: Checkpoint, folder: str, prefix: str) -> None:
    """Into `folder`, as `prefix`upper-0 and so on."""
    with (
        _copying("restore the held changes"),
        trees.open_real(mark._folder) as source,
        trees.open_real(folder) as target,
    ):
        for index in range(len(mark._roots)):
            trees.Copier(target).copy_one(source, f"upper-{index}", f"{prefix}upper-{index}")


def restore_layer(mark: Checkpoint, folder: str) -> None:
    with _copying("restore the image's layer"), trees.open_real(mark._folder) as source, trees.open_real(folder) as to:
        mark._copy(source, LAYER, to)


def restore_private(mark: Checkpoint, cell: Cell) -> None:
    """Into a sandbox in which nothing has run yet."""
    with _copying("restore the private files"), trees.open_real(mark._folder) as source:
        for name in set(_private_names(cell)).intersection(os.listdir(source)):
            mark._copy(source, name, cell.handles["scratch"])
