"""QEMU: which program, with which arguments, and the container that it runs in."""

import os
import socket
from typing import NamedTuple

from immure import paths, system_programs
from immure.errors import HostUnsupported
from immure.images.kernel import Kernel
from immure.inside.core import wire
from immure.policy import Limits, Policy
from immure.policy.values import Size
from immure.walls.base import SandboxSpec
from immure.walls.container import ContainerWall
from immure.walls.init import Init
from immure.walls.microvm import initramfs
from immure.walls.plan import Bind, NetworkConfiguration
from immure.walls.rootfs import system, view
from immure.walls.rootfs import user as users
from immure.walls.rootfs.base import RootPlan
from immure.walls.rootfs.settings import UserSettings
from immure.walls.sources import Cloned

KVM_DEVICE = "/dev/kvm"

_PROGRAM = "qemu-system-x86_64"
#: The memory that QEMU needs beside the guest's, and the megabytes of that which cache translated code.
_OVERHEAD, _TRANSLATED_MEGABYTES = 512 << 20, 256
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
#: The descriptors that QEMU is started with, after stdin, stdout and stderr.
_FILES, _CHANNELS, _MONITOR = 3, 4, 5


class Hardware(NamedTuple):
    megabytes: int
    cpus: int
    is_emulated: bool


def program() -> str:
    """Return the path of a QEMU among the system's programs. One elsewhere on PATH may be a workload's."""
    if os.uname().machine != "x86_64":
        raise HostUnsupported("the micro-VM wall needs an x86_64 host", fix="use `--isolation container`")
    if (found := system_programs.find(_PROGRAM)) and paths.enclosing(path := os.path.realpath(found), system.PROGRAMS):
        return path
    raise HostUnsupported(
        f"the micro-VM wall needs {_PROGRAM} among the system's programs",
        fix="install qemu-system-x86 (Debian, Ubuntu, Arch) or qemu-system-x86-core (Fedora)",
    )


def arguments(hardware: Hardware, *, boots: bool) -> list[str]:
    """Return QEMU's arguments. The guest's devices are two ports, a clock, and a console for a boot."""
    words = "console=ttyS0 quiet panic=-1 reboot=t"
    if hardware.is_emulated:  # The guest cannot measure an emulated clock, and hangs if it tries.
        accelerator = f"tcg,tb-size={_TRANSLATED_MEGABYTES} -cpu max"
        words = f"{words} tsc_early_khz={_clock_rate()}"
    else:
        accelerator = "kvm -cpu host"
    options = f"""-machine microvm,acpi=on,rtc=on -accel {accelerator} -m {hardware.megabytes} -smp {hardware.cpus}
        -nodefaults -no-user-config -display none -no-reboot -sandbox {_SANDBOX}
        -device virtio-serial-device,max_ports=3
        -chardev socket,id=files,fd={_FILES} -device virtserialport,chardev=files,nr=1
        -chardev socket,id=channels,fd={_CHANNELS} -device virtserialport,chardev=channels,nr=2
        -chardev socket,id=monitor,fd={_MONITOR} -mon monitor,mode=control -kernel /guest/kernel"""
    how = "-serial stdio -initrd /guest/initramfs" if boots else "-serial null -incoming defer"
    return [*options.split(), *how.split(), "-append", f"{words} {initramfs.ARGUMENTS}"]


def _clock_rate() -> int:
    """Return the time stamp counter's rate in kHz. Linux derives its BogoMIPS from the same counter."""
    with open("/proc/cpuinfo") as described:
        return next((int(float(line.split(":")[1]) * 500) for line in described if line[:8] == "bogomips"), 2_000_000)


class _QemuRoot:
    """QEMU sees the system's programs and the guest's kernel, and has no grant, no workspace and no variable."""

    is_image = False
    ids = None

    def __init__(self) -> None:
        self.shown: list[Bind] = []

    def plan(
        self, policy: Policy, access: view.Access, network: NetworkConfiguration, settings: UserSettings
    ) -> RootPlan:
        mounts = view.build_over([*system.steps(users.current()), *self.shown], access)
        return RootPlan(mounts=mounts, folder="/", environment={}, situations={"root": os.geteuid() == 0})

    def assign_ids(self, init: Init) -> None:
        pass


class Qemu:
    """A QEMU process, in a container of its own that holds nothing of the task's."""

    def __init__(self, cpus: float | None = None) -> None:
        self._cpus = cpus
        self._root = _QemuRoot()
        self.container = ContainerWall(self._root, Cloned("start"))

    def run(self, hardware: Hardware, kernel: Kernel, deadline: float, boot_from: str | None = None) -> None:
        """Start QEMU. Without an initramfs to boot from, it waits to be given a snapshot."""
        self._root.shown.append(Bind("/guest/kernel", os.path.realpath(kernel.image)))
        if boot_from:
            self._root.shown.append(Bind("/guest/initramfs", boot_from))
        if not hardware.is_emulated:
            self._root.shown.append(Bind("/dev/kvm", KVM_DEVICE, devices=True))
        memory = Size((hardware.megabytes << 20) + _OVERHEAD)
        limits = Limits(memory=memory, cpus=self._cpus, processes=64 + hardware.cpus, disk=Size(1 << 20))
        self.container.plan(SandboxSpec(policy=Policy(), limits=limits, deadline=deadline))
        self.container.start(lambda: None)
        self._execute([program(), *arguments(hardware, boots=bool(boot_from))])

    def _execute(self, argv: list[str]) -> None:
        init = self.container.init
        pairs = [socket.socketpair() for _ in range(4)]
        for ours, _ in pairs:
            init.own(ours.close)
        self._output, self.files, self.channels, self.monitor = (ours for ours, _ in pairs)
        output, *ports = (theirs.detach() for _, theirs in pairs)
        request = dict[str, object](op="start", argv=argv, env={}, cwd="/", terminal=None, is_interpreter=False)
        try:
            init.own(init.ask(request, [output, output, output, *ports]).close)
        finally:
            wire.close_all([output, *ports])
        self.container.meter.wake()

    def last_words(self) -> str:
        """Return the end of what QEMU and a booting guest have printed."""
        self._output.setblocking(False)
        try:
            lines = self._output.recv(1 << 18).decode(errors="replace").splitlines()
        except OSError:
            return ""
        last = next((place for place, line in enumerate(lines) if "Kernel panic" in line), len(lines) - 1)
        return "; ".join(line.strip() for line in lines[max(last - 1, 0) : last + 1])[:500]

    def close(self) -> None:
        self.container.end("stopped")
        self.container.release()
