"""Expire the originals, which are the saved files that an undo needs, by age and total size. The oldest go first."""

import contextlib
import os
import time

from immure import state
from immure.errors import ImmureError
from immure.inside.files.journal import JOURNAL, ORIGINALS
from immure.workspace import reserve, trees
from immure.workspace.held import LEFTOVERS, REPLACED, Held

KEPT_DAYS = 7
#: The limit for all ended sandboxes together. The latest sandbox's originals are kept whatever their size.
KEPT_BYTES = 10 << 30


def enter(held: Held) -> None:
    """Start the retention period of an ended sandbox's originals."""
    size = sum(_size(f"{held.folder}/{name}") for name in (ORIGINALS, LEFTOVERS, JOURNAL))
    with contextlib.suppress(ImmureError, OSError):
        marker = f"{state.ensure(state.ORIGINALS)}/{held.task}.{held.number}.{size}"
        os.close(os.open(marker, os.O_CREAT | os.O_WRONLY, 0o600))


def _size(top: str) -> int:
    places = [top, *(f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names)]
    total = 0
    for path in places:
        with contextlib.suppress(OSError):
            total += os.lstat(path).st_blocks * 512
    return total


def prune() -> None:
    """Remove expired originals. Held changes, and the backups of applied ones, are left for `immure prune`."""
    folder = os.path.join(state.folder(), state.ORIGINALS)
    try:
        names = sorted(
            name for name in os.listdir(folder) if name.count(".") == 2 and name.rpartition(".")[2].isdigit()
        )
    except FileNotFoundError:
        return
    total = sum(int(name.rpartition(".")[2]) for name in names)
    for name in names:  # Ids sort by age.
        task, number, size = name.split(".")
        with contextlib.suppress(ImmureError, OSError, ValueError):  # In use, or already removed by another run.
            is_old = time.time() - os.path.getmtime(f"{folder}/{name}") > KEPT_DAYS * 86400
            if not is_old and (total <= KEPT_BYTES or name == names[-1]):
                return
            _expire(Held(task, int(number)))
            os.unlink(f"{folder}/{name}")
            total -= int(size)


def _expire(held: Held) -> None:
    if not held.exists:
        return
    with held.locked():
        with contextlib.suppress(FileNotFoundError):
            os.unlink(f"{held.folder}/{JOURNAL}")
        for name in (ORIGINALS, LEFTOVERS):
            trees.remove(f"{held.folder}/{name}")
        if set(os.listdir(held.folder)) <= {"notes.json", REPLACED, reserve.NAME}:
            held.remove()
