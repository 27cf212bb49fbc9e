"""Hold a change to a live (edited in place) folder for review, by storing it as an overlay's upper layer would."""

import contextlib
import os
import stat
from collections.abc import Iterator

from immure.inside.files.rules import Root, Target
from immure.workspace import trees, versions
from immure.workspace.held import Held
from immure.workspace.journal import live_changes
from immure.workspace.versions import Version


class HeldLayer:
    def __init__(self, held: Held) -> None:
        self._held = held
        self._notes = held.read()

    def _locate(self, path: str) -> tuple[int, str]:
        """Return the number of the root that holds a real path, and the path within it."""
        return live_changes.locate(self._notes, path, self._notes.roots)

    def path_of(self, path: str) -> str:
        """Return where a real path's held version is, or would be."""
        index, inner = self._locate(path)
        return f"{self._held.upper(index)}/{inner}"

    @contextlib.contextmanager
    def place(self, path: str) -> Iterator[Target | None]:
        """Yield the `Target` for a real path's held version, or None if a parent is held as deleted or replaced."""
        index, inner = self._locate(path)
        real = self._notes.roots[index]
        upper = self._held.upper(index)
        with contextlib.suppress(FileExistsError):
            os.mkdir(upper, 0o700)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(trees.open_real(upper))
            *above, name = inner.split("/")
            for part in above:
                real = f"{real}/{part}"
                if (status := trees.status_of(folder, part)) is None:
                    os.mkdir(part, 0o700, dir_fd=folder)
                    trees.set_mode(folder, part, _folder_mode(real))
                elif not stat.S_ISDIR(status.st_mode):
                    yield None
                    return
                folder = stack.enter_context(_writable(folder, part))
            yield Target(Root(upper, folder, is_live=False, is_file=False), path, folder, name)

    def hold(self, host: Target, version: Version, source: Target) -> None:
        """Hold a version of a host's file. `source` has the content, if that was too large to keep in `version`."""
        with self.place(host.path) as place:
            if place:
                versions.replace(place, version, source)
        self._note(host)

    def _note(self, host: Target) -> None:
        """Note the host's file as it is now, so that any later change to it is a conflict."""
        status = host.status() if versions.stamp(host) else None
        self._notes = self._held.read()
        changed = status.st_ctime_ns if status else None
        if self._notes.seen.get(host.path, "") != changed or host.path not in self._notes.guarded:
            self._notes.seen[host.path] = changed
            self._notes.guarded = sorted({*self._notes.guarded, host.path})
            self._notes.passed = [path for path in self._notes.passed if path != host.path]
            self._held.write(self._notes, durable=False)

    def read(self, path: str) -> Version | None:
        with self.place(path) as place:
            return versions.read(place) if place else None

    def release(self, path: str) -> None:
        """Stop holding a path, and remove the folders that were made for it alone."""
        self._notes = self._held.read()
        self._notes.guarded = [each for each in self._notes.guarded if each != path]
        self._notes.seen.pop(path, None)
        self._held.write(self._notes, durable=False)
        index, inner = self._locate(path)
        with contextlib.suppress(OSError):
            os.unlink(f"{self._held.upper(index)}/{inner}")
        with contextlib.suppress(OSError):
            while inner := os.path.dirname(inner):
                os.rmdir(f"{self._held.upper(index)}/{inner}")

    def move(self, old: str, new: Target) -> None:
        with self.place(old) as source, self.place(new.path) as target:
            if source and target:
                os.rename(source.name, target.name, src_dir_fd=source.folder, dst_dir_fd=target.folder)
        self.release(old)
        self._note(new)

    def align(self, path: str) -> None:
        """Give the folders above a held file the modes that the sandbox has since given to the real ones."""
        index, inner = self._locate(path)
        while inner := os.path.dirname(inner):
            with contextlib.suppress(OSError):
                os.chmod(f"{self._held.upper(index)}/{inner}", _folder_mode(f"{self._notes.roots[index]}/{inner}"))


def _folder_mode(real: str) -> int:
    now, _ = live_changes.state_of(real)
    return stat.S_IMODE(now.mode) | 0o500 if now and stat.S_ISDIR(now.mode) else 0o755


@contextlib.contextmanager
def _writable(parent: int, name: str) -> Iterator[int]:
    with trees.open_folder(parent, name) as folder:
        mode = stat.S_IMODE(os.fstat(folder).st_mode)
        if mode & 0o200:
            yield folder
            return
        os.chmod(folder, mode | 0o200)
        try:
            yield folder
        finally:
            os.chmod(folder, mode)
