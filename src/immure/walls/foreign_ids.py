"""Seccomp instructions that refuse other users' and groups' ids with EPERM, as a host does for an ordinary user.

A user namespace with one id gives EINVAL for the rest, which `fakeroot` and others take for a real failure. An id is
refused if it is neither the caller's nor -1. libseccomp cannot compare one argument twice, so the instructions are
assembled here.
"""

import errno
import functools
import struct

from immure.walls import seccomp

#: For each call, the positions of its user ids and of its group ids.
CALLS = {
    "chown": ((1,), (2,)),
    "fchown": ((1,), (2,)),
    "lchown": ((1,), (2,)),
    "fchownat": ((2,), (3,)),
    "setuid": ((0,), ()),
    "setreuid": ((0, 1), ()),
    "setresuid": ((0, 1, 2), ()),
    "setgid": ((), (0,)),
    "setregid": ((), (0, 1)),
    "setresgid": ((), (0, 1, 2)),
}

_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
#: Offsets in `struct seccomp_data`. An id is the low half of an argument, which comes first.
_CALL_NUMBER, _ARGUMENTS = 0, 16
_UNCHANGED, _REFUSE = 0xFFFFFFFF, 0x00050000 | errno.EPERM


@functools.cache
def refusals(user: int, group: int) -> bytes:
    """Return instructions to put before a filter. A call that they do not refuse goes on to that filter."""
    code = []
    for call, (users, groups) in CALLS.items():
        checks = [each for position in users for each in _check(position, user)]
        checks += [each for position in groups for each in _check(position, group)]
        if (number := seccomp.number_of(call)) >= 0:
            code += [(_LOAD, 0, 0, _CALL_NUMBER), (_JUMP_IF_EQUAL, 0, len(checks), number), *checks]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in code)


def _check(position: int, own: int) -> list[tuple[int, int, int, int]]:
    return [
        (_LOAD, 0, 0, _ARGUMENTS + 8 * position),
        (_JUMP_IF_EQUAL, 2, 0, own),
        (_JUMP_IF_EQUAL, 1, 0, _UNCHANGED),
        (_RETURN, 0, 0, _REFUSE),
    ]
