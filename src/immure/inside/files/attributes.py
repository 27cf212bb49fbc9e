"""The calls that change a file without opening it: its mode, owner, times, length or extended attributes."""

from __future__ import annotations

import errno
import os
import stat
import struct

from immure.inside.core import linux
from immure.inside.core.calls import SystemCall, refuse

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_MAX_VALUE_LENGTH = 65536

#: For each call: what it changes, how it names the file, and the index of its flags argument. The new values are in the
#: arguments after the file's name.
CALLS = {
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
    "setxattr": ("attribute", "path", None),
    "lsetxattr": ("attribute", "link", None),
    "fsetxattr": ("attribute", "descriptor", None),
    "removexattr": ("no attribute", "path", None),
    "lremovexattr": ("no attribute", "link", None),
    "fremovexattr": ("no attribute", "descriptor", None),
}


class AttributeChange:
    """The decoded arguments of one call in `CALLS`."""

    def __init__(self, call: SystemCall) -> None:
        self._call = call
        self.what, naming, flags_index = CALLS[call.name]
        self.flags = 0 if flags_index is None else call.integer(flags_index)
        if self.flags & ~(_NO_FOLLOW | _EMPTY_PATH):
            raise refuse(errno.EINVAL)
        self.is_at, self.follows = naming == "at", naming != "link" and not self.flags & _NO_FOLLOW
        self._first = 2 if self.is_at else 1
        #: The caller's descriptor for the file, if the call names the file by descriptor.
        self.descriptor: int | None = None
        if naming == "descriptor" or (self.is_at and self.what.endswith("seconds") and not call.arguments[1]):
            self.descriptor = call.integer(0)
            if self.descriptor < 0:
                raise refuse(errno.EBADF)

    @property
    def is_reversible(self) -> bool:
        """Whether the file's journal entry is enough to undo this change, without a saved copy of the file."""
        return self.what not in ("length", "attribute", "no attribute")

    def changes_nothing(self, status: os.stat_result) -> bool:
        """Check whether a file already has this mode or owner.

        Installers make such calls, and treating one as a change could needlessly break a hard link.
        """
        if status.st_uid != os.geteuid():
            return False
        if self.what == "mode":
            return stat.S_IMODE(status.st_mode) == self.mode and not stat.S_ISLNK(status.st_mode)
        user, group = self._call.integer(self._first), self._call.integer(self._first + 1)
        return self.what == "owner" and user in (-1, status.st_uid) and group in (-1, status.st_gid)

    @property
    def mode(self) -> int:
        return self._call.arguments[self._first] & 0o7777

    def make(self, path: str) -> None:
        call, first = self._call, self._first
        if self.what == "mode":
            os.chmod(path, self.mode)
        elif self.what == "owner":
            os.chown(path, call.integer(first), call.integer(first + 1))
        elif self.what == "length":
            os.truncate(path, call.arguments[first])
        elif self.what == "attribute":
            if call.arguments[3] > _MAX_VALUE_LENGTH:
                raise refuse(errno.E2BIG)
            value = call.read(call.arguments[2], call.arguments[3]) if call.arguments[3] else b""
            os.setxattr(path, call.text(call.arguments[1]), value, call.integer(4))
        elif self.what == "no attribute":
            os.removexattr(path, call.text(call.arguments[1]))
        elif not stat.S_ISSOCK(os.stat(path).st_mode):  # The process wall recognises a new socket by its mtime.
            linux.utimensat(path, self._times(call.arguments[first]))

    def _times(self, address: int) -> bytes | None:
        """Return the call's times as two `timespec`s, or None for the current time."""
        if not address:
            return None
        if self.what == "nanoseconds":
            return self._call.read(address, 32)
        if self.what == "seconds":
            accessed, modified = struct.unpack("2q", self._call.read(address, 16))
            return struct.pack("4q", accessed, 0, modified, 0)
        parts = struct.unpack("4q", self._call.read(address, 32))
        return struct.pack("4q", parts[0], parts[1] * 1000, parts[2], parts[3] * 1000)
