"""Put settings files and links into a sandbox's HOME. A workload may have written it, so no link is followed.

A kept home is one that lasts between runs. immure stores a list of what it put there, so that the host's later changes
can be merged with the workload's.
"""

import contextlib
import os
import stat
from collections.abc import Iterator, Mapping

import msgspec

from immure import paths, state
from immure.state import locks, store
from immure.workspace.user_settings.tools import TOOLS

FORMAT_VERSION = 1

_FOLDER = "home-settings"


class _Placed(msgspec.Struct):
    """The files and links that immure last put in a kept home, by their paths within it."""

    format: int = FORMAT_VERSION
    files: dict[str, str] = {}
    links: dict[str, str] = {}


def fill(scratch: int, files: Mapping[str, str], links: Mapping[str, str]) -> None:
    """Add files and links to a new sandbox's private HOME. A name that exists is a mount point, and is left alone."""
    for path, to in links.items():
        with (
            contextlib.suppress(FileExistsError, NotADirectoryError),
            open_parent(scratch, f"home/{path}") as (folder, name),
        ):
            os.symlink(to, name, dir_fd=folder)
    for path, text in files.items():
        with (
            contextlib.suppress(FileExistsError, NotADirectoryError),
            open_parent(scratch, f"home/{path}") as (folder, name),
        ):
            _create(folder, name, text)


def unchanged(scratch: int, files: Mapping[str, str]) -> list[str]:
    """Return those of the files in a private HOME that are gone, or still have this very text."""
    found = []
    for path, text in files.items():
        with (
            contextlib.suppress(OSError, ValueError),
            open_parent(scratch, f"home/{path}", create=False) as (folder, name),
        ):
            if read_file(folder, name) in (text, ""):
                found.append(path)
    return found


def update(kept_home: str, files: Mapping[str, str], links: Mapping[str, str]) -> list[str]:
    """Bring a kept home up to date. Returns the files in which the host's changes could not be made."""
    place = store.path_of(_FOLDER, os.path.basename(kept_home))
    if not (files or links or paths.exists(place)):
        return []
    with locks.holding(state.ensure(_FOLDER)), contextlib.ExitStack() as opened:
        before = store.load(place, _Placed, version=FORMAT_VERSION) or _Placed()
        opened.callback(os.close, home := os.open(kept_home, os.O_PATH | os.O_DIRECTORY))
        for path, _ in before.links.items() - links.items():
            with contextlib.suppress(OSError), open_parent(home, path, create=False) as (folder, name):
                if os.readlink(name, dir_fd=folder) == before.links[path]:
                    os.unlink(name, dir_fd=folder)
        placed: dict[str, str] = {}
        stuck = []
        for path in sorted({*before.files, *files}):
            old = before.files.get(path, "")
            new = files.get(path, "")
            try:
                _update_file(home, path, old, "" if path in links else new)
            except (OSError, ValueError):
                stuck += [path] if new and new != old and not paths.enclosing(path, links) else []
                new = old
            placed |= {path: new} if new else {}
        for path, to in links.items():
            with contextlib.suppress(OSError):  # The workload has something of its own there.
                _link(home, path, to)
        if (after := _Placed(files=placed, links=dict(links))) != before:
            store.save(place, after, durable=False)
    return stuck


@contextlib.contextmanager
def open_parent(home: int, path: str, *, create: bool = True) -> Iterator[tuple[int, str]]:
    """Provide the open folder that holds a path, and the path's last name."""
    *names, last = path.split("/")
    with contextlib.ExitStack() as opened:
        folder = home
        for name in names:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=folder)
            folder = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, folder)
        yield folder, last


def _create(folder: int, name: str, text: str, mode: int = 0o600) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
        file.write(os.fsencode(text))


def replace_file(folder: int, name: str, text: str, mode: int = 0o600) -> None:
    draft = f".{os.urandom(6).hex()}"
    _create(folder, draft, text, mode)
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def _link(home: int, path: str, to: str) -> None:
    """Make a link. It takes the place of an empty file or folder, which another wall left as a mount point."""
    with open_parent(home, path) as (folder, name):
        with contextlib.suppress(FileNotFoundError):
            status = os.lstat(name, dir_fd=folder)
            if stat.S_ISDIR(status.st_mode):
                os.rmdir(name, dir_fd=folder)
            elif stat.S_ISREG(status.st_mode) and not status.st_size:
                os.unlink(name, dir_fd=folder)
        os.symlink(to, name, dir_fd=folder)


def _update_file(home: int, path: str, old: str, new: str) -> None:
    """Make the change from `old` to `new` in one file. Raises ValueError if the workload's own is in the way."""
    with open_parent(home, path) as (folder, name):
        present = read_file(folder, name)
        if present == new or (present and old == new):
            return
        text = _merged(path, old, new, present) if present and present != old else new
        if not text:
            os.unlink(name, dir_fd=folder)
            return
        replace_file(folder, name, text)


def read_file(folder: int, name: str, most: int = 1 << 20) -> str:
    """Return a file's text, which is empty if it is absent. Raises OSError or ValueError for anything but a file."""
    try:
        file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    except FileNotFoundError:
        return ""
    try:
        text = paths.read_open(file, most)
    finally:
        os.close(file)
    if text is None:
        raise ValueError("it is no small file")
    return text


def _merged(path: str, old: str, new: str, present: str) -> str:
    from immure.workspace.user_settings import merging

    for tool in TOOLS:
        names = [*tool.above.split(), *(each.removeprefix("~/") for each in tool.files.split())]
        if any(f"/{path}".endswith(f"/{name}") for name in names):
            return merging.merged(tool.format, old, new, present)
    raise ValueError("its format cannot be merged")
