"""Find the cgroups beneath which this process may make its own."""

import os
import re
from typing import NamedTuple

from immure import system_programs

CONTROLLERS = ("memory", "pids", "cpu")
#: On cgroup v2, a cgroup whose children have controllers can hold no process, so its processes move to this child.
LEAF = "immure-supervisor"
#: Other processes of this very command, which do not make its cgroup a shared one: `immure start` waits in one.
companions: set[int] = set()


class Hierarchy(NamedTuple):
    folder: str
    version: int


def places(pid: int | str = "self") -> dict[str, Hierarchy]:
    """Return the cgroup that a process is in, for each controller."""
    try:
        membership, mounts = read(f"/proc/{pid}/cgroup"), read("/proc/self/mountinfo")
    except OSError:
        return {}
    return parse(membership, mounts)


def parse(membership: str, mountinfo: str) -> dict[str, Hierarchy]:
    rows = (line.split(":", 2) for line in membership.splitlines())
    own = {name: path for _, names, path in rows for name in names.split(",")}
    found: dict[str, Hierarchy] = {}
    for line in mountinfo.splitlines():
        before, _, after = line.partition(" - ")
        if not after.startswith(("cgroup ", "cgroup2 ")):
            continue
        root, point = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in before.split()[3:5])
        version = 2 if after.startswith("cgroup2") else 1
        for controller in CONTROLLERS:
            # A controller that is attached to a v1 hierarchy is absent from v2.
            here = controller not in own if version == 2 else controller in after.split()[-1].split(",")
            path = own.get(controller if version == 1 else "")
            if here and path and f"{path}/".startswith(f"{root.rstrip('/')}/") and "/.." not in path:
                found[controller] = Hierarchy(f"{point}/{path[len(root) :].strip('/')}".rstrip("/"), version)
    return found


def parent_for(place: Hierarchy, ours: set[int]) -> str | None:
    """Return where a child cgroup with limits can be made, if anywhere. This changes nothing."""
    folder = place.folder.removesuffix(f"/{LEAF}")
    if not os.access(folder, os.W_OK):
        return None
    if place.version == 1:
        return folder
    try:
        is_root = not os.path.exists(f"{folder}/cgroup.type")
        strangers = {int(pid) for pid in read(f"{folder}/cgroup.procs").split()} - ours - companions
        enabled = read(f"{folder}/cgroup.subtree_control").split()
    except OSError:
        return None
    if is_root:
        return folder if enabled else None
    return None if strangers else folder


def delegate(folder: str) -> set[str]:
    """Let the children of a v2 cgroup that holds only our own processes have controllers. Returns those they get."""
    enabled = set(read(f"{folder}/cgroup.subtree_control").split())
    missing = set(read(f"{folder}/cgroup.controllers").split()).intersection(CONTROLLERS) - enabled
    if not missing or not os.path.exists(f"{folder}/cgroup.type"):  # Never change the root cgroup's settings.
        return enabled
    for pid in read(f"{folder}/cgroup.procs").split():
        os.makedirs(f"{folder}/{LEAF}", exist_ok=True)
        try:
            write(f"{folder}/{LEAF}/cgroup.procs", pid)
        except ProcessLookupError:  # A companion has ended meanwhile.
            continue
    write(f"{folder}/cgroup.subtree_control", " ".join(f"+{name}" for name in sorted(missing)))
    return enabled | missing


def scope_command() -> list[str]:
    """Return the prefix that starts a program in a scope that systemd delegates, if that is needed and can work."""
    place = places().get("memory")
    if place is None or place.version == 1:
        return []
    # Write access is not enough. If the unit is not delegated, systemd stops all of it at the first out-of-memory kill
    # within it, so a sandbox could end its caller.
    if (parent := parent_for(place, {os.getpid()})) and _is_marked_delegated(parent):
        return []
    is_root = os.geteuid() == 0
    manager = "/run/systemd/private" if is_root else f"/run/user/{os.geteuid()}/systemd/private"
    if not os.path.exists(manager) or (program := system_programs.find("systemd-run")) is None:
        return []
    return [program, "--system" if is_root else "--user", "--scope", "--quiet", "--collect", "-p", "Delegate=yes", "--"]


def _is_marked_delegated(folder: str) -> bool:
    try:
        return not {"user.delegate", "trusted.delegate"}.isdisjoint(os.listxattr(folder))
    except OSError:
        return False


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def write(path: str, text: object) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        os.write(file, str(text).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(file)
