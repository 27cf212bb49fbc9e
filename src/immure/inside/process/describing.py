"""Answer `stat`, `access`, `readlink` and their variants for a path that init has redirected to another file.

Landlock does not restrict these calls, so this reveals nothing that the workload could not learn from the real path.
"""

from __future__ import annotations

import errno
import os
import stat

from immure.inside.core import linux
from immure.inside.core.calls import SystemCall, refuse
from immure.inside.process import kernel
from immure.inside.process.path_calls import PATH_CALLS

CALLS = frozenset(
    ["stat", "lstat", "newfstatat", "statx", "access", "faccessat", "faccessat2", "readlink", "readlinkat"]
)


def describe(call: SystemCall, real: str) -> int:
    """Answer one of `CALLS` about a path that has no link before its last name."""
    file = call.keep(linux.open_real(real, os.O_PATH | os.O_NOFOLLOW))
    after_path = PATH_CALLS[call.name][0][1] + 1
    if call.name == "statx":
        call.write(call.arguments[4], kernel.statx(file, call.integer(2), call.integer(3)))
    elif "stat" in call.name:
        call.write(call.arguments[after_path], kernel.fstat(file))
    elif "access" in call.name:
        kernel.faccessat2(file, call.integer(after_path), call.integer(3) if call.name == "faccessat2" else 0)
    elif stat.S_ISLNK(os.fstat(file).st_mode):
        return answer_readlink(call, os.readlink("", dir_fd=file))
    else:
        raise refuse(errno.EINVAL)
    return 0


def answer_readlink(call: SystemCall, text: str) -> int:
    buffer = 2 if call.name == "readlinkat" else 1
    if call.integer(buffer + 1) <= 0:
        raise refuse(errno.EINVAL)
    call.write(call.arguments[buffer], data := os.fsencode(text)[: call.integer(buffer + 1)])
    return len(data)
