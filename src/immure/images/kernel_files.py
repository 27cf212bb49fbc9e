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

_MAX_FILE_BYTES = 256 << 20
_MAX_PACKAGE_BYTES = 4 << 30

#: One component of a path. It cannot be `..` or contain control characters.
_PART = r"\w[\w.+~,-]*"
_MODULE = rf"(?:{_PART}/)*{_PART}\.ko(?:\.(?:xz|gz|zst))?"
_KERNEL_FILE = re.compile(
    rf"boot/vmlinuz-{_PART}|(?:usr/)?lib/modules/{_PART}/(?:vmlinuz|modules\.builtin(?:\.modinfo)?|{_MODULE})", re.ASCII
)
#: The offset and the magic number of each kind of image that QEMU boots.
_IMAGE_MAGICS = (
    (0x202, b"HdrS"),  # x86's bzImage
    (0x38, b"ARM\x64"),  # arm64's Image
    (4, b"zimg"),  # the same, in an EFI decompressor
    (0, b"\x1f\x8b"),  # the same, in gzip
    (0, b"\x7fELF"),  # vmlinux
)
_AR_MAGIC, _AR_HEADER = b"!<arch>\n", 60


class Found(NamedTuple):
    release: str
    image: bytes
    #: The folder of its modules.
    modules: str


def newest(root: str, origin: str) -> Found:
    """Find the newest release in a root folder that has both a kernel image and modules."""
    found = max(_releases(root), key=lambda each: _by_version(each[0]), default=None)
    if found is None:
        raise ImmureError(f"{origin} holds no kernel image together with its modules", fix=SOURCES)
    release, path, modules = found
    with open(path, "rb") as file:
        image = _read_bounded(file, path)
    if not any(image.startswith(magic, offset) for offset, magic in _IMAGE_MAGICS):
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


def _read_bounded(file: IO[bytes], noun: str) -> bytes:
    if len(content := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
        raise ImmureError(f"{text.escape_controls(noun)} is larger than {text.size(_MAX_FILE_BYTES)}", fix=SOURCES)
    return content


@contextlib.contextmanager
def _reading(noun: str) -> Iterator[None]:
    try:
        with streams.reading("it"):
            yield
    except (BadImage, lzma.LZMAError) as error:
        raise ImmureError(
            f"cannot read {text.escape_controls(noun)}: {text.escape_controls(str(error))}", fix=SOURCES
        ) from None


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    is_xz = file.read(6) == b"\xfd7zXZ\0"
    file.seek(0)
    return cast(IO[bytes], lzma.LZMAFile(file)) if is_xz else streams.decompressed(file)


def read_module(path: str) -> bytes:
    with _reading(os.path.basename(path)), open(path, "rb") as file:
        return _read_bounded(_decompressed(file), path)


def unpack(package: str, root: str, progress: Progress) -> None:
    """Extract a .deb's kernel files. Only regular files that match `_KERNEL_FILE` are made, so none escapes `root`."""
    progress.say(f"unpacking {text.escape_controls(os.path.basename(package))}")
    with _reading(package):
        data = _data_of(package)
        packed = io.BytesIO(data)
        source = streams.Metered(_decompressed(packed), _MAX_PACKAGE_BYTES)
        try:
            for archive, member in streams.entries(source, in_order=True):
                progress.count(packed.tell(), len(data))
                if member.isreg() and not member.issparse():
                    _extract(cast(IO[bytes], archive.extractfile(member)), member.name.removeprefix("./"), root)
            source.digest()  # The compressor's checksum is at the very end.
        finally:
            progress.clear()


def _extract(content: IO[bytes], name: str, root: str) -> None:
    if _KERNEL_FILE.fullmatch(name):
        os.makedirs(os.path.dirname(path := f"{root}/{name}"), exist_ok=True)
        with open(path, "wb") as file:
            shutil.copyfileobj(content, file)
    while content.read(streams.BLOCK):  # Unread content would count against the next header's size limit.
        pass


def _data_of(package: str) -> bytes:
    """Return the compressed tar archive of files within a .deb, which is an `ar` archive."""
    if not os.path.isfile(package):
        raise BadImage("it is neither a file nor a folder")
    with open(package, "rb") as file:
        if file.read(len(_AR_MAGIC)) != _AR_MAGIC:
            raise BadImage("it is not a .deb")
        while len(header := file.read(_AR_HEADER)) == _AR_HEADER:
            if not 0 <= (size := int(header[48:58])) <= os.path.getsize(package) - file.tell():
                break
            if header.startswith(b"data.tar"):
                return file.read(size)
            file.seek(size + size % 2, os.SEEK_CUR)
    raise BadImage("it is cut short")
