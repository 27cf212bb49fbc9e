"""The launcher: a process with one thread and no secrets, which forks one init for each sandbox.

It outlives its supervisor just long enough to kill every init and remove the cgroups.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket

from immure.inside import confine, family, init, linux, parent, wire
from immure.inside.cgroups import remove_cgroups

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

SUPERVISOR_SOCKET = 3
SUPERVISOR_PROCESS = 4

#: For each order that makes a clone: its namespaces, and what it does.
_CLONES: dict[str, tuple[int, Callable[[socket.socket, int, int], None] | None]] = {
    "start": (confine.NAMESPACES, init.main),
    "image": (confine.NAMESPACES, init.main_as_asked),
    "process": (0, None),
    "host": (confine.NAMESPACES, None),
    "image host": (confine.NAMESPACES, None),
    "parent": (confine.NAMESPACES, parent.build),
    "mounts": (linux.CLONE_NEWUSER | linux.CLONE_NEWNS, lambda control, user, group: parent.lend_mounts(control)),
}
#: The control socket of each init that has no PID namespace. It is closed once all that init left is dead.
_unwalled: dict[int, socket.socket] = {}


def main() -> None:
    _inherit_nothing()
    supervisor = wire.adopt(SUPERVISOR_SOCKET)
    inits: set[int] = set()
    cgroups: list[str] = []
    gc.freeze()
    try:
        _serve(supervisor, inits, cgroups)
    finally:
        for pid in inits:
            os.kill(pid, signal.SIGKILL)
        for pid in inits:
            os.waitpid(pid, 0)
        family.end_children(set())
        for folder in cgroups:
            remove_cgroups(folder)
    os._exit(0)


def _inherit_nothing() -> None:
    linux.close_range(SUPERVISOR_PROCESS + 1)
    os.chdir("/")
    confine.reset_signals()
    with contextlib.suppress(PermissionError):  # Only root can; an ordinary user's groups are their own to keep.
        os.setgroups([])


def _serve(supervisor: socket.socket, inits: set[int], cgroups: list[str]) -> None:
    children = linux.signalfd(signal.SIGCHLD)
    while True:
        ready, _, _ = select.select([SUPERVISOR_SOCKET, SUPERVISOR_PROCESS, children], [], [])
        if children in ready:
            os.read(children, 4096)
            while inits and (pid := os.waitpid(-1, os.WNOHANG)[0]):
                inits.discard(pid)
                if pid in _unwalled:
                    family.end_children(inits)
                    _unwalled.pop(pid).close()
        if SUPERVISOR_SOCKET in ready:
            order, descriptors = wire.read_order(supervisor)
            if order is None:
                return
            if order["op"] in _CLONES:
                _start(order["op"], wire.adopt(descriptors[0]), supervisor, inits)
            elif order["op"] == "tidy":
                cgroups += order["cgroups"]
            else:
                wire.send(supervisor, {"kind": "done"})
        elif SUPERVISOR_PROCESS in ready:
            return


def _load(op: str) -> Callable[[socket.socket, int, int], None]:
    """What few launchers are ever asked for."""
    if op != "process":
        from immure.inside.machine import host

        return host.main_with_image if op == "image host" else host.main
    from immure.inside.process import start

    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    return start.main


def _start(op: str, control: socket.socket, supervisor: socket.socket, inits: set[int]) -> None:
    with control:
        user, group = os.geteuid(), os.getegid()
        namespaces, run = _CLONES[op]
        run = run or _load(op)
        try:
            pid = linux.clone(namespaces)
        except OSError as error:
            confine.report_failure(control, "namespaces", error)
            return
        if pid == 0:
            try:
                supervisor.detach()
                linux.close_range(3, control.fileno() - 1)
                linux.close_range(control.fileno() + 1)
                run(control, user, group)
            finally:
                os._exit(1)
        inits.add(pid)
        if op == "process":
            _unwalled[pid] = control.dup()
