"""Decide who a command or a file operation acts as: the sandbox's own user, or the one that its caller names."""

from immure.errors import HostUnsupported, UnknownUser
from immure.gate import Denial
from immure.images import accounts
from immure.runtime import files
from immure.runtime.features.image import Image
from immure.runtime.launch import Identity
from immure.runtime.sandbox import SandboxRuntime
from immure.steps import Steps
from immure.walls.rootfs import ids
from immure.walls.rootfs import user as host_user

_MAX_TABLE_BYTES = 4 << 20
_ADD_ONE = 'add it first, as root, or give numbers such as "1000:1000"'


def identify(sandbox: SandboxRuntime, user: str | None) -> Steps[Identity]:
    """Look a user up in the sandbox's present accounts. Only the ids that are found go to the gate, and to init."""
    own = _own_account(sandbox)
    if user is None:
        return _identity(sandbox, own)
    tables = (yield from _table(sandbox, "/etc/passwd")), (yield from _table(sandbox, "/etc/group"))
    try:
        wanted = accounts.find(user, *tables)
    except UnknownUser as error:
        if not sandbox.plan.capabilities:
            raise _cannot_switch(sandbox, user) from None
        raise UnknownUser(error.message.replace("the image", "the sandbox", 1), fix=_ADD_ONE) from None
    is_own = wanted.uid == own.uid and (wanted.gid == own.gid or ":" not in user)
    if bound_by := sandbox.policy.image and sandbox.feature(Image).user_bound_by():
        refusal = Denial(f"user {user}", "user", f"{bound_by} allows only the user {own.name or own.uid}")
        return _identity(sandbox, own, user) if is_own else _identity(sandbox, wanted, user, refusal)
    if not sandbox.plan.capabilities:
        if not is_own:
            raise _cannot_switch(sandbox, user)
        return _identity(sandbox, own, user)
    ids.require_in_range(wanted)
    return _identity(sandbox, wanted, user)


def _own_account(sandbox: SandboxRuntime) -> accounts.Account:
    if sandbox.policy.image:
        return sandbox.feature(Image).root.account
    caller = host_user.current()
    return accounts.Account(caller.uid, caller.gid, caller.name, None)


def _identity(
    sandbox: SandboxRuntime, account: accounts.Account, chosen: str | None = None, refusal: Denial | None = None
) -> Identity:
    name = account.name or str(account.uid)
    details = {"user": name, "uid": account.uid, "gid": account.gid} if chosen else {}
    if refusal or not sandbox.plan.capabilities:
        return Identity(name, account.uid, details, refusal=refusal)
    root = sandbox.feature(Image).root
    variables = {} if account.uid == root.account.uid else {"HOME": account.home or "/", "USER": name, "LOGNAME": name}
    variables = {key: value for key, value in variables.items() if key not in root.set_variables}
    if (account.uid, account.gid) == (0, 0) and not chosen:  # These are init's own.
        return Identity(name, 0)
    groups = tuple(group for group in sorted({account.gid, *account.groups}) if group <= ids.COUNT)
    return Identity(name, account.uid, details, (account.uid, account.gid, groups), variables)


def _table(sandbox: SandboxRuntime, path: str) -> Steps[list[list[str]]]:
    try:
        content = yield from files.read_for_supervisor(sandbox, path, _MAX_TABLE_BYTES)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise UnknownUser(f"user: the sandbox's {path} cannot be read: {error.strerror}") from None
    return [line.split(":") for line in content.decode(errors="replace").split("\n") if "\0" not in line]


def _cannot_switch(sandbox: SandboxRuntime, user: str) -> HostUnsupported:
    obstacle = sandbox.feature(Image).root.obstacle if sandbox.policy.image else None
    reason, fix = obstacle or ("it has no image", "give it an `image`, or leave `user` out")
    return HostUnsupported(f"cannot act as the user {user}: this sandbox has only one user, because {reason}", fix=fix)
