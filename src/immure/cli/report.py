"""Write the JSON result of `immure run` to the file that `--report` names."""

import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterator

from immure.errors import ImmureError


@contextlib.contextmanager
def report_to(path: str | None) -> Iterator[Callable[[object], None]]:
    """Yield the function that writes the report.

    The destination is opened now: it may lie in the workspace, where the command could put a link in its place.
    """
    if path is None:
        yield lambda report: None
        return
    folder, name = os.path.split(os.path.abspath(path))
    with _naming_errors(path):
        if os.path.isdir(path or "."):
            raise IsADirectoryError(0, "it is a folder")
        is_stream = names_a_stream(path)
        target = os.open(path, os.O_WRONLY | os.O_APPEND) if is_stream else os.open(folder, os.O_DIRECTORY)
        if not is_stream and not os.access(folder, os.W_OK):
            raise PermissionError(0, "its folder is not writable")

    def report(content: object) -> None:
        temporary = f".immure-report-{os.urandom(6).hex()}"
        with _naming_errors(path):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            file = os.dup(target) if is_stream else os.open(temporary, flags, 0o666, dir_fd=target)
            try:
                with open(file, "w") as out:
                    print(json.dumps(content), file=out)
                if not is_stream:
                    os.replace(temporary, name, src_dir_fd=target, dst_dir_fd=target)
            except OSError:
                if not is_stream:
                    os.unlink(temporary, dir_fd=target)
                raise

    try:
        yield report
    finally:
        os.close(target)


def names_a_stream(path: str) -> bool:
    """Return whether a path stands for a device, a descriptor or a named pipe."""
    is_fifo = os.path.lexists(path) and stat.S_ISFIFO(os.lstat(path).st_mode)
    return is_fifo or os.path.dirname(os.path.abspath(path)) in ("/dev", "/dev/fd", "/proc/self/fd")


@contextlib.contextmanager
def _naming_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ImmureError(f"--report: cannot write {path}: {error.strerror}") from None
