"""Work out the entries that `COPY`, `ADD` and `WORKDIR` add to an image, by Docker's rules.

Nothing runs, and no path of the host's is written. A link in the image is followed as if the image were the root.
"""

import io
import posixpath
import stat
import tarfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import IO, NamedTuple

from immure import text
from immure.errors import ImmureError, PolicyError
from immure.images import accounts, built, tree
from immure.images.built import Entry
from immure.images.dockerfile.plan import Copy, InlineFile, MakeFolder
from immure.images.dockerfile.wildcards import Wildcards
from immure.images.pull import Image

Owner = tuple[int, int]

_DISK_BLOCK = 4096


class Source(NamedTuple):
    """One thing to copy."""

    name: str
    is_folder: bool
    #: Gives a file's one entry, or what is within a folder, parents first and with relative names.
    entries: Callable[[], Iterable[Entry]]
    #: Whether it is a file that is unpacked if it is an archive.
    unpacks: bool = False


def file_source(name: str, content: IO[bytes], mode: int) -> Source:
    member = tarfile.TarInfo()
    member.size, member.mode, member.mtime = content.seek(0, io.SEEK_END), mode, int(time.time())
    content.seek(0)
    return Source(name, False, lambda: [(member, content)])


def inline_source(file: InlineFile) -> Source:
    return file_source(file.name, io.BytesIO(file.content.encode(errors="surrogateescape")), 0o644)


def sources_in(image: Image, patterns: Iterable[str]) -> Iterator[Source]:
    """Yield what the patterns of a `COPY --from` match."""
    for pattern in patterns:
        matches = _matches(image, pattern)
        if not matches and not _has_wildcard(pattern):
            raise ImmureError(f"there is no {pattern} to copy")
        for path in matches:
            yield _source_in(image, path)


def _has_wildcard(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def _matches(image: Image, pattern: str) -> list[str]:
    found = ["/"]
    for part in filter(None, posixpath.normpath(f"/{pattern}").split("/")):
        if _has_wildcard(part):
            wanted = Wildcards([part], "path")
            folders = [(path, tree.resolve(image.root, path)) for path in found if tree.has_folder(image.root, path)]
            listed = ((path, name) for path, real in folders for name in image.root.names(real))
            found = [posixpath.join(path, name) for path, name in listed if wanted.matches(name)]
        else:
            found = [posixpath.join(path, part) for path in found]
    return [path for path in found if image.root.kind(tree.resolve(image.root, path))]


def _source_in(image: Image, path: str) -> Source:
    real = tree.resolve(image.root, path)
    is_folder, top = image.root.kind(real) == stat.S_IFDIR, real.strip("/")

    def entries() -> Iterator[Entry]:
        for member, content in built.entries_of(image, real):
            member.name = member.name.lstrip("/").removeprefix(top).lstrip("/")
            if member.islnk():
                member.linkname = member.linkname.lstrip("/").removeprefix(top).lstrip("/")
            if member.name or not is_folder:
                yield member, content

    return Source(posixpath.basename(path), is_folder, entries)


def new_folders(image: Image, step: MakeFolder) -> list[Entry]:
    path = tree.resolve(image.root, step.path)
    if image.root.kind(path) == stat.S_IFDIR:
        return []
    account = look_up(image, step.user)
    return list(_Target(image).folder(path, (account.uid, account.gid)))


def look_up(image: Image, user: str) -> accounts.Account:
    try:
        return accounts.look_up(image.root, user)
    except PolicyError as error:
        fix = "add it in an earlier step, or use numbers such as 1000:1000"
        raise ImmureError(error.message.removeprefix("user: "), fix=fix) from None


def over_the_limit(disk: int) -> ImmureError:
    fix = f"raise it with --disk {text.size(2 * disk)}"
    return ImmureError(f"the build adds more than the disk limit of {text.size(disk)}", fix=fix)


def copied(image: Image, step: Copy, sources: list[Source], most: int) -> Generator[Entry, None, None]:
    """Yield the entries that put `sources` at a step's destination. They may take `most` bytes."""
    target, owner, size = _Target(image), _owner(image, step.owner), 0
    place = tree.resolve(image.root, step.destination)
    is_folder = step.destination.endswith("/") or image.root.kind(place) == stat.S_IFDIR
    if len(sources) > 1 and not is_folder and not all(source.is_folder for source in sources):
        raise ImmureError(f"several files cannot be copied to {step.destination}", fix="end the destination with a /")
    for source in sources:
        for folder, (member, content) in _placed(source, place, is_folder, most):
            size += max(member.size, _DISK_BLOCK)
            if size > most:
                raise over_the_limit(most)
            yield from target.folder(folder, owner or (0, 0))
            if not member.name:
                continue
            member.uid, member.gid = owner or (member.uid, member.gid)
            if step.mode is not None and not member.issym():
                member.mode = step.mode
            yield target.entry(folder, member), content


def _placed(source: Source, place: str, is_folder: bool, most: int) -> Iterator[tuple[str, Entry]]:
    """Yield each entry of a source, with the folder that its name is relative to. One with no name is that folder."""
    if source.is_folder:
        yield place, (tarfile.TarInfo(), None)
        yield from ((place, entry) for entry in source.entries())
        return
    for member, content in source.entries():
        if source.unpacks and content:
            from immure.runtime.build import archives

            if archives.is_archive(content):
                yield from ((place, entry) for entry in archives.entries(content, most))
                continue
        if is_folder and not source.name:
            raise ImmureError("the URL has no file's name", fix="end the destination with a name")
        folder, member.name = (place, source.name) if is_folder else posixpath.split(place)
        yield folder, (member, content)


def _owner(image: Image, wanted: str | None) -> Owner | None:
    """Return the ids for `--chown`. Unlike `USER`, it takes the user's number for a missing group."""
    if wanted is None:
        return None
    account = look_up(image, wanted)
    return account.uid, account.gid if ":" in wanted else account.uid


class _Target:
    """The image that is copied into."""

    def __init__(self, image: Image) -> None:
        self._root = image.root
        self._made = {"/"}

    def folder(self, real: str, owner: Owner) -> Iterator[Entry]:
        """Yield the folders that are missing at and above a resolved path."""
        if real in self._made:
            return
        self._made.add(real)
        if (kind := self._root.kind(real)) is None:
            yield from self.folder(posixpath.dirname(real), owner)
            yield built.folder_entry(real, owner, int(time.time()))
        elif kind != stat.S_IFDIR:
            raise ImmureError(f"{real} is a file of the image, where a folder is needed")

    def entry(self, folder: str, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """Give an entry its absolute name. A folder merges with the one that is there, or that a link leads to."""
        member.name = posixpath.join(folder, member.name)
        if member.islnk():
            member.linkname = posixpath.join(folder, member.linkname)
        if member.isdir():
            if self._root.kind(real := tree.resolve(self._root, member.name)) == stat.S_IFDIR:
                member.name = real
        elif self._root.kind(self._in_real_folder(member.name)) == stat.S_IFDIR:
            raise ImmureError(f"{member.name} is a folder of the image, which a file cannot replace")
        return member

    def _in_real_folder(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(tree.resolve(self._root, folder), name)
