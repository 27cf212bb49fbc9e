"""QEMU: which program, with which arguments, and the container that it runs in."""

import os
import socket
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from immure.errors import HostUnsupported
from immure.images.kernel import Kernel
from immure.inside import wire
from immure.policy import Limits, Policy
from immure.policy.values import Size
from immure.walls import container, landlock, paths, system, view
from immure.walls import user as users
from immure.walls.machine import initramfs
from immure.walls.plan import Bind, Furnishing

KVM_DEVICE = "/dev/kvm"

_PROGRAM = "qemu-system-x86_64"
#: What QEMU needs beside the guest's memory, its cache of translated code included.
_OVERHEAD, _TRANSLATED_MEGABYTES = 512 << 20, 256
_SANDBOX = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
#: The descriptors that it is started with, after the usual three.
_FILES, _TRUNK, _MONITOR = 3, 4, 5


class Hardware(NamedTuple):
    megabytes: int
    cpus: int
    is_emulated: bool


def program() -> str:
    """Only among the system's programs: one elsewhere on PATH may be a workload's."""
    if os.uname().machine != "x86_64":
        raise HostUnsupported("the micro-VM wall needs an x86_64 host", fix="use `--isolation container`")
    for folder in (*os.get_exec_path(), "/usr/bin", "/usr/local/bin"):
        path = os.path.realpath(os.path.join(folder, _PROGRAM))
        if os.path.isabs(folder) and paths.enclosing(path, system.PROGRAMS) and os.access(path, os.X_OK):
            return path
    raise HostUnsupported(
        f"the micro-VM wall needs {_PROGRAM} among the system's programs",
        fix="install qemu-system-x86 (Debian, Ubuntu, Arch) or qemu-system-x86-core (Fedora)",
    )


def arguments(hardware: Hardware, *, boots: bool) -> list[str]:
    """Its devices are two ports, a clock and a console that only a boot listens to."""
    words = "console=ttyS0 quiet panic=-1 reboot=t"
    if hardware.is_emulated:  # The guest cannot measure an emulated clock, and hangs if it tries.
        accelerator, words = f"tcg,tb-size={_TRANSLATED_MEGABYTES} -cpu max", f"{words} tsc_early_khz={_clock_rate()}"
    else:
        accelerator = "kvm -cpu host"
    options = f"""-machine microvm,acpi=on,rtc=on -accel {accelerator} -m {hardware.megabytes} -smp {hardware.cpus}
        -nodefaults -no-user-config -display none -no-reboot -sandbox {_SANDBOX}
        -device virtio-serial-device,max_ports=3
        -chardev socket,id=files,fd={_FILES} -device virtserialport,chardev=files,nr=1
        -chardev socket,id=trunk,fd={_TRUNK} -device virtserialport,chardev=trunk,nr=2
        -chardev socket,id=monitor,fd={_MONITOR} -mon monitor,mode=control -kernel /guest/kernel"""
    how = "-serial stdio -initrd /guest/initramfs" if boots else "-serial null -incoming defer"
    return [*options.split(), *how.split(), "-append", f"{words} {initramfs.ARGUMENTS}"]


def _clock_rate() -> int:
    """In kHz. Linux derives its BogoMIPS from the same counter."""
    with open("/proc/cpuinfo") as described:
        return next((int(float(line.split(":")[1]) * 500) for line in described if line[:8] == "bogomips"), 2_000_000)


class Qemu(container.Cell):
    """It sees the system's programs and the guest's kernel, and has no grant, no workspace and no network."""

    def __init__(self, cpus: float | None = None) -> None:
        self._cpus = cpus
        self._held: list[socket.socket] = []
        super().__init__()

    def run(self, hardware: Hardware, kernel: Kernel, deadline: float, boot_from: str | None = None) -> None:
        """Without an initramfs to boot from, it waits to be given a snapshot."""
        shown = [Bind("/guest/kernel", os.path.realpath(kernel.image))]
        shown += [Bind("/guest/initramfs", boot_from)] if boot_from else []
        shown += [] if hardware.is_emulated else [Bind("/dev/kvm", KVM_DEVICE, devices=True)]
        self._confine_for(hardware, shown, deadline)
        pairs = [socket.socketpair() for _ in range(4)]
        self._held = [ours for ours, _ in pairs]
        self._output, self.files, self.trunk, self.monitor = self._held
        streams = [theirs.detach() for _, theirs in pairs]
        argv = [program(), *arguments(hardware, boots=bool(boot_from))]
        order = {"op": "start", "argv": argv, "env": dict[str, str](), "cwd": "/", "terminal": None}
        try:
            self._held.append(self.ask({**order, "is_interpreter": False}, [streams[0], streams[0], *streams]))
        finally:
            wire.close_all(streams)
        self.meter.wake()

    def _confine_for(self, hardware: Hardware, shown: Sequence[Bind], deadline: float) -> None:
        memory = Size((hardware.megabytes << 20) + _OVERHEAD)
        asked = Limits(memory=memory, cpus=self._cpus, processes=64 + hardware.cpus, disk=Size(1 << 20))
        self.draw(Policy(), asked, view.Access(folder="/"), Furnishing(), deadline)
        mounts = view.build_over([*system.steps(users.current()), *shown], view.Access())
        rules = landlock.rules(mounts, self.plan.landlock.abi)
        self.plan = msgspec.structs.replace(self.plan, mounts=mounts, landlock=rules, environment={})
        self.confine()

    def last_words(self) -> str:
        """The end of what QEMU and a booting guest have printed."""
        self._output.setblocking(False)
        try:
            lines = self._output.recv(1 << 18).decode(errors="replace").splitlines()
        except OSError:
            return ""
        last = next((place for place, line in enumerate(lines) if "Kernel panic" in line), len(lines) - 1)
        return "; ".join(line.strip() for line in lines[max(last - 1, 0) : last + 1])[:500]

    def _close_handles(self) -> None:
        super()._close_handles()
        while self._held:
            self._held.pop().close()
