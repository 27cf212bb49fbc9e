"""Rename and link files between folders, also under Landlock ABI 1, which refuses both to every confined process.

Behind the process wall the file broker is a part of init, and so is confined. It then asks a helper process, a child of
the launcher. The helper does not trust init: it acts only within the folders that init's own rules make writable.
"""

from __future__ import annotations

import errno
import json
import os
import socket

from immure.inside.core import linux, wire
from immure.inside.core.calls import refuse
from immure.inside.files.paths import enclosing

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.wire import Message

_helper: socket.socket | None = None


def connect(descriptor: int) -> None:
    """From now on, send the renames and links that the kernel refuses to the helper on this socket."""
    global _helper
    _helper = wire.adopt(descriptor)


def rename(source: int, old: str, target: int, new: str, flags: int = 0) -> None:
    """Call `renameat2` on a name in each of two open folders."""
    try:
        linux.renameat2(source, os.fsencode(old), target, os.fsencode(new), flags)
    except OSError as error:
        if error.errno != errno.EXDEV or _helper is None:
            raise
        _ask(_helper, {"old": old, "new": new, "flags": flags}, [source, target])


def link(source: int, old: str, target: int, new: str, *, follows: bool = False) -> None:
    """Call `linkat`. `new` is a name in the open folder `target`."""
    try:
        os.link(old, new, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=follows)
    except OSError as error:
        if error.errno != errno.EXDEV or _helper is None:
            raise
        file = os.open(old, os.O_PATH | (0 if follows else os.O_NOFOLLOW), dir_fd=source)
        try:
            _ask(_helper, {"new": new}, [file, target])
        finally:
            os.close(file)


def _ask(helper: socket.socket, request: Message, descriptors: list[int]) -> None:
    wire.send(helper, request, descriptors)
    reply, _ = wire.read_trusted(helper)
    if code := (reply["errno"] if reply else errno.EXDEV):
        raise refuse(code)


def main(control: socket.socket, user: int, group: int) -> None:
    """Run the helper. The first message is the supervisor's, and the rest are init's, until it ends."""
    config, _ = wire.read_trusted(control)
    if config is None:
        return
    linux.set_name(b"immure-mover")
    linux.capset(0)
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    linux.seccomp(bytes.fromhex(config["seccomp"]))
    while True:
        body, descriptors = wire.receive(control)
        if not body:
            return
        try:
            _move(json.loads(body), descriptors, config["writable"])
            wire.send(control, {"errno": 0})
        except OSError as error:
            wire.send(control, {"errno": error.errno or errno.EINVAL})
        wire.close_all(descriptors)


def _move(request: Message, descriptors: list[int], writable: list[str]) -> None:
    """Rename `old` in the folder `source` to `new` in `target`. Without `old`, hard-link the file `source` there."""
    source, target = descriptors
    old = request.get("old")
    new = request["new"]
    is_inside = all(enclosing(os.readlink(f"/proc/self/fd/{each}"), writable) for each in descriptors)
    if not is_inside or any("/" in name.rstrip("/") for name in (old or "", new)):
        raise refuse(errno.EXDEV)
    if old is None:
        os.link(f"/proc/self/fd/{source}", new, dst_dir_fd=target, follow_symlinks=True)
    else:
        linux.renameat2(source, os.fsencode(old), target, os.fsencode(new), request["flags"])
