"""Complete the `--allow` flag that a denial suggests, with the port that the command line implies."""

import re

import msgspec

from immure.gate import Denial

#: The port that a command line means by a URL's scheme, or by a program's name.
PORTS = {
    "ssh scp sftp rsync": 22,
    "git://": 9418,
    "postgres:// postgresql:// psql pg_dump pg_restore pg_isready": 5432,
    "mysql:// mariadb:// mysql mariadb mysqldump": 3306,
    "redis:// rediss:// redis-cli": 6379,
    "mongodb:// mongosh": 27017,
}
_PORT_OF = {name: port for names, port in PORTS.items() for name in names.split()} | {"ssh://": 22}


def with_port(denial: Denial, line: str) -> Denial:
    """Add a port to the fix for a denied DNS look-up. With no port, the suggested flag would grant only 80 and 443."""
    name = denial.resource
    if denial.fix != f"--allow {name}" or ":" in name:
        return denial
    mention = rf"(?<![\w.+-])(?P<scheme>\w{{1,20}}://)?(?P<user>[^\s/@]{{1,200}}@)?{re.escape(name)}(?![\w.-])"
    if not (found := re.search(rf"{mention}(?::(?P<port>\d{{1,5}})(?![\w.-])|(?P<path>:))?", line[:65536], re.I)):
        return denial
    program = line.partition(" ")[0].rpartition("/")[2]
    port = found["port"] or _PORT_OF.get(found["scheme"] or program)
    if not (found["port"] or found["scheme"]):
        if port and (option := re.search(r" (?:-[pP] ?|--port[= ])(\d{1,5})\b", line)):
            port = option[1]
        elif found["user"] and found["path"]:  # As in git@example.com:project.
            port = 22
    return msgspec.structs.replace(denial, fix=f"--allow {name}:{port}") if port and 0 < int(port) < 65536 else denial
