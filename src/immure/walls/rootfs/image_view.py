"""What a sandbox sees over its image: the mounts, the starting folder and the variables."""

import os
from collections.abc import Iterator, Sequence

import msgspec

from immure import paths
from immure.errors import PolicyError
from immure.images import tree
from immure.images.accounts import Account
from immure.images.formats import DEFAULT_PATH
from immure.images.pull import Image
from immure.policy import Env, Policy
from immure.walls.plan import Alias, Bind, File, Folder, Link, MountStep, NetworkConfiguration, Scratch, Volume
from immure.walls.rootfs import system, view
from immure.walls.rootfs import user as users
from immure.walls.rootfs.settings import UserSettings

_SPARE_HOME = "/home/user"
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
#: The parts of the usual root that are also mounted over an image. The rest of /etc comes from the image.
_KEPT = (*_KERNEL_FOLDERS, "/etc/hostname", "/etc/hosts", "/etc/mtab", "/run")
#: The caller's display variables that are passed in. Not the language, since an image seldom has that locale.
_PRESENTATION = ("TZ", "TERM", "COLORTERM", "NO_COLOR")
_APT_FOLDER = "/etc/apt/apt.conf.d"
_APT_WITH_ONE_ID = [
    # apt switches to its own user, and checks that this worked.
    'APT::Sandbox::User "root";\n',
    # To sync a file, dpkg opens it for writing, which a read-only mode forbids to a root without capabilities.
    'DPkg::Options:: "--force-unsafe-io";\n',
]


class ImageView:
    def __init__(self, image: Image, account: Account, bundles: Sequence[str], *, has_one_id: bool) -> None:
        self.image, self.account, self._bundles, self._has_one_id = image, account, bundles, has_one_id

    def mounts(
        self, home: str, access: view.Access, network: NetworkConfiguration, restored: Sequence[str]
    ) -> tuple[MountStep, ...]:
        """`restored` names the folders in the checkpoint that the sandbox starts from."""
        home = self._real(self._usable_home(home))
        # Of two steps for one place the later wins, so what the image asks for comes first.
        own: list[MountStep] = [Folder(path) for path in self.own_folders(home, access)]
        own += [*self._temporary_folders(restored), *_kept_home(home, access), *self._system(network)]
        own += [File(path, content) for path, content in access.files.items()]
        added = [step for step in (self._placed(each, access) for each in access.added) if step]
        shared = {step.target: step for step in added if isinstance(step, Alias | Volume)}
        own = [step for step in own if step.target != "/" and _may_be_made(step, shared)]
        return view.build_over([*own, *added], access)

    def _temporary_folders(self, restored: Sequence[str]) -> Iterator[MountStep]:
        """Yield the steps that make the temporary folders which the image lacks, or a checkpoint has apart from it."""
        # With one id, a user other than root cannot write to the layer.
        is_restricted = self._has_one_id and self.account.uid
        for step in system.TEMPORARY_FOLDERS:
            if step.name in restored:
                yield step
            elif not self._has_folder(step.target):
                yield step if is_restricted else Folder(step.target, step.mode)

    def _has_folder(self, path: str) -> bool:
        try:
            return tree.has_folder(self.image.root, path)
        except OSError:  # Its links form a loop.
            return False

    def _placed(self, step: MountStep, access: view.Access) -> MountStep | None:
        """Return an added mount at its real path, or None if a grant already shows the same there."""
        target = self._real(os.path.normpath("/" + step.target.lstrip("/")))
        if step in (Link(step.target, target), Alias(step.target, target, is_brokered=access.writes(target))):
            return None
        if taken := _in_the_way(step, target, list(access.all_grants())):
            raise PolicyError(f"cannot mount at {step.target}: the sandbox has {taken} there", fix="use another path")
        return msgspec.structs.replace(step, target=target)

    def settings_files(self, home: str, access: view.Access, settings: UserSettings) -> dict[str, str]:
        """Return the caller's settings files, except where the image has its own file at that path."""
        in_home = {} if access.kept_home else settings.home_files
        files = settings.other_files | {f"{self._usable_home(home)}/{path}": text for path, text in in_home.items()}
        placed = {self._real(path): text for path, text in files.items()}
        return {path: text for path, text in placed.items() if not self.image.root.kind(path)}

    def own_folders(self, home: str, access: view.Access) -> list[str]:
        """Return the folders that are made for the user, if the image lacks them."""
        folders = [self._real(self._usable_home(home)), access.folder]
        return [*folders, self._real(users.TENANTS_HOME)] if access.is_tenants else folders

    def variables(self, env: Env, access: view.Access) -> dict[str, str]:
        name, caller = self.account.name, os.environ
        variables = {"PATH": DEFAULT_PATH, "LANG": "C.UTF-8", **({"USER": name, "LOGNAME": name} if name else {})}
        variables |= {key: caller[key] for key in _PRESENTATION if key in caller}
        pairs = (line.partition("=") for line in self.image.settings.env or ())
        variables |= {key: value for key, equals, value in pairs if key and equals}
        variables["HOME"] = self._usable_home(variables.get("HOME") or self.account.home or "")
        variables |= _git_variables(access)
        return variables | {str(key): caller[key] for key in env.passed if key in caller} | env.set

    def _usable_home(self, home: str) -> str:
        real = self._real(home)
        return (
            home if home.startswith("/") and real != "/" and not paths.enclosing(real, _KERNEL_FOLDERS) else _SPARE_HOME
        )

    def _real(self, path: str) -> str:
        return tree.resolve(self.image.root, path)

    def folder(self, policy: Policy, access: view.Access) -> str:
        if access.workspace and not policy.workdir:
            return access.folder
        wanted = policy.workdir or self.image.settings.working_dir or access.folder
        plain = os.path.normpath("/" + wanted.lstrip("/"))
        return plain if paths.enclosing(plain, access.grants) else self._real(wanted)

    def _system(self, network: NetworkConfiguration) -> Iterator[MountStep]:
        for step in system.steps(users.current()):
            if paths.enclosing(step.target, _KEPT):
                yield step
        bundle = network.variables.get("SSL_CERT_FILE")
        if bundle in network.files:
            yield from self._trust(bundle)
        if self._has_folder(_APT_FOLDER) and self._real(_APT_FOLDER) == _APT_FOLDER:
            lines = [f'Acquire::https::CaInfo "{bundle}";\n'] if bundle else []
            lines += _APT_WITH_ONE_ID if self._has_one_id else []
            yield File(f"{_APT_FOLDER}/00immure", "".join(lines))

    def _trust(self, bundle: str) -> Iterator[MountStep]:
        """Link the image's trust stores to our bundle. Unlike mounts, links can be replaced by a package."""
        for path in self._bundles:
            real = self._real(path)
            if not paths.enclosing(real, ("/etc", "/usr", "/var/lib")):
                continue
            if path == self._bundles[0] or self.image.root.kind(real):
                yield Link(real, bundle)


def _may_be_made(step: MountStep, shared: dict[str, Alias | Volume]) -> bool:
    """Return whether a step can be taken. In a mount that is not the sandbox's alone, only a folder may be made."""
    mount = paths.enclosing(step.target, shared)
    return mount is None or (isinstance(step, Folder) and shared[mount].writable)


def _in_the_way(step: MountStep, target: str, grants: list[str]) -> str | None:
    """Return the path that keeps an added mount from being at `target`, if there is one."""
    needed = list(_KERNEL_FOLDERS)
    if not isinstance(step, Scratch):
        needed += [view.OWN_FOLDER, "/etc/resolv.conf"]
    if isinstance(step, Alias | Link):
        needed += grants
    around = () if paths.within(target, "/dev/shm") else (*_KERNEL_FOLDERS, view.OWN_FOLDER, *grants)
    return next((path for path in needed if paths.within(path, target)), None) or paths.enclosing(target, around)


def _kept_home(home: str, access: view.Access) -> list[MountStep]:
    if not access.kept_home:
        return []
    private = [step.target for step in system.PRIVATE_FOLDERS if step.target == home]
    if paths.within(view.OWN_FOLDER, home):
        private.append(home)
    if taken := paths.enclosing(home, [*access.grants, *private, "/etc", view.OWN_FOLDER]):
        raise PolicyError(f"the kept home cannot be at the image's HOME, in {taken}", fix="set HOME under [env]")
    return [Bind(home, access.kept_home, writable=True)]


def _git_variables(access: view.Access) -> dict[str, str]:
    return {"GIT_CONFIG_SYSTEM": f"{view.OWN_ETC}/gitconfig"} if paths.enclosing("/etc", access.grants) else {}
