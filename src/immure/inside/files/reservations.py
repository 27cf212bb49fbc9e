"""Keep sandboxes from putting a link on a path while a tool outside the sandbox is using that path.

A sandbox's file broker makes all of its writes to host folders, so only the tool's caller and the brokers need to
cooperate. They use read locks on single bytes of the granted folder, at offsets far beyond any that a program would
use. Each side takes its own lock and then tests for the other's, so at least one of them sees the other. The kernel
holds the locks, so they work between unrelated processes, and are released when their holder exits.
"""

from __future__ import annotations

import fcntl
import os
import struct
import zlib

#: What a lock means: no link may be put at the path, no folder may, or a broker is putting one there now.
NO_LINK, NO_FOLDER, ARRIVING = range(3)

_OFD_GETLK, _OFD_SETLK = 36, 37
_FIRST_BYTE = 1 << 62
#: `struct flock`: the type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


def _flock(kind: int, path: str, meaning: int) -> bytes:
    """Build the `struct flock` for a path and a meaning. A hash collision only causes a needless refusal."""
    byte = _FIRST_BYTE + 8 * zlib.crc32(os.fsencode(path.casefold())) + 2 * meaning
    return _FLOCK.pack(kind, os.SEEK_SET, byte, 1, 0)


def take(folder: int, path: str, meaning: int) -> None:
    """Lock a path, relative to an open folder, until that descriptor is closed."""
    fcntl.fcntl(folder, _OFD_SETLK, _flock(fcntl.F_RDLCK, path, meaning))


def is_taken(folder: int, path: str, meaning: int) -> bool:
    """Return whether another descriptor has that lock."""
    answer = fcntl.fcntl(folder, _OFD_GETLK, _flock(fcntl.F_WRLCK, path, meaning))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)
