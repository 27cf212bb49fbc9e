"""Report each program that the workload starts, and keep SIGCHLD from interrupting calls that wait for the broker."""

from __future__ import annotations

import contextlib
import os
import struct

from immure.inside.core import linux
from immure.inside.core.calls import CONTINUE, SystemCall

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.wire import Message
    from immure.inside.files.resolver import PathResolver

#: A report has at most this many arguments, and this many bytes of them.
MAX_ARGUMENTS, MAX_BYTES = 256, 4096

#: Programs that keep packages or builds in HOME. Each is paused at its start while the supervisor prepares those.
PACKAGE_MANAGERS = frozenset({"cargo", "go", "yarn", "node", "mvn", "mvnw", "gradle", "gradlew", "ccache"})

_PAGE = 4096
_SA_RESTART = 0x10000000
_ACTION = struct.Struct("QQ")


def describe(call: SystemCall, resolver: PathResolver) -> Message | None:
    """Describe what an `execve` or `execveat` will start. Returns None if the file is missing, as in a PATH search."""
    first = 1 if call.name == "execveat" else 0
    folder = call.integer(0) if first else linux.AT_FDCWD
    program = resolver.absolute(call, folder, os.fsdecode(call.text(call.arguments[first])))
    # After a `chroot`, the links on the way would lead the broker elsewhere.
    if not program.startswith(("/proc/", "/dev/", "/memfd:")) and not resolver.top(call):
        try:
            os.close(
                linux.openat2(resolver.view, program.rstrip("/"), os.O_PATH | os.O_NOFOLLOW, linux.RESOLVE_IN_ROOT)
            )
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError:  # It may work for the caller all the same.
            pass
    arguments, is_whole = _arguments(call, call.arguments[first + 1])
    return {
        "kind": "program",
        "program": os.path.normpath(program)[:1000],
        "arguments": arguments,
        "is_whole": is_whole,
        "folder": os.readlink(f"/proc/{call.pid}/cwd")[:1000],
    }


def _arguments(call: SystemCall, address: int) -> tuple[list[str], bool]:
    arguments: list[str] = []
    room = MAX_BYTES
    while address and len(arguments) < MAX_ARGUMENTS and room > 0:
        (pointer,) = struct.unpack("Q", call.read(address + 8 * len(arguments), 8))
        if not pointer:
            return arguments, True
        data = call.read(pointer, _PAGE - pointer % _PAGE)
        if 0 not in data:
            data += call.read(pointer + len(data), _PAGE)
        text = data.partition(b"\0")[0]
        arguments.append(os.fsdecode(text[:room]))
        room -= len(text) + 1
    return arguments, not address


def restart_after_children(call: SystemCall) -> int:
    """Add SA_RESTART to a handler for SIGCHLD.

    A call that waits for the broker fails with EINTR if a handler without it runs first. Shells have such a handler,
    and expect no `open` or `mkdir` to be interrupted when a background job ends.
    """
    with contextlib.suppress(OSError):
        handler, flags = _ACTION.unpack(call.read(call.arguments[1], _ACTION.size))
        if handler > 1 and not flags & _SA_RESTART:
            call.listener.require_waiting(call)
            linux.process_vm_writev(call.pid, call.arguments[1], _ACTION.pack(handler, flags | _SA_RESTART))
    return CONTINUE
