"""Replace, open and remove saved states, so that a crash at any moment leaves the last one whole.

A save fills a new folder, syncs it, and then replaces the state's manifest. Whoever writes or reads such a folder holds
its lock, so one that is neither locked nor named by a manifest is left over. A short lock on the folder of all states
orders the changes to manifests.
"""

import contextlib
import os
from collections.abc import Collection, Iterator

from immure import state
from immure.errors import ImmureError
from immure.inside.core import linux
from immure.record.tasks import MAX_NAME_LENGTH, is_plain
from immure.runtime.housekeeping import remove_tree
from immure.state import locks, saved, store
from immure.state.saved import SavedState
from immure.text import clipped, did_you_mean


def require_name(name: str) -> None:
    if not is_plain(name):
        raise ImmureError(
            f"`{clipped(name, 80)}` cannot name a saved state",
            fix=f"use up to {MAX_NAME_LENGTH} letters, digits, `.`, `_` and `-`, with a letter or a digit first",
        )


def _missing(name: str) -> ImmureError:
    problem = f"no state is saved as `{name}`{did_you_mean(name, saved.names_in())}"
    return ImmureError(problem, fix="`immure saved` lists them")


def find(name: str) -> SavedState:
    require_name(name)
    if found := saved.load(name):
        return found
    raise _missing(name)


def is_free(name: str, own: Collection[str]) -> bool:
    """Return whether a name has no state, or one whose id is among the `own` ones."""
    try:
        present = saved.load(name)
    except ImmureError:
        return False
    return present is None or present.id in own


def require_free(name: str, own: Collection[str]) -> None:
    if not is_free(name, own):
        raise ImmureError(
            f"the saved state `{name}` is not this sandbox's own, and would be lost",
            fix=f"save it under another name, or add `--replace`, or run `immure saved remove {name}`",
        )


@contextlib.contextmanager
def new_save(name: str, *, sweeps: bool = True) -> Iterator[str]:
    """Provide the empty folder of a new save. Unless it is committed within the block, it is removed again.

    With `sweeps`, what is left of other names' saves is removed first, which takes longer the more states there are.
    """
    saved.clear_remains(remove_tree, None if sweeps else name)
    with contextlib.ExitStack() as stack:
        stack.callback(saved.clear_remains, remove_tree, name)
        with saved.locked():
            folder = os.path.realpath(state.ensure(saved.FOLDER, name, os.urandom(6).hex()))
            stack.enter_context(locks.holding(folder))
        yield folder


def commit(new: SavedState, own: Collection[str] | None) -> None:
    """Make a save the current state of its name. It may replace only an `own` state, or with None any."""
    with locks.holding(saved.path_of(new.name), shared=True) as folder:
        linux.syncfs(folder)  # One call covers every file, even those that subordinate ids own.
    with saved.locked():
        if own is not None:
            require_free(new.name, own)
        store.save(saved.path_of(new.name, saved.MANIFEST), new, durable=True)


@contextlib.contextmanager
def opened(name: str) -> Iterator[SavedState]:
    """Provide a state, whose files stay for the block even if it is removed or replaced meanwhile.

    Readers take turns, since a file that is closed to its owner has another mode while it is read.
    """
    with contextlib.ExitStack() as stack:
        found, wanted = None, find(name)
        stack.callback(saved.clear_remains, remove_tree, name)
        while found != wanted:
            found = wanted
            with contextlib.suppress(FileNotFoundError):  # It has just been replaced, or else it is damaged.
                stack.enter_context(locks.holding(saved.path_of(name, found.id)))
            wanted = find(name)
        yield wanted


def remove(name: str) -> None:
    """Remove a state, even one that is damaged or of a later format. A sandbox that started from it is not affected."""
    require_name(name)
    with saved.locked():
        try:
            os.unlink(saved.path_of(name, saved.MANIFEST))
            with locks.holding(saved.path_of(name), shared=True) as folder:
                os.fsync(folder)  # Or a power cut could bring back the manifest, without the files.
        except FileNotFoundError:
            raise _missing(name) from None
        except OSError as error:
            raise ImmureError(f"cannot remove {saved.path_of(name)}: {error.strerror}") from None
    saved.clear(name, remove_tree)
