"""Create and cache snapshots of a booted guest, which sandboxes restore instead of booting.

A guest is booted once for each kind of hardware, and saved before it has seen anything of a task. Each snapshot is one
file: a line of JSON that describes it, and then QEMU's migration stream.
"""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from immure import state, text
from immure.errors import HostUnsupported
from immure.images import kernel as kernels
from immure.state import locks
from immure.walls.microvm import initramfs, monitor, qemu
from immure.walls.microvm.qemu import Hardware, Qemu

#: Seconds allowed for the first boot, which tests whether KVM works, and for any other boot or restore.
KVM_TIMEOUT, TIMEOUT = 10, 180
_MAX_KEPT = 6
#: A guest with more memory than this may fail to boot for its size alone, so its failure is not blamed on KVM.
_MODEST_MEGABYTES = 4096


class GuestSoftware(msgspec.Struct, frozen=True):
    #: The digest of the guest's initramfs.
    runtime: str
    landlock: int


class Snapshot:
    def __init__(self, hardware: Hardware, kernel: kernels.Kernel, file: BinaryIO) -> None:
        """The file is held open, so that pruning cannot take it away."""
        self.hardware, self.kernel, self._file = hardware, kernel, file
        self.description = msgspec.json.decode(file.readline(4096), type=GuestSoftware)

    def restore(self, into: Qemu, deadline: float) -> None:
        """Restore the snapshot, only once. The guest then runs, and waits to be told which sandbox it is."""
        into.run(self.hardware, self.kernel, deadline)
        try:
            with into.monitor:
                monitor.Monitor(into.monitor, time.monotonic() + TIMEOUT).restore(self._file)
        except OSError as error:
            with contextlib.suppress(FileNotFoundError):
                # Past the deadline, the task's time limit ended QEMU, and the snapshot is not at fault.
                if time.monotonic() < deadline:
                    os.unlink(self._file.name)
            reason = _why(error, into)
            raise HostUnsupported(f"cannot restore the guest: {reason}", fix="try again, which boots anew") from None

    def close(self) -> None:
        self._file.close()


def best(megabytes: int, cpus: int, *, may_emulate: bool) -> Snapshot:
    """Return a snapshot for this hardware: with KVM if a boot proves that it works, and otherwise emulated."""
    qemu.program()
    kernel = kernels.current()
    if kernel is None:
        raise HostUnsupported("the micro-VM's guest has not been prepared", fix="run `immure image guest`")
    if not os.access(qemu.KVM_DEVICE, os.R_OK | os.W_OK):
        reason = f"{qemu.KVM_DEVICE} {'is closed to this user' if os.path.exists(qemu.KVM_DEVICE) else 'is missing'}"
    elif _is_kvm_proven():  # KVM has worked before, so a failure now is no reason to emulate.
        return _found_or_made(Hardware(megabytes, cpus, is_emulated=False), kernel, TIMEOUT)
    elif not (may_emulate and _has_kvm_failed()):
        try:
            return _found_or_made(Hardware(megabytes, cpus, is_emulated=False), kernel, KVM_TIMEOUT)
        except BootFailed as error:
            reason = error.message
            if megabytes <= _MODEST_MEGABYTES:
                note_kvm_failure()
    if not may_emulate:
        fix = "enable virtualisation and join the `kvm` group; or accept slow emulation with `[vm] emulate = true`"
        raise HostUnsupported(f"KVM does not work here: {reason}", fix=fix)
    return _found_or_made(Hardware(megabytes, cpus, is_emulated=True), kernel, TIMEOUT)


def note_kvm_failure() -> None:
    """Remember that KVM fails, so that where emulation is accepted only one sandbox per host boot waits for it."""
    with open(_failure_file(), "w") as file:
        file.write(_digest(_host()))


def _is_kvm_proven() -> bool:
    return any(name.startswith(f"{_digest(_host())}-kvm-") and "." not in name for name in os.listdir(_folder()))


def _folder() -> str:
    return os.path.realpath(state.ensure("guest", kernels.FORMAT, "snapshots"))


def _has_kvm_failed() -> bool:
    with contextlib.suppress(FileNotFoundError), open(_failure_file(), errors="replace") as file:
        return file.read() == _digest(_host())
    return False


def _failure_file() -> str:
    return f"{kernels.folder()}/kvm-failed"


class BootFailed(HostUnsupported):
    pass


def _host() -> list[object]:
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return [boot.read(), qemu.program(), os.stat(qemu.program()).st_mtime_ns]


def _digest(facts: list[object]) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _found_or_made(hardware: Hardware, kernel: kernels.Kernel, timeout: float) -> Snapshot:
    folder = _folder()
    host_digest = _digest(_host())
    recipe = _digest([kernel.digest, initramfs.identity(), qemu.arguments(hardware, boots=True)])
    path = f"{folder}/{host_digest}-{'tcg' if hardware.is_emulated else 'kvm'}-{recipe}"
    if snapshot := _opened(path, hardware, kernel):
        return snapshot
    with locks.holding(folder):
        if snapshot := _opened(path, hardware, kernel):
            return snapshot
        _prune(folder, host_digest)
        _make(path, hardware, kernel, timeout)
        return Snapshot(hardware, kernel, open(path, "rb"))


def _opened(path: str, hardware: Hardware, kernel: kernels.Kernel) -> Snapshot | None:
    with contextlib.ExitStack() as undo, contextlib.suppress(FileNotFoundError, msgspec.MsgspecError, UnicodeError):
        file = undo.enter_context(open(path, "rb"))
        snapshot = Snapshot(hardware, kernel, file)
        os.utime(file.fileno())
        undo.pop_all()
        return snapshot
    return None


def _prune(folder: str, host_digest: str) -> None:
    """Delete snapshots to make room for one more. A file with a dot in its name was left by a crash."""
    entries = list(os.scandir(folder))
    usable = [entry for entry in entries if entry.name.startswith(host_digest) and "." not in entry.name]
    kept = sorted(usable, key=lambda entry: entry.stat().st_mtime)[1 - _MAX_KEPT :]
    for entry in entries:
        if entry not in kept:
            os.unlink(entry.path)


def _make(path: str, hardware: Hardware, kernel: kernels.Kernel, timeout: float) -> None:
    with open(f"{path}.initramfs", "wb") as archive:
        runtime = initramfs.write(archive, kernel)
    try:
        with booted(hardware, kernel, archive.name, timeout) as (guest, landlock), open(f"{path}.new", "wb") as file:
            file.write(msgspec.json.encode(GuestSoftware(runtime, landlock)) + b"\n")
            monitor.Monitor(guest.monitor, time.monotonic() + TIMEOUT).save(file)
        os.rename(file.name, path)
    finally:
        for leftover in (archive.name, f"{path}.new"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(leftover)


@contextlib.contextmanager
def booted(
    hardware: Hardware, kernel: kernels.Kernel, archive: str, timeout: float = TIMEOUT
) -> Iterator[tuple[Qemu, int]]:
    """Boot a guest until its agent waits for a sandbox, and yield its QEMU and its Landlock ABI version."""
    with contextlib.ExitStack() as stack:
        guest = Qemu()
        stack.callback(guest.close)
        guest.run(hardware, kernel, time.monotonic() + timeout + TIMEOUT, archive)
        try:
            if not (greeting := monitor.receive(guest.channels, time.monotonic() + timeout)):
                raise ConnectionError("QEMU ended")
        except OSError as error:
            reason = f"it gave no sign in {timeout} s" if isinstance(error, TimeoutError) else _why(error, guest)
            raise BootFailed(f"the guest did not boot: {reason}", fix="run `immure image guest`") from None
        yield guest, int(json.loads(greeting)["landlock"])


def _why(error: OSError, guest: Qemu) -> str:
    return text.escape_controls(guest.last_words() or str(error))
