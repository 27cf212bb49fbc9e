"""From a template's name and a key to the policy of one sandbox."""

import os
import re
from collections.abc import Iterable, Sequence

import msgspec

from immure import text
from immure.api.lineage import Tenant, ceilings_over, limits_of
from immure.errors import ImmureError, PolicyError
from immure.policy import Limits, Policy
from immure.policy.model import usual_limits
from immure.policy.values import HomeName, HostPath, Size
from immure.server.keys import Key
from immure.server.web import Refusal

#: What the SDKs ask for when they are given no template.
USUAL = ("base", "code-interpreter-v1")
#: For a sandbox whose template and ceilings set no limit on memory.
USUAL_MEMORY = 2 << 30

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)


class Templates:
    """Each file is read again once it has changed."""

    def __init__(self, folder: str | None, policy: str | None, hidden: Sequence[str]) -> None:
        """`policy` is the ceiling of a key that has none of its own. No sandbox sees the files in `hidden`."""
        self._folder, self._policy = (each and os.path.abspath(os.path.expanduser(each)) for each in (folder, policy))
        self._hidden = tuple(HostPath(os.path.abspath(path)) for path in hidden)
        self._loaded: dict[str, tuple[Policy, object]] = {}

    def check(self, keys: Iterable[Key]) -> None:
        if self._folder and not os.path.isdir(self._folder):
            raise PolicyError(f"--templates: {self._folder} is not a folder")
        for path in self._files(keys):
            self._load(path)

    def _files(self, keys: Iterable[Key]) -> list[str]:
        named = [f"{self._folder}/{name}.toml" for name in self.names()]
        return [*named, *filter(None, (self._policy, *(key.ceiling for key in keys)))]

    def names(self) -> list[str]:
        files = os.listdir(self._folder) if self._folder else ()
        return sorted(name[:-5] for name in files if name.endswith(".toml") and _NAME.fullmatch(name[:-5]))

    def _load(self, path: str) -> Policy:
        policy, as_of = self._loaded.get(path, (None, None))
        if policy is None or as_of != _versions(policy.loaded_files()):
            before = _versions([path])
            policy = Policy.load(path)
            self._loaded[path] = policy, before + _versions(policy.loaded_files()[1:])
        return policy

    def choose(self, name: str, key: Key, keys: Iterable[Key]) -> tuple[Policy, Tenant]:
        """`keys` are all of them: no sandbox may change what any key runs under, nor read its secrets."""
        ceiling = self._load(path) if (path := key.ceiling or self._policy) else None
        if name in self.names():
            policy = self._load(f"{self._folder}/{name}.toml")
        elif name in USUAL:
            policy = ceiling or Policy()
        else:
            raise Refusal(404, f"there is no template `{text.clipped(name, 100)}`")
        others = self._readable(self._files(keys)) if _has_host_files(policy) else []
        protected = [*filter(None, [self._folder]), *(path for each in others for path in each.loaded_files())]
        secrets = [HostPath(path) for each in others for path in each.secret_files()]
        files = msgspec.structs.replace(
            policy.files,
            hide=tuple(dict.fromkeys((*policy.files.hide, *self._hidden, *secrets))),
            home=policy.files.home and HomeName(f"{key.id}.{policy.files.home}"),
        )
        return msgspec.structs.replace(policy, files=files), Tenant(key.id, ceiling, tuple(protected))

    def _readable(self, paths: Iterable[str]) -> list[Policy]:
        """One that has a mistake in it is still protected, as it was last read."""
        found = []
        for path in paths:
            try:
                found.append(self._load(path))
            except ImmureError:
                found.append(self._loaded[path][0] if path in self._loaded else Policy(source=path))
        return found


def _has_host_files(policy: Policy) -> bool:
    return bool(policy.files.read or policy.files.write or policy.workspace)


def _versions(paths: Iterable[str]) -> list[object]:
    found = (os.stat(path) if os.path.exists(path) else None for path in paths)
    return [status and (status.st_ino, status.st_size, status.st_ctime_ns) for status in found]


def with_limits(policy: Policy, tenant: Tenant, memory: int | None, cpus: float | None) -> Policy:
    """A request may lower a limit, and never raise it."""
    most: Limits = limits_of([policy], ceilings_over(policy, tenant))
    most_memory = most.memory or min(USUAL_MEMORY, usual_limits()["memory"])
    if memory and memory > most_memory:
        raise Refusal(403, f"this template has at most {text.size(most_memory)} of memory")
    if cpus and most.cpus and cpus > most.cpus:
        raise Refusal(403, f"this template has at most {most.cpus:g} CPUs")
    limits = msgspec.structs.replace(policy.limits, memory=Size(memory or most_memory), cpus=cpus or policy.limits.cpus)
    return msgspec.structs.replace(policy, limits=limits)
