"""The container wall with an image as its root.

It has one user id, as without an image, and no capability: that id is only shown under another number.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence

import msgspec

from immure.errors import PolicyError
from immure.images import accounts, tree
from immure.images.pull import Image
from immure.inside import wire
from immure.policy import Env, Limits, Policy
from immure.walls import container, landlock, launcher, limits, paths, seccomp, system, view
from immure.walls import user as users
from immure.walls.plan import Bind, File, Folder, Furnishing, Link, Overlay, Scratch, Step

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_SPARE_HOME = "/home/user"
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
#: What an image is given of the usual root. The rest of /etc is its own.
_KEPT = (*_KERNEL_FOLDERS, "/etc/hostname", "/etc/hosts", "/etc/mtab", "/run")
#: Not the caller's language, for which an image seldom has the locale.
_PRESENTATION = ("TZ", "TERM", "COLORTERM", "NO_COLOR")
_APT_FOLDER = "/etc/apt/apt.conf.d"


class ImageCell(container.Cell):
    def __init__(self, image: Image, root: Overlay, user: str | None, bundles: Sequence[str]) -> None:
        """`bundles` are the places where systems keep their certificate authorities, the most usual one first."""
        self.image, self._root, self._bundles = image, root, bundles
        self.account = accounts.look_up(image.root, user or image.settings.user or "")
        super().__init__()

    def _start(self, start: Callable[[launcher.Launcher], socket.socket]) -> socket.socket:
        def start_as_account(made_by: launcher.Launcher) -> socket.socket:
            control = made_by.start_init(op="image")
            try:  # noqa: SIM105
                wire.send(control, {"ids": [self.account.uid, self.account.gid]})
            except ConnectionError:  # It has failed already, and its report is waiting.
                pass
            return control

        return super()._start(start_as_account)

    def draw(self, policy: Policy, asked: Limits, access: view.Access, furnishing: Furnishing, deadline: float) -> None:
        """The usual plan, with the image in the place of the host's programs."""
        super().draw(policy, asked, access, furnishing, deadline)
        self._kept.append(self._root.upper)
        self.limits = limits.settle(asked, self._launcher.nest.place, kept_home=True, is_root=os.geteuid() == 0)
        variables = self._variables(policy.env)
        access.folder = self._folder(policy, access)
        home = self._real(self._usable_home(variables["HOME"]))
        # Of two steps for one place the later wins, so what the image asks for comes first.
        own = [Folder(home), Folder(access.folder), *_kept_home(home, access), *self._system(furnishing)]
        own += [File(path, content) for path, content in access.files.items()]
        mounts = view.build_over([step for step in own if step.target != "/"], access)
        self.plan = msgspec.structs.replace(
            self.plan,
            image=self._root,
            mounts=mounts,
            landlock=landlock.rules((Scratch("/", "layer"), *mounts), self.plan.landlock.abi),
            seccomp=seccomp.program(self._situations(mounts)).hex(),
            folder=access.folder,
            environment=container.with_ours(variables | _git_variables(access), furnishing.variables),
        )

    def described(self) -> dict[str, object]:
        image, ids = self.image, f"{self.account.uid}:{self.account.gid}"
        return {"image": {"name": image.name, "digest": image.digest, "id": image.id, "user": ids}}

    def _situations(self, mounts: Sequence[Step]) -> frozenset[str]:
        # A set-user-id file does no harm in the layer, which no other user can reach.
        writes_host = any(isinstance(step, Bind) and step.writable for step in mounts)
        applying = {
            "root": os.geteuid() == 0 and writes_host,
            "cores": self.plan.cores,
            "kept home": True,
            "image's root": self.account.uid == 0,
        }
        return frozenset(name for name, applies in applying.items() if applies)

    def _variables(self, env: Env) -> dict[str, str]:
        name, caller = self.account.name, os.environ
        variables = {"PATH": _USUAL_PATH, "LANG": "C.UTF-8", **({"USER": name, "LOGNAME": name} if name else {})}
        variables |= {key: caller[key] for key in _PRESENTATION if key in caller}
        pairs = (line.partition("=") for line in self.image.settings.env or ())
        variables |= {key: value for key, equals, value in pairs if key and equals}
        variables["HOME"] = self._usable_home(variables.get("HOME") or self.account.home or "")
        return variables | {str(key): caller[key] for key in env.passed if key in caller} | env.set

    def _usable_home(self, home: str) -> str:
        real = self._real(home)
        return (
            home if home.startswith("/") and real != "/" and not paths.enclosing(real, _KERNEL_FOLDERS) else _SPARE_HOME
        )

    def _real(self, path: str) -> str:
        return tree.resolve(self.image.root, path)

    def _folder(self, policy: Policy, access: view.Access) -> str:
        if access.workspace and not policy.workdir:
            return access.folder
        wanted = policy.workdir or self.image.settings.working_dir or view.EMPTY_WORKSPACE
        plain = os.path.normpath("/" + wanted.lstrip("/"))
        return plain if paths.enclosing(plain, access.grants) else self._real(wanted)

    def _system(self, furnishing: Furnishing) -> Iterator[Step]:
        for step in system.steps(users.current()):
            if isinstance(step, Scratch) or paths.enclosing(step.target, _KEPT):
                yield step
        bundle = furnishing.variables.get("SSL_CERT_FILE")
        yield from self._trust(bundle) if bundle in furnishing.files else ()
        if tree.has_folder(self.image.root, _APT_FOLDER) and self._real(_APT_FOLDER) == _APT_FOLDER:
            # apt checks that it has become its own user, and there is no second id for that.
            lines = ['APT::Sandbox::User "root";\n', *[f'Acquire::https::CaInfo "{bundle}";\n'] * bool(bundle)]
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
    if taken := paths.enclosing(home, [*access.grants, *private, "/etc", view.OWN_FOLDER]):
        raise PolicyError(f"the kept home cannot be at the image's HOME, in {taken}", fix="set HOME under [env]")
    return [Bind(home, access.kept_home, writable=True)]


def _git_variables(access: view.Access) -> dict[str, str]:
    return {"GIT_CONFIG_SYSTEM": f"{view.OWN_ETC}/gitconfig"} if paths.enclosing("/etc", access.grants) else {}
