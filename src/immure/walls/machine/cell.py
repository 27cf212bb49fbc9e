"""A micro-VM: the policy's own container, which serves files and doors, and a guest in which the commands run.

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
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from immure import steps
from immure.errors import HostUnsupported, PolicyError, SandboxGone
from immure.inside import wire
from immure.policy import Limits, Policy
from immure.policy.model import usual_limits
from immure.policy.values import Size
from immure.walls import container, ids, image, landlock, view
from immure.walls import user as users
from immure.walls.limits import Limit, Settled
from immure.walls.machine import snapshots
from immure.walls.machine.meter import GuestMeter, Notes
from immure.walls.machine.qemu import Qemu
from immure.walls.plan import Bind, Furnishing, Mask, Plan, Proc, Scratch, Step, Terminals

USUAL_MEMORY, USUAL_CPUS = 2 << 30, 4

#: For the guest's kernel and agent, and on the host for the file server and the bridge.
_GUEST_OVERHEAD, _HOST_OVERHEAD = 160 << 20, 256 << 20
_MEMORY_STEP = 256 << 20
_IN_GUEST = "cgroup v2 in the guest"
_SYNC_PATIENCE, _FINISH_PATIENCE = 30, 5
_GUEST_STEPS: tuple[Step, ...] = (
    *(
        Bind(f"/dev/{name}", f"/dev/{name}", devices=True, create=False)
        for name in ("null", "zero", "full", "random", "urandom", "tty")
    ),
    Terminals("/dev/pts"),
    Proc("/proc"),
)
_CPUS = "/sys/devices/system/cpu"


class Machine(container.Cell):
    _clone = "host"
    _snapshot: snapshots.Snapshot | None = None
    _qemu: Qemu | None = None
    _notes: Notes | None = None
    _has_run = False
    #: To the container's own init, once `_control` leads to the guest's.
    _host_control: socket.socket | None = None

    def draw(self, policy: Policy, asked: Limits, access: view.Access, furnishing: Furnishing, deadline: float) -> None:
        """The first sandbox with this much memory and these CPUs also waits for a boot."""
        _refuse_sockets(access)
        memory = _memory(asked)
        self._snapshot = snapshot_for(asked, may_emulate=policy.vm.emulate)
        self.is_emulated = self._snapshot.hardware.is_emulated
        on_host = msgspec.structs.replace(
            asked, memory=memory, cpus=asked.cpus and math.ceil(asked.cpus), processes=None
        )
        super().draw(policy, on_host, access, furnishing, deadline)
        self._deadline = deadline
        self._shared = [*access.grants, *(step.target for step in self.plan.mounts if _is_home(step, access))]
        served = self.limits
        self._on_host = msgspec.structs.replace(
            served, memory=msgspec.structs.replace(served.memory, amount=memory + _HOST_OVERHEAD)
        )
        self.limits = msgspec.structs.replace(
            served,
            memory=Limit(int(memory), _IN_GUEST),
            processes=Limit(asked.processes or usual_limits()["processes"], _IN_GUEST),
            cpus=Limit(asked.cpus, _IN_GUEST) if asked.cpus else None,
        )

    @property
    def snapshot(self) -> snapshots.Snapshot:
        if self._snapshot is None:
            raise self.gone()
        return self._snapshot

    def described(self) -> dict[str, object]:
        hardware, kernel, description = self.snapshot.hardware, self.snapshot.kernel, self.snapshot.description
        guest = {"emulated": hardware.is_emulated, "memory": hardware.megabytes << 20, "cpus": hardware.cpus}
        software = {"release": kernel.release, "kernel": kernel.digest, **msgspec.structs.asdict(description)}
        return super().described() | {"vm": guest | software}

    def _limits_on_host(self) -> Settled:
        return self._on_host

    def confine(self) -> None:
        try:
            super().confine()
            self._start_guest()
        except (HostUnsupported, SandboxGone, OSError):
            if time.monotonic() < self._deadline:
                raise
            self.cause = "time"
            raise self.gone() from None

    def _start_guest(self) -> None:
        self._qemu, self._notes = Qemu(self._on_host.cpus.amount if self._on_host.cpus else None), Notes()
        with contextlib.closing(self.snapshot):
            self.snapshot.restore(self._qemu, self._deadline)
        self._join(self._qemu, self._notes)
        self._tell_init(self._guest_plan().to_message())
        self._tell_init({"op": "join"})
        try:
            wire.close_all(list(self._await_ready().values()))
        except HostUnsupported as error:
            raise HostUnsupported(f"in the guest: {error.message}", fix="run `immure image guest`") from None
        self._limit_waiting()
        self.meter = GuestMeter(self._notes, self.meter)
        self.meter.wake()

    def _join(self, qemu: Qemu, notes: Notes) -> None:
        """Tell the guest which sandbox it is, and give its two ports to the container."""
        has_many_ids = bool(self.plan.capabilities)
        waking = {
            "entropy": os.urandom(64).hex(),
            "time": time.time_ns(),
            "limits": self.limits.for_cgroups(),
            "ids": self._shown_ids(),
            "id_count": 1 + ids.COUNT * has_many_ids,
        }
        body = json.dumps(waking).encode()
        with qemu.files, qemu.trunk:
            qemu.trunk.sendall(len(body).to_bytes(4, "little") + body)
            order = {"op": "serve_guest", "shared": self._shared, "has_many_ids": has_many_ids}
            control = self.ask(order, [qemu.files.fileno(), qemu.trunk.fileno(), notes.fileno()])
        self._host_control, self._control = self._control, control

    def _shown_ids(self) -> tuple[int, int]:
        user = users.current()
        return user.uid, user.gid

    def _guest_plan(self) -> Plan:
        """The host decides about every file, so the guest adds only what a kernel must provide itself."""
        own = [Bind(_CPUS, _CPUS, create=False) for step in self.plan.mounts if step.target == _CPUS]
        return msgspec.structs.replace(
            self.plan,
            served="/served",
            mounts=(*_GUEST_STEPS, Mask("/proc/cmdline"), *own),
            landlock=landlock.rules((Scratch("/", "served"),), self.snapshot.description.landlock),
            scratch_bytes=1 << 20,
            rlimits={"RLIMIT_CORE": 0},
            cores=(),
            watched=False,
            seconds=None,
            overlays=(),
            image=None,
            owners=(),
        )

    def unrouted(self) -> int:
        return self._notes.read()["unrouted"] if self._notes else 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with super().paused():
            with contextlib.suppress(SandboxGone), self.ask({"op": "sync"}) as channel:
                steps.ready_now(steps.Wait([channel.fileno()], until=time.monotonic() + _SYNC_PATIENCE))
            yield

    def ask(self, order: dict[str, Any], descriptors: Sequence[int] = ()) -> socket.socket:
        self._has_run |= order["op"] == "start"
        return super().ask(order, descriptors)

    def wind_down(self) -> None:
        """The container ends by itself once the guest's processes are gone and what they wrote has arrived."""
        if not self._has_run:
            return
        with contextlib.suppress(SandboxGone), self.handle("init") as init, self.ask({"op": "finish"}):
            self.cause = self.cause or "stopped"
            steps.ready_now(steps.Wait([] if init is None else [init], until=time.monotonic() + _FINISH_PATIENCE))

    @contextlib.contextmanager
    def handle(self, name: str) -> Iterator[int | None]:
        """The container's /proc shows nothing of the workload."""
        with contextlib.nullcontext() if name == "proc" else super().handle(name) as found:
            yield found

    def kill(self, cause: str) -> None:
        super().kill(cause)
        if self._qemu:
            self._qemu.kill(cause)

    def end(self, cause: str) -> None:
        super().end(cause)
        if self._qemu:
            self._qemu.end(cause)

    def release(self) -> None:
        if self._notes:
            self._notes.finish()
        super().release()
        if self._qemu:
            self._qemu.release()

    def _close_handles(self) -> None:
        super()._close_handles()
        for held in (self._host_control, self._notes, self._snapshot):
            if held:
                held.close()


class ImageMachine(Machine, image.ImageCell):
    _clone = "image host"

    def _shown_ids(self) -> tuple[int, int]:
        return self.account.uid, self.account.gid


def snapshot_for(asked: Limits, *, may_emulate: bool) -> snapshots.Snapshot:
    return snapshots.best(_megabytes(_memory(asked)), _cpus(asked.cpus), may_emulate=may_emulate)


def _memory(asked: Limits) -> Size:
    return asked.memory or Size(min(USUAL_MEMORY, usual_limits()["memory"]))


def _megabytes(memory: int) -> int:
    """In steps, so that sandboxes share snapshots. The kernel's tables take a fortieth."""
    return math.ceil((memory + memory // 40 + _GUEST_OVERHEAD) / _MEMORY_STEP) * _MEMORY_STEP >> 20


def _cpus(asked: float | None) -> int:
    """One more than the limit, for the agent."""
    return min(math.ceil(asked) + 1 if asked else USUAL_CPUS, len(os.sched_getaffinity(0)), 255)


def _is_home(step: Step, access: view.Access) -> bool:
    return isinstance(step, Bind) and step.source == access.kept_home


def _refuse_sockets(access: view.Access) -> None:
    for path in access.grants:
        with contextlib.suppress(OSError):  # Mounting it will fail, and say why.
            if stat.S_ISSOCK(os.lstat(path).st_mode):
                raise PolicyError(
                    f"{path} is a socket of the host's, which a guest's kernel cannot connect to",
                    fix="serve it on a port and grant `localhost:PORT`, or use the container wall",
                )
