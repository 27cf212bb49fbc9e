"""Handle the calls that change a file's mode, owner, times or length behind the process wall.

Landlock does not restrict these calls, so init makes them itself, and only in the sandbox's private folders.
"""

from __future__ import annotations

import errno
import os

from immure.inside.core import linux
from immure.inside.core.calls import SystemCall, refuse
from immure.inside.files.attributes import CALLS, AttributeChange
from immure.inside.files.paths import enclosing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Handler

_EMPTY_PATH = 0x1000


class Attributes:
    def __init__(self, writable: list[str]) -> None:
        self._writable = writable

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(CALLS, self._change)

    def _change(self, call: SystemCall) -> int:
        change = AttributeChange(call)
        file = _target(call, change)
        path = f"/proc/self/fd/{file}"
        if not self._may_change(file, os.readlink(path)):
            raise refuse(errno.EPERM)
        change.make(path)
        return 0

    def _may_change(self, file: int, path: str) -> bool:
        if not path.startswith("/"):  # A pipe or a socket.
            return path.startswith(("pipe:", "socket:"))
        if path.startswith("/memfd:") and os.fstat(file).st_nlink == 0:
            return True
        return enclosing(path, self._writable) is not None


def _target(call: SystemCall, change: AttributeChange) -> int:
    if change.descriptor is not None:
        return call.descriptor(change.descriptor)
    folder = call.integer(0) if change.is_at else linux.AT_FDCWD
    path = call.text(call.arguments[1 if change.is_at else 0])
    if not path and change.flags & _EMPTY_PATH:
        return call.descriptor(folder)
    return call.resolve(path, folder, follows=change.follows)
