"""Open the files of a build's context, which may be hostile and may change at any moment."""

import contextlib
import errno
import os
import re
import stat
from collections.abc import Iterator

from immure import paths, text
from immure.images.dockerfile.plan import DockerfileError
from immure.inside.core import linux

#: A FIFO or a terminal that was put in a file's place must not block the reader.
_READING = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY


@contextlib.contextmanager
def closing(descriptor: int) -> Iterator[int]:
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def open_beneath(root: int, path: str, flags: int = _READING) -> contextlib.AbstractContextManager[int]:
    """Open a path in the folder `root`. The kernel refuses it if any link is on the way."""
    return closing(linux.openat2(root, path or ".", flags, linux.RESOLVE_BENEATH | linux.RESOLVE_NO_SYMLINKS))


def read_text(path: str, context: str, most: int) -> str | None:
    """Read a Dockerfile or an ignore file, or return None if there is none.

    A link that leads out of `context` is refused, since an error would quote whatever file it led to.
    """
    shown = text.escape_controls(path)
    try:
        content = _content(os.path.abspath(path), os.path.abspath(context), most + 1)
        if len(content) > most:
            raise DockerfileError(f"{shown}: it is larger than the limit, {text.size(most)}")
        return re.sub(r"\r+\n?", "\n", text.decode(content)).lstrip("\ufeff").rstrip("\x1a")
    except FileNotFoundError:
        return None
    except OSError as error:
        if error.errno == errno.EXDEV:
            fix = "name the file that it leads to, or copy that into the context"
            raise DockerfileError(f"{shown}: it is a link that leads out of the context", fix=fix) from None
        raise DockerfileError(f"{shown}: cannot read it: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DockerfileError(f"{shown}: line {line} is not valid UTF-8", fix="save the file as UTF-8") from None


def _content(path: str, context: str, most: int) -> bytes:
    real_context = os.path.realpath(context)
    folder = next((each for each in (context, real_context) if paths.within(path, each)), os.path.dirname(path))
    real_folder, real = os.path.realpath(folder), os.path.realpath(path)
    if not paths.within(real, real_folder) and not paths.within(real, real_context):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    with closing(linux.open_real(real, os.O_PATH)) as place:
        if not stat.S_ISREG(os.fstat(place).st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        with open(f"/proc/self/fd/{place}", "rb") as file:
            return file.read(most)
