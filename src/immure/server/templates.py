"""From a template's name and a key to the policy of one sandbox."""

import os
import re
import shutil
from collections.abc import Iterable, Sequence

import msgspec

from immure import text
from immure.api.lineage import Tenant, ceilings_over, limits_of
from immure.attest.attester import Attester
from immure.credentials import sources
from immure.errors import ImmureError, PolicyError
from immure.policy import Limits, Policy, requirement
from immure.policy.attestation import Attestation
from immure.policy.model import usual_limits
from immure.policy.values import HomeName, HostPath, Size
from immure.radius.model import host_commands
from immure.server.keys import PASSING, Key
from immure.server.web import Refusal
from immure.walls.view import Access

#: What the SDKs ask for when they are given no template.
USUAL = ("base", "code-interpreter-v1")
#: For a sandbox whose template and ceilings set no limit on memory.
USUAL_MEMORY = 2 << 30

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)


class Templates:
    """Each file is read again once it has changed."""

    def __init__(self, folder: str | None, policy: str | None, hidden: Sequence[str], *, is_confidential: bool) -> None:
        """`policy` is the ceiling of a key that has none of its own. No sandbox sees the files in `hidden`."""
        self._folder, self._policy = (each and os.path.abspath(os.path.expanduser(each)) for each in (folder, policy))
        self._hidden = tuple(HostPath(os.path.abspath(path)) for path in hidden)
        self._is_confidential = is_confidential
        self._given: dict[object, Access] = {}
        self._loaded: dict[str, tuple[Policy, object]] = {}

    def check(self, keys: Iterable[Key]) -> None:
        if self._folder and not os.path.isdir(self._folder):
            raise PolicyError(f"--templates: {self._folder} is not a folder")
        for policy in (*map(self._load, self._files(keys)), self._moded(Policy())):
            requirement.required(policy, ())
        if self._is_confidential:
            Attester(Attestation("confidential"), "").measurement()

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
            policy = self._moded(Policy.load(path))
            self._loaded[path] = policy, before + _versions(policy.loaded_files()[1:])
        return policy

    def _moded(self, policy: Policy) -> Policy:
        return policy.as_confidential() if self._is_confidential else policy

    def choose(self, name: str, key: Key, keys: Iterable[Key]) -> tuple[Policy, Tenant]:
        """`keys` are all of them: no sandbox may change what any key runs under, nor read its secrets."""
        ceiling = self._load(path) if (path := key.ceiling or self._policy) else None
        if name in self.names():
            policy = self._load(f"{self._folder}/{name}.toml")
        elif name in USUAL:
            policy = ceiling or self._moded(Policy())
        else:
            raise Refusal(404, f"there is no template `{text.clipped(name, 100)}`")
        self._require_unexposed(path for each in (policy, ceiling) if each for path in _relied_on(each))
        others = self._readable(self._files(keys))
        protected = [*filter(None, [self._folder]), *(path for each in others for path in _relied_on(each))]
        secrets = [HostPath(path) for each in others for path in each.secret_files()]
        owner = key.id if key.id in PASSING.values() else f"{key.id}-{key.digest[:8]}"
        files = msgspec.structs.replace(
            policy.files,
            hide=tuple(dict.fromkeys((*policy.files.hide, *self._hidden, *secrets))),
            home=policy.files.home and HomeName(f"{owner}.{policy.files.home}"),
        )
        return msgspec.structs.replace(policy, files=files), Tenant(key.id, ceiling, tuple(protected), policy)

    def note(self, access: Access) -> None:
        """What a sandbox was given. Its wall protects only the files that were known when it started."""
        if any(access.grants.values()):
            self._given[frozenset(access.grants.items()), frozenset(access.hidden)] = access

    def _require_unexposed(self, files: Iterable[str]) -> None:
        for path in files if self._given else ():
            if any(access.writes(os.path.realpath(path)) for access in self._given.values()):
                problem = f"an earlier sandbox could change {path}, which was not in use when that started"
                raise PolicyError(problem, fix="check the file, then move it or restart the server")

    def _readable(self, paths: Iterable[str]) -> list[Policy]:
        """One that has a mistake in it is still protected, as it was last read."""
        found = []
        for path in paths:
            try:
                found.append(self._load(path))
            except ImmureError:
                found.append(self._loaded[path][0] if path in self._loaded else Policy(source=path))
        return found


def _relied_on(policy: Policy) -> list[str]:
    """The files that the host reads or runs for it, and the folders in which it would look for those."""
    found = policy.loaded_files()
    commands = [each for part in (policy, *map(policy.of_server, policy.mcp)) for each in host_commands(part)]
    for _, argv, folder in map(msgspec.structs.astuple, commands):
        found += sources.files_of([os.path.expanduser(argv[0]), *argv[1:]], folder)
        found += filter(None, [shutil.which(argv[0])])
    return [*found, *filter(os.path.isdir, os.get_exec_path() if commands else ())]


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
