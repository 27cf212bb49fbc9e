"""Put the placeholders of package managers' credentials where the tools inside will look for them."""

import contextlib
import re
from collections.abc import Iterator
from urllib.parse import quote

import msgspec

from immure.credentials import index_credentials
from immure.runtime.feature import SandboxFeature
from immure.runtime.features.credentials import leases_of
from immure.runtime.sandbox import SandboxRuntime
from immure.walls.base import SandboxSpec
from immure.walls.rootfs.settings import UserSettings
from immure.walls.rootfs.view import OWN_FOLDER

_NETRC = f"{OWN_FOLDER}/netrc"


class IndexCredentials(SandboxFeature):
    """Each returns in the format that it was read from. This must come between `Workspace` and `HomeSettings`.

    Cargo's need nothing here: it reads a token from a variable, and the secret has that variable's name.
    """

    def __init__(self, sandbox: SandboxRuntime) -> None:
        self._task = sandbox.task

    def contribute(self, spec: SandboxSpec) -> SandboxSpec:
        settings = spec.settings
        for url, pair, _ in self._lent("url"):
            settings = _with_credential_in_url(settings, url, pair)
        if lines := "".join(f"{key}=${{{name}}}\n" for key, _, name in self._lent("npmrc")):
            files = settings.home_files | {".npmrc": settings.home_files.get(".npmrc", "") + lines}
            settings = msgspec.structs.replace(settings, home_files=files)
        if lines := "".join(_netrc_line(host, pair) for host, pair, _ in self._lent("netrc")):
            settings = msgspec.structs.replace(settings, variables=settings.variables | {"NETRC": _NETRC})
            spec = spec.with_files({_NETRC: lines})
        return spec.replace(settings=settings)

    def _lent(self, form: str) -> Iterator[tuple[str, tuple[str, str], str]]:
        """For each secret in this format, yield its key, the user name and password to show, and its name."""
        task = self._task
        for name, lease in leases_of(task).items():
            stored = lease.source.stored.index_credential if lease.source.stored else None
            if not stored or stored[0] != form or name not in task.policy.secrets or name in task.scope.dropped.secrets:
                continue
            _, key, place = stored
            with contextlib.suppress(KeyError, ValueError):  # The user has removed it since the task began.
                user, password = index_credentials.read(form, place)[key].pair(lease.placeholder)
                yield key, (task.conceal(user), password), name


def _with_credential_in_url(settings: UserSettings, url: str, pair: tuple[str, str]) -> UserSettings:
    scheme, _, rest = url.partition("://")
    credential = ":".join(quote(each, safe="") for each in pair)
    whole_url = re.compile(rf"""{re.escape(url)}(?=/?(?![^\s"',]))""")

    def with_credential(texts: dict[str, str]) -> dict[str, str]:
        return {name: whole_url.sub(lambda _: f"{scheme}://{credential}@{rest}", text) for name, text in texts.items()}

    kinds = ("home_files", "other_files", "stand_ins", "variables")
    return msgspec.structs.replace(settings, **{kind: with_credential(getattr(settings, kind)) for kind in kinds})


def _netrc_line(host: str, pair: tuple[str, str]) -> str:
    escaped = (re.sub(r'["\\]', r"\\\g<0>", each) for each in pair)
    user, password = (each if re.fullmatch(r"[\w.@+-]+", each) else f'"{each}"' for each in escaped)
    return f"machine {host} login {user} password {password}\n"
