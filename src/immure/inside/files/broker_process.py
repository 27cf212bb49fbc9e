"""The broker's own process, for a sandbox that has namespaces.

It is a child of the launcher, outside the sandbox's PID namespace, so the workload can neither see nor signal it. It
joins the sandbox's user namespace, where one capability lets it read the arguments of calls. Its mount namespace shows
only the writable grants, the task's store and /proc, and its filter allows no network, program or signal.

Landlock cannot confine it: a process under Landlock reads no memory outside its own domain.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import select
import signal
import socket
import struct

from immure.inside.core import confine, linux, wire
from immure.inside.core.calls import CONTINUE, Listener, SystemCall, refuse
from immure.inside.core.linux import NODEV, NOEXEC, NOSUID, RDONLY
from immure.inside.core.wire import Message
from immure.inside.files.broker import Broker
from immure.inside.files.handlers import Unreadable
from immure.inside.files.paths import enclosing, with_ancestors
from immure.inside.files.rules import Root, Target

_STAGE = "/proc/fs"
_CAP_SYS_PTRACE = 19


def main(control: socket.socket, user: int, group: int) -> None:
    config, handles = wire.read_config(control)
    if config is None:
        return
    try:
        linux.set_name(b"immure-broker")
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGIO})
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        linux.setns(handles["users"], linux.CLONE_NEWUSER)
        linux.unshare(linux.CLONE_NEWNS)
        roots, folders = _enter_root(config, handles)
        mounts = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        broker = Broker(config, roots, wire.adopt(handles["line"]), {**folders, "view": handles["root"]})
        _drop_privileges(config)
    except OSError as error:
        confine.report_failure(control, "file broker", error)
        return
    wire.send(control, {"kind": "ready", "handles": ["mounts"]}, [mounts])
    wire.close_all([mounts, handles["users"]])
    handlers = {**broker.handlers(), "bind": broker.supervised(lambda call: _bind(broker, call))}
    _serve(broker, Listener(handles["listener"], config["calls"], handlers), control)


def _serve(broker: Broker, listener: Listener, control: socket.socket) -> None:
    poll = select.poll()
    for descriptor in (listener.descriptor, broker.timer, control.fileno()):
        poll.register(descriptor, select.POLLIN)
    while True:
        for descriptor, events in poll.poll():
            if descriptor == listener.descriptor:
                if events & select.POLLIN:
                    listener.answer_next()
                else:
                    poll.unregister(descriptor)
            elif descriptor == broker.timer:
                broker.tick()
            elif not broker.handle_request(control):
                listener.drop_undelivered()
                broker.finish()
                return


def _enter_root(config: Message, handles: dict[str, int]) -> tuple[list[Root], dict[str, int]]:
    """Enter a root with only the writable grants, the store and /proc. Returns the grants and the open folders.

    The journal saves a file by a hard link into the store, which needs both on one mount. So the grants and the store
    are kept open on the host's own mounts, and every folder above them is hidden under an empty tmpfs.
    """
    linux.mount("", "/", linux.MS_REC | linux.MS_PRIVATE)
    proc = linux.open_tree(linux.AT_FDCWD, "/proc")
    linux.mount_setattr(proc, RDONLY | NOSUID | NODEV | NOEXEC)
    folders = {name: linux.open_real_folder(config[name]) for name in ("store", "shadows")}
    linux.mount("tmpfs", _STAGE, NOSUID | NODEV | NOEXEC, "mode=755,size=64k")
    roots = [_stage(root, handles.get(root["path"])) for root in config["roots"]]
    held = {root.path for root in roots if root.is_live and not root.is_file}
    for root in roots:
        if root.path in held:
            # This link lets a socket be bound by the exact path that the workload gave, which becomes its address.
            with contextlib.suppress(FileExistsError):
                os.makedirs(os.path.dirname(_STAGE + root.path), exist_ok=True)
                os.symlink(f"/proc/self/fd/{root.descriptor}", _STAGE + root.path)
    os.mkdir(f"{_STAGE}/proc")
    linux.move_mount(proc, linux.AT_FDCWD, f"{_STAGE}/proc")
    os.close(proc)
    above = with_ancestors(os.path.dirname(path) for path in (*held, config["store"], config["shadows"]))
    for path in sorted(above, reverse=True):
        if enclosing(path, {config["state"]}) or not enclosing(path, held):
            linux.mount("tmpfs", path, RDONLY | NOSUID | NODEV | NOEXEC, "size=4k")
    os.chdir(_STAGE)
    linux.mount("", "/", linux.MS_MOVE, source=".")
    os.chroot(".")
    return roots, folders


def _stage(root: Message, view: int | None) -> Root:
    """Open one writable grant in the new root. `view` is the copy-on-write view of a review workspace."""
    path, place = root["path"], _STAGE + root["path"]
    if view is not None:
        os.makedirs(place)
        linux.move_mount(view, linux.AT_FDCWD, place)
        return Root(path, view, is_live=False, is_file=False)
    if not root["is_file"]:
        return Root(path, linux.open_real_folder(path), is_live=True, is_file=False)
    os.makedirs(os.path.dirname(place), exist_ok=True)
    os.mknod(place)
    source = linux.open_real(path)
    linux.move_mount(tree := linux.open_tree(source), linux.AT_FDCWD, place)
    wire.close_all([source, tree])
    return Root(path, linux.open_real_folder(os.path.dirname(place)), is_live=True, is_file=True)


def _drop_privileges(config: Message) -> None:
    """Drop every capability but CAP_SYS_PTRACE and those in `config`, and apply the seccomp filter.

    Only an image with many users needs more, to keep the owners when a folder is copied up in its overlay. A sandbox
    with such an image has no writable grant.
    """
    linux.capset(sum(1 << each for each in (_CAP_SYS_PTRACE, *config["capabilities"])))
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.prctl(linux.PR_SET_DUMPABLE, 0)
    linux.seccomp(bytes.fromhex(config["seccomp"]))


def _bind(broker: Broker, call: SystemCall) -> int:
    broker.socket_names.note(call)
    if not 2 < call.integer(2) <= 110:
        return CONTINUE
    try:
        address = call.read(call.arguments[1], call.integer(2))
    except PermissionError:
        raise Unreadable from None
    path = os.fsdecode(address[2:].partition(b"\0")[0])
    if struct.unpack_from("H", address)[0] != socket.AF_UNIX or not path:
        return CONTINUE

    def bind(target: Target) -> None:
        process = call.keep(linux.pidfd_open(int(call.status_line(b"Tgid"))))
        with socket.socket(fileno=linux.pidfd_getfd(process, call.integer(0))) as copy:
            if copy.family != socket.AF_UNIX:
                raise refuse(errno.EINVAL)
            copy.bind(_chdir_for_bind(call, target, path))

    return broker.bind(call, path, bind)


def _chdir_for_bind(call: SystemCall, target: Target, asked: str) -> str:
    """Change folder in order to bind `target`. Returns the path to bind, which is `asked` if that works from here."""
    with contextlib.suppress(OSError):
        os.chdir("/" if asked.startswith("/") else os.readlink(f"/proc/{call.pid}/cwd"))
        if os.path.samestat(os.stat(os.path.dirname(asked) or "."), os.fstat(target.folder)):
            return asked
    os.fchdir(target.folder)
    return target.name
