"""Look up users and groups in an image's or a sandbox's own /etc/passwd and /etc/group."""

from typing import NamedTuple

from immure.errors import UnknownUser
from immure.images import tree
from immure.text import clipped, escape_controls

_MAX_ID = 2**31 - 1


class Account(NamedTuple):
    uid: int
    gid: int
    name: str | None
    home: str | None
    #: The groups that list the user as a member. There are none if a group was named with the user.
    groups: tuple[int, ...] = ()


def look_up(root: tree.Tree, wanted: str) -> Account:
    """Find the account for USER or USER:GROUP in an image. Numeric ids and root need not be listed in its files."""
    return find(wanted, tree.table(root, "/etc/passwd"), tree.table(root, "/etc/group"))


def find(wanted: str, users: list[list[str]], groups: list[list[str]]) -> Account:
    """Do what `look_up` does, given the rows of /etc/passwd and /etc/group."""
    user, _, group = wanted.partition(":")
    entry = _row(users, user or "0", fields=6)
    uid = _id(entry[2] if entry else user or "0", "user")
    if group:
        named = _row(groups, group, fields=3)
        gid = _id(named[2] if named else group, "group")
    else:
        gid = _id(entry[3], "group") if entry else 0
    if entry:
        joined = {int(row[2]) for row in groups if len(row) > 3 and _is_id(row[2]) and entry[0] in row[3].split(",")}
        return Account(uid, gid, entry[0], entry[5], () if group else tuple(sorted(joined)))
    return Account(uid, gid, None, None) if uid else Account(0, gid, "root", "/root")


def _row(rows: list[list[str]], key: str, *, fields: int) -> list[str] | None:
    column = 2 if key.isdigit() else 0
    return next((row for row in rows if len(row) >= fields and row[column] == key), None)


def _is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_ID


def _id(text: str, noun: str) -> int:
    if text == "root":
        return 0
    if not _is_id(text):
        problem = f"user: the image has no {noun} `{escape_controls(clipped(text, 80))}`"
        raise UnknownUser(problem, fix='set `user` to one of its users, or to numbers such as "1000:1000"')
    return int(text)
