"""Give a running sandbox more listeners and trusted certificates, when its owner allows another host.

init gave up the capabilities that this needs. So a short-lived process joins the sandbox's user, network and mount
namespaces. It stays outside the PID namespace, and takes its one request from the supervisor.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket

from immure.inside.core import confine, layer, linux, network, wire
from immure.inside.core.wire import Message

_NS_GET_USERNS = 0xB701
#: The files are assembled over a folder that every host has, in a mount namespace of this process's own.
_STAGE = "/proc/fs"
#: The workload can plant links in an image, so a file is replaced only if its real path is in one of these.
_REPLACEABLE = ("/etc/", "/usr/", "/var/lib/", "/nix/", "/run/immure/")


def main(control: socket.socket, user: int, group: int) -> None:
    request, namespaces = wire.read_config(control)
    if request is None:
        return
    try:
        linux.setns(fcntl.ioctl(namespaces["net"], _NS_GET_USERNS), linux.CLONE_NEWUSER)
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        _apply(control, request, namespaces)
    except OSError as error:
        confine.report_failure(control, "network", error)


def main_in_guest(control: socket.socket, init: int) -> None:
    """Do the same in a micro-VM. This process is the guest's root, so it needs no other user namespace."""
    request, _ = wire.read_trusted(control)
    if request is None:
        return
    try:
        _apply(control, request, {name: os.open(f"/proc/{init}/ns/{name}", os.O_RDONLY) for name in ("net", "mnt")})
    except OSError as error:
        confine.report_failure(control, "network", error)


def _apply(control: socket.socket, request: Message, namespaces: dict[str, int]) -> None:
    linux.setns(namespaces["net"], linux.CLONE_NEWNET)
    listeners = network.open_listeners(request["listeners"], request["existing"])
    if request["is_trial"]:
        wire.close_all(list(listeners.values()))
        listeners = {}
    if request["files"]:
        _show_files(request, namespaces["mnt"])
    wire.send(control, {"kind": "ready", "handles": list(listeners)}, list(listeners.values()))


def _show_files(request: Message, namespace: int) -> None:
    """Mount the request's files at its folder, and put some of them in the place of files that programs know."""
    linux.unshare(linux.CLONE_NEWNS)
    linux.mount("", "/", linux.MS_REC | linux.MS_PRIVATE)
    linux.mount("tmpfs", _STAGE, linux.NOSUID | linux.NODEV, "mode=755")
    os.umask(0o022)
    for name, content in request["files"].items():
        os.makedirs(os.path.dirname(f"{_STAGE}/{name}"), exist_ok=True)
        with open(f"{_STAGE}/{name}", "xb") as file:
            file.write(os.fsencode(content))
    folder = _read_only_tree(_STAGE)
    covers = {path: _read_only_tree(f"{_STAGE}/{name}") for path, name in request["replaced"].items()}

    layer.forget_imports()
    linux.setns(namespace, linux.CLONE_NEWNS)
    linux.move_mount(folder, *_open_parent(request["folder"]))
    for real, path in {os.path.realpath(path): path for path in covers}.items():
        if not real.startswith(_REPLACEABLE) or real.startswith(f"{request['folder']}/") or not os.path.isfile(real):
            continue
        if not (request["is_image"] and _link(real, f"{request['folder']}/{request['replaced'][path]}")):
            linux.move_mount(covers[path], *_open_parent(real))


def _read_only_tree(path: str) -> int:
    tree = linux.open_tree(linux.AT_FDCWD, path)
    linux.mount_setattr(tree, linux.RDONLY)
    return tree


def _open_parent(path: str) -> tuple[int, str]:
    parent, name = os.path.split(path)
    return linux.open_real(parent), name


def _link(path: str, to: str) -> bool:
    """Replace an image's file with a link, which a package can replace in turn. False if the folder is read-only."""
    folder, name = _open_parent(path)
    with contextlib.suppress(OSError):
        os.symlink(to, f".{name}.immure", dir_fd=folder)
        os.rename(f".{name}.immure", name, src_dir_fd=folder, dst_dir_fd=folder)
        return True
    return False
