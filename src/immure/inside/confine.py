"""Apply a plan to this process, layer by layer, in the order that the kernel needs."""

from __future__ import annotations

import errno
import os
import resource
import signal
import socket
import stat

from immure.inside import linux, mounts, network, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from immure.inside.wire import Message

NAMESPACES = (
    linux.CLONE_NEWUSER
    | linux.CLONE_NEWNS
    | linux.CLONE_NEWPID
    | linux.CLONE_NEWNET
    | linux.CLONE_NEWIPC
    | linux.CLONE_NEWUTS
)

# NOROOT and NO_SETUID_FIXUP, each locked, and KEEP_CAPS locked off: being uid 0 brings nothing back.
_SECUREBITS = 0b101111
_CAP_SYS_RESOURCE = 24


def report_failure(control: socket.socket, layer: str, error: OSError) -> None:
    detail = f"{str(error.filename)[:500]}: {error.strerror}" if error.filename else error.strerror or str(error)
    try:  # noqa: SIM105
        wire.send(control, {"kind": "failed", "layer": layer, "errno": error.errno or 0, "detail": detail})
    except OSError:  # Nobody is left to tell.
        pass


class Confinement:
    """The way from a fresh clone to a confined init. `layer` names the step in hand, for the error report."""

    def __init__(self) -> None:
        self.layer = "namespaces"
        self.handles: dict[str, int] = {}
        self.oom_score = -1

    def prepare(self, user: int, group: int, *, is_forked: bool, shown: list[int] | None = None) -> None:
        """What needs no plan, and so runs while the supervisor is still making one."""
        if not is_forked:  # A warm parent's forks end with its PID namespace.
            linux.prctl(linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        if shown == []:  # The supervisor has mapped a range.
            os.setsid()
        else:
            inner_user, inner_group = shown or (user, group)
            map_ids(inner_user, (user or 1) if is_forked else user, inner_group, group)
        self.introduce()
        self.layer = "network"
        self.handles |= network.start()

    def introduce(self) -> None:
        self.layer = "init"
        linux.set_name(b"immure-init")
        # Through the host's /proc, because the one inside is read-only.
        self.oom_score = os.open("/proc/self/oom_score_adj", os.O_RDWR)
        self.handles["init"] = linux.pidfd_open(os.getpid())

    def apply(self, plan: Message, control: socket.socket) -> None:
        self.layer = "namespaces"
        socket.sethostname(plan["hostname"])
        self.layer = "network"
        self.handles |= network.open_doors(plan["doors"])
        self.layer = "review"
        mounts.cover(plan["overlays"])
        self.layer = "mounts"
        self.handles["scratch"] = mounts.enter_root(
            plan["mounts"], plan["scratch_bytes"], plan["image"], plan["owners"], plan["served"]
        )
        self.handles["proc"] = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)
        if plan["watched"] and os.path.exists("/proc/sysvipc/shm"):
            self.handles["segments"] = os.open("/proc/sysvipc/shm", os.O_RDONLY)
        self.restrict(plan, control, has_namespaces=True)

    def restrict(self, plan: Message, control: socket.socket, *, has_namespaces: bool) -> None:
        """The layers that every wall has."""
        self.layer = "cgroups"
        _join(control)
        if has_namespaces:
            self.layer = "namespaces"
            # After joining, so that the workload sees its own cgroup as the root.
            linux.unshare(linux.CLONE_NEWCGROUP)
        self.layer = "limits"
        _limit(plan)
        self.layer = "capabilities"
        _drop_capabilities(plan["capabilities"], surely_can=has_namespaces)
        self.layer = "no_new_privs"
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        # After uid_map: an undumpable process no longer owns its /proc files.
        linux.prctl(linux.PR_SET_DUMPABLE, 0)
        self.layer = "landlock"
        landlock(plan["landlock"])
        self.layer = "seccomp"
        linux.seccomp(bytes.fromhex(plan["seccomp"]))

    def apply_to_parent(self, plan: Message) -> None:
        """No Landlock: its forks would inherit that, and could then mount nothing."""
        socket.sethostname("immure")
        self.layer = "mounts"
        os.close(mounts.enter_root(plan["mounts"], plan["scratch_bytes"]))
        self.layer = "capabilities"
        _drop_capabilities(surely_can=True)
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        self.layer = "seccomp"
        linux.seccomp(bytes.fromhex(plan["seccomp"]))


def map_ids(user: int, outer_user: int, group: int, outer_group: int) -> None:
    _write("/proc/self/setgroups", "deny")
    _write("/proc/self/uid_map", f"{user} {outer_user} 1")
    _write("/proc/self/gid_map", f"{group} {outer_group} 1")
    os.setsid()


def reset_signals() -> None:
    """Python ignores SIGPIPE and SIGXFSZ and handles SIGINT. PID 1 is deaf only to signals that it does not handle."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGCHLD, signal.SIGPIPE, signal.SIGXFSZ})


def _write(path: str, text: str) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        os.write(file, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    os.close(file)


def _join(control: socket.socket) -> None:
    order, cgroups = wire.read_order(control)
    if order is None:
        raise OSError(errno.EPIPE, "the supervisor has left")
    for members in cgroups:
        os.write(members, b"0")
        os.close(members)


def _limit(plan: Message) -> None:
    for name, wanted in plan["rlimits"].items():
        kind = getattr(resource, name)
        hard = resource.getrlimit(kind)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        try:
            resource.setrlimit(kind, (value, value))
        except ValueError as error:  # Python's name for EPERM and EINVAL here.
            raise OSError(errno.EPERM, f"setrlimit: {error}") from None
    if plan["cores"]:
        os.sched_setaffinity(0, plan["cores"])


def _drop_capabilities(kept: Sequence[int] = (), *, surely_can: bool) -> None:
    try:
        _lock_capabilities(kept)
    except PermissionError:  # That takes a capability. Under no_new_privs, a process that has none gains none.
        if surely_can:
            raise
    # init reads the marks of other users' processes. Outside the bounding set, that right reaches no program.
    linux.capset(sum(1 << each for each in (*kept, _CAP_SYS_RESOURCE)) if kept else 0)


def _lock_capabilities(kept: Sequence[int]) -> None:
    """Where some are kept, root's programs get them as usual, and lose them on becoming another user."""
    linux.prctl(linux.PR_SET_SECUREBITS, 0 if kept else _SECUREBITS)
    for capability in (each for each in range(64) if each not in kept):
        try:
            linux.prctl(linux.PR_CAPBSET_DROP, capability)
        except OSError as error:
            if error.errno != errno.EINVAL or capability == 0:
                raise
            break  # Past the last one that this kernel has.


def landlock(rules: Message) -> None:
    ruleset = linux.landlock_create_ruleset(rules["handled"], 0, rules["scopes"])
    for path, access in rules["paths"].items():
        beneath = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        is_folder = stat.S_ISDIR(os.fstat(beneath).st_mode)
        linux.landlock_add_rule(ruleset, beneath, access if is_folder else access & rules["for_files"])
        os.close(beneath)
    linux.landlock_restrict_self(ruleset)
    os.close(ruleset)
