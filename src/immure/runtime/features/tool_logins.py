"""Put the placeholders of package managers' logins where the tools inside will look for them."""

import re
from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from immure.credentials import tool_logins
from immure.credentials.lease import Lease
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.credentials import leases_of
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.rootfs.settings import UserSettings
from immure.walls.rootfs.view import OWN_FOLDER

_NETRC = f"{OWN_FOLDER}/netrc"


class ToolLogins(SandboxFeature):
    """Each login returns in the format that it was read from. This must come between `Workspace` and `HomeSettings`.

    Cargo's need nothing here: it reads a token from a variable, and the secret has that variable's name.
    """

    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._task = sandbox.task

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        settings = spec.settings
        for url, user, lease in self._lent("url"):
            settings = _with_login_in_url(settings, url, user, lease.placeholder)
        if lines := "".join(f"{key}=${{{lease.name}}}\n" for key, _, lease in self._lent("npmrc")):
            files = settings.home_files | {".npmrc": settings.home_files.get(".npmrc", "") + lines}
            settings = msgspec.structs.replace(settings, home_files=files)
        if lines := "".join(_netrc_line(host, user, lease.placeholder) for host, user, lease in self._lent("netrc")):
            settings = msgspec.structs.replace(settings, variables=settings.variables | {"NETRC": _NETRC})
            spec = spec.with_files({_NETRC: lines})
        return spec.replace(settings=settings)

    def _lent(self, form: str) -> Iterator[tuple[str, str, Lease]]:
        """Yield the key, the user name and the lease of each login in this format that the task may use."""
        task = self._task
        for name, lease in leases_of(task).items():
            place = lease.source.stored.login if lease.source.stored else None
            is_usable = name in task.policy.secrets and name not in task.scope.dropped.secrets
            if is_usable and place and place[0] == form and (login := tool_logins.find(*place)):
                yield place[1], task.conceal(login.user), lease


def _with_login_in_url(settings: UserSettings, url: str, user: str, placeholder: str) -> UserSettings:
    scheme, _, rest = url.partition("://")
    login = f"{quote(user, safe='')}:{placeholder}" if user else f"{placeholder}:"
    whole_url = re.compile(rf"""{re.escape(url)}(?=/?(?![^\s"',]))""")

    def with_login(texts: dict[str, str]) -> dict[str, str]:
        return {name: whole_url.sub(lambda _: f"{scheme}://{login}@{rest}", text) for name, text in texts.items()}

    kinds = ("home_files", "other_files", "stand_ins", "variables")
    return msgspec.structs.replace(settings, **{kind: with_login(getattr(settings, kind)) for kind in kinds})


def _netrc_line(host: str, user: str, placeholder: str) -> str:
    if not user:
        return f"machine {host} login {placeholder} password x\n"
    if not re.fullmatch(r"[\w.@+-]+", user):
        user = '"{}"'.format(re.sub(r'["\\]', r"\\\g<0>", user))
    return f"machine {host} login {user} password {placeholder}\n"
