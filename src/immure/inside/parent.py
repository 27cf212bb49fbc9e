"""A warm parent: a Python that has imported some modules, and from which inits are forked.

It has namespaces, a read-only root and a filter of its own, and no capability. It never runs a workload's code. Each
fork makes new namespaces, is handed a copy of the host's mounts, and from then on is an init like any other.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import socket
import sys

from immure.inside import commands, confine, init, linux, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from immure.inside.wire import Message

_CONTROL = 3
_PAUSE = 0.04


def build(control: socket.socket, user: int, group: int) -> None:
    """In a fresh clone of the launcher: enter the parent's wall, and become its interpreter."""
    confinement = confine.Confinement()
    try:
        linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        # Never 0: without a capability, a fork could not map that id again.
        confine.map_ids(user or 1, user, group, group)
        plan, (errors,) = wire.read_order(control)
        if plan is not None:
            confinement.apply_to_parent(plan)
            confinement.layer = "python"
            os.dup2(errors, 2)
            os.dup2(control.fileno(), _CONTROL)
            os.set_inheritable(_CONTROL, True)
            commands.execute(plan["argv"], plan["environment"], os.execve)
    except OSError as error:
        confine.report_failure(control, confinement.layer, error)


def lend_mounts(channel: socket.socket) -> None:
    """In a fresh clone of the launcher: give a fork what a clone would have inherited."""
    try:
        wire.send(channel, {}, [linux.open_tree(linux.AT_FDCWD, "/")])
    except OSError as error:
        confine.report_failure(channel, "mounts", error)


def main(modules: list[str]) -> None:
    """In the parent's interpreter."""
    from immure.guest import cells

    control = wire.adopt(_CONTROL)
    control.set_inheritable(False)
    _forget_immure()
    for name in ("binascii", "fcntl", "linecache", "traceback", *modules):
        try:
            __import__(name)
        except BaseException as error:
            detail = f"{name}: {type(error).__name__}: {error}"[:1000]
            wire.send(control, {"kind": "failed", "layer": "preload", "errno": 0, "detail": detail})
            return
        if name in modules and _has_shared_memory():
            wire.send(control, {"kind": "failed", "layer": "sharing", "errno": 0, "detail": name})
            return
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os.dup2(1, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.freeze()
    wire.send(control, {"kind": "done"})
    _serve(control, lambda: (_start_afresh(), cells.main()))  # type: ignore[func-returns-value]


def _has_shared_memory() -> bool:
    """A fork does not copy that. The flag `sh` marks each shared mapping that is writable, or could be made so."""
    with open("/proc/self/smaps", "rb") as mappings:
        return any(line.startswith(b"VmFlags:") and b"sh" in line.split() for line in mappings)


def _forget_immure() -> None:
    """So that a cell can import an immure of its own."""
    sys.path.pop()
    for name in [name for name in sys.modules if name.partition(".")[0] == "immure"]:
        del sys.modules[name]


def _serve(control: socket.socket, interpreter: Any) -> None:
    """Each fork is made ahead if there is time, and serves one sandbox alone."""
    while True:
        select.select([control], [], [], _PAUSE)  # The last sandbox is still starting, and needs the cores.
        with _make_spare(control, interpreter) as spare:
            order, descriptors = wire.read_order(control)
            if order is None:
                break
            is_taken = _hand_over(spare, order, descriptors)
        if not is_taken:  # It died while it waited. If this one does too, the supervisor will see that.
            with _make_spare(control, interpreter, descriptors) as spare:
                _hand_over(spare, order, descriptors)
        wire.close_all(descriptors)
    try:
        os.wait()  # With SIGCHLD ignored, this lasts until every fork has ended. Leaving sooner would end them.
    finally:
        os._exit(0)


def _make_spare(control: socket.socket, interpreter: Any, in_hand: list[int] | None = None) -> socket.socket:
    spare, theirs = wire.pair()
    with theirs:
        if os.fork() == 0:
            wire.close_all(in_hand or [])
            _fork_init(theirs, (control, spare), interpreter)
    return spare


def _hand_over(spare: socket.socket, order: Message, descriptors: list[int]) -> bool:
    try:
        wire.send(spare, order, descriptors)
    except OSError:
        return False
    return True


def _fork_init(orders: socket.socket, others: tuple[socket.socket, ...], interpreter: Any) -> None:
    """By `os.fork` and not by `clone`: libraries with threads rely on its handlers."""
    try:
        for each in others:
            each.close()
        try:
            linux.unshare(confine.NAMESPACES)
            if os.fork():
                return
            confine.reset_signals()
        except OSError as error:
            confine.report_failure(wire.adopt(wire.read_order(orders)[1][0]), "namespaces", error)
            return
        with orders:
            order, descriptors = wire.read_order(orders)
        if order is not None:
            _become_init(order, wire.adopt(descriptors[0]), descriptors[1], interpreter)
    finally:
        os._exit(1)


def _become_init(order: Message, control: socket.socket, mounts: int, interpreter: Any) -> None:
    try:
        _enter(mounts)
    except OSError as error:
        confine.report_failure(control, "mounts", error)
        return
    linux.close_range(3, control.fileno() - 1)
    linux.close_range(control.fileno() + 1)
    init.main(control, order["user"], order["group"], interpreter)


def _enter(channel: int) -> None:
    with wire.adopt(channel) as lender:
        message, descriptors = wire.read_order(lender)
    if not descriptors:
        raise OSError((message or {}).get("errno", 0), (message or {}).get("detail", "the launcher gave no mounts"))
    linux.move_mount(descriptors[0], linux.AT_FDCWD, "/tmp")
    os.fchdir(descriptors[0])
    linux.pivot_root(".", ".")
    linux.umount2(".", linux.MNT_DETACH)
    os.chdir("/")


def _start_afresh() -> None:
    """What a new interpreter would have had of its own. `random` sees to itself in every fork."""
    import time

    time.tzset()
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    for path in [path for path, finder in sys.path_importer_cache.items() if finder is None]:
        del sys.path_importer_cache[path]
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    loaded: dict[str, Any] = sys.modules
    if "numpy.random" in loaded:
        loaded["numpy.random"].seed()
    if "torch" in loaded:
        loaded["torch"].default_generator.seed()
    if "tempfile" in loaded:
        loaded["tempfile"].tempdir = loaded["tempfile"]._name_sequence = None
    if "multiprocessing.process" in loaded:
        loaded["multiprocessing.process"].current_process().authkey = os.urandom(32)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
