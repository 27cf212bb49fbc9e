"""Turn a template's name and a tenant's key into the policy of one sandbox.

A template is a named policy file. A ceiling is a policy that a tenant's sandboxes may not exceed.
"""

import os
import re
import shutil
from collections.abc import Iterable, Sequence

import msgspec

from immure import text
from immure.attest.attester import Attester
from immure.credentials import sources
from immure.errors import ImmureError, PolicyError
from immure.policy import Limits, Policy, requirement
from immure.policy.sections.attestation import Attestation
from immure.policy.sections.basic import usual_limits
from immure.policy.values import HomeName, HostPath, Size
from immure.radius.model import host_commands
from immure.runtime.delegation import Tenant, ceilings_over, limits_of, with_default_wall
from immure.services.hosting.keys import TEMPORARY_NAMES, Key
from immure.services.web import Refusal
from immure.walls.rootfs.view import Access

#: What the SDKs ask for when they are given no template.
DEFAULT_NAMES = ("base", "code-interpreter-v1")
#: The memory of a sandbox whose template and ceilings set no limit on it.
DEFAULT_MEMORY = 2 << 30

_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,99}", re.ASCII)

#: The files that add up to one policy.
_Files = tuple[str, ...]


class Templates:
    """The server's template and ceiling policies. Each file is read again once it has changed."""

    def __init__(
        self, folder: str | None, policies: Sequence[str], hidden: Sequence[str], *, is_confidential: bool
    ) -> None:
        """`policies` add up to the ceiling of a key that has none. No sandbox sees the files in `hidden`."""
        self._folder = folder and os.path.abspath(os.path.expanduser(folder))
        self._ceiling = tuple(os.path.abspath(os.path.expanduser(path)) for path in policies)
        self._hidden = tuple(HostPath(os.path.abspath(path)) for path in hidden)
        self._is_confidential = is_confidential
        self._accesses: dict[object, Access] = {}
        self._loaded: dict[_Files, tuple[Policy, object]] = {}

    def check(self, keys: Iterable[Key]) -> None:
        if self._folder and not os.path.isdir(self._folder):
            raise PolicyError(f"--templates: {self._folder} is not a folder")
        for policy in (*map(self._load, self._files(keys)), self._in_server_mode(Policy())):
            requirement.required(policy, ())
        if self._is_confidential:
            Attester(Attestation("confidential"), "").measurement()

    def _files(self, keys: Iterable[Key]) -> list[_Files]:
        ceilings = [self._ceiling, *((key.ceiling,) for key in keys if key.ceiling)]
        return [(f"{self._folder}/{name}.toml",) for name in self.names()] + [files for files in ceilings if files]

    def names(self) -> list[str]:
        files = os.listdir(self._folder) if self._folder else ()
        return sorted(name[:-5] for name in files if name.endswith(".toml") and _NAME.fullmatch(name[:-5]))

    def offers(self, name: str) -> bool:
        return name in DEFAULT_NAMES or name in self.names()

    def _load(self, files: _Files) -> Policy:
        policy, as_of = self._loaded.get(files, (None, None))
        if policy is None or as_of != _versions(policy.loaded_files()):
            before = _versions(files)
            policy = self._in_server_mode(Policy.load(*files))
            self._loaded[files] = policy, before + _versions(policy.loaded_files()[len(files) :])
        return policy

    def _in_server_mode(self, policy: Policy) -> Policy:
        return policy.as_confidential() if self._is_confidential else policy

    def choose(self, name: str, key: Key, keys: Iterable[Key]) -> tuple[Policy, Tenant]:
        """Return a template's policy for `key`. Sandboxes cannot alter the policies of `keys` or see their secrets."""
        ceiling_files = (key.ceiling,) if key.ceiling else self._ceiling
        ceiling = self._load(ceiling_files) if ceiling_files else None
        if name in self.names():
            policy = self._load((f"{self._folder}/{name}.toml",))
        elif name in DEFAULT_NAMES:
            policy = ceiling or self._in_server_mode(Policy())
        else:
            raise Refusal(404, f"there is no template `{text.clipped(name, 100)}`")
        policy = with_default_wall(policy, ceiling)
        self._require_unexposed(path for each in (policy, ceiling) if each for path in _relied_on(each))
        others = self._readable(self._files(keys))
        protected = [self._folder] if self._folder else []
        protected += [path for each in others for path in _relied_on(each)]
        secrets = [HostPath(path) for each in others for path in (*each.secret_files(), *each.dotenv_files())]
        files = msgspec.structs.replace(
            policy.files,
            hide=tuple(dict.fromkeys((*policy.files.hide, *self._hidden, *secrets))),
            home=policy.files.home and HomeName(f"{owner_of(key)}.{policy.files.home}"),
        )
        return msgspec.structs.replace(policy, files=files), Tenant(key.id, ceiling, tuple(protected), policy)

    def remember_access(self, access: Access) -> None:
        """Remember what a sandbox can write. Its wall protects only the files that were known when it started."""
        if any(access.grants.values()):
            self._accesses[frozenset(access.grants.items()), frozenset(access.hidden)] = access

    def _require_unexposed(self, files: Iterable[str]) -> None:
        """Raise if an earlier sandbox could write to any of these files."""
        for path in files if self._accesses else ():
            if any(access.writes(os.path.realpath(path)) for access in self._accesses.values()):
                problem = f"an earlier sandbox could change {path}, which was not in use when that started"
                raise PolicyError(problem, fix="check the file, then move it or restart the server")

    def _readable(self, policies: Iterable[_Files]) -> list[Policy]:
        """Load policies. One that now has a mistake is returned as it was last read, so that it stays protected."""
        found = []
        for files in policies:
            try:
                found.append(self._load(files))
            except ImmureError:
                found += [self._loaded[files][0]] if files in self._loaded else [Policy(source=path) for path in files]
        return found


def owner_of(key: Key) -> str:
    """Return the name under which a key's things are stored. A later key of the same name has another."""
    return key.id if key.id in TEMPORARY_NAMES.values() else f"{key.id}-{key.digest[:8]}"


def _relied_on(policy: Policy) -> list[str]:
    """List the files that the host reads or runs for a policy, and the folders in which it looks for them."""
    found = policy.loaded_files()
    commands = [each for part in (policy, *map(policy.of_server, policy.mcp)) for each in host_commands(part)]
    for _, argv, folder in map(msgspec.structs.astuple, commands):
        found += sources.files_of([os.path.expanduser(argv[0]), *argv[1:]], folder)
        if program := shutil.which(argv[0]):
            found.append(program)
    return [*found, *filter(os.path.isdir, os.get_exec_path() if commands else ())]


def _versions(paths: Iterable[str]) -> list[object]:
    found = (os.stat(path) if os.path.exists(path) else None for path in paths)
    return [status and (status.st_ino, status.st_size, status.st_ctime_ns) for status in found]


def with_limits(policy: Policy, tenant: Tenant, memory: int | None, cpus: float | None) -> Policy:
    """Apply the limits that a client asked for. A request may lower a limit, and never raise it."""
    most: Limits = limits_of([policy], ceilings_over(policy, tenant))
    most_memory = most.memory or min(DEFAULT_MEMORY, usual_limits()["memory"])
    if memory and memory > most_memory:
        raise Refusal(403, f"this template has at most {text.size(most_memory)} of memory")
    if cpus and most.cpus and cpus > most.cpus:
        raise Refusal(403, f"this template has at most {most.cpus:g} CPUs")
    limits = msgspec.structs.replace(policy.limits, memory=Size(memory or most_memory), cpus=cpus or policy.limits.cpus)
    return msgspec.structs.replace(policy, limits=limits)
