"""Adjust the flag that a denial suggests to the port, or the use of SSH, that a command line implies."""

import re

import msgspec

from immure.gate import Denial
from immure.policy.sections.ssh import OR_FOR_GIT, USUAL_PORT, ssh_flag

#: The port that a command line means by a URL's scheme, or by a program's name.
PORTS = {
    "ssh scp sftp rsync": 22,
    "git://": 9418,
    "postgres:// postgresql:// psql pg_dump pg_restore pg_isready": 5432,
    "mysql:// mariadb:// mysql mariadb mysqldump": 3306,
    "redis:// rediss:// redis-cli": 6379,
    "mongodb:// mongosh": 27017,
}
#: The names of hosts that probably serve git.
_GIT_HOST = re.compile(r"(?:(?:alt)?ssh|git|gitea|github|gitlab|bitbucket|codeberg|forgejo|gerrit)\..+")
_PORT_OF = {name: port for names, port in PORTS.items() for name in names.split()} | {"ssh://": 22}


def with_port(denial: Denial, line: str) -> Denial:
    """Add a port to the fix for a denied DNS look-up. With no port, the suggested flag would grant only 80 and 443."""
    name = denial.resource
    fix, _, for_git = (denial.fix or "").partition(OR_FOR_GIT)
    program = line.partition(" ")[0].rpartition("/")[2]
    if for_git and program == "git" and not re.search(r"https?://", line):
        return msgspec.structs.replace(denial, fix=for_git)
    if fix != f"--allow {name}" or ":" in name:
        return denial
    mention = (
        rf"(?<![\w.+-])(?:git\+)?(?P<scheme>\w{{1,20}}://)?(?P<user>[^\s/@]{{1,200}}@)?{re.escape(name)}(?![\w.-])"
    )
    if not (found := re.search(rf"{mention}(?::(?P<port>\d{{1,5}})(?![\w.-])|(?P<path>:))?", line[:65536], re.I)):
        # A script or an agent asked for the name, and nothing says by which protocol.
        may_be_ssh = not for_git and program != "git" and _GIT_HOST.fullmatch(name)
        return msgspec.structs.replace(denial, fix=fix + OR_FOR_GIT + ssh_flag(name, None)) if may_be_ssh else denial
    port = found["port"] or _PORT_OF.get(found["scheme"] or program)
    if not (found["port"] or found["scheme"]):
        if port and (option := re.search(r" (?:-[pP] ?|--port[= ])(\d{1,5})\b", line)):
            port = option[1]
        elif found["user"] and found["path"]:  # As in git@example.com:project.
            port = USUAL_PORT
    if not (port and 0 < int(port) < 65536):
        return denial
    fix = f"--allow {name}:{port}"
    if found["scheme"] == "ssh://" or int(port) == USUAL_PORT:
        fix = ("" if program == "git" else fix + OR_FOR_GIT) + ssh_flag(name, int(port))
    return msgspec.structs.replace(denial, fix=fix)
