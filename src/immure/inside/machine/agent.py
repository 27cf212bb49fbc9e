"""The guest's first process. It gets as far as it can without knowing the sandbox, and waits there for the snapshot.

If it ends, the kernel panics and QEMU exits.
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

from immure.inside import confine, linux, wire
from immure.inside.machine import fuse, guest_init, ids
from immure.inside.machine.guest_end import GuestEnd

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.wire import Message

MODULES, SERVED = "/modules", "/served"
FILES_PORT, TRUNK_PORT = 1, 2

_CGROUP = "/sys/fs/cgroup/sandbox"
#: In the order in which the host reads them, before the count of packets that had no route.
_COUNTERS = (("memory.events", b"oom_kill"), ("pids.events", b"max"), ("cpu.stat", b"nr_throttled"))
_ADD_ENTROPY, _RESEED = 0x40085203, 0x5207
_PERIOD = 100_000


def main() -> None:
    _set_up_system()
    files, trunk = _port(FILES_PORT), _port(TRUNK_PORT)
    gc.freeze()
    control, theirs = wire.pair()
    with theirs:
        init = _fork(lambda: guest_init.main(theirs), confine.NAMESPACES, theirs.fileno())
    _write(f"{_CGROUP}/cgroup.procs", init)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1 << 20, 1 << 20))
    device = os.open("/dev/fuse", os.O_RDWR)
    mounted, tell = os.pipe()
    pumps = [_fork(_after(mounted, pump, device, files)) for pump in (fuse.carry_requests, fuse.carry_replies)]
    os.write(trunk, json.dumps({"landlock": linux.landlock_abi()}).encode() + b"\n")

    order = _await_waking(trunk)
    _catch_up(bytes.fromhex(order["entropy"]), order["time"])
    _limit(order["limits"])
    _mount_files(device, has_many_ids=order["id_count"] > 1)
    os.write(tell, bytes(len(pumps)))
    _map_ids(init, order["ids"], order["id_count"])
    wire.send(control, {"ids": order["ids"]})
    bridge = GuestEnd(trunk, control.detach(), _counter(init))
    for pump in pumps:
        bridge.trunk.watch(linux.pidfd_open(pump), select.EPOLLIN, sys.exit)
    bridge.run()


def _set_up_system() -> None:
    # Neither a user namespace nor pivot_root can be had on the kernel's first root, but can on a mount over it.
    linux.mount("", SERVED, linux.MS_BIND, source="/")
    os.chdir(SERVED)
    linux.mount("", "/", linux.MS_MOVE, source=".")
    os.chroot(".")
    for kind, target in (("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev"), ("cgroup2", "/sys/fs/cgroup")):
        linux.mount(kind, target, 0)
    # So that the files, which are mounted after the snapshot, reach init's namespace.
    linux.mount("", "/", linux.MS_SHARED)
    for name in sorted(os.listdir(MODULES)):
        with open(f"{MODULES}/{name}", "rb") as module:
            linux.init_module(module.read())
        os.unlink(f"{MODULES}/{name}")
    _write("/proc/sys/kernel/modules_disabled", 1)
    _write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids +cpu")
    os.mkdir(_CGROUP)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1 << 20))
    resource.setrlimit(resource.RLIMIT_NPROC, (resource.RLIM_INFINITY,) * 2)
    confine.reset_signals()


def _port(number: int) -> int:
    while True:  # The driver finds its ports a moment after it is loaded.
        for name in os.listdir("/dev"):
            if name.startswith("vport") and name.endswith(f"p{number}"):
                port = os.open(f"/dev/{name}", os.O_RDWR)
                select.select([], [port], [])
                return port
        time.sleep(0.005)


def _fork(work: Callable[[], None], namespaces: int = 0, only: int | None = None) -> int:
    if child := linux.clone(namespaces):
        return child
    try:
        if only is not None:
            null = os.open("/dev/null", os.O_RDWR)
            for number in range(3):
                os.dup2(null, number)
            linux.close_range(3, only - 1)
            linux.close_range(only + 1)
        work()
    finally:
        os._exit(1)


def _after(mounted: int, pump: Callable[[int, int], None], device: int, stream: int) -> Callable[[], None]:
    def work() -> None:
        _write("/proc/self/oom_score_adj", -1000)
        os.read(mounted, 1)
        pump(device, stream)

    return work


def _await_waking(trunk: int) -> Message:
    """It comes before the first frame, with its length in front."""
    order: Message = json.loads(_read_exactly(trunk, int.from_bytes(_read_exactly(trunk, 4), "little")))
    return order


def _read_exactly(port: int, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := os.read(port, count - len(data))):  # Between the snapshot and the restore, nobody is there.
            time.sleep(0.001)
        data += more
    return data


def _catch_up(entropy: bytes, now: int) -> None:
    """Every sandbox wakes from the same snapshot."""
    time.clock_settime_ns(time.CLOCK_REALTIME, now)
    pool = os.open("/dev/urandom", os.O_WRONLY)
    fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
    fcntl.ioctl(pool, _RESEED)
    os.close(pool)


def _limit(amounts: dict[str, float]) -> None:
    _write(f"{_CGROUP}/memory.max", int(amounts["memory"]))
    _write(f"{_CGROUP}/pids.max", int(amounts["pids"]))
    if "cpu" in amounts:
        _write(f"{_CGROUP}/cpu.max", f"{round(amounts['cpu'] * _PERIOD)} {_PERIOD}")


def _mount_files(device: int, *, has_many_ids: bool) -> None:
    """The server acts as the workload's one user, and the host's kernel decides. Among many, the guest's must too."""
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={fuse.MOST_DATA}"
    linux.mount("fuse", SERVED, linux.NOSUID | linux.NODEV, options + ",default_permissions" * has_many_ids, "immure")


def _map_ids(init: int, shown: list[int], count: int) -> None:
    if count == 1:
        _write(f"/proc/{init}/setgroups", "deny")
    for name, inner in zip(("uid_map", "gid_map"), shown, strict=True):
        _write(f"/proc/{init}/{name}", f"{inner} {ids.FIRST} {count}")


def _counter(init: int) -> Callable[[], bytes]:
    files = [(os.open(f"{_CGROUP}/{name}", os.O_RDONLY), key) for name, key in _COUNTERS]
    traffic = os.open(f"/proc/{init}/net/snmp", os.O_RDONLY)

    def counts() -> bytes:
        found = [words[words.index(key) + 1] for file, key in files if (words := os.pread(file, 1024, 0).split())]
        names, values, *_ = os.pread(traffic, 700, 0).splitlines()
        return b" ".join([*found, values.split()[names.split().index(b"OutNoRoutes")]])

    return counts


def _write(path: str, value: object) -> None:
    file = os.open(path, os.O_WRONLY)
    os.write(file, str(value).encode())
    os.close(file)
