"""A file or a folder as a stream of bytes, which init and the supervisor each make and read for uploads and downloads.

The stream has one `Entry` for each file, folder and link, with a folder before what it holds and its names in order.
A file's content follows its entry, in blocks. The last item is `None`, so a stream that was cut short can be told.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Iterator


BLOCK = 1 << 18
MAX_DEPTH = 200
#: How the names of unfinished copies begin. A walk passes over them.
TEMPORARY = ".immure-copy-"

IS_A_FOLDER = "A file or a link cannot replace a folder; the target is the name of the copy itself"

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
#: An item's kind and length; and an entry's depth, mode, time and size, which its name and a link's text follow.
_FRAME, _ENTRY = struct.Struct("<BI"), struct.Struct("<HHqQ")
_IS_ENTRY, _IS_CONTENT, _IS_END = range(3)
_MAX_NAME, _MAX_PATH = 255, 4096
_MAX_TIME = 2**63 - 1


class Entry:
    """One file, folder, link or special file. The top of the tree has depth 0, and no name."""

    def __init__(self, depth: int, name: str, mode: int, modified_ns: int, size: int, target: str = "") -> None:
        self.depth, self.name, self.size, self.target = depth, name, size, target
        self.kind = stat.S_IFMT(mode)
        #: The permission bits. A copy is never set-id or sticky, and its owner can always change or empty a folder.
        self.mode = mode & 0o777 | (0o700 if self.kind == stat.S_IFDIR else 0)
        self.times = (max(-_MAX_TIME, min(modified_ns, _MAX_TIME)),) * 2
        #: The path beneath the top, with a leading slash, or "" for the top. `Parser` sets it.
        self.path = ""

    @property
    def is_special(self) -> bool:
        """Whether this is a device, a FIFO or a socket, none of which is copied."""
        return self.kind not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def encode(item: Entry | bytes | None) -> bytes:
    if item is None:
        return _FRAME.pack(_IS_END, 0)
    if not isinstance(item, Entry):
        return _FRAME.pack(_IS_CONTENT, len(item)) + item
    body = _ENTRY.pack(item.depth, item.kind | item.mode, item.times[1], item.size)
    body += os.fsencode(f"{item.name}\0{item.target}")
    return _FRAME.pack(_IS_ENTRY, len(body)) + body


class Parser:
    """Reads a stream from a sender that is not trusted. Every entry that it yields lies in a folder of the stream."""

    def __init__(self) -> None:
        self._unread = b""
        #: The latest entry at each depth, down to the latest of all.
        self._lineage: list[Entry] = []
        self.has_ended = False

    def feed(self, data: bytes) -> Iterator[Entry | bytes | None]:
        """Yield each item that `data` completes. Raises OSError with EPROTO if the stream is malformed."""
        data = self._unread + data
        position = 0
        while (start := position + _FRAME.size) <= len(data):
            kind, length = _FRAME.unpack_from(data, position)
            _require(length <= BLOCK and not self.has_ended)
            if start + length > len(data):
                break
            position = start + length
            yield self._item(kind, data[start:position])
        self._unread = data[position:]

    def _item(self, kind: int, body: bytes) -> Entry | bytes | None:
        if kind == _IS_ENTRY:
            return self._entry(body)
        _require(self._lineage)
        if kind == _IS_CONTENT:
            _require(body and self._lineage[-1].kind == stat.S_IFREG)
            return body
        _require(kind == _IS_END)
        self.has_ended = True
        return None

    def _entry(self, body: bytes) -> Entry:
        _require(len(body) > _ENTRY.size)
        depth, mode, modified_ns, size = _ENTRY.unpack_from(body)
        name, _, target = body[_ENTRY.size :].partition(b"\0")
        _require(bool(target) == stat.S_ISLNK(mode) and len(target) < _MAX_PATH and b"\0" not in target)
        entry = Entry(depth, os.fsdecode(name), mode, modified_ns, size, os.fsdecode(target))
        lineage = self._lineage
        if lineage:
            _require(0 < depth <= min(len(lineage), MAX_DEPTH) and lineage[depth - 1].kind == stat.S_IFDIR)
            _require(0 < len(name) <= _MAX_NAME and name not in (b".", b"..") and b"/" not in name)
            _require(depth == len(lineage) or os.fsencode(lineage[depth].name) < name)  # So no name comes twice.
            entry.path = f"{lineage[depth - 1].path}/{entry.name}"
        else:
            _require(depth == 0 and not name)
        lineage[depth:] = [entry]
        return entry


def _require(condition: object) -> None:
    if not condition:
        raise OSError(errno.EPROTO, "The stream of files is malformed")


def pack(path: str, admits: Callable[[str, int], bool]) -> Generator[bytes, None, None]:
    """Yield the stream of what is at `path`, in blocks. No link is followed.

    `admits` gets each entry's path and an open descriptor, and says whether to include it.
    """
    block = bytearray()
    with contextlib.closing(_walk(None, path, path, 0, admits)) as items:
        for item in items:
            block += encode(item)
            if len(block) >= BLOCK:
                yield bytes(block)
                block.clear()
    yield bytes(block) + encode(None)


def _walk(
    parent: int | None, name: str, path: str, depth: int, admits: Callable[[str, int], bool]
) -> Generator[Entry | bytes, None, None]:
    if depth > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"It is more than {MAX_DEPTH} folders deep", path)
    with contextlib.ExitStack() as stack, naming(path):
        try:
            is_opened = stat.S_IFMT(os.lstat(name, dir_fd=parent).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
            # O_NONBLOCK, in case a FIFO has taken the name meanwhile.
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY if is_opened else os.O_PATH
            file = os.open(name, flags | os.O_NOFOLLOW, dir_fd=parent)
        except FileNotFoundError:
            if depth:  # It has been removed since its folder was listed.
                return
            raise
        stack.callback(os.close, file)
        if not admits(path, file):
            return
        status = os.fstat(file)
        target = os.readlink("", dir_fd=file) if stat.S_ISLNK(status.st_mode) else ""
        entry = Entry(depth, name if depth else "", status.st_mode, status.st_mtime_ns, status.st_size, target)
        if entry.is_special and not depth:
            raise OSError(errno.EINVAL, "Not a file, a folder or a link")
        yield entry
        while entry.kind == stat.S_IFREG and (content := os.read(file, BLOCK)):
            yield content
        for child in sorted(os.listdir(file), key=os.fsencode) if entry.kind == stat.S_IFDIR else ():
            if not child.startswith(TEMPORARY):
                yield from _walk(file, child, os.path.join(path, child), depth + 1, admits)


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Give an OSError this path, in place of a name or a descriptor. One that has a path beneath this keeps it."""
    try:
        yield
    except OSError as error:
        if error.filename2 is None and isinstance(error.filename, str) and error.filename.startswith(f"{path}/"):
            raise
        raise OSError(error.errno, error.strerror, path) from None


class Folders:
    """Makes a stream's folders, and holds open those above the latest entry, so that no link is ever followed.

    A new folder gets its mode and time once it is complete. One that was there already keeps its own mode.
    """

    def __init__(self, parent: int | None, name: str) -> None:
        """`name`, in the folder `parent`, is what the top of the tree is called."""
        self._top = parent, name
        self._open: list[tuple[int, Entry | None]] = []

    def place_of(self, entry: Entry) -> tuple[int | None, str]:
        """Return the folder and the name for the stream's next entry."""
        self.complete(entry.depth)
        return (self._open[-1][0], entry.name) if entry.depth else self._top

    def enter(self, entry: Entry) -> None:
        parent, name = self.place_of(entry)
        try:
            self._open.append((os.open(name, _FOLDER, dir_fd=parent), None))
        except FileNotFoundError:
            os.mkdir(name, entry.mode, dir_fd=parent)
            self._open.append((os.open(name, _FOLDER, dir_fd=parent), entry))

    def complete(self, depth: int = 0) -> None:
        """Finish and close the folders at this depth and deeper."""
        while len(self._open) > depth:
            folder, made_for = self._open.pop()
            try:
                if made_for:
                    set_attributes(folder, made_for)
            finally:
                os.close(folder)

    def close(self) -> None:
        while self._open:
            os.close(self._open.pop()[0])


def set_attributes(file: int, entry: Entry) -> None:
    os.utime(file, ns=entry.times)
    if stat.S_IMODE(os.fstat(file).st_mode) != entry.mode:  # In a host folder, each change is a call to the broker.
        os.fchmod(file, entry.mode)


class NewFile:
    """A file or a link that is being made for an entry. Raises FileExistsError if the name is taken."""

    def __init__(self, entry: Entry, folder: int | None, name: str) -> None:
        self._entry, self.folder, self.name = entry, folder, name
        self._file: int | None = None
        if entry.kind == stat.S_IFLNK:
            os.symlink(entry.target, name, dir_fd=folder)
        else:
            self._file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, entry.mode, dir_fd=folder)

    def write(self, content: bytes) -> None:
        while content and self._file is not None:
            content = content[os.write(self._file, content) :]

    def complete(self) -> None:
        if self._file is None:
            os.utime(self.name, ns=self._entry.times, dir_fd=self.folder, follow_symlinks=False)
        else:
            set_attributes(self._file, self._entry)
        self.close()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            os.close(file)
