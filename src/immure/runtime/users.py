"""Decide who a command or a file operation acts as: the sandbox's own user, or the one that its caller names."""

from collections.abc import Iterator
from typing import NamedTuple

from immure.errors import HostUnsupported, UnknownUser
from immure.gate import Denial
from immure.gate.scope import Layer
from immure.images import accounts
from immure.images.accounts import Account
from immure.images.pull import Image
from immure.runtime.command import Sandbox
from immure.runtime.file_requests import read_file
from immure.runtime.launch import Identity
from immure.runtime.task import TaskRuntime
from immure.steps import Steps
from immure.walls.rootfs import ids
from immure.walls.rootfs import user as host_user
from immure.walls.rootfs.base import RootFileSystem
from immure.walls.rootfs.image import ImageRoot
from immure.walls.rootfs.one_user import Obstacle

_MAX_TABLE_BYTES, _MAX_TABLE_LINES = 4 << 20, 20_000
_NO_IMAGE = Obstacle("it has no image", "give it an `image`, or leave `user` out")
_ADD_ONE = 'add it first, as root, or give numbers such as "1000:1000"'


class Names(NamedTuple):
    """The names of a sandbox's users and groups, by id."""

    users: dict[int, str]
    groups: dict[int, str]


def names(sandbox: Sandbox) -> Steps[Names]:
    """Read the names from the sandbox's present accounts. A table that cannot be read gives none."""
    found: list[dict[int, str]] = []
    for path in ("/etc/passwd", "/etc/group"):
        try:
            rows = yield from _table(sandbox, path)
        except UnknownUser:
            rows = []
        found.append({int(row[2]): row[0][:256] for row in reversed(rows) if len(row) > 2 and _is_number(row[2])})
    return Names(*found)


def _is_number(text: str) -> bool:
    return text.isdecimal() and len(text) <= 10


def named_users(task: TaskRuntime, image: Image) -> Iterator[tuple[Layer, Account]]:
    """Yield each policy or ceiling that binds a task to a user other than root, and that user."""
    for layer in task.scope.layers:
        if layer.policy.user and (named := accounts.look_up(image.root, layer.policy.user)).uid:
            yield layer, named


def identify(sandbox: Sandbox, root: RootFileSystem | None, user: str | None) -> Steps[Identity]:
    """Look a user up in the sandbox's present accounts. Only the ids that are found go to the gate, and to init."""
    image, caller = root if isinstance(root, ImageRoot) else None, host_user.current()
    own = image.account if image else Account(caller.uid, caller.gid, caller.name, None)
    obstacle = image.obstacle if image else _NO_IMAGE
    if user is None:
        return _identity(image, own)
    tables = (yield from _table(sandbox, "/etc/passwd")), (yield from _table(sandbox, "/etc/group"))
    try:
        wanted = accounts.find(user, *tables)
    except UnknownUser as error:
        if obstacle:
            raise _cannot_switch(user, obstacle) from None
        raise UnknownUser(error.message.replace("the image", "the sandbox", 1), fix=_ADD_ONE) from None
    binding = next(named_users(sandbox.task, image.image), None) if image else None
    if (binding or obstacle) and wanted.uid == own.uid and (wanted.gid == own.gid or ":" not in user):
        return _identity(image, own, user)
    if binding:
        reason = f"{binding[0].describe('the policy')} allows only the user {own.name or own.uid}"
        return _identity(image, wanted, user, Denial(f"user {user}", "user", reason))
    if obstacle:
        raise _cannot_switch(user, obstacle)
    ids.require_in_range(wanted)
    return _identity(image, wanted, user)


def _identity(
    image: ImageRoot | None, account: Account, chosen: str | None = None, refusal: Denial | None = None
) -> Identity:
    name = account.name or str(account.uid)
    details = {"user": name, "uid": account.uid, "gid": account.gid} if chosen else {}
    is_inits_own = (account.uid, account.gid) == (0, 0) and not chosen
    if refusal or is_inits_own or not image or image.obstacle:
        return Identity(name, account.uid, details, refusal=refusal)
    variables = {} if account.uid == image.account.uid else {"HOME": account.home or "/", "USER": name, "LOGNAME": name}
    variables = {key: value for key, value in variables.items() if key not in image.set_variables}
    groups = tuple(group for group in sorted({account.gid, *account.groups}) if group <= ids.COUNT)
    return Identity(name, account.uid, details, (account.uid, account.gid, groups), variables)


def _table(sandbox: Sandbox, path: str) -> Steps[list[list[str]]]:
    """Read a table of accounts with init's own rights. The gate is not asked, since callers get only names."""
    content = bytearray()
    try:
        yield from read_file(sandbox, {"op": "read", "path": path, "limit": _MAX_TABLE_BYTES}, content.extend)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UnknownUser(f"user: the sandbox's {path} cannot be read: {error.strerror}") from None
    if content.count(b"\n") > _MAX_TABLE_LINES:
        raise UnknownUser(f"user: the sandbox's {path} has more than {_MAX_TABLE_LINES:,} lines")
    return [line.split(":", 7) for line in content.decode(errors="replace").split("\n") if "\0" not in line]


def _cannot_switch(user: str, obstacle: Obstacle) -> HostUnsupported:
    problem = f"cannot act as the user {user}: this sandbox has only one user, because {obstacle.reason}"
    return HostUnsupported(problem, fix=obstacle.fix)
