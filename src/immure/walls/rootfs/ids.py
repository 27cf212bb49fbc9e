"""The caller's subordinate ids, with which a user namespace can have more than one user."""

import os
import subprocess
from typing import NamedTuple

from immure import paths, system_programs
from immure.walls.rootfs import user as users

#: The number of subordinate ids. In the namespace, id 0 is the caller, and ids 1 to COUNT are the subordinate ones.
COUNT = 65535

#: The capabilities that root keeps when it has subordinate ids, with their numbers. They act only on those ids.
CAPABILITIES = {"chown": 0, "dac_override": 1, "fowner": 3, "fsetid": 4, "kill": 5, "setgid": 6, "setuid": 7}

_TIMEOUT = 30


class Range(NamedTuple):
    first_user: int
    first_group: int


def find() -> Range | None:
    """Return the caller's subordinate ids. Root gets none: its capabilities would act on every file of the system's."""
    caller = users.current()
    user, group = (_first(path, (caller.name, str(caller.uid))) for path in ("/etc/subuid", "/etc/subgid"))
    return Range(user, group) if caller.uid and user and group else None


def _first(path: str, owners: tuple[str, ...]) -> int | None:
    for line in (paths.read_small(os.path.realpath(path), 16 << 20) or "").splitlines():
        owner, *numbers = line.strip().split(":")
        if owner in owners and len(numbers) == 2 and all(map(str.isdecimal, numbers)) and int(numbers[1]) >= COUNT:
            return int(numbers[0])
    return None


def map_into(pid: int, ids: Range) -> None:
    """Map the caller and its subordinate ids into a process's new user namespace. Raises OSError."""
    for name, own, first in (("newuidmap", os.geteuid(), ids.first_user), ("newgidmap", os.getegid(), ids.first_group)):
        program = system_programs.find(name) or f"/usr/bin/{name}"
        command = [program, *map(str, (pid, 0, own, 1, 1, first, COUNT))]
        try:
            done = subprocess.run(command, env={}, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise OSError(0, f"{name} did not finish") from None
        if done.returncode:
            raise OSError(0, done.stderr.decode(errors="replace").strip() or f"{name} failed")
