"""Choose the files that a `COPY` or an `ADD` takes from a context, and read nothing outside it.

A link in a source's path is followed as if the context were the root, and a link within a folder is copied as a link.
Links are only ever read here: every path is then opened with the kernel refusing them, so a race gains nothing.
"""

import contextlib
import hashlib
import os
import posixpath
import re
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple, Self

from immure import text
from immure.images.dockerfile import digests
from immure.images.dockerfile.files import open_beneath
from immure.images.dockerfile.ignore import IgnoreRules, Verdict
from immure.images.dockerfile.plan import Copy, DockerfileError
from immure.images.dockerfile.syntax import blaming
from immure.images.dockerfile.wildcards import Wildcards

#: The most that one instruction may look at or take.
MAX_ENTRIES = 500_000
MAX_BYTES = 32 << 30
MAX_DEPTH = 128

_MAX_LINKS = 40
_MAX_PATH = 4096
_BLOCK = 1 << 20
#: Opens a name itself, even if it is a link or a device, and gives no access to its content.
_PLACE = os.O_PATH | os.O_NOFOLLOW


class Entry(NamedTuple):
    """A regular file, a folder, a link or a FIFO."""

    #: Its path within its source, which is empty for the source itself.
    path: str
    #: Its path within the context, which has no link in it.
    real_path: str
    status: os.stat_result
    link: str | None = None
    #: The SHA-256 of a regular file.
    digest: str | None = None


class Source(NamedTuple):
    """One match of a source's pattern."""

    name: str
    #: The source itself, and then everything in it, with each folder before its content.
    entries: list[Entry]

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.entries[0].status.st_mode)


class Selection(NamedTuple):
    sources: list[Source]
    #: Covers names, kinds, modes, links and content. It does not cover times or owners.
    digest: str


class _Place(NamedTuple):
    path: str
    status: os.stat_result
    verdict: Verdict


class Context:
    """A build's folder. With `dockerfile`, what that file's `.dockerignore` names is not in it.

    Nor is a path, relative to the folder, for which `leave_out` is true. `tick` is called often, and can raise.
    """

    def __init__(
        self,
        folder: str,
        *,
        dockerfile: str | None = None,
        leave_out: Callable[[str], bool] = lambda path: False,
        tick: Callable[[], None] = lambda: None,
    ) -> None:
        self.rules = IgnoreRules.of(folder, dockerfile) if dockerfile else IgnoreRules()
        self.leave_out, self.tick = leave_out, tick
        self._known = digests.KnownDigests()
        try:
            self.root = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        except OSError as error:
            raise DockerfileError(f"cannot use {text.escape_controls(folder)} as a context: {error.strerror}") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.root)

    def select(self, copy: Copy) -> Selection:
        """Find a step's sources. As in Docker, a pattern with a wildcard may match nothing."""
        search, sources, summary = _Search(self), [], hashlib.sha256()
        with blaming(copy.origin):
            for pattern in copy.paths:
                for name, found in search.sources(pattern):
                    sources.append(Source(name, [self._with_digest(entry) for entry in found]))
        for source in sources:
            rows = [(entry.path, entry.status.st_mode, entry.link, entry.digest) for entry in source.entries]
            summary.update(ascii((source.name, rows)).encode())
        self._known.save()
        return Selection(sources, summary.hexdigest())

    @contextlib.contextmanager
    def open(self, entry: Entry) -> Iterator[IO[bytes]]:
        """Provide a private copy of a regular file, which is certain to have the content that was digested."""
        with tempfile.SpooledTemporaryFile(8 * _BLOCK, dir=digests.folder()) as copy:
            try:
                if self._read(entry, copy.write) != entry.digest:
                    self._known.forget(entry.status)
                    raise ValueError(f"{entry.real_path} changed during the build")
            except ValueError as error:
                raise DockerfileError(text.escape_controls(str(error)), fix="build again") from None
            copy.seek(0)
            yield copy

    def _with_digest(self, entry: Entry) -> Entry:
        if not stat.S_ISREG(entry.status.st_mode):
            return entry
        if not (digest := self._known.get(entry.status)):
            read_at = time.time()
            digest = self._read(entry, lambda block: None)
            self._known.put(entry.status, digest, read_at)
        return entry._replace(digest=digest)

    def _read(self, entry: Entry, take: Callable[[bytes], object]) -> str:
        digest, left = hashlib.sha256(), entry.status.st_size
        with _reading(entry.real_path), open_beneath(self.root, entry.real_path) as file:
            status = os.fstat(file)
            is_same = os.path.samestat(status, entry.status) and stat.S_ISREG(status.st_mode) and status.st_size == left
            while is_same and left and (block := os.read(file, min(left, _BLOCK))):
                self.tick()
                digest.update(block)
                take(block)
                left -= len(block)
        if left or not is_same:
            raise ValueError(f"{entry.real_path} changed during the build")
        return digest.hexdigest()


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {path or '.'} in the context: {error.strerror}") from None


class _Search:
    """Finds the sources of one instruction, within its limits. Raises ValueError."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._top = _Place("", os.fstat(context.root), context.rules.top)
        self._entries = self._bytes = 0

    def sources(self, pattern: str) -> Iterator[tuple[str, list[Entry]]]:
        """Yield the name and the entries of each match."""
        if len(pattern) > _MAX_PATH:
            raise ValueError(f"a source is longer than {_MAX_PATH} characters")
        clean = posixpath.normpath(f"/{pattern}").lstrip("/")
        has_wildcard = _has_wildcard(clean)
        for path in self._matches(clean) if has_wildcard else [clean]:
            if (place := self._resolve(path)) and (entries := self._walk(place, "")):
                yield posixpath.basename(path), entries
            elif not has_wildcard:
                raise ValueError(f"`{pattern}` is not in the context{self._why_absent(pattern)}")

    def _why_absent(self, pattern: str) -> str:
        if posixpath.normpath(pattern).startswith(".."):
            return ", and nothing outside the context can be copied"
        with contextlib.suppress(OSError), open_beneath(self._context.root, pattern.strip("/"), _PLACE) as place:
            if stat.S_ISLNK(os.fstat(place).st_mode):
                return ": it is a link, and leads to nothing in the context"
            return ": it is ignored, hidden or a socket"
        return ""

    def _matches(self, pattern: str) -> list[str]:
        found = [""]
        for part in pattern.split("/"):
            wildcards = Wildcards([part], "path")
            found = [
                posixpath.join(path, name)
                for path in found
                if (folder := self._resolve(path)) and stat.S_ISDIR(folder.status.st_mode)
                for name, _ in self._list(folder)
                if wildcards.matches(name)
            ]
        return found

    def _resolve(self, path: str) -> _Place | None:
        """Follow a path and its links within the context. Returns None if it leads to nothing that a build sees."""
        trail, pending, links = [self._top], path.split("/")[::-1], 0
        while pending:
            if (name := pending.pop()) == "..":
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                if not (place := self._child(trail[-1], name, self._status(posixpath.join(trail[-1].path, name)))):
                    return None
                if not stat.S_ISLNK(place.status.st_mode):
                    trail.append(place)
                    continue
                if (links := links + 1) > _MAX_LINKS:
                    raise ValueError(f"{path} leads through too many links")
                target = self._link(place.path)
                trail = trail[:1] if target.startswith("/") else trail
                pending += target.split("/")[::-1]
        return trail[-1]

    def _child(self, folder: _Place, name: str, status: os.stat_result | None) -> _Place | None:
        """Return a name in a folder, unless neither it nor anything in it is part of the context."""
        if status is None or stat.S_ISSOCK(status.st_mode):
            return None
        path, verdict = f"{folder.path}/{name}".lstrip("/"), self._context.rules.judge(folder.verdict, name)
        is_absent = verdict.hides_all_beneath if stat.S_ISDIR(status.st_mode) else verdict.is_ignored
        return None if is_absent or self._context.leave_out(path) else _Place(path, status, verdict)

    def _walk(self, place: _Place, path: str) -> list[Entry]:
        mode = place.status.st_mode
        if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            raise ValueError(f"{place.path} is a device, which cannot be copied; name it in .dockerignore")
        entries = [Entry(path, place.path, place.status, self._link(place.path) if stat.S_ISLNK(mode) else None)]
        if not stat.S_ISDIR(mode):
            self._bytes += place.status.st_size
            if self._bytes > MAX_BYTES:
                raise ValueError(f"its sources are larger than {text.size(MAX_BYTES)}")
            return entries
        if place.path.count("/") >= MAX_DEPTH:
            raise ValueError(f"the context has folders more than {MAX_DEPTH} deep")
        for name, status in self._list(place):
            if child := self._child(place, name, status):
                entries += self._walk(child, f"{path}/{name}".lstrip("/"))
        # An ignored folder is there only to hold what an exception brings back.
        return [] if place.verdict.is_ignored and len(entries) == 1 else entries

    def _list(self, folder: _Place) -> list[tuple[str, os.stat_result]]:
        found = []
        with (
            _reading(folder.path),
            open_beneath(self._context.root, folder.path, os.O_RDONLY | os.O_DIRECTORY) as descriptor,
            os.scandir(descriptor) as listing,
        ):
            for each in listing:
                self._count()
                found.append((each.name, each.stat(follow_symlinks=False)))
        return sorted(found)

    def _status(self, path: str) -> os.stat_result | None:
        self._count()
        is_absent = contextlib.suppress(FileNotFoundError, NotADirectoryError)
        with _reading(path), is_absent, open_beneath(self._context.root, path, _PLACE) as place:
            return os.fstat(place)
        return None

    def _link(self, path: str) -> str:
        with _reading(path), open_beneath(self._context.root, path, _PLACE) as place:
            return os.readlink("", dir_fd=place)

    def _count(self) -> None:
        self._context.tick()
        self._entries += 1
        if self._entries > MAX_ENTRIES:
            raise ValueError(f"its sources have more than {MAX_ENTRIES} files; name some in .dockerignore")


def _has_wildcard(pattern: str) -> bool:
    return bool(re.search(r"[*?\[]", re.sub(r"\\.", "", pattern)))
