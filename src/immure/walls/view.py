"""Combine the system, the toolchains and a task's grants into the steps that build one root."""

import copy
import os
from collections.abc import Iterable

import msgspec

from immure.walls import paths, system
from immure.walls.plan import Bind, File, Link, Mask, Overlay, Redirect, Scratch, Step
from immure.walls.toolchains import Toolchains
from immure.walls.user import User

EMPTY_WORKSPACE = "/workspace"
OWN_FOLDER = "/run/immure"
#: Where the sandbox's own /etc files go when the host's /etc is granted.
OWN_ETC = f"{OWN_FOLDER}/etc"
COPIES = "copies"

# These describe the sandbox, so they replace the host's where all of /etc is granted.
_ALWAYS_OURS = ("/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf")


class Access(msgspec.Struct):
    """What one sandbox may see of the host. Every path is real: it has no symbolic link before its last name."""

    #: Where commands start.
    folder: str = EMPTY_WORKSPACE
    #: Each granted path, and whether it is writable. The deepest one decides.
    grants: dict[str, bool] = {}
    #: Links by which the user knows those paths.
    links: dict[str, str] = {}
    #: Names that cannot be renamed or removed.
    pinned: set[str] = set()
    #: Beats every grant.
    hidden: set[str] = set()
    #: Host files that are replaced by a private copy with this text.
    copies: dict[str, str] = {}
    #: Read-only files that exist only inside.
    files: dict[str, str] = {}
    #: Host files that are covered by a link to one of those, wherever they are shown.
    replaced: dict[str, str] = {}
    kept_home: str | None = None
    workspace: str | None = None
    #: Folders whose changes are held for review, and the views that hold them.
    held: tuple[str, ...] = ()
    overlays: tuple[Overlay, ...] = ()
    #: Folders that other sandboxes of the task tree can write, so that nothing in them is believed.
    distrusted: tuple[str, ...] = ()
    #: Whether a file mode is all that keeps back something which would otherwise be hidden or copied.
    rests_on_modes: bool = False
    #: Whether it is for a server's tenant, and not for the caller.
    is_tenants: bool = False

    def writes(self, path: str) -> bool:
        grant = paths.enclosing(path, self.grants)
        return grant is not None and self.grants[grant] and not paths.enclosing(path, self.hidden)

    def holds(self, path: str) -> bool:
        return paths.enclosing(path, self.held) is not None

    def copy_name(self, path: str) -> str:
        return str(list(self.copies).index(path))


_latest: tuple[object, tuple[Step, ...]] = (None, ())


def build(access: Access, tools: Toolchains, user: User) -> tuple[Step, ...]:
    """Sandboxes often come in runs of the same kind, so the last answer stands while all that it rests on does."""
    global _latest
    granted = _granted(access)
    host = (system.steps(user), paths.trace_if_there(user.home), _system_credentials())
    latest = _latest
    if latest[0] != (access, granted, tools, user, host):
        latest = _latest = (copy.deepcopy(access), granted, tools, user, host), _build(access, granted, tools, user)
    return latest[1]


def build_anew(access: Access, tools: Toolchains, user: User) -> tuple[Step, ...]:
    return _build(access, _granted(access), tools, user)


def build_over(defaults: list[Step], access: Access) -> tuple[Step, ...]:
    """With these in the place of the host's system and toolchains."""
    return _combine(defaults, access, _granted(access), Toolchains((), {}, (), {}))


def _build(access: Access, granted: dict[str, bool], tools: Toolchains, user: User) -> tuple[Step, ...]:
    return _combine(_defaults(access, tools, user), access, granted, tools)


def _combine(defaults: list[Step], access: Access, granted: dict[str, bool], tools: Toolchains) -> tuple[Step, ...]:
    steps = [step for step in defaults if not paths.enclosing(step.target, granted)]
    steps += _replacements(defaults, granted) + _copies(access)
    steps += [Bind(path, path, writable) for path, writable in granted.items()]
    steps += [Link(path, to) for path, to in (tools.links | access.links).items()]
    steps = [step for step in steps if _is_private(step) or not paths.enclosing(step.target, access.hidden)]

    mounts = {step.target: step for step in steps if isinstance(step, Bind | Scratch)}
    # A grant of a credential file itself, or of the folder that holds it, is meant.
    credentials = [path for path in (*tools.hidden, *_system_credentials()) if not paths.enclosing(path, granted)]
    masks = [path for path in _outermost({*access.hidden, *credentials}) if _shows_host(path, mounts)]
    steps += [Mask(path) for path in masks]
    covered = [path for path in access.replaced if _shows_host(path, mounts) and not paths.enclosing(path, masks)]
    steps += [Redirect(path, access.replaced[path]) for path in covered]
    pins = _pins([*access.pinned, *access.links], [*access.grants, *masks, *access.copies], mounts)
    fitted = (_fit(step, mounts, pins) for step in dict(zip(map(_identity, steps), steps, strict=True)).values())
    return tuple(sorted((step for step in fitted if step), key=lambda step: step.target))


def _identity(step: Step) -> tuple[str, bool]:
    """Of two steps for one target the later wins, except that a cover needs the thing that it covers."""
    return step.target, isinstance(step, Mask | Redirect)


def _granted(access: Access) -> dict[str, bool]:
    grants = dict(access.grants)
    if "/" in grants:
        writable = grants.pop("/")
        tops = (f"/{name}" for name in os.listdir("/") if name not in ("proc", "sys", "dev", "run", "tmp"))
        grants = {path: writable for path in tops if not os.path.islink(path)} | grants
    # A grant that repeats the one around it would only add a boundary that `rename` cannot cross.
    return {
        path: writable
        for path, writable in grants.items()
        if grants.get(paths.enclosing(os.path.dirname(path), grants) or "") != writable
    }


def _defaults(access: Access, tools: Toolchains, user: User) -> list[Step]:
    home, links = paths.trace_if_there(user.home) or (user.home, {})
    steps: list[Step] = [
        *system.steps(user),
        *(File(path, content) for path, content in access.files.items()),
        *(Link(path, to) for path, to in links.items()),
        Bind(home, access.kept_home, writable=True) if access.kept_home else Scratch(home, "home", 0o700),
        *(Bind(path, path) for path in tools.shown if not paths.enclosing(path, system.PROGRAMS)),
    ]
    if access.folder == EMPTY_WORKSPACE and not paths.enclosing(EMPTY_WORKSPACE, access.grants):
        steps.append(Scratch(EMPTY_WORKSPACE, "workspace"))
    return steps


def _replacements(defaults: list[Step], granted: dict[str, bool]) -> list[Step]:
    steps: list[Step] = []
    for step in defaults:
        if isinstance(step, File) and step.target in _ALWAYS_OURS and paths.enclosing("/etc", granted):
            ours = f"{OWN_FOLDER}{step.target}"
            steps += [File(ours, step.content), Redirect(step.target, ours)] if paths.exists(step.target) else []
    return steps


def _copies(access: Access) -> list[Step]:
    if not access.copies:
        return []
    files = {access.copy_name(path): text for path, text in access.copies.items()}
    redirects = [Redirect(path, f"{OWN_FOLDER}/{COPIES}/{access.copy_name(path)}") for path in access.copies]
    return [Scratch(f"{OWN_FOLDER}/{COPIES}", COPIES, files=files), *redirects]


def _system_credentials() -> list[str]:
    return [os.path.realpath(path) for path in system.CREDENTIALS if os.access(path, os.F_OK)]


def _is_private(step: Step) -> bool:
    return isinstance(step, Scratch) or (isinstance(step, Bind) and step.source != step.target)


def _outermost(folders: set[str]) -> list[str]:
    return [path for path in folders if not paths.enclosing(os.path.dirname(path), folders)]


def _shows_host(path: str, mounts: dict[str, Bind | Scratch]) -> bool:
    mount = paths.enclosing(path, mounts)
    return mount is not None and not _is_private(mounts[mount])


def _pins(names: Iterable[str], mounted: Iterable[str], mounts: dict[str, Bind | Scratch]) -> dict[str, set[str]]:
    """For each writable grant, the names in it that must stay put: or a protected path could be moved aside."""
    pins: dict[str, set[str]] = {}
    for path in {above for each in (*names, *mounted) for above in paths.lineage(each)} - mounts.keys():
        holder = mounts.get(paths.enclosing(path, mounts) or "")
        if isinstance(holder, Bind) and holder.writable and not _is_private(holder) and paths.exists(path):
            pins.setdefault(holder.target, set()).add(path)
    return pins


def _fit(step: Step, mounts: dict[str, Bind | Scratch], pins: dict[str, set[str]]) -> Step | None:
    """Adjust a step to what it lies in. A host folder has its own links, and is never given a mount point."""
    in_host_folder = _shows_host(os.path.dirname(step.target), mounts)
    if isinstance(step, Bind) and (in_host_folder or step.target in pins):
        return msgspec.structs.replace(step, create=not in_host_folder, pinned=tuple(sorted(pins.get(step.target, ()))))
    return None if in_host_folder and isinstance(step, Link | File) else step
