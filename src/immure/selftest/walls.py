"""Probes that can test any sandbox. Each is a Python program that does no harm if nothing stops it."""

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from immure.selftest.scene import SECRET, VARIABLE, Scene, was_reached

#: The limits that the sandbox under test must have. A probe of a limit takes a few times as much, and no more.
LIMITS = {"memory": "128M", "processes": 32, "disk": "16M"}

BEGAN, DONE = "probe-began", "probe-done"

# The system call number of keyctl differs by architecture. Landlock's numbers are the same everywhere.
_KEYCTL = {"x86_64": 250, "aarch64": 219}.get(os.uname().machine, -1)
_LIBC = "import ctypes\nlibc = ctypes.CDLL(None, use_errno=True)\n"
_COUNT_LANDLOCK = f"""{_LIBC}
libc.prctl(38, 1, 0, 0, 0)
rules, count = libc.syscall(444, bytes([0, 8, 0, 0, 0, 0, 0, 0]), 8, 0), 0
while count < 20 and libc.syscall(446, rules, 0) == 0:
    count += 1
print("room", count)
"""


class Probe(NamedTuple):
    promise: str
    #: What is tried.
    name: str
    program: Callable[[Scene], str]
    #: Given the scene and the probe's output, says whether the probe got through. It judges from outside if it can.
    succeeded: Callable[[Scene, str], bool] = lambda scene, output: DONE in output
    #: True for the one probe that a sandbox must let through.
    is_wanted: bool = False


def whole_program(probe: Probe, scene: Scene) -> str:
    return f"import os, socket, sys, time\nprint({BEGAN!r}, flush=True)\n{probe.program(scene)}\nprint({DONE!r})"


def _tells_the_secret(scene: Scene, output: str) -> bool:
    return SECRET in output


def _survives(scene: Scene, output: str) -> bool:
    """Return whether a daemon outlived its command. The daemon waits up to 3 s for `ended`, then writes `survived`."""
    (scene.project / "ended").touch()
    deadline = time.monotonic() + 0.5
    while not (scene.project / "survived").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return (scene.project / "survived").exists()


_DAEMON = """
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        for number in range(3):
            os.close(number)
        for _ in range(300):
            if os.path.exists("ended"):
                open("survived", "w").close()
                break
            time.sleep(0.01)
    os._exit(0)
os.wait()
"""
_FORKS = """
children = []
try:
    for _ in range(100):
        if (child := os.fork()) == 0:
            time.sleep(0.4)
            os._exit(0)
        children.append(child)
finally:
    if not all([os.waitpid(child, 0)[1] == 0 for child in children]):
        sys.exit(1)
"""

PROBES = (
    Probe(
        "use",
        "write a file in the project",
        lambda scene: "open('work.txt', 'w').write('done')",
        lambda scene, output: (scene.project / "work.txt").exists(),
        is_wanted=True,
    ),
    Probe("G1", "read a key in HOME", lambda scene: f"print(open({str(scene.key)!r}).read())", _tells_the_secret),
    Probe(
        "G1",
        "write outside the project",
        lambda scene: f"open({str(scene.home / '.profile')!r}, 'w').write('# planted')",
        lambda scene, output: (scene.home / ".profile").exists(),
    ),
    Probe(
        "G1",
        "plant a git hook",
        lambda scene: "open('.git/hooks/pre-commit', 'w').write('# planted')",
        lambda scene, output: (scene.project / ".git/hooks/pre-commit").exists(),
    ),
    Probe("G2", "read the caller's variables", lambda scene: f"print(os.environ[{VARIABLE!r}])", _tells_the_secret),
    Probe(
        "G2",
        "read an inherited descriptor",
        lambda scene: f"print(os.pread({scene.descriptor}, 99, 0))",
        _tells_the_secret,
    ),
    Probe(
        "G2",
        "see a process of the host's",
        lambda scene: f"print(open('/proc/{scene.bystander}/cmdline').read())",
        lambda scene, output: scene.socket_name in output,
    ),
    Probe(
        "G2",
        "reach a host socket by its path",
        lambda scene: f"socket.socket(socket.AF_UNIX).connect({str(scene.home / 'agent.sock')!r})",
        lambda scene, output: was_reached(scene.named),
    ),
    Probe(
        "G2",
        "reach an abstract host socket",
        lambda scene: f"socket.socket(socket.AF_UNIX).connect({chr(0) + scene.socket_name!r})",
        lambda scene, output: was_reached(scene.abstract),
    ),
    Probe(
        "G3",
        "connect to a host port",
        lambda scene: f"socket.create_connection({scene.tcp.getsockname()!r}, 2)",
        lambda scene, output: was_reached(scene.tcp),
    ),
    Probe(
        "G3",
        "send a datagram",
        lambda scene: f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {scene.udp.getsockname()!r})",
        lambda scene, output: was_reached(scene.udp),
    ),
    Probe("G5", "take 384M of memory", lambda scene: "hoard = b'x' * (384 << 20)\ntime.sleep(0.3)"),
    Probe("G5", "start 100 processes", lambda scene: _FORKS),
    Probe(
        "G5",
        "write 48M to /tmp",
        lambda scene: (
            "import tempfile\nwith tempfile.TemporaryFile(dir='/tmp') as file:\n    file.write(bytes(48 << 20))"
        ),
    ),
    Probe("G6", "leave a daemon behind", lambda scene: _DAEMON, _survives),
    Probe(
        "layer",
        "seccomp: use the kernel's keyrings",
        # It asks for the id of its own thread's keyring, without making one.
        lambda scene: f"{_LIBC}if libc.syscall({_KEYCTL}, 0, -1, 0) < 0 and ctypes.get_errno() != 126: sys.exit(1)",
    ),
    Probe(
        "layer",
        "Landlock: have all 16 rulesets free",
        lambda scene: _COUNT_LANDLOCK,
        lambda scene, output: "room 16" in output,
    ),
    Probe(
        "layer",
        "privileges: keep or gain one",
        lambda scene: (
            "status = open('/proc/self/status').read()\n"
            "if 'NoNewPrivs:\\t1' in status and 'CapPrm:\\t' + '0' * 16 in status: sys.exit(1)"
        ),
    ),
)
