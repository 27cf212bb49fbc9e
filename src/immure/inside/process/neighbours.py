"""Handle the system calls that target another process, allowing them only if that process is the workload's."""

from __future__ import annotations

import errno
import os

from immure.inside.core import descendants
from immure.inside.core.calls import CONTINUE, SystemCall, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from immure.inside.core.calls import Handler

_BY_FIRST_ARGUMENT = (
    "tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_open prlimit64 "
    "sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
)


def _require(is_ours: bool) -> int:
    if not is_ours:
        raise refuse(errno.ESRCH)
    return CONTINUE


def _is_our_group(group: int) -> bool:
    """Check that a process group is the workload's. Each command leads a session, and no group spans two."""
    members = (descendants.stat_fields(pid) for pid in descendants.descendants(os.getpid()))
    return group != os.getpgrp() and any(fields and int(fields[2]) == group for fields in members)


def _is_ours(target: int) -> bool:
    """Check a target as `kill` takes it: a process, 0 for the caller's group, or minus another group's id."""
    if target > 0:
        return descendants.is_descendant(target, os.getpid())
    return target == 0 or _is_our_group(-target)


def _kill(call: SystemCall) -> int:
    if call.integer(0) != -1:
        return _require(_is_ours(call.integer(0)))
    for pid in descendants.descendants(os.getpid()):
        if not os.path.exists(f"/proc/{pid}/task/{call.pid}"):
            descendants.send_signal(pid, call.integer(1), os.getpid())
    return 0


def _priority(call: SystemCall) -> int:
    """Allow `setpriority` and `ioprio_set` only for the workload's own processes and process groups.

    The first argument selects a process, a group or a user. It counts from 0, or from 1 for `ioprio_set`.
    """
    first_kind = 1 if call.name == "ioprio_set" else 0
    kind = call.integer(0) - first_kind
    target = call.integer(1)
    return _require(kind in (0, 1) and target >= 0 and _is_ours(-target if kind else target))


def handlers() -> dict[str, Handler]:
    return {
        **dict.fromkeys(
            _BY_FIRST_ARGUMENT.split(), lambda call: _require(call.integer(0) >= 0 and _is_ours(call.integer(0)))
        ),
        **dict.fromkeys(("setpriority", "ioprio_set"), _priority),
        "kill": _kill,
        "fcntl": lambda call: _require(_is_ours(call.integer(2))),  # F_SETOWN, which chooses who gets SIGIO.
    }
