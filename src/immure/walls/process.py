"""The process wall: Landlock, seccomp and limits, for hosts that forbid namespaces."""

import contextlib
import functools
import os
import signal
import socket
import stat
import time
from collections.abc import Iterable, Iterator

import msgspec

from immure import steps
from immure.errors import HostUnsupported
from immure.inside import family, linux
from immure.policy import Limits, Policy
from immure.walls import landlock, limits, paths, seccomp, view
from immure.walls.container import Cell
from immure.walls.landlock import EXECUTE, IOCTL_DEV, READ_DIR, READ_FILE, TRUNCATE, WRITE_FILE
from immure.walls.plan import Bind, File, Furnishing, LandlockRules, Mask, ProcessPlan, Scratch, Step

#: Of the host's /etc, beyond what a container has. Not `hosts` or `resolv.conf`: every name is for the gate to answer.
ETC = ("passwd", "group")
#: What a command sees of /proc, beside its own entry.
PROC = (
    *("cpuinfo", "meminfo", "stat", "uptime", "loadavg", "version", "filesystems"),
    *("sys/kernel/osrelease", "sys/kernel/random/uuid", "sys/vm/overcommit_memory", "sys/vm/mmap_min_addr"),
)

_READ, _DEVICE = EXECUTE | READ_FILE | READ_DIR, READ_FILE | WRITE_FILE | TRUNCATE | IOCTL_DEV
_REFER = 1 << 13
_PATIENCE_TO_END = 2.0


class ProcessCell(Cell):
    _clone = "process"

    def __init__(self, private: str) -> None:
        """`private` is an empty folder on the host, which its owner removes."""
        self._private = private
        self._pid = 0
        self._birth: list[bytes] = []
        super().__init__()

    def draw(self, policy: Policy, asked: Limits, access: view.Access, furnishing: Furnishing, deadline: float) -> None:
        """A container's plan, with each of its mounts turned into a rule."""
        super().draw(policy, asked, access, furnishing, deadline)
        plan, private, abi = self.plan, self._private, self.plan.landlock.abi
        names = ["tmp", *["home"] * (not access.kept_home), *["workspace"] * (not access.workspace)]
        own = tuple(Scratch(f"{private}/{name}", name, 0o700) for name in names)
        for folder in (*(step.target for step in own), f"{private}/abstract"):
            os.mkdir(folder, 0o700)
        moved = self._write_files(access.files)
        written = [step.source for step in plan.mounts if isinstance(step, Bind) and step.writable]
        if holder := paths.enclosing(private, written):
            raise HostUnsupported(
                f"the process wall cannot keep sandboxes' private folders apart within {holder}, which is writable",
                fix="grant a folder within it, or set TMPDIR to one outside it",
            )
        written += [*(step.target for step in own), f"{private}/abstract"]
        self._kept = [private, *self._kept]
        self.limits = limits.without_namespaces(self.limits)
        situations = {"process": True, "old Landlock": abi < 3, "root": os.geteuid() == 0, "cores": plan.cores}
        watched, calls = seccomp.for_commands()
        self.plan = msgspec.structs.replace(
            plan,
            mounts=own,
            landlock=_rules(plan.mounts, written, f"{private}/files", abi),
            seccomp=seccomp.program(frozenset({"kept home", *filter(situations.get, situations)})).hex(),
            rlimits=self.limits.rlimits(),
            folder=access.folder if access.workspace else f"{private}/workspace",
            environment=self._environment(plan.environment, plan.mounts, moved, access.kept_home),
            process=ProcessPlan(
                address=socket.inet_ntoa(
                    bytes([127, 64 + os.urandom(1)[0] % 128, os.urandom(1)[0], 1 + os.urandom(1)[0] % 254])
                ),
                abstract=f"{private}/abstract",
                writable=tuple(written),
                sockets=tuple(path for path in written if stat.S_ISSOCK(os.lstat(path).st_mode)),
                landlock=_command_rules(abi),
                seccomp=watched.hex(),
                calls=calls,
            ),
        )

    def _write_files(self, files: dict[str, str]) -> dict[str, str]:
        """Those that a container would have at fixed paths. Returns where each is instead."""
        moved = {path: f"{self._private}/files{path}" for path in files if path != "/etc/resolv.conf"}
        for path, place in moved.items():
            os.makedirs(os.path.dirname(place), exist_ok=True)
            with open(place, "xb") as file:
                file.write(os.fsencode(_respelt(files[path], moved) if path.endswith("gitconfig") else files[path]))
        return moved

    def _environment(
        self, usual: dict[str, str], mounts: Iterable[Step], moved: dict[str, str], kept_home: str | None
    ) -> dict[str, str]:
        """Where a container has a mount, this wall has a variable."""
        variables = {
            name: _respelt(value, {path: to for path, to in moved.items() if path.startswith(view.OWN_FOLDER)})
            for name, value in usual.items()
        }
        rustup = f"{usual['HOME']}/.rustup"
        if any(paths.within(step.target, rustup) for step in mounts):
            variables.setdefault("RUSTUP_HOME", rustup)
        if tools := next((place for place in moved.values() if place.endswith("/immure_tools.py")), None):
            variables["IMMURE_TOOLS"] = os.path.dirname(tools)
        temporary = f"{self._private}/tmp"
        return variables | {
            "HOME": kept_home or f"{self._private}/home",
            "TMPDIR": temporary,
            "GIT_CONFIG_SYSTEM": next(place for place in moved.values() if place.endswith("/gitconfig")),
            "RES_OPTIONS": "use-vc",  # Look-ups by TCP, which is all that there is.
        }

    def _await_ready(self) -> dict[str, int]:
        self.handles = super()._await_ready()
        with open(f"/proc/self/fdinfo/{self.handles['init']}") as facts:
            self._pid = int(facts.read().partition("Pid:")[2].split()[0])
        self._birth = _birth_of(self._pid)
        if not self._birth:
            raise HostUnsupported(
                "the process wall cannot watch its processes: /proc hides them",
                fix="mount /proc without `hidepid`, or use `--isolation container`",
            )
        self.handles["proc"] = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)
        self.handles["scratch"] = os.open(self._private, os.O_PATH | os.O_DIRECTORY)
        return self.handles

    def pids(self) -> list[str] | None:
        found = family.descendants(self._pid)
        # Once init has gone, its id may be a stranger's.
        return [str(pid) for pid in found] if self._birth and _birth_of(self._pid) == self._birth else []

    def signal_workload(self, number: int) -> None:
        """A workload can keep init waiting in one of its calls, so a kill does not rely on init."""
        if number == signal.SIGKILL:
            for pid in self.pids() or ():
                family.send(int(pid), number, self._pid)
        super().signal_workload(number)

    def unrouted(self) -> int:
        return 0

    def _signal_init(self, process: int) -> None:
        linux.pidfd_send_signal(process, signal.SIGTERM)

    def _await_end(self, process: int) -> None:
        """The launcher keeps its end of the control socket open until it has seen to whatever init left."""
        if not steps.ready_now(steps.Wait([process], until=time.monotonic() + _PATIENCE_TO_END)):
            with contextlib.suppress(ProcessLookupError):
                linux.pidfd_send_signal(process, signal.SIGKILL)
        if self._control.fileno() >= 0:
            super()._await_end(self._control.fileno())


def _birth_of(pid: int) -> list[bytes]:
    return family.fields_of(pid)[19:20]


def _respelt(text: str, moved: dict[str, str]) -> str:
    for path, place in moved.items():
        text = text.replace(path, place) if place not in text else text
    return text


def _rules(mounts: Iterable[Step], written: list[str], files: str, abi: int) -> LandlockRules:
    """init's, and so the most that any command has."""
    steps_ = [step for step in mounts if not isinstance(step, File)]
    masks = {step.target for step in steps_ if isinstance(step, Mask)}
    holders = {mask[:end] or "/" for mask in masks for end, letter in enumerate(mask) if letter == "/"}
    template = landlock.rules((Scratch("/written", ""),), abi)
    allowed = {path: _READ for name in ETC if os.path.exists(path := os.path.realpath(f"/etc/{name}"))}
    for step in steps_:
        if isinstance(step, Bind) and not step.writable:
            allowed.update([(step.source, _DEVICE)] if step.devices else _around(step.source, masks, holders))
    allowed |= {files: _READ, "/proc": READ_FILE | READ_DIR}
    allowed |= {path: _DEVICE for path in ("/dev/pts", os.path.realpath("/dev/ptmx")) if os.path.exists(path)}
    for path in written:
        is_socket = stat.S_ISSOCK(os.lstat(path).st_mode)
        allowed[path] = template.paths["/written"] | landlock.RESOLVE_UNIX * is_socket
    return msgspec.structs.replace(template, paths={path: each & template.handled for path, each in allowed.items()})


def _around(path: str, masks: set[str], holders: set[str]) -> Iterator[tuple[str, int]]:
    """A rule cannot leave anything out, so a folder with something hidden in it is granted name by name."""
    if path in masks:
        return
    if path not in holders:
        yield path, _READ
        return
    yield path, READ_DIR
    with contextlib.suppress(PermissionError), os.scandir(path) as entries:
        for entry in entries:
            if not entry.is_symlink():
                yield from _around(entry.path, masks, holders)


def _command_rules(abi: int) -> LandlockRules:
    return _command_rules_as_of(abi, os.stat("/").st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _command_rules_as_of(abi: int, *_as_of: int) -> LandlockRules:
    """A second layer, which allows everything but the rest of /proc and /dev."""
    handled = READ_FILE | READ_DIR | WRITE_FILE | _REFER * (abi > 1)
    tops = (f"/{name}" for name in os.listdir("/") if name not in ("proc", "dev"))
    devices = (f"/dev/{name}" for name in ("null", "zero", "full", "random", "urandom", "tty", "shm"))
    wanted = (*tops, *devices, *(f"/proc/{name}" for name in PROC))
    allowed = {path: handled for path in wanted if os.path.exists(path) and not os.path.islink(path)}
    return LandlockRules(abi, handled, 0, READ_FILE | WRITE_FILE, allowed)
