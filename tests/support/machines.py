"""Real guests under emulation, for the micro-VM wall."""

import contextlib
import os
from pathlib import Path

import pytest

from immure.images import kernel
from immure.walls.microvm import snapshots
from support import eventually, need
from support.processes import Sleeper, keepers

#: Where `make guest` puts the kernel.
PREPARED = Path(__file__).parents[2] / "build/guest" / kernel.FORMAT
EMULATED = {"isolation": "microvm", "vm": {"emulate": True}}


def behind(wall):
    """The keys of a policy that choose a wall."""
    return EMULATED if wall == "microvm" else {"isolation": wall}


def as_toml(wall):
    return f'isolation = "{wall}"\n' + "vm.emulate = true\n" * (wall == "microvm")


def give_guest(shared):
    """Put the prepared kernel in the state folder, with the snapshots that are in `shared`. KVM is not tried."""
    need("qemu-system-x86_64")
    if not (PREPARED / "kernel.json").exists():
        pytest.skip("needs the kernel that `make guest` prepares")
    (folder := Path(kernel.folder())).mkdir(parents=True)
    shared.mkdir(exist_ok=True)
    for name, real in {
        "kernel.json": PREPARED / "kernel.json",
        "kernels": PREPARED / "kernels",
        "snapshots": shared,
    }.items():
        (folder / name).symlink_to(real)
    snapshots.note_kvm_failure()


def qemus():
    """Those that descend from this process, the oldest first."""
    found = []
    for pid in sorted(map(int, filter(str.isdigit, os.listdir("/proc")))):
        with contextlib.suppress(OSError, AssertionError):
            if b"\0-incoming\0" in Path(f"/proc/{pid}/cmdline").read_bytes() and keepers(pid, os.getpid()):
                found.append(pid)
    return found


class GuestSleeper(Sleeper):
    """The host cannot see a guest's processes, so each guest's QEMU stands for them."""

    def pids(self):
        return super().pids() + qemus()

    def started(self):
        def commands():
            logs = Path(os.environ["IMMURE_HOME"]).glob("tasks/*/log.jsonl")
            return super(GuestSleeper, self).pids() or any('"command.start"' in log.read_text() for log in logs)

        eventually(commands, patience=120)
        return super().started()
