"""Read compressed tar archives within bounds."""

import contextlib
import gzip
import hashlib
import io
import math
import sys
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, cast

from immure.images.formats import BadImage
from immure.text import clipped

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK = 1 << 20

#: tarfile holds an entry's long names and attributes in memory, however long they claim to be.
_MAX_HEADER_BYTES = 1 << 20
_DAMAGE_ERRORS = (tarfile.TarError, gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError, ValueError, RecursionError)


@contextlib.contextmanager
def reading(noun: str) -> Iterator[None]:
    try:
        yield
    except (*_DAMAGE_ERRORS, OverflowError, IndexError) as error:
        raise BadImage(f"{noun} is damaged: {clipped(str(error), 200)}") from None


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """Decompress a file as its first bytes say, since tools disagree about media types."""
    start = file.read(4)
    file.seek(0)
    if start.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb"))
    is_skippable_frame = start[1:] == b"\x2a\x4d\x18" and start[0] >> 4 == 5
    return cast(IO[bytes], zstd.ZstdFile(file)) if start == b"\x28\xb5\x2f\xfd" or is_skippable_frame else file


class Metered:
    """A file wrapper that hashes what is read, and limits how much.

    `most` limits the total in bytes. `allowance` is a temporary limit, which `entries` sets while it reads a header.
    """

    def __init__(self, file: IO[bytes], most: float = math.inf) -> None:
        self._file = file
        self._most = most
        self._hash = hashlib.sha256()
        self.count = 0
        self.allowance = math.inf
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self.allowance:
            raise BadImage("an entry in it has an oversized header")
        data = self._file.read(size)
        self.allowance -= len(data)
        self.count += len(data)
        if self.count > self._most:
            raise BadImage("it unpacks to more than the size limit")
        self._hash.update(data)
        return data

    def digest(self) -> str:
        """Return the digest of the whole file, including whatever follows the archive's end."""
        while self.read(BLOCK):
            pass
        return f"sha256:{self._hash.hexdigest()}"


class _Padded:
    """Pads an archive that stops at its last file's last byte. Some tools write that, and engines accept it."""

    def __init__(self, source: Metered) -> None:
        self._source, self._has_ended = source, False

    def read(self, size: int) -> bytes:
        if (data := self._source.read(size)) or self._has_ended:
            return data
        self._has_ended = True
        return bytes(-self._source.count % tarfile.BLOCKSIZE if self._source.count else tarfile.BLOCKSIZE)


def entries(source: Metered, *, in_order: bool) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield a tar archive's entries. With `in_order` it is streamed, so content lasts only until the next entry."""
    source.allowance = _MAX_HEADER_BYTES
    file = cast(io.BytesIO, _Padded(source) if in_order else source)
    archive = tarfile.open(fileobj=file, mode="r|") if in_order else tarfile.TarFile(fileobj=file)  # noqa: SIM115
    while member := archive.next():
        if member.size < 0:
            raise BadImage("an entry in it has a negative size")
        archive.members.clear()  # type: ignore[attr-defined]
        archive.pax_headers = {}
        source.allowance = math.inf
        yield archive, member
        source.allowance = _MAX_HEADER_BYTES
    source.allowance = math.inf
