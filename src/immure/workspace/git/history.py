"""Tell whether a file's content was already in a repository's history before a workload began, and came from no task.

The ids of the commits are noted first. A workload can then rewrite every object, but it cannot make other content
hash to those ids, and each tag, commit and tree on the way from one of them to a file is checked against its hash.
A "question" is one call of `History.has`.
"""

import contextlib
import heapq
import os
import re
import threading
import time
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from immure.errors import HostUnsupported
from immure.workspace.git import objects, program, provenance
from immure.workspace.git.tips import Tips

SECONDS_PER_QUESTION = 3.0
#: Once questions have taken this long in all, every answer is no.
SECONDS_IN_ALL = 60.0

_FILE_MODES, _LINK_MODE, _TREE_MODE = (0o100644, 0o100755), 0o120000, 0o40000
#: Repositories after these first few do not keep their git running between questions.
_MAX_PROCESSES = 8
#: How many bytes of trees each of those repositories keeps.
_MAX_CACHE_BYTES = 32 << 20

_COMMIT = re.compile(rb"tree ([0-9a-f]{40,64})\n((?:parent [0-9a-f]{40,64}\n)*+)")
_COMMIT_TIME = re.compile(rb"^committer [^\n>]*+> ([0-9]{1,18}) ", re.MULTILINE)
_TAG = re.compile(rb"object ([0-9a-f]{40,64})\n")
_TREE_ENTRY = re.compile(rb"([0-7]{1,7}) ([^\0]++)\0")


class _Question(NamedTuple):
    names: list[bytes]
    #: The blob contents that count as a match. See `_stored_forms`.
    forms: list[bytes]
    mode: int
    counts_tasks: bool
    deadline: float


class _Commit(NamedTuple):
    tree: str
    parents: list[str]
    time: int


class History:
    """The commits that some repositories had when this object was created. It is thread-safe."""

    def __init__(self, git_folders: Iterable[str]) -> None:
        """Note the commits of each repository, given the real path of its common folder. No program is run."""
        #: The ids that each repository's refs and reflogs had.
        self.tips = {folder: list(dict.fromkeys(Tips(folder).ids())) for folder in git_folders}
        visits = provenance.visits(self.tips)
        self._repositories = [_Repository(folder, ids, visits[folder]) for folder, ids in self.tips.items() if ids]
        self._seconds_left = SECONDS_IN_ALL
        self._lock = threading.Lock()

    def has(self, path: str, content: bytes, mode: int, *, counts_tasks: bool = False) -> bool:
        """Return whether one of those commits, or an ancestor, has this content and git mode at this path.

        The path is relative to the work tree. What a task brought in is left out, unless `counts_tasks` is set.
        The answer is no if git is missing, fails or takes too long.
        """
        if mode not in (*_FILE_MODES, _LINK_MODE) or len(content) > objects.MAX_OBJECT_BYTES:
            return False
        with self._lock:
            began = time.monotonic()
            deadline = began + min(SECONDS_PER_QUESTION, self._seconds_left)
            try:
                names = os.fsencode(path).split(b"/")
                return self._search(_Question(names, _stored_forms(content, mode), mode, counts_tasks, deadline))
            finally:
                self._seconds_left -= time.monotonic() - began

    def close(self) -> None:
        """End the git processes. Every later answer is no."""
        with self._lock:
            while self._repositories:
                self._repositories.pop().release()

    def _search(self, question: _Question) -> bool:
        for position, repository in enumerate(self._repositories):
            if time.monotonic() >= question.deadline:
                break
            try:
                with contextlib.suppress(OSError, HostUnsupported):
                    if repository.has(question):
                        return True
            finally:
                if position >= _MAX_PROCESSES:
                    repository.release()
        return False


def _stored_forms(content: bytes, mode: int) -> list[bytes]:
    """Return the blobs that git could have checked out as this content.

    git converts every line ending or none. Carriage returns on chosen lines could change what a script does.
    """
    with_line_feeds = content.replace(b"\r\n", b"\n")
    if mode != _LINK_MODE and with_line_feeds != content and with_line_feeds.replace(b"\n", b"\r\n") == content:
        return [content, with_line_feeds]
    return [content]


class _Repository:
    """One repository's history, which is read only as far as the questions need."""

    def __init__(self, common_folder: str, tips: Sequence[str], visits: Sequence[provenance.Visit]) -> None:
        self._common, self._tips, self._visits = common_folder, tips, visits
        self._has_all_visits = False
        self._algorithm = program.ALGORITHMS[len(tips[0])]
        self._reader = objects.ObjectReader(f"{common_folder}/objects", self._algorithm)
        self._commits: dict[str, _Commit | None] = {}
        self._trees: dict[str, bytes] = {}
        self._cached_bytes = 0

    def has(self, question: _Question) -> bool:
        blobs = [objects.object_id(self._algorithm, b"blob", form) for form in question.forms]
        wanted = {(question.mode, blob) for blob in blobs if self._reader.read(blob, question.deadline)}

        def any_has_it(commits: Iterable[_Commit | None]) -> bool:
            searched: set[tuple[str, int]] = set()
            trees = (commit.tree for commit in commits if commit)
            return any(self._look_up(tree, question.names, searched, question.deadline) in wanted for tree in trees)

        if not wanted:
            return False
        if question.counts_tasks:
            return any_has_it(self._ancestry(self._tips, (), question.deadline))
        if not self._has_all_visits:
            others = provenance.visits_elsewhere(self._common, lambda each: bool(self._commit(each, question.deadline)))
            self._visits = sorted([*others, *self._visits], key=lambda visit: visit.ended)
            self._has_all_visits = True
        # If a task's commit has the content, the user's later commits inherit it. So only earlier ones count.
        own: list[str] = []
        for visit in self._visits:
            own = [*visit.before, *own]
            if any_has_it(self._commit(each, question.deadline) for each in visit.brought):
                break
        else:
            own = [*self._tips, *own]
        brought = {commit for visit in self._visits for commit in visit.brought}
        return any_has_it(self._ancestry(own, brought, question.deadline))

    def release(self) -> None:
        """End the git process and drop the cached trees. A later question starts git again."""
        self._reader.close()
        self._trees.clear()
        self._cached_bytes = 0

    def _ancestry(self, tips: Sequence[str], barred: Container[str], deadline: float) -> Iterator[_Commit]:
        """Yield the tips, and then their ancestors from the newest. No `barred` commit is yielded or passed through."""
        # An ancestor's heap key is its child's time, negated. No time has more than 18 digits, so the tips sort first.
        waiting = [(position - 10**19, tip) for position, tip in enumerate(tips)]
        seen: set[str] = set()
        while waiting and time.monotonic() < deadline:
            _, wanted = heapq.heappop(waiting)
            if wanted not in seen and wanted not in barred and (commit := self._commit(wanted, deadline)):
                yield commit
                for parent in commit.parents:
                    heapq.heappush(waiting, (-commit.time, parent))
            seen.add(wanted)

    def _commit(self, wanted: str, deadline: float) -> _Commit | None:
        """Return the commit that has this id, or that a tag with this id leads to."""
        if wanted not in self._commits:
            self._commits[wanted] = self._read_commit(wanted, deadline)
        return self._commits[wanted]

    def _read_commit(self, wanted: str, deadline: float) -> _Commit | None:
        while program.ALGORITHMS.get(len(wanted)) == self._algorithm and (found := self._reader.read(wanted, deadline)):
            if found.kind == b"commit" and (commit := _COMMIT.match(found.body)):
                committed = _COMMIT_TIME.search(found.body)
                parents = commit[2].decode().split()[1::2]
                return _Commit(commit[1].decode(), parents, int(committed[1]) if committed else 0)
            if found.kind != b"tag" or not (tag := _TAG.match(found.body)):
                break
            wanted = tag[1].decode()
        return None

    def _look_up(
        self, root: str, names: list[bytes], searched: set[tuple[str, int]], deadline: float
    ) -> tuple[int, str] | None:
        """Return the mode and id at a path. None if it is missing, or lies beneath a tree in `searched`."""
        entry: tuple[int, str] | None = (_TREE_MODE, root)
        for depth, name in enumerate(names):
            if entry is None or entry[0] != _TREE_MODE or (entry[1], depth) in searched:
                return None
            tree = entry[1]
            searched.add((tree, depth))
            entry = _entry_of(self._tree(tree, deadline), name, len(tree) // 2)
        return entry

    def _tree(self, wanted: str, deadline: float) -> bytes:
        """Return a tree's body, or nothing if the tree cannot be trusted."""
        if wanted in self._trees:
            return self._trees[wanted]
        found = self._reader.read(wanted, deadline)
        if found is None or found.kind != b"tree":
            return b""
        if self._cached_bytes + len(found.body) <= _MAX_CACHE_BYTES:
            self._trees[wanted] = found.body
            self._cached_bytes += len(found.body)
        return found.body


def _entry_of(tree: bytes, name: bytes, hash_length: int) -> tuple[int, str] | None:
    """Return the mode and id that a tree gives a name."""
    if b" %s\0" % name not in tree:
        return None
    offset = 0
    while entry := _TREE_ENTRY.match(tree, offset):
        offset = entry.end() + hash_length
        if entry[2] == name:
            return int(entry[1], 8), tree[entry.end() : offset].hex()
    return None
