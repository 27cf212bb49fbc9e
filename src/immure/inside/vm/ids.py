"""Map user and group ids between the container on the host and the guest."""

from __future__ import annotations

import os
import stat

#: The workload's real uid and gid in the guest. If it has many ids, this is its root's, and the others follow.
FIRST = 1000
_NOBODY = FIRST - 1


class Ids:
    def __init__(self, *, has_many: bool) -> None:
        self.has_many = has_many
        self._user = os.geteuid()
        self._group = os.getegid()

    def in_guest(self, user: int, group: int) -> tuple[int, int]:
        if self.has_many:
            return FIRST + user, FIRST + group
        return FIRST if user == self._user else _NOBODY, FIRST if group == self._group else _NOBODY

    def on_host(self, user: int, group: int) -> tuple[int, int]:
        return (user - FIRST, group - FIRST) if self.has_many else (self._user, self._group)

    def hand_over(self, folder: int, name: bytes, user: int, group: int) -> None:
        """Give a file that the server has just made to the guest's user who asked for it."""
        if self.has_many and (user, group) != (FIRST, FIRST):
            user, group = self.on_host(user, group)
            inherits_group = os.fstat(folder).st_mode & stat.S_ISGID
            os.chown(name, user, -1 if inherits_group else group, dir_fd=folder, follow_symlinks=False)
