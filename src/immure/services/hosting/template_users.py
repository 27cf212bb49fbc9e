"""Give a template's image what code for E2B expects: the account `user`, its home, and `sudo`.

The files are written directly, so this needs no network, and no program of the image's.
"""

import io
import itertools
import re
import stat
import tarfile
import time
from collections.abc import Iterator

from immure.errors import ImmureError
from immure.images import accounts, built, tree
from immure.images.built import Entry
from immure.images.pull import Image

USER = "user"

_MAX_TABLE_BYTES = 4 << 20
_BECOME = "/usr/lib/immure/setpriv"
_KEEP_PATH = r"""# /etc/profile has replaced PATH. Go back to the one that this shell was started with.
if [ -n "$BASH_VERSION" ] && [ -r /proc/$$/environ ]; then
    while IFS= read -rd '' _entry; do
        case $_entry in PATH=*) PATH=${_entry#PATH=} ;; esac
    done < /proc/$$/environ
    unset _entry
fi
"""
_SUDO = rf"""#!/bin/sh
# A small sudo, for an image that came without one. Installing the real one replaces it.
who=root shell=
while getopts u:EHnSisv option; do
    case $option in
        u) who=$OPTARG ;;
        i) shell=-l ;;
        s) shell=-s ;;
        v) exit 0 ;;
        \?) echo "sudo: this stand-in has only -u, -E, -H, -n, -S, -i, -s and -v; install sudo for more" >&2; exit 1 ;;
    esac
done
shift $((OPTIND - 1))
account=$(getent passwd "$who") || {{ echo "sudo: unknown user $who" >&2; exit 1; }}
IFS=: read -r name _ uid gid _ home program <<END
$account
END
[ $# -gt 0 ] || [ -n "$shell" ] || {{ echo "usage: sudo [-u USER] COMMAND" >&2; exit 1; }}
[ $# -gt 0 ] || set -- "${{program:-/bin/sh}}" "$shell"
[ "$shell" != -l ] || set -- /bin/sh -c 'cd; exec env "$@"' sh "$@"
exec {_BECOME} --reuid="$uid" --regid="$gid" --init-groups \
    env HOME="$home" USER="$name" LOGNAME="$name" SUDO_USER="$(id -un)" "$@"
"""


def has(image: Image, path: str) -> bool:
    return image.root.kind(tree.resolve(image.root, path)) is not None


def has_sudo(image: Image) -> bool:
    return any(has(image, f"{folder}/sudo") for folder in ("/usr/bin", "/bin", "/usr/local/bin"))


def new_account(image: Image, name: str) -> Iterator[Entry]:
    """Yield the entries that add a user and their home, unless the image has that user."""
    users, groups = tree.table(image.root, "/etc/passwd"), tree.table(image.root, "/etc/group")
    if name == "root" or name.isdigit() or any(row[0] == name for row in users):
        return
    if not re.fullmatch(r"[A-Za-z_][\w.-]{0,31}", name, re.ASCII):
        raise ImmureError("a user's name has up to 32 letters, digits, dots, dashes and underscores")
    taken = {row[2] for row in (*users, *groups) if len(row) > 2}
    uid = next(each for each in itertools.count(1000) if str(each) not in taken)
    gid = next((int(row[2]) for row in groups if row[0] == name and row[2:] and row[2].isdecimal()), uid)
    home, shell = f"/home/{name}", "/bin/bash" if has(image, "/bin/bash") else "/bin/sh"
    yield _with_line(image, "/etc/passwd", f"{name}:x:{uid}:{gid}::{home}:{shell}")
    if gid == uid:
        yield _with_line(image, "/etc/group", f"{name}:x:{gid}:")
    if has(image, "/etc/shadow"):
        yield _with_line(image, "/etc/shadow", f"{name}:*:::::::")
    is_new = not has(image, home)
    yield built.folder_entry(tree.resolve(image.root, home), (uid, gid), int(time.time()))
    if is_new and image.root.kind("/etc/skel") == stat.S_IFDIR:
        for member, content in itertools.islice(built.entries_of(image, "/etc/skel"), 1, None):
            member.name, member.uid, member.gid = home + member.name.removeprefix("/etc/skel"), uid, gid
            yield member, content


def comforts(image: Image) -> Iterator[Entry]:
    """Yield the entries that let `user` use `sudo`, and that keep the template's PATH in a login shell."""
    yield _file("/etc/profile.d/00-immure-path.sh", _KEEP_PATH.encode(), 0o644)
    yield _file("/etc/sudoers.d/immure-user", f"{USER} ALL=(ALL:ALL) NOPASSWD: ALL\n".encode(), 0o440)
    setpriv = tree.resolve(image.root, "/usr/bin/setpriv")
    if not has_sudo(image) and setpriv.endswith("/setpriv") and image.root.kind(setpriv) == stat.S_IFREG:
        for member, content in built.entries_of(image, setpriv):
            member.name, member.mode = _BECOME, 0o4750
            member.uid, member.gid = 0, accounts.look_up(image.root, USER).gid
            yield member, content
        yield _file("/usr/bin/sudo", _SUDO.encode(), 0o755)


def _file(path: str, content: bytes, mode: int) -> Entry:
    member = tarfile.TarInfo(path)
    member.size, member.mode, member.mtime = len(content), mode, int(time.time())
    return member, io.BytesIO(content)


def _with_line(image: Image, path: str, line: str) -> Entry:
    real = tree.resolve(image.root, path)
    if image.root.kind(real) != stat.S_IFREG:
        root = "root:x:0:0::/root:/bin/sh" if path == "/etc/passwd" else "root:x:0:"
        return _file(real, f"{root}\n{line}\n".encode(), 0o644)
    with open(image.root.locate(real), "rb") as file:
        if len(earlier := file.read(_MAX_TABLE_BYTES)) == _MAX_TABLE_BYTES:
            raise ImmureError(f"the image's {path} is too large")
    uid, gid, mode = image.root.attributes(real)
    member, content = _file(real, b"\n".join([*earlier.splitlines(), line.encode(), b""]), mode)
    member.uid, member.gid = uid, gid
    return member, content
