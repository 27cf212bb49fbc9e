"""Why an image's sandbox may get one user id, instead of subordinate ids and the capabilities to use them.

A capability acts on every file of the caller's that the sandbox can reach, and a subordinate id can use none of the
caller's rights. Neither may change what a grant means.
"""

import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from immure import paths
from immure.images.accounts import Account
from immure.images.pull import Image
from immure.text import escape_controls
from immure.walls.rootfs import ids
from immure.walls.rootfs.view import Access

#: The most granted files whose modes are checked. Each takes a few microseconds of a sandbox's start.
MAX_ENTRIES = 200_000


class Obstacle(NamedTuple):
    """Why a sandbox has only one user, and the way to give it more."""

    reason: str
    fix: str


NO_RANGE = Obstacle(
    "the caller has no subordinate ids",
    "install `newuidmap` (Debian's `uidmap`), and give the caller 65,536 ids in /etc/subuid and /etc/subgid",
)
#: Its files are all root's, so another user could not write even their own.
RESTORED = Obstacle("its files come from a sandbox that had only one", "start a new sandbox")


def writes_host(access: Access) -> bool:
    return bool(access.kept_folders()) or any(access.grants.values())


def find_obstacle(image: Image, account: Account, access: Access) -> Obstacle | None:
    # The file broker does not prevent this: the kernel would let root `chown` a file that the broker has opened for it.
    if writes_host(access):
        return Obstacle(
            "it writes to a host folder, where files must stay the caller's and root could give them away",
            "grant the folder read-only, or copy it with `files.upload` and `files.download`",
        )
    if access.rests_on_modes:
        return Obstacle(
            "a hidden path or git's configuration is closed to the caller, and a capability would open it",
            "make it readable to yourself, or grant less",
        )
    if max(image.highest_id, account.uid, account.gid) > ids.COUNT:
        return Obstacle(f"the image or its user has an id above {ids.COUNT}", "build the image with lower ids")
    if os.geteuid() == 0:
        problem = Obstacle("the mode of {} denies its owner, and a capability would open it", "hide it, or grant less")
        if obstacle := _in_grants(access, _is_closed_to_root, problem):
            return obstacle
    return _for_another_user(image, account, access) if account.uid else None


def _for_another_user(image: Image, account: Account, access: Access) -> Obstacle | None:
    """Check that the sandbox's own user could still use every grant, with an id that is not the caller's."""
    if access.workspace:
        return Obstacle("git refuses a workspace that is not its user's", 'set `user = "root"`, or use no workspace')
    for folder in {above for path in access.grants for above in paths.lineage(os.path.dirname(path))} - {"/"}:
        if image.root.kind(folder) == stat.S_IFDIR and not _may_enter(account, *image.root.attributes(folder)):
            reason = f"a grant lies beneath the image's {escape_controls(folder)}, which its user cannot enter"
            return Obstacle(reason, "move the granted folder elsewhere")
    problem = Obstacle("its user could otherwise not read {}, which is granted", "let others read that, or hide it")
    return _in_grants(access, _is_closed_to_others, problem)


def _may_enter(account: Account, user: int, group: int, mode: int) -> bool:
    if user == account.uid:
        return bool(mode & stat.S_IXUSR)
    return bool(mode & (stat.S_IXGRP if group in (account.gid, *account.groups) else stat.S_IXOTH))


def _is_closed_to_root(status: os.stat_result) -> bool:
    return (status.st_uid, status.st_gid) == (0, 0) and _is_too_little(status.st_mode >> 6, status)


def _is_closed_to_others(status: os.stat_result) -> bool:
    is_callers = status.st_uid == os.geteuid() or status.st_gid in (os.getegid(), *os.getgroups())
    return is_callers and _is_too_little(status.st_mode, status)


def _is_too_little(allowed: int, status: os.stat_result) -> bool:
    """Check whether three permission bits fall short of what a read-only grant offers. A socket needs writing."""
    needed = {stat.S_IFREG: os.R_OK, stat.S_IFDIR: os.R_OK | os.X_OK, stat.S_IFLNK: 0}
    return bool(needed.get(stat.S_IFMT(status.st_mode), os.R_OK | os.W_OK) & ~allowed)


def _in_grants(access: Access, is_closed: Callable[[os.stat_result], bool], problem: Obstacle) -> Obstacle | None:
    """Search what is granted and not hidden for a closed path. Returns `problem`, with that path in its reason."""
    pending, count = list(access.all_grants()), 0
    while pending:
        if (path := pending.pop()) in access.hidden:
            continue
        try:
            if is_closed(status := os.lstat(path)):
                return Obstacle(problem.reason.format(escape_controls(path)), problem.fix)
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        if (count := count + len(names)) > MAX_ENTRIES:
            return Obstacle("its grants have too many files to check their modes", "grant less")
        pending += [f"{path}/{name}" for name in names]
    return None
