"""Remember which commits came from tasks, so that a guarded file is never trusted for being in one of those commits.

A task's commits are the ids that a repository's refs and reflogs gained while it could write there. The ids from
before are stored ahead of its first write, so this also works for a task that is still running or has crashed.
A "visit" is one task's effect on one repository, and a repository's "ledger" is the stored list of its visits.
"""

import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import msgspec

from immure import paths, state
from immure.state import locks, store
from immure.workspace.git import program
from immure.workspace.git.tips import Tips

#: How long a task's commits are remembered, which is as long as git keeps a reflog. Then they count as the user's.
REMEMBERED_DAYS = 90

_LEDGERS, _WRITERS, _ACCEPTED = "commits", "commit-writers", "accepted"
#: In a path whose change can add a commit to a repository, this matches the position where the git folder's path ends.
_IN_GIT_FOLDER = re.compile(r"(?=/(?:(?:objects|refs|logs|worktrees)(?:/|$)|(?:\w*HEAD|packed-refs)$))")
_OBJECT = re.compile(r"/objects/(?:[0-9a-f]{2}|pack|info)(?:/[^/]*)?$")
#: The most new ancestors of a task's tips that are also put in the ledger. The user may later build on any of them.
_MAX_ANCESTORS = 1000


class Visit(msgspec.Struct):
    """What one task did to the ids of one repository."""

    #: The ids that were there before the task, and that no earlier visit lists.
    before: list[str]
    brought: list[str]
    ended: float


class _Ledger(store.Versioned):
    #: The oldest first.
    visits: list[Visit]


class _Writer(store.Versioned):
    """A task that may be changing repositories. Paths are stored as digests or in hex, since they need not be text."""

    folders: list[str]
    #: For each repository that existed, its ids at the start.
    before: dict[str, list[str]]
    #: The paths that the task changed in git folders. Set only if it ended and left some of them unreadable.
    unread: tuple[str, ...] = ()


def begin(name: str, writable: Iterable[str], tips: Mapping[str, Sequence[str]]) -> None:
    """Note that `name` is about to write in these folders. `tips` has the ids of each repository that is there."""
    folders = [os.fsencode(folder).hex() for folder in writable]
    writer = _Writer(id=name, folders=folders, before={_key(folder): list(ids) for folder, ids in tips.items()})
    store.save(store.path_of(_WRITERS, name), writer, durable=False)


def end(name: str, changed: Iterable[str]) -> None:
    """Note that `name` has finished, and record its commits in each repository in which it `changed` a path."""
    if (writer := store.load(store.path_of(_WRITERS, name), _Writer)) is None:
        return
    changed = {_OBJECT.sub("/objects", path) for path in changed if _IN_GIT_FOLDER.search(path)}
    if any(map(_is_unreadable, {*changed, *_git_folders(changed)})):  # `visits` tries again later.
        writer.unread = tuple(os.fsencode(path).hex() for path in changed)
        store.save(store.path_of(_WRITERS, name), writer, durable=False)
        return
    for folder, ids in _tips_of(changed).items():
        _enter(folder, writer.before.get(_key(folder), []), ids)
    with contextlib.suppress(OSError):  # A leftover writer file only makes the guards stricter.
        os.unlink(store.path_of(_WRITERS, name))


@contextlib.contextmanager
def watching(name: str, changed: Sequence[str]) -> Iterator[None]:
    """Record the commits that an apply brings in. The apply runs within this block, and changes these paths."""
    if not any(map(_IN_GIT_FOLDER.search, changed)):
        yield
        return
    if not os.path.exists(store.path_of(_WRITERS, name)):  # An interrupted apply has stored the earlier ids.
        begin(name, _git_folders(changed), _tips_of(changed))
    try:
        yield
    finally:
        end(name, changed)


def _is_unreadable(path: str) -> bool:
    try:
        mode = os.stat(path).st_mode
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK | os.X_OK if stat.S_ISDIR(mode) else os.R_OK)


def _git_folders(changed: Iterable[str]) -> set[str]:
    return {path[: match.start()] for path in changed for match in _IN_GIT_FOLDER.finditer(path)}


def _tips_of(changed: Iterable[str]) -> dict[str, list[str]]:
    """Return the present ids of each repository that these paths belong to."""
    return {each: list(Tips(each).ids()) for each in _git_folders(changed) if os.path.isdir(f"{each}/objects")}


def visits(tips: Mapping[str, Sequence[str]]) -> dict[str, list[Visit]]:
    """Return each repository's visits, given its present ids. Those of tasks that have not finished come last."""
    # Read the writers before the ledgers, since a finishing task updates the ledgers and then removes its writer file.
    loaded = [store.load(store.path_of(_WRITERS, name), _Writer) for name in store.names(_WRITERS)] if tips else []
    writers = [writer for writer in loaded if writer]
    for writer in writers:
        if writer.unread:
            end(writer.id, [os.fsdecode(bytes.fromhex(path)) for path in writer.unread])
    found = {}
    for folder, ids in tips.items():
        found[folder] = _load(folder).visits
        for writer in writers:
            if any(paths.within(folder, os.fsdecode(bytes.fromhex(each))) for each in writer.folders):
                _add(found[folder], writer.before.get(_key(folder), []), ids)
    return found


def visits_elsewhere(folder: str, has: Callable[[str], bool]) -> list[Visit]:
    """Return the visits to other folders of the same history, from which this repository was moved or cloned.

    `has` says whether this repository has an object. Expired ledgers are removed as they are found.
    """
    found = []
    for ledger in store.load_all(_LEDGERS, _Ledger, []):
        if ledger.visits[-1].ended < time.time() - REMEMBERED_DAYS * 86400:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(store.path_of(_LEDGERS, ledger.id))
        elif ledger.id != _key(folder) and any(map(has, ledger.visits[0].before[:1] + ledger.visits[-1].brought[:5])):
            found += ledger.visits
    return found


def accept(path: str, content: bytes) -> None:
    """Note that the host has had this content at a guarded path, so the user has agreed to it."""
    os.close(os.open(f"{state.ensure(_ACCEPTED)}/{_key(path, content)}", os.O_CREAT | os.O_WRONLY, 0o600))


def is_accepted(path: str, content: bytes) -> bool:
    return os.path.exists(os.path.join(state.folder(), _ACCEPTED, _key(path, content)))


def _key(path: str, content: bytes = b"") -> str:
    return hashlib.sha256(os.fsencode(path) + b"\0" + content).hexdigest()


def _load(folder: str) -> _Ledger:
    return store.load(store.path_of(_LEDGERS, _key(folder)), _Ledger) or _Ledger(id=_key(folder), visits=[])


def _add(earlier: list[Visit], before: Sequence[str], after: Sequence[str]) -> bool:
    """Append a visit if it brought anything, and return whether it did."""
    known = {commit for visit in earlier for commit in (*visit.before, *visit.brought)}
    brought = set(after).difference(known, before)
    if brought:
        own = [commit for commit in dict.fromkeys(before) if commit not in known]
        earlier.append(Visit(own, sorted(brought), time.time()))
    return bool(brought)


def _enter(folder: str, before: Sequence[str], after: Sequence[str]) -> None:
    with locks.holding(state.ensure(_LEDGERS)):
        ledger = _load(folder)
        if not _add(ledger.visits, before, after):
            return
        visit = ledger.visits[-1]
        with contextlib.suppress(OSError):
            listing = ["rev-list", "--topo-order", f"-{_MAX_ANCESTORS}"]
            ancestors = program.on_range(listing, [f"{folder}/objects"], visit.brought, before).decode().split()
            visit.brought = sorted({*visit.brought, *ancestors})
        while ledger.visits[0].ended < time.time() - REMEMBERED_DAYS * 86400:
            forgotten = ledger.visits.pop(0)
            ledger.visits[0].before += [*forgotten.before, *set(forgotten.brought).intersection(before)]
        store.save(store.path_of(_LEDGERS, ledger.id), ledger, durable=False)
