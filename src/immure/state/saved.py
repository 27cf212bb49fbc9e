"""The list of saved states, which are sandboxes' files that are kept under a name. `runtime/saved` makes and uses them.

saved/NAME/state.json    the `SavedState`; every later format keeps this file and its `format`
saved/NAME/ID/           the folder of one save, of which `state.json` names the current one
saved/NAME/ID/image-HEX  an empty file that keeps an image in the cache
"""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import msgspec

from immure import state
from immure.errors import ImmureError
from immure.state import locks, store

FOLDER, MANIFEST, IMAGE_MARK = "saved", "state.json", "image-"
FORMAT_VERSION = 1


class SavedState(store.Versioned, kw_only=True):
    """A sandbox's files, policy and labels, as they were at one save. Each save has a new `id`."""

    format: int = FORMAT_VERSION
    name: str
    #: The task that was saved.
    task: str
    #: The time of the save, in UTC.
    created: str
    #: The bytes that its files take on the disk, without its image.
    size: int
    labels: list[str]
    #: The host's folder that was its workspace, if any.
    workspace: str | None
    #: The id of its image, if any.
    image: str | None
    #: The name of the server's key for which the task ran, if any.
    owner: str | None = None
    #: Whatever JSON the saver wanted to keep with it.
    metadata: dict[str, Any] = msgspec.field(default_factory=dict)


def path_of(*parts: str) -> str:
    return os.path.join(os.path.realpath(state.folder()), FOLDER, *parts)


def names_in(*parts: str) -> list[str]:
    try:
        return sorted(os.listdir(path_of(*parts)))
    except (FileNotFoundError, NotADirectoryError):
        return []


def damaged(name: str, problem: str) -> ImmureError:
    return ImmureError(
        f"the saved state `{name}` is damaged: {problem}",
        fix=f"copy what you need from {path_of(name)}, and then run `immure saved remove {name}`",
    )


def load(name: str) -> SavedState | None:
    """Return the state that has a name, or None. Raises if it is damaged, or in a format of a later release."""
    found = store.load(path_of(name, MANIFEST), SavedState, version=FORMAT_VERSION)
    if found and (found.name != name or not found.id.isalnum()):
        raise damaged(name, f"its {MANIFEST} is not its own")
    return found


def entries(errors: list[ImmureError]) -> list[SavedState]:
    """Return every saved state, by name. One that cannot be read does not hide the others: it is added to `errors`."""
    found = []
    for name in names_in():
        try:
            if os.path.isdir(path_of(name)) and (each := load(name)):
                found.append(each)
        except ImmureError as error:
            errors.append(error)
    return found


def images() -> dict[str, str]:
    """Return the id of each image that a saved state needs, with that state's name.

    This counts a save that is under way, and a state that cannot be read.
    """
    return {
        f"sha256:{file.removeprefix(IMAGE_MARK)}": name
        for name in names_in()
        for save in names_in(name)
        for file in names_in(name, save)
        if file.startswith(IMAGE_MARK)
    }


def locked() -> contextlib.AbstractContextManager[int]:
    """Hold the lock that orders the changes to all manifests."""
    return locks.holding(state.ensure(FOLDER))


def clear_remains(remove_tree: Callable[[str], None], only: str | None = None) -> None:
    """Remove what is left of saves that were replaced, removed or cut short. What fails now is tried again later."""
    for name in [only] if only else names_in():
        present = names_in(name)
        if len(present) != 2 or MANIFEST not in present:
            with contextlib.suppress(ImmureError, OSError):
                clear(name, remove_tree)


def clear(name: str, remove_tree: Callable[[str], None]) -> None:
    """Remove each save of a state that is neither its current one nor locked by a reader or a writer."""
    with contextlib.ExitStack() as stack:
        unused = []
        with locked():
            current = load(name)
            for each in set(names_in(name)) - {MANIFEST, current and current.id}:
                if not os.path.isdir(path := path_of(name, each)):
                    os.unlink(path)  # The draft of a manifest.
                    continue
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    stack.enter_context(locks.holding(path, wait=False))
                    unused.append(path)
        for path in unused:
            remove_tree(path)
    with locked(), contextlib.suppress(OSError):
        os.rmdir(path_of(name))
