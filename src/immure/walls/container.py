"""The container wall: plan it, start its init, talk to that, and end it."""

import contextlib
import math
import os
import resource
import signal
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from immure import steps
from immure.errors import HostUnsupported, SandboxGone, name_shortage
from immure.inside import linux, wire
from immure.policy import Limits, Policy
from immure.walls import diagnosis, environment, landlock, launcher, limits, replies, seccomp, system, toolchains, view
from immure.walls import user as users
from immure.walls.cgroups import Group
from immure.walls.disk import Walker
from immure.walls.limits import Settled
from immure.walls.meter import Meter, Metering
from immure.walls.plan import Bind, Furnishing, Plan

_START_PATIENCE = 60
_SEND_PATIENCE = struct.pack("ll", 10, 0)
_open_cells: "weakref.WeakSet[Cell]" = weakref.WeakSet()


class Cell:
    """One sandbox's init, from its clone to its end. It is safe to use from threads."""

    plan: Plan
    limits: Settled
    meter: Metering
    #: The kind of clone that the launcher is asked for.
    _clone = "start"
    is_emulated = False
    _walker: Walker | None = None
    _longest_packet = wire.MAX_PACKET

    def __init__(self, *, is_warm: bool = False) -> None:
        """Ask for the clone now, so that the kernel makes its namespaces while the plan is being made.

        A warm one is forked later, since the plan decides from which parent.
        """
        self._lock = threading.RLock()
        self.handles: dict[str, int] = {}
        self._group: Group | None = None
        #: Why the supervisor ended it, once it has.
        self.cause: str | None = None
        self._launcher = launcher.current()
        self._control = socket.socket(socket.AF_UNIX) if is_warm else self._start(self._ask_for_init)
        _open_cells.add(self)

    def _ask_for_init(self, made_by: launcher.Launcher) -> socket.socket:
        return made_by.start_init(op=self._clone)

    def pids(self) -> list[str] | None:
        """The workload's processes, where its /proc is not its own."""
        return None

    def _start(self, start: Callable[[launcher.Launcher], socket.socket]) -> socket.socket:
        try:
            control = start(self._launcher)
        except ConnectionError:
            self._launcher = launcher.current(unless=self._launcher)
            control = start(self._launcher)
        leave_room_above(control.fileno())
        return control

    def fork_from_parent(self, policy: Policy, access: view.Access) -> None:
        """For a warm one, after `draw`."""
        from immure.walls import warm

        wanted = warm.recipe(policy.python, policy.env, access, self.plan.mounts)
        unused, self._control = self._control, self._start(lambda made_by: warm.start_init(made_by, wanted))
        unused.close()

    def draw(self, policy: Policy, asked: Limits, access: view.Access, furnishing: Furnishing, deadline: float) -> None:
        """Make the plan."""
        user, caller = users.current(), os.environ
        #: What it writes to the host's disk, other than through a grant.
        self._kept = [*filter(None, [access.kept_home]), *(overlay.upper for overlay in access.overlays)]
        self.limits = limits.settle(asked, self._launcher.nest.place, kept_home=bool(self._kept), is_root=user.uid == 0)
        writable = [path for path, writes in access.grants.items() if writes]
        tools = toolchains.find(caller, user.home, [*writable, *access.distrusted], {access.folder, *writable})
        user = user.as_tenant() if access.is_tenants else user
        access.files.update(furnishing.files)
        access.replaced.update(furnishing.replaced)
        mounts, cores = view.build(access, tools, user), self.limits.cores()
        situations = {"root": user.uid == 0, "cores": cores, "kept home": self._kept}
        shown = [step.target for step in mounts if isinstance(step, Bind)]
        self.plan = Plan(
            mounts=mounts,
            doors=furnishing.doors,
            scratch_bytes=self.limits.scratch_bytes,
            landlock=landlock.rules(mounts, landlock.abi()),
            seccomp=seccomp.program(frozenset(name for name, applies in situations.items() if applies)).hex(),
            rlimits=self.limits.rlimits(),
            cores=cores,
            watched=not self.limits.memory.by_cgroup,
            hostname=system.HOSTNAME,
            folder=access.folder,
            environment=with_ours(environment.build(policy.env, caller, user, shown), furnishing.variables),
            # A little late, so that the supervisor, which can say why, is normally first.
            seconds=None if deadline == math.inf else deadline - time.monotonic() + 1,
            overlays=access.overlays,
        )

    def find_init(self) -> None:
        """After `draw`, for a kind whose plan decides where its init comes from."""

    def described(self) -> dict[str, object]:
        """What the record says of this kind of cell, beside its plan."""
        return {}

    def _limits_on_host(self) -> Settled:
        return self.limits

    def confine(self) -> None:
        """Apply the plan. It returns only if every layer is in force."""
        self._begin_confining()
        self.handles = self._await_ready()
        self._watch()

    def _begin_confining(self) -> None:
        self._tell_init(self.plan.to_message())
        # init is building its root meanwhile.
        with contextlib.ExitStack() as stack:
            try:
                self._group = self._launcher.nest.group(self._limits_on_host().for_cgroups())
                doors = [stack.enter_context(open(door, "wb", 0)).fileno() for door in self._group.doors()]
            except OSError as error:
                name_shortage(error)
                raise diagnosis.explain("cgroups", error.errno or 0, f"{error.filename}: {error.strerror}") from None
            self._tell_init({"op": "join"}, doors)

    def _watch(self) -> None:
        if self._group is None:
            raise self.gone()
        self._limit_waiting()
        self.meter = Meter(
            self._limits_on_host(),
            self._group,
            self.handles,
            self._kept,
            kill_workload=lambda: self.signal_workload(signal.SIGKILL),
            end_sandbox=self.kill,
            walker=self._walker,
            pids=self.pids,
        )

    def _tell_init(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # It has failed already, and its report is waiting.
            wire.send(self._control, message, descriptors)

    def _limit_waiting(self) -> None:
        self._control.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _SEND_PATIENCE)

    def _await_ready(self) -> dict[str, int]:
        if not steps.ready_now(steps.Wait([self._control.fileno()], until=time.monotonic() + _START_PATIENCE)):
            raise HostUnsupported(f"the sandbox did not start in {_START_PATIENCE} s", fix="is a granted mount hung?")
        reply, descriptors = replies.receive(self._control)
        if isinstance(reply, replies.Failed):
            raise diagnosis.explain(reply.layer, reply.errno, reply.detail)
        if not isinstance(reply, replies.Ready):
            raise HostUnsupported("the launcher or init died while the wall was being built", fix="run `immure doctor`")
        return dict(zip(reply.handles, descriptors, strict=True))

    @property
    def takes_granted_ports(self) -> bool:
        """Whether, for lack of nf_tables, the workload cannot listen on a port that is granted on another host."""
        return any(name.startswith("door-port-") for name in self.handles)

    def ask(self, order: dict[str, Any], descriptors: Sequence[int] = ()) -> socket.socket:
        """Send init an order. Its replies arrive on the channel that is returned."""
        ours, theirs = wire.pair()
        try:
            with theirs, self._lock:
                if self.cause:
                    raise self.gone()
                wire.send(self._control, order, [theirs.fileno(), *descriptors], self._longest_packet)
        except (ConnectionError, BlockingIOError):
            ours.close()
            self.kill("lost")
            raise self.gone() from None
        except BaseException:
            ours.close()
            raise
        return ours

    def never_wait(self) -> None:
        """For a supervisor that others share. Orders take little room, and an init that leaves none is ended."""
        self._longest_packet = 600
        self._control.setblocking(False)

    def hear(self, channel: socket.socket) -> tuple[replies.Reply | None, list[int]]:
        """The next reply on a readable channel. None means that the sandbox has ended."""
        try:
            reply, descriptors = replies.receive(channel)
        except replies.Garbled as error:
            self.kill("starved" if error.errno else "garbled")
            return None, []
        if reply is None:
            self.kill("lost")
        return reply, descriptors

    def lend_socket(self, ipv6: bool, port: int) -> socket.socket:
        """A TCP socket that can reach the workload's `port`, or has already. Raises OSError if init gives none."""
        return self._borrow({"op": "socket", "ipv6": ipv6, "port": port}, (socket.AF_INET, socket.AF_INET6))

    def lend_listener(self, name: str) -> socket.socket:
        """One with this abstract name inside."""
        return self._borrow({"op": "listen", "name": name}, (socket.AF_UNIX,))

    def _borrow(self, order: dict[str, Any], families: tuple[int, ...]) -> socket.socket:
        try:
            with self.ask(order) as channel:
                channel.settimeout(10)
                reply, descriptors = self.hear(channel)
        except SandboxGone:
            reply, descriptors = None, []
        try:
            lent = socket.socket(fileno=descriptors[0]) if isinstance(reply, replies.Socket) else None
        except OSError:
            lent = None
        if lent is None:
            wire.close_all(descriptors)
        elif lent.family in families and lent.type == socket.SOCK_STREAM:
            return lent
        raise ConnectionAbortedError("the sandbox gave no socket")

    def unrouted(self) -> int:
        """How often a program inside has tried an IPv4 address that is not granted. No packet is made for that."""
        with self._lock, contextlib.suppress(KeyError, OSError, ValueError):
            with open(os.open("1/net/snmp", os.O_RDONLY, dir_fd=self.handles["proc"]), "rb") as file:
                names, counts = file.readline().split(), file.readline().split()
            return int(counts[names.index(b"OutNoRoutes")])
        return 0

    def signal_workload(self, number: int) -> None:
        with contextlib.suppress(SandboxGone):
            self.ask({"op": "signal_all", "number": number}).close()

    def freeze(self) -> None:
        """Stop every process but init, and give that a moment to say that it is done."""
        with contextlib.suppress(SandboxGone), self.ask({"op": "signal_all", "number": signal.SIGSTOP}) as channel:
            steps.ready_now(steps.Wait([channel.fileno()], until=time.monotonic() + 1))

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a consistent copy, and not for safety: a hostile process can arrange to be woken."""
        self.freeze()
        try:
            yield
        finally:
            self.signal_workload(signal.SIGCONT)

    @contextlib.contextmanager
    def handle(self, name: str) -> Iterator[int | None]:
        """One of init's descriptors, which stays valid even if the sandbox is released meanwhile."""
        with self._lock:
            copy = os.dup(self.handles[name]) if name in self.handles else None
        try:
            yield copy
        finally:
            if copy is not None:
                os.close(copy)

    def gone(self) -> SandboxGone:
        reasons = {
            "stopped": "it was closed",
            "time": "its task reached its time limit",
            "disk": "its files passed the disk limit",
            "lost": "its init died",
            "garbled": "its init broke the protocol",
            "starved": "this process has too many open files to hear from it",
            "unwatched": "its limits could no longer be watched",
            "forked": "it belongs to the process that this one was forked from",
        }
        return SandboxGone(f"the sandbox has ended: {reasons.get(self.cause or '', self.cause)}")

    def wind_down(self) -> None:
        """Before an ordinary close. Whatever a container's processes have written, the host's kernel has already."""

    def kill(self, cause: str) -> None:
        """End every process, without waiting. The first cause stands."""
        self.cause = self.cause or cause
        with self._lock, contextlib.suppress(ProcessLookupError):
            if "init" in self.handles:
                self._signal_init(self.handles["init"])

    def _signal_init(self, process: int) -> None:
        linux.pidfd_send_signal(process, signal.SIGKILL)

    def _await_end(self, process: int) -> None:
        steps.ready_now(steps.Wait([process], until=time.monotonic() + _START_PATIENCE))

    def end(self, cause: str) -> None:
        """Kill, and return once nothing is left running."""
        self.kill(cause)
        with self._lock:
            if "init" in self.handles:
                self._await_end(self.handles["init"])
            self._control.close()
        if hasattr(self, "meter"):
            self.meter.close()

    def release(self) -> None:
        """After `end`: give up the private folders and the cgroups."""
        with self._lock:
            self._close_handles()
            group, self._group = self._group, None
        if group:
            group.remove()

    def _close_handles(self) -> None:
        self._control.close()
        while self.handles:
            os.close(self.handles.popitem()[1])


def with_ours(variables: dict[str, str], ours: dict[str, str]) -> dict[str, str]:
    """Ours win, except that Java's options are a list to which the policy may add."""
    java = " ".join(each["JAVA_TOOL_OPTIONS"] for each in (ours, variables) if "JAVA_TOOL_OPTIONS" in each)
    return variables | ours | ({"JAVA_TOOL_OPTIONS": java} if java else {})


def leave_room_above(descriptor: int) -> None:
    """Each sandbox holds a dozen descriptors and each connection two, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < hard and descriptor > soft // 2:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(soft * 2, hard), hard))


def _disown_after_fork() -> None:
    for cell in list(_open_cells):
        cell._lock, cell.cause, cell._group = threading.RLock(), "forked", None
        cell._close_handles()


os.register_at_fork(after_in_child=_disown_after_fork)
