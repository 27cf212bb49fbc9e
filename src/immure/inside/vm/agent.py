"""The guest's first process. It does the set-up that all sandboxes share, and then waits to be snapshotted.

Each sandbox is restored from that snapshot, and continues from there. If this process ends, the kernel panics and QEMU
exits.
"""

from __future__ import annotations

import fcntl
import gc
import json
import os
import resource
import select
import struct
import sys
import time
from collections.abc import Callable

from immure.inside.core import confine, linux, reconfigure, wire
from immure.inside.core.wire import Message
from immure.inside.vm import fuse, guest_init, ids
from immure.inside.vm.guest_end import GuestEnd

MODULES, SERVED = "/modules", "/served"
FILES_PORT, BRIDGE_PORT = 1, 2

_CGROUP = "/sys/fs/cgroup/sandbox"
#: The cgroup counters, in the order in which the host reads them. The count of packets with no route follows.
_COUNTERS = (("memory.events", b"oom_kill"), ("pids.events", b"max"), ("cpu.stat", b"nr_throttled"))
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_PERIOD = 100_000


def main() -> None:
    _set_up_system()
    files, stream = _open_port(FILES_PORT), _open_port(BRIDGE_PORT)
    gc.freeze()
    control, theirs = wire.pair()
    with theirs:
        init = _fork(lambda: guest_init.main(theirs), confine.NAMESPACES, theirs.fileno())
    confine.write_setting(f"{_CGROUP}/cgroup.procs", init)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 20, 1 << 20))
    device = os.open("/dev/fuse", os.O_RDWR)
    mounted, mounted_writer = os.pipe()
    pumps = [_fork(_once_mounted(mounted, pump, device, files)) for pump in (fuse.carry_requests, fuse.carry_replies)]
    os.write(stream, json.dumps({"landlock": linux.landlock_abi()}).encode() + b"\n")

    request = _read_wake_request(stream)
    _reset_clock_and_entropy(bytes.fromhex(request["entropy"]), request["time"])
    _apply_limits(request["limits"])
    _mount_files(device, has_many_ids=request["id_count"] > 1, allows_set_id=request["allows_set_id"])
    os.write(mounted_writer, bytes(len(pumps)))
    _map_ids(init, request["ids"], request["id_count"])
    wire.send(control, {"ids": request["ids"]})
    bridge = GuestEnd(stream, control.detach(), _counts_reader(init), lambda channel: _reconfigure(channel, init))
    for pump in pumps:
        bridge.multiplexer.watch(linux.pidfd_open(pump), select.EPOLLIN, sys.exit)
    bridge.run()


def _set_up_system() -> None:
    # User namespaces and pivot_root do not work on the kernel's initial root, so move to a bind mount over it.
    linux.mount("", SERVED, linux.MS_BIND, source="/")
    os.chdir(SERVED)
    linux.mount("", "/", linux.MS_MOVE, source=".")
    os.chroot(".")
    for kind, target in (("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("cgroup2", "/sys/fs/cgroup")):
        linux.mount(kind, target, 0)
    # Shared, so that the FUSE mount, which is made after the snapshot, propagates to init's mount namespace.
    linux.mount("", "/", linux.MS_SHARED)
    for name in sorted(os.listdir(MODULES)):
        with open(f"{MODULES}/{name}", "rb") as module:
            linux.init_module(module.read())
        os.unlink(f"{MODULES}/{name}")
    confine.write_setting("/proc/sys/kernel/modules_disabled", 1)
    confine.write_setting("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids +cpu")
    os.mkdir(_CGROUP)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1 << 20))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY,) * 2)
    confine.reset_signals()


def _open_port(number: int) -> int:
    while True:  # The driver finds its ports a moment after it is loaded.
        for name in os.listdir("/dev"):
            if name.startswith("vport") and name.endswith(f"p{number}"):
                port = os.open(f"/dev/{name}", os.O_RDWR)
                select.select([], [port], [])
                return port
        time.sleep(0.005)


def _fork(work: Callable[[], None], namespaces: int = 0, kept: int | None = None) -> int:
    if child := linux.clone(namespaces):
        return child
    try:
        if kept is not None:
            null = os.open("/dev/null", os.O_RDWR)
            for number in range(3):
                os.dup2(null, number)
            linux.close_all_but(kept)
        work()
    finally:
        os._exit(1)


def _reconfigure(channel: int, init: int) -> None:
    _fork(lambda: reconfigure.main_in_guest(wire.adopt(channel), init), kept=channel)


def _once_mounted(mounted: int, pump: Callable[[int, int], None], device: int, stream: int) -> Callable[[], None]:
    def work() -> None:
        confine.write_setting("/proc/self/oom_score_adj", -1000)
        os.read(mounted, 1)
        pump(device, stream)

    return work


def _read_wake_request(stream: int) -> Message:
    """Read the request that wakes a restored guest. It comes before the first frame, with its length in front."""
    request: Message = json.loads(_read_exactly(stream, int.from_bytes(_read_exactly(stream, 4), "little")))
    return request


def _read_exactly(port: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (block := os.read(port, count - len(data))):  # The host is disconnected until the restore.
            time.sleep(0.001)
        data += block
    return data


def _reset_clock_and_entropy(entropy: bytes, now: int) -> None:
    """Set the clock and reseed the kernel's randomness, since every sandbox wakes from the same snapshot."""
    time.clock_settime_ns(time.CLOCK_REALTIME, now)
    pool = os.open("/dev/urandom", os.O_WRONLY)
    fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
    fcntl.ioctl(pool, _RESEED)
    os.close(pool)


def _apply_limits(amounts: dict[str, float]) -> None:
    confine.write_setting(f"{_CGROUP}/memory.max", int(amounts["memory"]))
    confine.write_setting(f"{_CGROUP}/pids.max", int(amounts["pids"]))
    if "cpu" in amounts:
        confine.write_setting(f"{_CGROUP}/cpu.max", f"{round(amounts['cpu'] * _PERIOD)} {_PERIOD}")


def _mount_files(device: int, *, has_many_ids: bool, allows_set_id: bool) -> None:
    """Mount the host's files. With one user, the host's kernel checks permissions. With many, the guest's must too."""
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={fuse.MAX_DATA}"
    if has_many_ids:
        options += ",default_permissions"
    linux.mount("fuse", SERVED, linux.NODEV | (0 if allows_set_id else linux.NOSUID), options, "immure")


def _map_ids(init: int, inner_ids: list[int], count: int) -> None:
    if count == 1:
        confine.write_setting(f"/proc/{init}/setgroups", "deny")
    for name, inner in zip(("uid_map", "gid_map"), inner_ids, strict=True):
        confine.write_setting(f"/proc/{init}/{name}", f"{inner} {ids.FIRST} {count}")


def _counts_reader(init: int) -> Callable[[], bytes]:
    files = [(os.open(f"{_CGROUP}/{name}", os.O_RDONLY), key) for name, key in _COUNTERS]
    traffic = os.open(f"/proc/{init}/net/snmp", os.O_RDONLY)

    def counts() -> bytes:
        found = [words[words.index(key) + 1] for file, key in files if (words := os.pread(file, 1024, 0).split())]
        names, values, *_ = os.pread(traffic, 700, 0).splitlines()
        return b" ".join([*found, values.split()[names.split().index(b"OutNoRoutes")]])

    return counts
