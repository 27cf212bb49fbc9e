"""The caller's user account, as it appears inside a sandbox."""

import functools
import grp
import os
import pwd
from typing import NamedTuple

#: Where code that was written for E2B expects to be.
TENANTS_HOME = "/home/user"

_SHELL_FOLDERS = ("/bin/", "/usr/", "/run/current-system/sw/", "/nix/store/")


class User(NamedTuple):
    uid: int
    gid: int
    name: str
    group: str
    full_name: str
    home: str
    shell: str

    def as_tenant(self) -> "User":
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        return User(self.uid, self.gid, "user", "user", "", TENANTS_HOME, shell)


def current() -> User:
    user = _from_database(os.geteuid(), os.getegid())
    home = os.path.normpath(os.environ.get("HOME") or user.home)
    if not home.startswith("/") or home.strip("/").partition("/")[0] in ("", "dev", "proc", "sys"):
        home = f"/home/{user.name}"
    return user._replace(home=home)


@functools.cache
def _from_database(uid: int, gid: int) -> User:
    try:
        entry = pwd.getpwuid(uid)
        name, full_name, home, shell = entry.pw_name, entry.pw_gecos, entry.pw_dir, entry.pw_shell
    except KeyError:  # Containers often run under an id with no entry.
        name, full_name, home, shell = "user", "", "/home/user", ""
    try:
        group = grp.getgrgid(gid).gr_name
    except KeyError:
        group = name
    usable = shell.startswith(_SHELL_FOLDERS) and not shell.endswith(("nologin", "false"))
    return User(uid, gid, name, group, full_name, home, shell if usable else "/bin/sh")
