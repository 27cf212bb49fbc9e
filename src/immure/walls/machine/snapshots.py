"""A guest is booted once for each kind of hardware, before it has seen anything of a task. Sandboxes restore that.

Snapshots are a cache. Each is one file: a line that describes it, and then QEMU's own stream.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from immure import text
from immure.errors import HostUnsupported
from immure.images import kernel as kernels
from immure.record import state
from immure.walls.machine import initramfs, monitor, qemu
from immure.walls.machine.qemu import Hardware, Qemu

#: Seconds. For the boot that proves KVM, and for any other boot or restore.
KVM_PATIENCE, PATIENCE = 10, 180
_MOST_KEPT = 6
#: A larger guest may fail for its size alone.
_MODEST_MEGABYTES = 4096


class Description(msgspec.Struct, frozen=True):
    #: The digest of the guest's first files.
    runtime: str
    landlock: int


class Snapshot:
    def __init__(self, hardware: Hardware, kernel: kernels.Kernel, file: BinaryIO) -> None:
        """The file is held open, so that pruning cannot take it away."""
        self.hardware, self.kernel, self._file = hardware, kernel, file
        self.description = msgspec.json.decode(file.readline(4096), type=Description)

    def restore(self, into: Qemu, deadline: float) -> None:
        """Once. The guest is then running, and waits to be told which sandbox it is."""
        into.run(self.hardware, self.kernel, deadline)
        try:
            with into.monitor:
                monitor.Monitor(into.monitor, time.monotonic() + PATIENCE).restore(self._file)
        except OSError as error:
            with contextlib.suppress(FileNotFoundError):
                if time.monotonic() < deadline:  # Or QEMU was ended at the task's time limit.
                    os.unlink(self._file.name)
            reason = _why(error, into)
            raise HostUnsupported(f"cannot restore the guest: {reason}", fix="try again, which boots anew") from None

    def close(self) -> None:
        self._file.close()


def best(megabytes: int, cpus: int, *, may_emulate: bool) -> Snapshot:
    """With KVM if a boot proves that it works."""
    qemu.program()
    kernel = kernels.current()
    if kernel is None:
        raise HostUnsupported("the micro-VM's guest has not been prepared", fix="run `immure image guest`")
    if not os.access(qemu.KVM_DEVICE, os.R_OK | os.W_OK):
        reason = f"{qemu.KVM_DEVICE} {'is closed to this user' if os.path.exists(qemu.KVM_DEVICE) else 'is missing'}"
    elif _is_kvm_proven():  # A failure is then this guest's own, and no reason to emulate.
        return _found_or_made(Hardware(megabytes, cpus, is_emulated=False), kernel, PATIENCE)
    elif not (may_emulate and _has_kvm_failed()):
        try:
            return _found_or_made(Hardware(megabytes, cpus, is_emulated=False), kernel, KVM_PATIENCE)
        except BootFailed as error:
            reason = error.message
            if megabytes <= _MODEST_MEGABYTES:
                note_kvm_failure()
    if not may_emulate:
        fix = "enable virtualisation and join the `kvm` group; or accept slow emulation with `[vm] emulate = true`"
        raise HostUnsupported(f"KVM does not work here: {reason}", fix=fix)
    return _found_or_made(Hardware(megabytes, cpus, is_emulated=True), kernel, PATIENCE)


def note_kvm_failure() -> None:
    """So that where emulation is accepted, only the first sandbox after the host's boot waits for KVM."""
    with open(_failure_mark(), "w") as mark:
        mark.write(_digest(_host()))


def _is_kvm_proven() -> bool:
    return any(name.startswith(f"{_digest(_host())}-kvm-") and "." not in name for name in os.listdir(_folder()))


def _folder() -> str:
    return os.path.realpath(state.ensure("guest", kernels.FORMAT, "snapshots"))


def _has_kvm_failed() -> bool:
    with contextlib.suppress(FileNotFoundError), open(_failure_mark(), errors="replace") as mark:
        return mark.read() == _digest(_host())
    return False


def _failure_mark() -> str:
    return f"{kernels.folder()}/kvm-failed"


class BootFailed(HostUnsupported):
    pass


def _host() -> list[object]:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return [boot.read(), qemu.program(), os.stat(qemu.program()).st_mtime_ns]


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _found_or_made(hardware: Hardware, kernel: kernels.Kernel, patience: float) -> Snapshot:
    folder, era = _folder(), _digest(_host())
    recipe = _digest([kernel.digest, initramfs.identity(), qemu.arguments(hardware, boots=True)])
    path = f"{folder}/{era}-{'tcg' if hardware.is_emulated else 'kvm'}-{recipe}"
    if snapshot := _opened(path, hardware, kernel):
        return snapshot
    with _alone(folder):
        if snapshot := _opened(path, hardware, kernel):
            return snapshot
        _prune(folder, era)
        _make(path, hardware, kernel, patience)
        return Snapshot(hardware, kernel, open(path, "rb"))


def _opened(path: str, hardware: Hardware, kernel: kernels.Kernel) -> Snapshot | None:
    with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError, msgspec.MsgspecError, UnicodeError):
        file = undo.enter_context(open(path, "rb"))
        snapshot = Snapshot(hardware, kernel, file)
        os.utime(file.fileno())
        undo.pop_all()
        return snapshot
    return None


@contextlib.contextmanager
def _alone(folder: str) -> Iterator[None]:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(lock, fcntl.LOCK_UN)  # A fork of this process may hold a copy.
        os.close(lock)


def _prune(folder: str, era: str) -> None:
    """Make room for one more. A name with a dot was left by a crash."""
    entries = list(os.scandir(folder))
    usable = [entry for entry in entries if entry.name.startswith(era) and "." not in entry.name]
    kept = sorted(usable, key=lambda entry: entry.stat().st_mtime)[1 - _MOST_KEPT :]
    for entry in entries:
        if entry not in kept:
            os.unlink(entry.path)


def _make(path: str, hardware: Hardware, kernel: kernels.Kernel, patience: float) -> None:
    with open(f"{path}.initramfs", "wb") as archive:
        runtime = initramfs.write(archive, kernel)
    try:
        with booted(hardware, kernel, archive.name, patience) as (guest, landlock), open(f"{path}.new", "wb") as file:
            file.write(msgspec.json.encode(Description(runtime, landlock)) + b"\n")
            monitor.Monitor(guest.monitor, time.monotonic() + PATIENCE).save(file)
        os.rename(file.name, path)
    finally:
        for leftover in (archive.name, f"{path}.new"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(leftover)


@contextlib.contextmanager
def booted(
    hardware: Hardware, kernel: kernels.Kernel, archive: str, patience: float = PATIENCE
) -> Iterator[tuple[Qemu, int]]:
    """A guest whose agent waits for a sandbox, and the version of its Landlock."""
    with contextlib.ExitStack() as stack:
        guest = Qemu()
        stack.callback(guest.release)
        stack.callback(guest.end, "stopped")
        guest.run(hardware, kernel, time.monotonic() + patience + PATIENCE, archive)
        try:
            if not (greeting := monitor.receive(guest.trunk, time.monotonic() + patience)):
                raise ConnectionError("QEMU ended")
        except OSError as error:
            reason = f"it gave no sign in {patience} s" if isinstance(error, TimeoutError) else _why(error, guest)
            raise BootFailed(f"the guest did not boot: {reason}", fix="run `immure image guest`") from None
        yield guest, int(json.loads(greeting)["landlock"])


def _why(error: OSError, guest: Qemu) -> str:
    return text.harmless(guest.last_words() or str(error))
