"""Find a kernel's files in a root folder, and take them out of a .deb."""

import contextlib
import io
import lzma
import os
import re
import shutil
from collections.abc import Iterator
from typing import IO, NamedTuple, cast

from immure import text
from immure.errors import ImmureError
from immure.images import streams
from immure.images.formats import BadImage
from immure.images.progress import Progress

SOURCES = (
    "give --from a kernel's .deb, or a folder with boot/vmlinuz-RELEASE and lib/modules/RELEASE; "
    "where those are two packages, unpack both into one folder with `dpkg-deb -x`"
)

_LARGEST_FILE = 256 << 20
_LARGEST_PACKAGE = 4 << 30

#: One part of a path, which can be neither `..` nor anything that a terminal obeys.
_PART = r"\w[\w.+~,-]*"
_MODULE = rf"(?:{_PART}/)*{_PART}\.ko(?:\.(?:xz|gz|zst))?"
_KEPT = re.compile(
    rf"boot/vmlinuz-{_PART}|(?:usr/)?lib/modules/{_PART}/(?:vmlinuz|modules\.builtin(?:\.modinfo)?|{_MODULE})", re.ASCII
)
#: The offset and the mark of each kind of image that QEMU boots.
_IMAGE_MARKS = (
    (0x202, b"HdrS"),  # x86's bzImage
    (0x38, b"ARM\x64"),  # arm64's Image
    (4, b"zimg"),  # the same, in an EFI decompressor
    (0, b"\x1f\x8b"),  # the same, in gzip
    (0, b"\x7fELF"),  # vmlinux
)
_AR_MARK, _AR_HEADER = b"!<arch>\n", 60


class Found(NamedTuple):
    release: str
    image: bytes
    #: The folder of its modules.
    modules: str


def newest(root: str, origin: str) -> Found:
    """Of the releases that have both an image and modules."""
    found = max(_releases(root), key=lambda each: _by_version(each[0]), default=None)
    if found is None:
        raise ImmureError(f"{origin} holds no kernel image together with its modules", fix=SOURCES)
    release, path, modules = found
    with open(path, "rb") as file:
        image = _whole(file, path)
    if not any(image.startswith(mark, offset) for offset, mark in _IMAGE_MARKS):
        raise ImmureError(f"{origin}: {os.path.relpath(path, root)} is not a Linux kernel image", fix=SOURCES)
    return Found(release, image, modules)


def _releases(root: str) -> Iterator[tuple[str, str, str]]:
    for parent in filter(os.path.isdir, (f"{root}/lib/modules", f"{root}/usr/lib/modules")):
        for release in os.listdir(parent):
            modules = f"{parent}/{release}"
            for image in (f"{root}/boot/vmlinuz-{release}", f"{modules}/vmlinuz"):
                if re.fullmatch(_PART, release, re.ASCII) and os.path.isfile(image) and os.path.isdir(modules):
                    yield release, image, modules


def _by_version(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _whole(file: IO[bytes], noun: str) -> bytes:
    if len(content := file.read(_LARGEST_FILE + 1)) > _LARGEST_FILE:
        raise ImmureError(f"{text.harmless(noun)} is larger than {text.size(_LARGEST_FILE)}", fix=SOURCES)
    return content


@contextlib.contextmanager
def _reading(noun: str) -> Iterator[None]:
    try:
        with streams.reading("it"):
            yield
    except (BadImage, lzma.LZMAError) as error:
        raise ImmureError(f"cannot read {text.harmless(noun)}: {text.harmless(str(error))}", fix=SOURCES) from None


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    is_xz = file.read(6) == b"\xfd7zXZ\0"
    file.seek(0)
    return cast(IO[bytes], lzma.LZMAFile(file)) if is_xz else streams.decompressed(file)


def read_module(path: str) -> bytes:
    with _reading(os.path.basename(path)), open(path, "rb") as file:
        return _whole(_decompressed(file), path)


def unpack(package: str, root: str, progress: Progress) -> None:
    """Only regular files with the names of a kernel's are made, so nothing can lead out of `root`."""
    progress.say(f"unpacking {text.harmless(os.path.basename(package))}")
    with _reading(package):
        size = len(data := _data_of(package))
        source = streams.Metered(_decompressed(packed := io.BytesIO(data)), _LARGEST_PACKAGE)
        try:
            for archive, member in streams.entries(source, in_order=True):
                progress.count(packed.tell(), size)
                if member.isreg() and not member.issparse():
                    _keep(cast(IO[bytes], archive.extractfile(member)), member.name.removeprefix("./"), root)
            source.digest()  # The compressor's checksum is at the very end.
        finally:
            progress.clear()


def _keep(content: IO[bytes], name: str, root: str) -> None:
    if _KEPT.fullmatch(name):
        os.makedirs(os.path.dirname(path := f"{root}/{name}"), exist_ok=True)
        with open(path, "wb") as file:
            shutil.copyfileobj(content, file)
    while content.read(streams.BLOCK):  # What is left unread would count as part of the next header.
        pass


def _data_of(package: str) -> bytes:
    """A .deb is an `ar` archive, one of whose members is a tar archive of the files."""
    if not os.path.isfile(package):
        raise BadImage("it is neither a file nor a folder")
    with open(package, "rb") as file:
        if file.read(len(_AR_MARK)) != _AR_MARK:
            raise BadImage("it is not a .deb")
        while len(header := file.read(_AR_HEADER)) == _AR_HEADER:
            if not 0 <= (size := int(header[48:58])) <= os.path.getsize(package) - file.tell():
                break
            if header.startswith(b"data.tar"):
                return file.read(size)
            file.seek(size + size % 2, os.SEEK_CUR)
    raise BadImage("it is cut short")
