"""Calls that name another process. They go on only if that is the workload's own."""

from __future__ import annotations

import errno
import os

from immure.inside import family
from immure.inside.process.calls import CONTINUE, Call, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.process.calls import Handler

_BY_FIRST_ARGUMENT = (
    "tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open prlimit64 "
    "sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
)


def _require(is_ours: bool) -> int:
    if not is_ours:
        raise refuse(errno.ESRCH)
    return CONTINUE


def _is_our_group(group: int) -> bool:
    """Each command leads a session, and no group has members in two."""
    members = (family.fields_of(pid) for pid in family.descendants(os.getpid()))
    return group != os.getpgrp() and any(fields and int(fields[2]) == group for fields in members)


def _is_ours(who: int) -> bool:
    """A process, the caller's own group for 0, or another group for a negative number."""
    return who == 0 or (family.is_descendant(who, os.getpid()) if who > 0 else _is_our_group(-who))


def _kill(call: Call) -> int:
    if call.integer(0) != -1:
        return _require(_is_ours(call.integer(0)))
    for pid in family.descendants(os.getpid()):
        if not os.path.exists(f"/proc/{pid}/task/{call.pid}"):
            family.send(pid, call.integer(1), os.getpid())
    return 0


def _priority(call: Call) -> int:
    """`setpriority` counts its kinds of target from 0, and `ioprio_set` from 1. The third kind is a whole user."""
    kind, who = call.integer(0) - (call.name == "ioprio_set"), call.integer(1)
    return _require(kind in (0, 1) and who >= 0 and _is_ours(-who if kind else who))


def handlers() -> dict[str, Handler]:
    return {
        **dict.fromkeys(
            _BY_FIRST_ARGUMENT.split(), lambda call: _require(call.integer(0) >= 0 and _is_ours(call.integer(0)))
        ),
        **dict.fromkeys(("setpriority", "ioprio_set"), _priority),
        "kill": _kill,
        "fcntl": lambda call: _require(_is_ours(call.integer(2))),  # F_SETOWN, which chooses who gets SIGIO.
    }
