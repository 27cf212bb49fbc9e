"""Handle writes outside the writable grants. The kernel decides them, and the broker reports those it will refuse.

Landlock ABI 1 refuses every rename and link between folders. On such a kernel the broker makes those that the workload
could otherwise make by itself: the ones within its private folders, its persistent home and its image.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.core.calls import CONTINUE, SystemCall, refuse
from immure.inside.files import mover, overlay
from immure.inside.files.paths import enclosing, with_ancestors
from immure.inside.files.resolver import Elsewhere
from immure.inside.files.rules import OPENS, Refused, Target

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from immure.inside.core.wire import Message
    from immure.inside.files.writers import Writer

#: Programs try to write caches in folders with these names, and work without them, so refusals are not reported.
_OPTIONAL_CACHES = ("/__pycache__/", "/fontconfig/")
#: conda opens or makes these on every command, only to test whether it can write there.
_CONDA_PROBES = ("/conda-meta/history", "/pkgs/urls.txt", "/pkgs/urls", "/.conda_envs_dir_test")
_CONDA_FOLDERS = ("pkgs", "envs")
_KERNEL_FOLDERS = ("/dev/", "/proc/", "/sys/")
_NO_LINKS_IN_ROOT = linux.RESOLVE_NO_SYMLINKS | linux.RESOLVE_IN_ROOT


class Outside:
    def __init__(self, config: Message, view: int, report: Callable[[Refused], None]) -> None:
        #: Each mount or grant, and whether the workload can write there without the broker. The deepest one applies.
        self._places: dict[str, bool] = config["places"]
        self._has_image: bool = config["has_image"]
        self.makes_moves: bool = config["makes_moves"]
        self._holding_mounts = with_ancestors(self._places)
        self._view, self._report = view, report

    def exists(self, place: Elsewhere) -> bool:
        try:
            os.close(linux.openat2(self._view, place.path or "/", os.O_PATH | os.O_NOFOLLOW, _NO_LINKS_IN_ROOT))
        except OSError:
            return False
        return True

    def _is_writable(self, path: str) -> bool:
        mount = enclosing(path, self._places)
        return self._places[mount] if mount else self._has_image

    def write(
        self, place: Writer | Elsewhere, *, must_exist: bool = False, must_be_new: bool = False, opens: bool = False
    ) -> int:
        """Leave a write to the kernel, and report it if that will refuse it for want of a grant.

        A call that fails for a reason of its own, such as `mkdir` of a folder that exists, is not reported.
        """
        if not isinstance(place, Elsewhere) or not place.path or self._is_writable(place.path):
            return CONTINUE
        if place.path.startswith(_KERNEL_FOLDERS) or any(name in f"{place.path}/" for name in _OPTIONAL_CACHES):
            return CONTINUE
        if self._is_condas_probe(place):
            return CONTINUE
        exists = self.exists(place)
        if not (must_be_new if exists else must_exist):
            self._report(Refused("files.ungranted", place.path, OPENS if opens else ""))
        return CONTINUE

    def _is_condas_probe(self, place: Elsewhere) -> bool:
        parent, _, name = place.path.rpartition("/")
        return place.path.endswith(_CONDA_PROBES) or (
            name in _CONDA_FOLDERS and self.exists(Elsewhere(f"{parent}/conda-meta"))
        )

    def rename(
        self,
        call: SystemCall,
        old: Target | Writer | Elsewhere,
        new: Target | Writer | Elsewhere,
        flags: int,
        has_slash: list[bool],
    ) -> int:
        if not isinstance(old, Elsewhere) or not isinstance(new, Elsewhere):
            if any(isinstance(side, Elsewhere) and not side.path for side in (old, new)):
                return CONTINUE
            raise refuse(errno.EXDEV)
        is_move = self.makes_moves and old.path.rpartition("/")[0] != new.path.rpartition("/")[0]
        if is_move and self._is_own(old.path) and self._is_own(new.path):
            return self._move(call, old.path, new.path, flags, has_slash)
        if self._has_image and all(self._is_in_image(side.path) for side in (old, new)):
            with contextlib.suppress(OSError):  # The kernel will give the same error.
                return self._rename_in_image(call, old.path, new.path, flags)
        return self.write(old, must_exist=True)

    def _is_own(self, path: str) -> bool:
        """Return whether a real path lies within a place that the workload can write by itself."""
        return path.startswith("/") and path not in self._places and self._is_writable(path)

    def _move(self, call: SystemCall, old: str, new: str, flags: int, has_slash: list[bool]) -> int:
        (source, name), (target, new_name) = (self._open_parent(call, path) for path in (old, new))
        # The kernel refuses to rename a mount point only within its own mount namespace, and the broker is in another.
        if _is_mount_point(source, name) or _is_mount_point(target, new_name):
            raise refuse(errno.EBUSY)
        old_end, new_end = ("/" if each else "" for each in has_slash)

        def attempt() -> None:
            with _acting_as(call):
                mover.rename(source, name + old_end, target, new_name + new_end, flags)

        is_in_image = self._is_in_image(old) and self._is_in_image(new)
        if is_in_image and stat.S_ISDIR(os.lstat(name, dir_fd=source).st_mode):
            overlay.rename(source, name, attempt)
        else:
            attempt()
        return 0

    def link(self, call: SystemCall, source: Elsewhere, new: Target | Writer | Elsewhere) -> int:
        """Make a hard link that Landlock ABI 1 would refuse."""
        if not isinstance(new, Elsewhere) or not self._is_own(new.path):
            return CONTINUE
        if source.descriptor:
            file = call.keep(os.open(source.descriptor, os.O_PATH))
        else:
            file = call.keep(linux.openat2(self._view, source.path, os.O_PATH | os.O_NOFOLLOW, _NO_LINKS_IN_ROOT))
        if not self._is_own(os.readlink(held := f"/proc/self/fd/{file}")):
            return CONTINUE
        target, name = self._open_parent(call, new.path)
        with _acting_as(call):
            mover.link(target, held, target, name, follows=True)
        return 0

    def _is_in_image(self, path: str) -> bool:
        return bool(path) and path not in self._holding_mounts and not enclosing(path, self._places)

    def _rename_in_image(self, call: SystemCall, old: str, new: str, flags: int) -> int:
        """Rename a folder in the image with the caller's ids, or copy it up so that the caller's rename succeeds."""
        (source, name), (target, new_name) = (self._open_parent(call, path) for path in (old, new))
        if not stat.S_ISDIR(os.lstat(name, dir_fd=source).st_mode):
            return CONTINUE
        try:
            with _acting_as(call):
                linux.renameat2(source, os.fsencode(name), target, os.fsencode(new_name), flags)
        except OSError as error:
            if error.errno == errno.EXDEV:  # The kernel gives EXDEV only after its permission checks pass.
                overlay.copy_up(source, name)
            return CONTINUE
        return 0

    def _open_parent(self, call: SystemCall, path: str) -> tuple[int, str]:
        parent, _, name = path.rpartition("/")
        with _acting_as(call):  # The broker's capabilities would lead through a folder that is closed to the caller.
            folder = linux.openat2(self._view, parent or "/", os.O_PATH | os.O_DIRECTORY, _NO_LINKS_IN_ROOT)
        return call.keep(folder), name


def _is_mount_point(folder: int, name: str) -> bool:
    try:
        return linux.is_mount_root(folder, name)
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def _acting_as(call: SystemCall) -> Iterator[None]:
    """Use the caller's file system uid and gid during the block. /proc gives them as they are inside the sandbox."""
    user, group = (int(call.status_line(heading).split()[3]) for heading in (b"Uid", b"Gid"))
    linux.set_file_ids(user, group)
    try:
        yield
    finally:
        linux.set_file_ids(os.geteuid(), os.getegid())
