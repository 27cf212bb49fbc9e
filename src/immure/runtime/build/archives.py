"""Read the archives that `ADD` unpacks, which are hostile input."""

import bz2
import contextlib
import lzma
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from immure.errors import ImmureError
from immure.images import streams
from immure.images.built import Entry
from immure.images.formats import BadImage
from immure.text import clipped


@contextlib.contextmanager
def reading() -> Iterator[None]:
    """Explain the errors of a damaged archive, which also come while its entries' content is read."""
    try:
        with streams.reading("the archive"):
            yield
    except lzma.LZMAError as error:
        raise BadImage(f"the archive is damaged: {error}") from None


def is_archive(file: IO[bytes]) -> bool:
    """Return whether a file is a tar archive, compressed or not. As in Docker, its name does not matter."""
    try:
        with reading():
            tarfile.TarInfo.frombuf(_decompressed(file).read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
    except (BadImage, OSError):
        return False
    finally:
        file.seek(0)
    return True


def entries(file: IO[bytes], most: int) -> Iterator[Entry]:
    """Yield an archive's entries, with relative names that have no `..`. It may unpack to `most` bytes."""
    for archive, member in streams.entries(streams.Metered(_decompressed(file), most), in_order=True):
        content = archive.extractfile(member) if member.isreg() else None
        member.name = _relative(member.name)
        if member.islnk():
            member.linkname = _relative(member.linkname)
        if member.name:
            yield member, content


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    start = file.read(6)
    file.seek(0)
    if start.startswith(b"BZh"):
        return cast(IO[bytes], bz2.BZ2File(file))
    return cast(IO[bytes], lzma.LZMAFile(file)) if start == b"\xfd7zXZ\0" else streams.decompressed(file)


def _relative(path: str) -> str:
    names = [name for name in path.split("/") if name not in ("", ".")]
    if ".." in names:
        raise ImmureError(f"the archive has `..` in the path {clipped(path, 200)}")
    return "/".join(names)
