"""The machine: say what it is, and keep the measurements away from its network and the user's files."""

import fcntl
import os
import platform
import re
import socket
import struct
import subprocess
from pathlib import Path

import immure
from immure.inside.core import linux
from immure.walls import landlock

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_KEPT = ("PATH", "LANG", "LD_LIBRARY_PATH", "BENCH_IMAGE")


def describe() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"immure {immure.__version__}, Python {platform.python_version()}, Linux {platform.release()} "
        f"(Landlock ABI {landlock.abi()}), {len(os.sched_getaffinity(0))} cores of "
        f"{model[1] if model else platform.machine()}, as {'an ordinary user' if os.geteuid() else 'root'}. "
        f"Load average at the start: {os.getloadavg()[0]:.1f}."
    )


def run_isolated(command: list[str], folder: Path) -> int:
    """Run with HOME and immure's state in `folder`."""
    places = {"HOME": folder / "home", "IMMURE_HOME": folder / "state", "TMPDIR": folder / "tmp"}
    for place in places.values():
        place.mkdir(mode=0o700)
    environment = {name: os.environ[name] for name in _KEPT if name in os.environ} | places
    return subprocess.run(command, env=environment, cwd=Path(__file__).parent.parent, check=False).returncode


def leave_the_network() -> None:
    """Leave this process, and all that it starts, with only loopback."""
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        linux.unshare(linux.CLONE_NEWNET)
    else:
        linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
