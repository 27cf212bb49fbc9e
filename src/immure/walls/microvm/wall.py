"""A micro-VM: the policy's own container, which serves files and connections, and a guest in which the commands run.

The container is built exactly as on the container wall, so a guest that takes over its own kernel reaches no more than
a workload would there. QEMU has a second container, which holds nothing of the task's.
"""

import contextlib
import json
import math
import os
import socket
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from immure import steps
from immure.errors import HostUnsupported, PolicyError, SandboxGone
from immure.inside.core import handshakes, wire
from immure.policy import Limits
from immure.policy.sections.basic import usual_limits
from immure.policy.values import Size
from immure.walls import landlock, reconfiguring, visible_limits, weaknesses
from immure.walls.base import FileNeeds, SandboxSpec, WallPlan, Weakness
from immure.walls.container import ContainerWall
from immure.walls.limits.limits import Limit
from immure.walls.limits.meter import Metering
from immure.walls.microvm import snapshots
from immure.walls.microvm.meter import GuestMeter, GuestReports
from immure.walls.microvm.qemu import Qemu
from immure.walls.plan import Alias, Bind, Mask, MountStep, NetworkChange, Plan, Proc, Scratch, Terminals, Volume
from immure.walls.rootfs import ids, view
from immure.walls.rootfs import user as users
from immure.walls.rootfs.base import RootFileSystem
from immure.walls.rootfs.system import CPUS, LATE_FOLDER
from immure.walls.sources import Cloned

USUAL_MEMORY, USUAL_CPUS = 2 << 30, 4

#: Extra memory for the guest's kernel and agent, and on the host for the file server and the bridge.
_GUEST_OVERHEAD, _HOST_OVERHEAD = 160 << 20, 256 << 20
_MEMORY_STEP = 256 << 20
_IN_GUEST = "cgroup v2 in the guest"
_SYNC_TIMEOUT, _FINISH_TIMEOUT = 30, 5
_GUEST_STEPS: tuple[MountStep, ...] = (
    *(
        Bind(f"/dev/{name}", f"/dev/{name}", devices=True, create=False)
        for name in ("null", "zero", "full", "random", "urandom", "tty")
    ),
    Terminals("/dev/pts"),
    Proc("/proc"),
)


class MicroVmWall:
    has_mounts = True
    late_folder = LATE_FOLDER
    meter: Metering

    def __init__(self, root: RootFileSystem) -> None:
        self._root = root
        self._host = ContainerWall(root, Cloned("image host" if root.is_image else "host"))
        #: Requests go to the host container's init until the guest has started, and from then on to the guest's.
        self.init = self._host.init
        self._qemu: Qemu | None = None
        self._reports: GuestReports | None = None

    @staticmethod
    def supports(needs: FileNeeds) -> None:
        for path in needs.access.grants:
            with contextlib.suppress(OSError):  # Mounting it will fail, and say why.
                if stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise PolicyError(
                        f"{path} is a socket of the host's, which a guest's kernel cannot connect to",
                        fix="serve it on a port and grant `localhost:PORT`, or use the container wall",
                    )

    def plan(self, spec: SandboxSpec) -> WallPlan:
        """Plan the container and the guest. The first sandbox with this memory and these CPUs also waits for a boot."""
        asked = spec.limits
        memory = _memory(spec.limits)
        self._spec = spec
        self._snapshot = snapshot_for(asked, may_emulate=spec.policy.vm.emulate)
        self.init.own(self._snapshot.close)
        self._cores = asked.cpus and math.ceil(asked.cpus)
        on_host = msgspec.structs.replace(asked, memory=memory, cpus=self._cores, processes=None)
        served = self._host.plan(spec.replace(limits=on_host), extra_memory=_HOST_OVERHEAD)
        in_guest = msgspec.structs.replace(
            served.limits,
            memory=Limit(int(memory), _IN_GUEST),
            processes=Limit(asked.processes or usual_limits()["processes"], _IN_GUEST),
            cpus=Limit(asked.cpus, _IN_GUEST) if asked.cpus else None,
        )
        description = served.description | {"vm": self._description()}
        self._plan = msgspec.structs.replace(served, limits=in_guest, description=description)
        return self._plan

    def _description(self) -> dict[str, object]:
        hardware, kernel, software = self._snapshot.hardware, self._snapshot.kernel, self._snapshot.description
        guest = {"emulated": hardware.is_emulated, "memory": hardware.megabytes << 20, "cpus": hardware.cpus}
        return guest | {"release": kernel.release, "kernel": kernel.digest, **msgspec.structs.asdict(software)}

    def start(self, once_confined: Callable[[], None]) -> None:
        try:
            self._host.start(once_confined)
            reconfiguring.keep_namespaces(self.init)  # The container's init takes no request once it serves a guest.
            self._start_guest()
        except (HostUnsupported, SandboxGone, OSError):
            if time.monotonic() < self._spec.deadline:
                raise
            self.init.cause = "time"
            raise self.init.gone() from None

    def _start_guest(self) -> None:
        self._qemu = Qemu(self._cores)
        self._reports = GuestReports()
        self.init.dependants.append(self._qemu.container.init)
        self.init.own(self._reports.close)
        with contextlib.closing(self._snapshot):
            self._snapshot.restore(self._qemu, self._spec.deadline)
        self._connect(self._qemu, self._reports)
        self.init.send(self._guest_plan().to_message())
        self.init.send({"op": "join"})
        try:
            handles = self.init.await_ready()
        except HostUnsupported as error:
            raise HostUnsupported(f"in the guest: {error.message}", fix="run `immure image guest`") from None
        for name in (
            handshakes.HANDLES.keys() & handles.keys() & self.init.handles.keys()
        ):  # Take the guest's sockets for watching TCP handshakes, since the workload uses the guest's loopback.
            self.init.handles[name], handles[name] = handles[name], self.init.handles[name]
        self._listeners = set(handles)
        wire.close_all(list(handles.values()))
        self.meter = GuestMeter(self._reports, self._host.meter, self._qemu.container.meter)
        self.meter.wake()

    def _connect(self, qemu: Qemu, reports: GuestReports) -> None:
        """Tell the guest which sandbox it is, and give its two ports to the host container."""
        access = self._spec.access
        user = users.current()
        has_many_ids = bool(self._plan.init.capabilities)
        identity = {
            "entropy": os.urandom(64).hex(),
            "time": time.time_ns(),
            "limits": self._plan.limits.for_cgroups(),
            "ids": self._root.ids or (user.uid, user.gid),
            "id_count": 1 + ids.COUNT if has_many_ids else 1,
            "allows_set_id": self._plan.init.allows_set_id,
        }
        body = json.dumps(identity).encode()
        shared = [*access.grants, *(step.target for step in self._plan.init.mounts if _is_kept(step, access))]
        with qemu.files, qemu.channels:
            qemu.channels.sendall(len(body).to_bytes(4, "little") + body)
            request = {"op": "serve_guest", "shared": shared, "has_many_ids": has_many_ids}
            self.init.redirect(self.init.ask(request, [qemu.files.fileno(), qemu.channels.fileno(), reports.fileno()]))

    def _guest_plan(self) -> Plan:
        """Plan the guest's init. The host decides about every file, so this has only what a kernel must provide."""
        plan = self._plan.init
        own: list[MountStep] = [Bind(CPUS, CPUS, create=False) for step in plan.mounts if step.target == CPUS]
        own += [step for step in plan.mounts if step.target in (visible_limits.MEMINFO, visible_limits.ONLINE)]
        return msgspec.structs.replace(
            plan,
            served="/served",
            mounts=(*_GUEST_STEPS, Mask("/proc/cmdline", ""), *own),
            landlock=landlock.rules((Scratch("/", "served"),), self._snapshot.description.landlock),
            scratch_bytes=1 << 20,
            rlimits={"RLIMIT_CORE": 0},
            cores=(),
            preferred_cores=tuple(range(self._cores or 0)),
            watched=False,
            seconds=None,
            overlays=(),
            image=None,
            owners=(),
            brokering="",
        )

    def weaknesses(self) -> Iterator[Weakness]:
        yield from weaknesses.of_limits(self._plan.limits)
        yield from weaknesses.of_ports(self.init)
        if self._snapshot.hardware.is_emulated:
            yield Weakness(
                "the micro-VM",
                "is emulated, since KVM does not work here: it is slow, and rests on the container around QEMU",
            )
        yield from weaknesses.of_landlock(self._plan.init.landlock.abi, self._spec.access, can_reach_sockets=False)

    def start_broker(self, request: dict[str, Any], connection: int) -> socket.socket:
        """Start the host container's broker, which treats the guest's file server as it would a workload."""
        return self._host.start_broker(request, connection)

    def reconfigure(self, change: NetworkChange) -> dict[str, int]:
        """Change the guest, whose agent keeps its listeners, and the container in which it repeats each connection."""
        request = reconfiguring.as_request(change, self._listeners, is_image=self._root.is_image)
        in_guest = reconfiguring.outcome(self.init, self.init.ask({"op": "reconfigure"}), request)
        wire.close_all(list(in_guest.values()))
        self._listeners.update(in_guest)
        return self._host.reconfigure(msgspec.structs.replace(change, files={}))

    def unrouted(self) -> int:
        return self._reports.read()["unrouted"] if self._reports else 0

    def processes(self) -> contextlib.AbstractContextManager[None]:
        """Yield None, since the host container's /proc does not show the workload."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self.init.paused():
            with contextlib.suppress(SandboxGone), self.init.ask({"op": "sync"}) as channel:
                steps.ready_now(steps.Wait([channel.fileno()], until=time.monotonic() + _SYNC_TIMEOUT))
            yield

    def wind_down(self) -> None:
        """Wait for the host container, which ends once the guest's processes are gone and their writes have arrived."""
        if not self.init.has_run:
            return
        with contextlib.suppress(SandboxGone), self.init.handle("init") as process, self.init.ask({"op": "finish"}):
            self.init.cause = self.init.cause or "stopped"
            steps.ready_now(steps.Wait([] if process is None else [process], until=time.monotonic() + _FINISH_TIMEOUT))

    def end(self, cause: str) -> None:
        self._host.end(cause)
        if self._qemu:
            self._qemu.container.end(cause)

    def release(self) -> None:
        if self._reports:
            self._reports.finish()
        self._host.release()
        if self._qemu:
            self._qemu.container.release()


def snapshot_for(asked: Limits, *, may_emulate: bool) -> snapshots.Snapshot:
    return snapshots.best(_megabytes(_memory(asked)), _cpus(asked.cpus), may_emulate=may_emulate)


def _memory(asked: Limits) -> Size:
    return asked.memory or Size(min(USUAL_MEMORY, usual_limits()["memory"]))


def _megabytes(memory: int) -> int:
    """Return the guest's megabytes, rounded up so that sandboxes share snapshots. A fortieth is for kernel tables."""
    return math.ceil((memory + memory // 40 + _GUEST_OVERHEAD) / _MEMORY_STEP) * _MEMORY_STEP >> 20


def _cpus(asked: float | None) -> int:
    """Return the guest's processors: one more than the limit, for its agent."""
    return min(math.ceil(asked) + 1 if asked else USUAL_CPUS, len(os.sched_getaffinity(0)), 255)


def _is_kept(step: MountStep, access: view.Access) -> bool:
    return isinstance(step, Alias | Volume) or (isinstance(step, Bind) and step.source in access.kept_folders())
