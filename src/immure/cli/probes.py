"""The checks of `immure doctor`: test each layer of the sandbox for real, with harmless probes and own fixtures."""

import contextlib
import errno
import json
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec

from immure import state
from immure.errors import ImmureError
from immure.inside.core import linux
from immure.policy import Policy, settings
from immure.runtime.features.registry import start_sandbox, start_task
from immure.runtime.operations import SandboxOperations
from immure.runtime.results import Result
from immure.selftest import runners
from immure.steps import block_on
from immure.walls import apparmor, diagnosis, landlock, seccomp, weaknesses
from immure.walls.limits.limits import CGROUP_FIX, Limit

PROCESS_WALL = "process wall"

_NAMESPACES = ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup")
_LAYERS = ("namespaces", "mounts", "capabilities", "host sockets", "network", "memory", "processes", "cpus", "disk")

_INSPECT_SANDBOX = """
import json, os, socket, sys
fixtures = sys.argv[1]
status = dict(line.split(":\\t", 1) for line in open("/proc/self/status").read().splitlines() if ":\\t" in line)
print(json.dumps({
    "namespaces": [os.readlink(f"/proc/self/ns/{name}") for name in sys.argv[2:]],
    "sees": [name for name in ("shown", "other") if os.path.exists(f"{fixtures}/{name}")],
    "writes": os.access(f"{fixtures}/shown", os.W_OK),
    "capabilities": [int(status[name], 16) for name in ("CapEff", "CapPrm", "CapBnd")],
    "no_new_privs": status["NoNewPrivs"],
    "connects": socket.socket(socket.AF_UNIX).connect_ex(f"{fixtures}/shown/socket") == 0,
}))
"""
_CONNECT = """
import socket, sys
for host in ("doctor.test", "unlisted.test"):
    try:
        socket.create_connection((host, int(sys.argv[1])), 5).sendall(host.encode())
    except OSError:
        print(host)
"""
# Programs that exceed each limit. Each is bounded, so it does no harm if the limit fails.
_HOGS = {
    "memory": "import time\nhoard = b'x' * (160 << 20)\ntime.sleep(1)",
    "processes": (
        "import threading, time\ntry:\n"
        "    for _ in range(40): threading.Thread(target=time.sleep, args=(9,), daemon=True).start()\n"
        "finally:\n    time.sleep(0.1)"
    ),
    "disk": "open('/tmp/data', 'wb').write(bytes(4 << 20))",
}


class Check(msgspec.Struct, frozen=True):
    layer: str
    status: Literal["ok", "weaker", "failed", "untried"]
    detail: str
    fix: str | None = None


def examine(*, with_process_wall: bool = False) -> list[Check]:
    """Try each layer. The process wall is also tried where it is the default, or the container wall fails."""
    # These two fork, so they come before anything that starts a thread.
    checks = [_run_probe("landlock", _landlock), _run_probe("seccomp", _seccomp), _run_probe("state", _state)]
    setting = _default_wall()
    is_process_default = any(check.status == "weaker" for check in setting)
    with tempfile.TemporaryDirectory(prefix="immure-") as folder, _private_state(folder):
        try:
            checks += _sandbox_checks(os.path.realpath(folder))
        except ImmureError as error:
            layer = next((name for name in _LAYERS if f"the {name} layer" in error.message), "container wall")
            # A user who has chosen the process wall can do without the container wall.
            checks.append(Check(layer, "weaker" if is_process_default else "failed", error.message, error.fix))
            checks += [Check(name, "untried", "it needs a running sandbox") for name in _LAYERS if name != layer]
            with_process_wall = True
        if with_process_wall or is_process_default:
            checks.append(_run_probe(PROCESS_WALL, lambda: _process_wall(os.path.realpath(folder))))
    return [*checks, *setting, *_launcher_copy(), *_micro_vm()]


def _default_wall() -> list[Check]:
    """Report the user's settings, if they cannot be read or choose the weaker wall."""
    try:
        if settings.load().isolation != "process":
            return []
    except ImmureError as error:
        return [Check("default wall", "failed", error.message, error.fix)]
    fix = "where the container wall starts, `immure doctor --fix` makes that the default again"
    return [Check("default wall", "weaker", f"the process wall, as {settings.path()} says", fix)]


def _launcher_copy() -> list[Check]:
    if copy := apparmor.find_launcher():
        return [Check("launcher", "ok", f"{copy}, which has an AppArmor profile")]
    if apparmor.is_installed():
        detail = "the copy that has an AppArmor profile is of another version of immure, so it is not used"
        return [Check("launcher", "weaker", detail, "`immure doctor --fix apparmor`")]
    return []


def _micro_vm() -> list[Check]:
    """Boot a micro-VM, if its guest is prepared. The other walls do not need one, so this check never fails."""
    from immure.images import kernel

    if not os.path.exists(f"{kernel.folder()}/kernel.json"):
        return []
    from immure.walls.microvm import wall

    try:
        with contextlib.closing(wall.snapshot_for(Policy().limits, may_emulate=False)) as snapshot:
            return [Check("micro-VM", "ok", f"Linux {snapshot.kernel.release} boots under KVM")]
    except ImmureError as error:
        return [Check("micro-VM", "weaker", error.message, error.fix)]


@contextlib.contextmanager
def _private_state(folder: str) -> Iterator[None]:
    """Use a temporary state folder, since the probes' tasks do not belong in the user's record."""
    before = os.environ.get("IMMURE_HOME")
    os.environ["IMMURE_HOME"] = f"{folder}/state"
    try:
        yield
    finally:
        del os.environ["IMMURE_HOME"]
        if before is not None:
            os.environ["IMMURE_HOME"] = before


def _run_probe(layer: str, probe: Callable[[], Check]) -> Check:
    try:
        return probe()
    except ImmureError as error:
        return Check(layer, "failed", error.message, error.fix)


def _state() -> Check:
    try:
        with tempfile.TemporaryFile(dir=state.ensure()) as file:
            os.write(file.fileno(), b"x")
    except OSError as error:
        return Check("state", "failed", f"{state.folder()}: {error.strerror}", "set IMMURE_HOME to a writable folder")
    return Check("state", "ok", state.folder())


def _landlock() -> Check:
    abi = landlock.abi()
    _refused_after(
        "landlock",
        lambda: linux.landlock_restrict_self(linux.landlock_create_ruleset(landlock.READ_DIR, 0, 0)),
        lambda: os.listdir("/"),
    )
    return Check("landlock", "ok", f"ABI {abi}")


def _seccomp() -> Check:
    program = seccomp.program(frozenset({"cores"}))
    _refused_after("seccomp", lambda: linux.seccomp(program), lambda: os.sched_setaffinity(0, os.sched_getaffinity(0)))
    return Check("seccomp", "ok", f"an allowlist of {len(program) // 8} instructions")


def _refused_after(layer: str, apply: Callable[[], object], action: Callable[[], object]) -> None:
    """Apply a layer in a child process, and raise unless it stops an action which worked before."""
    if (child := os.fork()) == 0:
        code = errno.EPROTO
        try:
            action()
            linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
            apply()
            try:
                action()
            except PermissionError:
                code = 0
        except OSError as error:
            code = error.errno or code
        finally:
            os._exit(code)
    if code := abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])):
        raise diagnosis.explain(layer, code, "it had no effect" if code == errno.EPROTO else os.strerror(code))


def _sandbox_checks(folder: str) -> list[Check]:
    for name in ("shown", "other"):
        os.mkdir(f"{folder}/{name}")
    limits = {"memory": "64M", "processes": 16, "disk": "1M", "cpus": 1}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        port = server.getsockname()[1]
        network = [{"host": "doctor.test", "ports": [port], "address": "127.0.0.1"}]
        sections = runners.policy_with_python(files={"read": [f"{folder}/shown"]}, limits=limits, network=network)
        task = stack.enter_context(contextlib.closing(start_task(Policy.from_dict(sections), logs=False)))
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{folder}/shown/socket")
        listener.listen()
        sandbox = start_sandbox(task)

        def run(program: str, *arguments: str) -> Result:
            command = [*runners.python(), "-c", program, *arguments]
            return block_on(SandboxOperations(sandbox).run(command, 20, None, None, None))

        inspection = run(_INSPECT_SANDBOX, folder, *_NAMESPACES)
        if inspection.exit_code:
            raise ImmureError(f"Python does not run in a sandbox: {inspection.stderr.decode(errors='replace')[-300:]}")
        enforced = sandbox.limits
        checks = _isolation_checks(json.loads(inspection.stdout))
        takes_ports = any(weakness.subject == weaknesses.KERNEL for weakness in sandbox.weaknesses)
        checks.append(_network(server, run(_CONNECT, str(port)), takes_ports=takes_ports))
        checks += [_limit(name, getattr(enforced, name), run(program)) for name, program in _HOGS.items()]
        mechanism = enforced.cpus.mechanism if enforced.cpus else ""
        by_cgroup = mechanism.startswith("cgroup")
        detail = mechanism if by_cgroup else f"{mechanism}: whole cores only"
        return [*checks, Check("cpus", "ok" if by_cgroup else "weaker", detail, None if by_cgroup else CGROUP_FIX)]


def _process_wall(folder: str) -> Check:
    shown, other = (tempfile.mkdtemp(dir=folder) for _ in range(2))
    policy = Policy.from_dict({"isolation": "process", "files": {"read": [shown]}})
    with contextlib.closing(start_task(policy, logs=False)) as task:
        sandbox = SandboxOperations(start_sandbox(task))
        lists = [block_on(sandbox.run(["ls", each], 20, None, None, None)).exit_code == 0 for each in (shown, other)]
    if lists != [True, False]:
        return Check(PROCESS_WALL, "failed", "expected a granted folder to open, and no other", "report this")
    return Check(PROCESS_WALL, "ok", "the weaker `--isolation process` works here")


def _isolation_checks(seen: dict[str, Any]) -> list[Check]:
    def check(layer: str, holds: bool, detail: str) -> Check:
        return Check(layer, "ok", detail) if holds else Check(layer, "failed", f"expected {detail}", "report this")

    ours = {os.readlink(f"/proc/self/ns/{name}") for name in _NAMESPACES}
    sockets = Check("host sockets", "ok", "one in a granted folder is unreachable")
    if seen["connects"]:
        detail = "this kernel cannot stop connections to a host socket in a granted folder"
        sockets = Check("host sockets", "weaker", detail, "`--hide` such sockets, or use a kernel with Landlock ABI 9")
    return [
        check("namespaces", ours.isdisjoint(seen["namespaces"]), "its own " + ", ".join(_NAMESPACES)),
        check("mounts", seen["sees"] == ["shown"] and not seen["writes"], "only what is granted, as it is granted"),
        check("capabilities", not any(seen["capabilities"]) and seen["no_new_privs"] == "1", "none, and none to gain"),
        sockets,
    ]


def _network(server: socket.socket, result: Result, *, takes_ports: bool) -> Check:
    server.settimeout(5)
    received = b""
    with contextlib.suppress(OSError), server.accept()[0] as connection:
        connection.settimeout(5)
        received = connection.recv(100)
    if received != b"doctor.test" or result.text.split() != ["unlisted.test"]:
        return Check("network", "failed", "expected a granted name to connect, and no other", "report this")
    if takes_ports:
        detail = "no nf_tables tproxy: a program inside cannot listen on a port that is granted on another host"
        return Check("network", "weaker", detail, "as root, `modprobe nft_tproxy`")
    return Check("network", "ok", "a granted name connects, and no other exists")


def _limit(name: str, limit: Limit, result: Result) -> Check:
    if result.exit_code == 0 or name not in result.limits_hit:
        return Check(name, "failed", f"{limit.mechanism} did not stop a small hog", "report this")
    if limit.overshoot:
        return Check(name, "weaker", f"{limit.mechanism}; overshoot: {limit.overshoot}", CGROUP_FIX)
    return Check(name, "ok", limit.mechanism)
