"""What a policy can say."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import msgspec

from immure.errors import PolicyError
from immure.policy import document, schema
from immure.policy.network import NetworkGrant, Published, check_claims
from immure.policy.schema import Section
from immure.policy.secrets import Secrets, check_secrets
from immure.policy.values import Duration, HomeName, HostPath, Size, VariableName, Variables

FORMAT_VERSION = 1
_SMALLEST = {"memory": 16 << 20, "disk": 64 << 10}


class Workspace(Section, frozen=True):
    """The folder that commands start in. Without a path it is the current project."""

    path: HostPath | None = None
    mode: Literal["live", "readonly", "empty"] = "live"


class FileGrant(Section, frozen=True):
    path: HostPath

    shorthand = "path"


class Files(Section, frozen=True):
    read: tuple[FileGrant, ...] = ()
    write: tuple[FileGrant, ...] = ()
    hide: tuple[HostPath, ...] = ()
    home: HomeName | None = None

    def __post_init__(self) -> None:
        if both := {grant.path for grant in self.read} & {grant.path for grant in self.write}:
            raise ValueError(f"{min(both)} is under both `read` and `write`; keep one")


class Env(Section, frozen=True):
    passed: tuple[VariableName, ...] = msgspec.field(default=(), name="pass")
    set: Variables = msgspec.field(default_factory=Variables)


class Limits(Section, frozen=True):
    """None means the default, which for memory depends on the host."""

    memory: Size | None = None
    cpus: Annotated[float, msgspec.Meta(ge=0.01, le=65536)] | None = None
    processes: Annotated[int, msgspec.Meta(ge=1, le=4_000_000)] | None = None
    disk: Size | None = None
    output: Size | None = None
    time: Duration | None = None

    def __post_init__(self) -> None:
        for name, smallest in _SMALLEST.items():
            if (value := getattr(self, name)) is not None and value < smallest:
                least = f"{smallest >> 20}M" if smallest >> 20 else f"{smallest >> 10}K"
                raise ValueError(f'`{name}` is {value} bytes, and the least is {least}; give a unit, as in "512M"')


class Policy(Section, frozen=True):
    """Everything that a task may do. An empty policy grants nothing."""

    version: int = FORMAT_VERSION
    agent: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] = "agent"
    purpose: Annotated[str, msgspec.Meta(max_length=100_000)] = ""
    isolation: Literal["container"] = "container"
    workspace: Workspace | None = None
    files: Files = Files()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    network: tuple[NetworkGrant, ...] = ()
    secrets: Secrets = msgspec.field(default_factory=Secrets)
    publish: tuple[Published, ...] = ()
    #: The file that this was loaded from.
    source: str | None = None

    internal = ("source",)

    def __post_init__(self) -> None:
        check_claims(self.network, self.publish)
        check_secrets(self.secrets, self.network, self.env.passed, tuple(self.env.set))

    def secret_files(self) -> list[str]:
        """Every file that a secret is read from. Sandboxes never see them."""
        return [store.file for name, secret in self.secrets.items() for store in secret.stores(name) if store.file]

    def loaded_files(self) -> list[str]:
        """Every file that the policy is read from. Sandboxes see them read-only."""
        authorities = [*(grant.ca for grant in self.network), *(each.source.ca for each in self.secrets.values())]
        return [str(path) for path in (self.source, *authorities) if path]

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy file. Paths in it are relative to the file."""
        name = os.path.expanduser(path)
        source = os.path.abspath(name)
        policy = cls._read(document.read(name), base=os.path.dirname(source), origin=name)
        return msgspec.structs.replace(policy, source=source)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, base: str | os.PathLike[str] | None = None) -> Self:
        """Read the same structure as a file's. Paths are relative to `base`, by default the current folder."""
        return cls._read(data, base=os.path.abspath(base or "."), origin="policy")

    @classmethod
    def _read(cls, data: Mapping[str, Any], *, base: str, origin: str) -> Self:
        version = data.get("version", FORMAT_VERSION)
        if type(version) is int and version != FORMAT_VERSION:
            raise PolicyError(
                f"{origin}: version: this release reads version {FORMAT_VERSION}, not {version}",
                fix="upgrade immure" if version > FORMAT_VERSION else None,
            )
        return schema.convert(data, cls, base=base, origin=origin)

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `from_dict` reads back, without the keys that have their defaults."""
        data: dict[str, Any] = schema.to_plain(msgspec.structs.replace(self, source=None))
        return {"version": self.version, **data}


PolicySource = Policy | Mapping[str, Any] | str | os.PathLike[str] | None


def as_policy(source: PolicySource) -> Policy:
    if source is None:
        return Policy()
    if isinstance(source, Policy):
        return source
    if isinstance(source, Mapping):
        return Policy.from_dict(source)
    if isinstance(source, str | os.PathLike):
        return Policy.load(source)
    raise PolicyError(f"a policy is a Policy, a path or a dict, not {type(source).__name__}")
