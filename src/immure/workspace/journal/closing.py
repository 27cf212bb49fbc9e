"""Complete a journal after its file broker has exited, even if the broker died before writing every outcome."""

import contextlib
import os
import stat

from immure.inside.files.journal import MOUNT_POINT
from immure.workspace import trees
from immure.workspace.journal import live_changes
from immure.workspace.journal.reader import JournalReader, is_git_index


def remove_mount_points(journal: JournalReader) -> None:
    """Remove the links that served as mount points for held files. The journal records their paths as missing."""
    for path, history in journal.histories.items():
        if (history.is_open or history.after is None) and os.path.islink(path):
            with contextlib.suppress(OSError), trees.open_real_parent(path) as parent:
                if os.readlink(os.path.basename(path), dir_fd=parent) == MOUNT_POINT:
                    os.unlink(os.path.basename(path), dir_fd=parent)


def conclude(journal: JournalReader) -> None:
    """Journal every unknown outcome of an ended sandbox, so that any later change to a path is the user's."""
    with live_changes.unlocked_folders(journal) as modes:
        unsure = live_changes.infer_outcomes(journal, modes)
    for path in unsure:
        journal.histories[path].is_open = False
    for path, history in journal.histories.items():
        if is_git_index(path) and history.after and stat.S_ISREG(history.after.mode):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(live_changes.final_index(journal, path))
            with contextlib.suppress(OSError), trees.real_file(path) as index:
                _keep(index, live_changes.final_index(journal, path))
    if unsure:
        journal.append(["after", path, journal.histories[path].after] for path in unsure)


def _keep(file: int, place: str) -> None:
    with trees.closing(os.open(place, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as copy:
        os.sendfile(copy, file, 0, min(os.fstat(file).st_size, 256 << 20))
