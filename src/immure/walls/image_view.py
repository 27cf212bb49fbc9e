"""What a sandbox sees over its image: the mounts, the starting folder and the variables."""

import os
from collections.abc import Iterator, Sequence

from immure.errors import PolicyError
from immure.images import tree
from immure.images.accounts import Account
from immure.images.pull import Image
from immure.policy import Env, Policy
from immure.walls import paths, system, view
from immure.walls import user as users
from immure.walls.plan import Bind, File, Folder, Furnishing, Link, Scratch, Step

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SPARE_HOME = "/home/user"
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
#: What an image is given of the usual root. The rest of /etc is its own.
_KEPT = (*_KERNEL_FOLDERS, "/etc/hostname", "/etc/hosts", "/etc/mtab", "/run")
#: Not the caller's language, for which an image seldom has the locale.
_PRESENTATION = ("TZ", "TERM", "COLORTERM", "NO_COLOR")
_APT_FOLDER = "/etc/apt/apt.conf.d"


class ImageView:
    def __init__(self, image: Image, account: Account, bundles: Sequence[str], *, has_one_id: bool) -> None:
        self.image, self.account, self._bundles, self._has_one_id = image, account, bundles, has_one_id

    def mounts(self, home: str, access: view.Access, furnishing: Furnishing) -> tuple[Step, ...]:
        home = self._real(self._usable_home(home))
        # Of two steps for one place the later wins, so what the image asks for comes first.
        own = [Folder(home), Folder(access.folder), *_kept_home(home, access), *self._system(furnishing)]
        own += [Folder(self._real(users.TENANTS_HOME))] * access.is_tenants
        own += [File(path, content) for path, content in access.files.items()]
        return view.build_over([step for step in own if step.target != "/"], access)

    def variables(self, env: Env, access: view.Access) -> dict[str, str]:
        name, caller = self.account.name, os.environ
        variables = {"PATH": _USUAL_PATH, "LANG": "C.UTF-8", **({"USER": name, "LOGNAME": name} if name else {})}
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

    def _system(self, furnishing: Furnishing) -> Iterator[Step]:
        for step in system.steps(users.current()):
            if isinstance(step, Scratch) or paths.enclosing(step.target, _KEPT):
                yield step
        bundle = furnishing.variables.get("SSL_CERT_FILE")
        yield from self._trust(bundle) if bundle in furnishing.files else ()
        if tree.has_folder(self.image.root, _APT_FOLDER) and self._real(_APT_FOLDER) == _APT_FOLDER:
            lines = [f'Acquire::https::CaInfo "{bundle}";\n'] if bundle else []
            # apt checks that it has become its own user, which takes a second id.
            lines += ['APT::Sandbox::User "root";\n'] if self._has_one_id else []
            yield File(f"{_APT_FOLDER}/00immure", "".join(lines))

    def _trust(self, bundle: str) -> Iterator[Step]:
        """Links and not mounts, so that a package can still replace them."""
        for path in self._bundles:
            real = self._real(path)
            if not paths.enclosing(real, ("/etc", "/usr", "/var/lib")):
                continue
            if path == self._bundles[0] or tree.kind_of(self.image.root + real):
                yield Link(real, bundle)


def _kept_home(home: str, access: view.Access) -> list[Step]:
    if not access.kept_home:
        return []
    private = [step.target for step in system.PRIVATE_FOLDERS if step.target == home]
    private += [home] * paths.within(view.OWN_FOLDER, home)
    if taken := paths.enclosing(home, [*access.grants, *private, "/etc", view.OWN_FOLDER]):
        raise PolicyError(f"the kept home cannot be at the image's HOME, in {taken}", fix="set HOME under [env]")
    return [Bind(home, access.kept_home, writable=True)]


def _git_variables(access: view.Access) -> dict[str, str]:
    return {"GIT_CONFIG_SYSTEM": f"{view.OWN_ETC}/gitconfig"} if paths.enclosing("/etc", access.grants) else {}
