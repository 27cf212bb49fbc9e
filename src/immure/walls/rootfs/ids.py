"""The caller's subordinate ids, with which a user namespace can have more than one user."""

import contextlib
import os
import subprocess
from typing import TYPE_CHECKING, NamedTuple

from immure import paths, system_programs
from immure.errors import PolicyError
from immure.walls.rootfs import user as users

if TYPE_CHECKING:
    from immure.images.accounts import Account

#: The number of subordinate ids. In the namespace, id 0 is the caller, and ids 1 to COUNT are the subordinate ones.
COUNT = 65535

#: The capabilities that root keeps when it has subordinate ids, with their numbers. They act only on those ids.
CAPABILITIES = {
    "chown": 0,
    "dac_override": 1,
    "fowner": 3,
    "fsetid": 4,
    "kill": 5,
    "setgid": 6,
    "setuid": 7,
    "sys_chroot": 18,
}

#: The first of root's ids. It lies above those that shadow and systemd hand out, and below 2**31. Root's own entry in
#: /etc/subuid is not used: LXD and Docker own files under it, on which the sandbox's capabilities would then act.
_FIRST_FOR_ROOT = 0x7A000000

_TIMEOUT = 30
_MAX_TABLE_BYTES = 16 << 20


class Range(NamedTuple):
    first_user: int
    first_group: int


def find() -> Range | None:
    """Return the caller's subordinate ids. Root's are a range that the host has given to nobody."""
    caller = users.current()
    if caller.uid == 0:
        is_free = not any(map(_has_roots_ids, ("/etc/subuid", "/etc/subgid", "/etc/passwd", "/etc/group")))
        return Range(_FIRST_FOR_ROOT, _FIRST_FOR_ROOT) if is_free else None
    user, group = (_first(path, (caller.name, str(caller.uid))) for path in ("/etc/subuid", "/etc/subgid"))
    return Range(user, group) if user and group else None


def _rows(path: str) -> list[list[str]]:
    text = paths.read_small(os.path.realpath(path), _MAX_TABLE_BYTES) or ""
    return [line.strip().split(":") for line in text.splitlines()]


def _has_roots_ids(path: str) -> bool:
    """Check whether a table of ranges or of accounts has an id in the range that is meant for root."""
    for row in _rows(path):
        span = row[1:3] if path.startswith("/etc/sub") else [*row[2:3], "1"]
        if len(span) == 2 and all(map(str.isdecimal, span)):
            first, count = map(int, span)
            if first < _FIRST_FOR_ROOT + COUNT and first + count > _FIRST_FOR_ROOT:
                return True
    return False


def require_in_range(account: "Account") -> None:
    if max(account.uid, account.gid) > COUNT:
        problem = f"user: a sandbox has no id above {COUNT}, so none can be {account.uid}:{account.gid}"
        raise PolicyError(problem, fix="choose a lower one")


def _first(path: str, owners: tuple[str, ...]) -> int | None:
    for owner, *numbers in _rows(path):
        if owner in owners and len(numbers) == 2 and all(map(str.isdecimal, numbers)) and int(numbers[1]) >= COUNT:
            return int(numbers[0])
    return None


def map_into(pid: int, ids: Range) -> None:
    """Map the caller and its subordinate ids into a process's new user namespace. Raises OSError."""
    maps = {"uid": (os.geteuid(), ids.first_user), "gid": (os.getegid(), ids.first_group)}
    if os.geteuid() == 0:
        for kind, (own, first) in maps.items():
            with open(f"/proc/{pid}/{kind}_map", "wb", buffering=0) as file:
                file.write(f"0 {own} 1\n1 {first} {COUNT}\n".encode())
        return
    with contextlib.ExitStack() as stack:
        running = {}
        for kind, (own, first) in maps.items():
            name = f"new{kind}map"
            command = [system_programs.find(name) or f"/usr/bin/{name}", *map(str, (pid, 0, own, 1, 1, first, COUNT))]
            quiet = subprocess.DEVNULL
            process = subprocess.Popen(command, env={}, stdin=quiet, stdout=quiet, stderr=subprocess.PIPE)
            running[name] = stack.enter_context(process)
            stack.callback(process.kill)
        for name, process in running.items():
            try:
                errors = process.communicate(timeout=_TIMEOUT)[1]
            except subprocess.TimeoutExpired:
                raise OSError(0, f"{name} did not finish") from None
            if process.returncode:
                raise OSError(0, errors.decode(errors="replace").strip() or f"{name} failed")
