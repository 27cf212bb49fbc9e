"""Decide which of a sandbox's users a request acts as, and name the owners of files."""

import base64
import math
import os
import time
from pathlib import PurePosixPath
from typing import NamedTuple

from starlette.requests import Request

from immure.errors import HostUnsupported, UnknownUser
from immure.runtime import users
from immure.runtime.files import FileOperations
from immure.runtime.launch import user_text
from immure.services.hosting.hosted import HostedSandbox
from immure.services.web import Refusal, unsupported
from immure.walls.rootfs.user import TENANTS_HOME

#: The users that every sandbox has in E2B. Where one cannot be switched to, it means the sandbox's own user.
_ALWAYS_ACCEPTED = ("user", "root")


class Caller(NamedTuple):
    """A sandbox, as one of its users sees it."""

    hosted: HostedSandbox
    #: None for the sandbox's own user.
    user: str | None = None
    #: The user's home, if it is not the sandbox's.
    home: str | None = None

    @property
    def files(self) -> FileOperations:
        return self.hosted.files.files_as(self.user)

    def path(self, given: str) -> str:
        """Resolve a client's path. Another user starts in their own home, unless the template names a folder."""
        hosted = self.hosted
        path = hosted.path(given)
        if self.home and (given == "~" or given.startswith("~/")):
            return self.home + given[1:]
        if self.home and hosted.folder in (TENANTS_HOME, hosted.path("~")):
            return str(PurePosixPath(self.home, given))
        return path


async def caller(request: Request, hosted: HostedSandbox) -> Caller:
    """Find the user that a request names, in its query or in its Authorization header."""
    name, plan = request.query_params.get("username") or _basic_user(request), hosted.sandbox.plan
    has_one_user = not plan.capabilities
    if not name or (has_one_user and name in (*_ALWAYS_ACCEPTED, plan.environment.get("USER"))):
        return Caller(hosted)
    try:
        who = await hosted.perform(hosted.sandbox.identify(user_text(name)))
    except ValueError as error:
        raise Refusal(400, str(error)) from None
    except HostUnsupported as error:
        raise unsupported(f"other users here: {error.message} (fix: {error.fix})") from None
    except UnknownUser as error:
        if name in _ALWAYS_ACCEPTED:
            return Caller(hosted)
        raise Refusal(401, f"{error.message} (fix: {error.fix})") from None
    if who.refusal and name in _ALWAYS_ACCEPTED:
        return Caller(hosted)
    return Caller(hosted, name, who.variables.get("HOME"))


def _basic_user(request: Request) -> str | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).decode().partition(":")[0] if scheme == "Basic" else None
    except ValueError:
        raise Refusal(400, "the Authorization header cannot be read") from None


class Owners:
    """Names the owners of files, for one listing or watch. An id that has no name is given as a number."""

    def __init__(self, hosted: HostedSandbox) -> None:
        self._hosted = hosted
        # With no image, the workload has the server's ids, whose names on the host are not the tenant's to see.
        self._own = users.Names({}, {})
        if not hosted.sandbox.policy.image:
            self._own = users.Names({os.geteuid(): "user"}, {os.getegid(): "user"})
        self._names = self._own
        self._read_at = -math.inf

    async def of(self, uid: int, gid: int) -> dict[str, str]:
        is_known = uid in self._names.users and gid in self._names.groups
        if not is_known and time.monotonic() > self._read_at + 1:  # A watch can outlast the adding of a user.
            found = await self._hosted.perform(users.names(self._hosted.sandbox))
            self._names = users.Names(found.users | self._own.users, found.groups | self._own.groups)
            self._read_at = time.monotonic()
        return {"owner": self._names.users.get(uid, str(uid)), "group": self._names.groups.get(gid, str(gid))}
