"""Modes, owners, times and lengths. Landlock does not guard these, so init changes them, within the writable grants."""

from __future__ import annotations

import errno
import os
import stat
import struct

from immure.inside import linux
from immure.inside.process.calls import Call, lies_within, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.process.calls import Handler

_NO_FOLLOW, _EMPTY_PATH, _CWD = 0x100, 0x1000, linux.AT_FDCWD

#: For each call: what it changes, how it names the file, and the place of its flags. The rest follows the name.
_CALLS = {
    "chmod": ("mode", "path", None),
    "fchmod": ("mode", "descriptor", None),
    "fchmodat": ("mode", "at", None),
    "fchmodat2": ("mode", "at", 3),
    "chown": ("owner", "path", None),
    "lchown": ("owner", "link", None),
    "fchown": ("owner", "descriptor", None),
    "fchownat": ("owner", "at", 4),
    "utime": ("seconds", "path", None),
    "utimes": ("microseconds", "path", None),
    "futimesat": ("microseconds", "at", None),
    "utimensat": ("nanoseconds", "at", 3),
    "truncate": ("length", "path", None),
}


class Attributes:
    def __init__(self, writable: list[str]) -> None:
        self._writable = writable

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(_CALLS, self._change)

    def _change(self, call: Call) -> int:
        what, naming, flags = _CALLS[call.name]
        file = _target(call, naming, 0 if flags is None else call.integer(flags), may_be_null=what.endswith("seconds"))
        path, first = f"/proc/self/fd/{file}", 2 if naming == "at" else 1
        if not self._may_change(file, os.readlink(path)):
            raise refuse(errno.EPERM)
        if what == "mode":
            os.chmod(path, call.arguments[first] & 0o7777)
        elif what == "owner":
            os.chown(path, call.integer(first), call.integer(first + 1))
        elif what == "length":
            os.truncate(path, call.arguments[first])
        elif not stat.S_ISSOCK(os.fstat(file).st_mode):  # Its time tells a socket that was just made from any other.
            linux.utimensat(path, _times(call, call.arguments[first], what))
        return 0

    def _may_change(self, file: int, place: str) -> bool:
        if not place.startswith("/"):  # A pipe or a socket.
            return place.startswith(("pipe:", "socket:"))
        if place.startswith("/memfd:") and os.fstat(file).st_nlink == 0:
            return True
        return lies_within(place, self._writable)


def _target(call: Call, naming: str, flags: int, *, may_be_null: bool) -> int:
    if naming == "descriptor" or (naming == "at" and may_be_null and not call.arguments[1]):
        if call.integer(0) < 0:
            raise refuse(errno.EBADF)
        return call.descriptor(call.integer(0))
    folder, path = (
        (call.integer(0), call.text(call.arguments[1])) if naming == "at" else (_CWD, call.text(call.arguments[0]))
    )
    if not path and flags & _EMPTY_PATH:
        return call.descriptor(folder)
    return call.resolve(path, folder, follows=naming != "link" and not flags & _NO_FOLLOW)


def _times(call: Call, address: int, unit: str) -> bytes | None:
    """As two `timespec`s. None is now."""
    if not address:
        return None
    if unit == "seconds":
        accessed, modified = struct.unpack("2q", call.read(address, 16))
        return struct.pack("4q", accessed, 0, modified, 0)
    parts = struct.unpack("4q", call.read(address, 32))
    scale = 1000 if unit == "microseconds" else 1
    return struct.pack("4q", parts[0], parts[1] * scale, parts[2], parts[3] * scale)
