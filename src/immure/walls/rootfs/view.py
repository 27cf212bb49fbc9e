"""Combine the system, the toolchains and a task's grants into the steps that build one root."""

import copy
import os
import stat

import msgspec

from immure import paths
from immure.walls.plan import Bind, File, Link, Mask, MountStep, Overlay, Redirect, Scratch
from immure.walls.rootfs import private_files, system
from immure.walls.rootfs.toolchains import Toolchains
from immure.walls.rootfs.user import User

EMPTY_WORKSPACE = "/workspace"
OWN_FOLDER = "/run/immure"
#: Where the sandbox's own /etc files go when the host's /etc is granted.
OWN_ETC = f"{OWN_FOLDER}/etc"

# These describe the sandbox, so they replace the host's where all of /etc is granted.
_ALWAYS_OURS = ("/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf")


class Access(msgspec.Struct):
    """What one sandbox may see of the host. Every path is real: it has no symbolic link before its last name."""

    #: Where commands start.
    folder: str = EMPTY_WORKSPACE
    #: Each granted path, and whether it is writable. The deepest one decides.
    grants: dict[str, bool] = {}
    #: The symbolic links through which the user named those paths.
    links: dict[str, str] = {}
    #: Links on the way to hidden and read-only paths, which cannot be renamed or removed.
    pinned: set[str] = set()
    #: Paths that are hidden even within a grant.
    hidden: set[str] = set()
    #: Read-only files that exist only inside.
    files: dict[str, str] = {}
    #: Host files that are covered by a link to one of those, wherever they are shown.
    replaced: dict[str, str] = {}
    kept_home: str | None = None
    #: The mount of the project's package cache, which lasts between runs as a kept home does.
    kept_cache: Bind | None = None
    workspace: str | None = None
    #: Folders whose changes are held for review, and the views that hold them.
    held: tuple[str, ...] = ()
    overlays: tuple[Overlay, ...] = ()
    #: The file broker's own folders: one for its journal and the saved originals, and one for shadows (the files that
    #: are shown in place of guarded and credential files).
    stores: tuple[str, ...] = ()
    #: Folders that other sandboxes of the task tree can write, so nothing in them is trusted.
    distrusted: tuple[str, ...] = ()
    #: Whether something that would otherwise be hidden or masked is protected only by its file mode.
    rests_on_modes: bool = False
    #: Whether the sandbox is for a tenant of `immure serve`, and not for the caller.
    is_tenants: bool = False
    #: More mounts over an image, each at a path that may still lead through the image's links.
    added: tuple[MountStep, ...] = ()

    def writes(self, path: str) -> bool:
        grant = paths.enclosing(path, self.grants)
        return grant is not None and self.grants[grant] and not paths.enclosing(path, self.hidden)

    def holds(self, path: str) -> bool:
        return paths.enclosing(path, self.held) is not None

    def kept_folders(self) -> list[str]:
        """Return the folders of immure's state that the sandbox writes directly, and that outlast it."""
        return [path for path in (self.kept_home, self.kept_cache and self.kept_cache.source) if path]

    def all_grants(self) -> dict[str, bool]:
        """Return the grants, with a grant of `/` spelt out as the folders that it stands for."""
        grants = dict(self.grants)
        if "/" not in grants:
            return grants
        writable = grants.pop("/")
        tops = (f"/{name}" for name in os.listdir("/") if name not in ("proc", "sys", "dev", "run", "tmp"))
        return {path: writable for path in tops if not os.path.islink(path)} | grants

    def brokered(self) -> list[str]:
        """Return where the file broker writes: each review workspace, and each outermost writable folder or file."""
        grants = self.all_grants()
        writable = {path for path in grants if self.writes(path) and _is_brokerable(path)}
        live = [path for path in _outermost(writable) if not self.holds(path)]
        return [*self.held, *sorted(live)]


_latest: tuple[object, tuple[MountStep, ...]] = (None, ())


def build(access: Access, tools: Toolchains, user: User) -> tuple[MountStep, ...]:
    """Return the mount steps for a root. The last result is reused if the inputs are the same, as they often are."""
    global _latest
    granted = _granted(access)
    host = (system.steps(user), paths.trace_if_there(user.home), _system_credentials())
    latest = _latest
    access = msgspec.structs.replace(access, stores=())
    if latest[0] != (access, granted, tools, user, host):
        latest = _latest = (copy.deepcopy(access), granted, tools, user, host), build_anew(access, tools, user)
    return latest[1]


def build_anew(access: Access, tools: Toolchains, user: User) -> tuple[MountStep, ...]:
    return _combine(_defaults(access, tools, user), access, tools)


def build_over(defaults: list[MountStep], access: Access) -> tuple[MountStep, ...]:
    """Return the steps for a root that has `defaults` in the place of the host's system and toolchains."""
    return _combine(defaults, access, Toolchains((), {}, (), {}))


def _combine(defaults: list[MountStep], access: Access, tools: Toolchains) -> tuple[MountStep, ...]:
    granted = _granted(access)
    steps = [step for step in defaults if not paths.enclosing(step.target, granted)]
    steps += _replacements(defaults, granted)
    holders = {paths.enclosing(root, granted) for root in access.brokered()}
    steps += [Bind(path, path, writable, is_brokered=path in holders) for path, writable in granted.items()]
    steps += [Link(path, to) for path, to in (tools.links | access.links).items()]
    steps = [step for step in steps if _is_private(step) or not paths.enclosing(step.target, access.hidden)]

    mounts = {step.target: step for step in steps if isinstance(step, Bind | Scratch)}
    # A credential file is not hidden if it lies within a grant, which is taken to be deliberate.
    private = [path for path in (*tools.hidden, *_system_credentials()) if not paths.enclosing(path, granted)]
    credentials = [part for path in private for part in _around(path, mounts)]
    masks = [path for path in _outermost({*access.hidden, *credentials}) if _shows_host(path, mounts)]
    steps += [Mask(path, None if path in access.hidden else private_files.stand_in(path)) for path in masks]
    covered = [path for path in access.replaced if _shows_host(path, mounts) and not paths.enclosing(path, masks)]
    steps += [Redirect(path, access.replaced[path]) for path in covered]
    steps += [access.kept_cache] if access.kept_cache else []
    fitted = (_fit(step, mounts) for step in dict(zip(map(_identity, steps), steps, strict=True)).values())
    return tuple(sorted((step for step in fitted if step), key=lambda step: step.target))


def _around(path: str, mounts: dict[str, Bind | Scratch]) -> list[str]:
    """Return the parts of a private path to cover, so that whatever is mounted within it stays in reach."""
    if not any(target.startswith(f"{path}/") for target in mounts):
        return [path]
    within = [entry.path for entry in private_files.entries(path) if not entry.is_symlink()]
    return [part for each in within if each not in mounts for part in _around(each, mounts)]


def _identity(step: MountStep) -> tuple[str, bool]:
    """Return the key for removing duplicate steps, of which the later wins.

    A `Mask` or a `Redirect` has a separate key, since it must not replace the step that it covers.
    """
    return step.target, isinstance(step, Mask | Redirect)


def _granted(access: Access) -> dict[str, bool]:
    """Return the grants that need a mount, and whether each mount is writable, as only a socket's or a pipe's is."""
    grants = {path: writable and not _is_brokerable(path) for path, writable in access.all_grants().items()}
    return {
        path: direct for path, direct in grants.items() if direct or not paths.enclosing(os.path.dirname(path), grants)
    }


def _is_brokerable(path: str) -> bool:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFDIR, stat.S_IFREG)
    except OSError:  # Mounting it will fail, and say why.
        return True


def _defaults(access: Access, tools: Toolchains, user: User) -> list[MountStep]:
    home, links = paths.trace_if_there(user.home) or (user.home, {})
    steps: list[MountStep] = [
        *system.steps(user),
        *(File(path, content) for path, content in access.files.items()),
        *(Link(path, to) for path, to in links.items()),
        Bind(home, access.kept_home, writable=True) if access.kept_home else Scratch(home, "home", 0o700),
        *(Bind(path, path) for path in tools.shown if not paths.enclosing(path, system.PROGRAMS)),
    ]
    # E2B lets a client make any folder, and agent frameworks make this one. Here the root is read-only.
    is_wanted = access.folder == EMPTY_WORKSPACE or (access.is_tenants and not access.workspace)
    if is_wanted and not paths.enclosing(EMPTY_WORKSPACE, access.grants):
        steps.append(Scratch(EMPTY_WORKSPACE, "workspace"))
    return steps


def _replacements(defaults: list[MountStep], granted: dict[str, bool]) -> list[MountStep]:
    steps: list[MountStep] = []
    for step in defaults:
        if isinstance(step, File) and step.target in _ALWAYS_OURS and paths.enclosing("/etc", granted):
            ours = f"{OWN_FOLDER}{step.target}"
            steps += [File(ours, step.content), Redirect(step.target, ours)] if paths.exists(step.target) else []
    return steps


def _system_credentials() -> list[str]:
    return [os.path.realpath(path) for path in system.CREDENTIALS if os.access(path, os.F_OK)]


def _is_private(step: MountStep) -> bool:
    return isinstance(step, Scratch) or (isinstance(step, Bind) and step.source != step.target)


def _outermost(folders: set[str]) -> list[str]:
    return [path for path in folders if not paths.enclosing(os.path.dirname(path), folders)]


def _shows_host(path: str, mounts: dict[str, Bind | Scratch]) -> bool:
    mount = paths.enclosing(path, mounts)
    return mount is not None and not _is_private(mounts[mount])


def _fit(step: MountStep, mounts: dict[str, Bind | Scratch]) -> MountStep | None:
    """Adjust a step whose target is in a host folder, where nothing may be created.

    A link or a file there is dropped.
    """
    if not _shows_host(os.path.dirname(step.target), mounts):
        return step
    if isinstance(step, Bind):
        return msgspec.structs.replace(step, create=False)
    return None if isinstance(step, Link | File) else step
