"""What a policy can say."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from immure.errors import PolicyError
from immure.policy import document, schema
from immure.policy.image import ImageName, ImagePath, ImageUser
from immure.policy.network import NetworkGrant, Published, check_claims
from immure.policy.rules import RuleFile, require_cedar_files
from immure.policy.schema import Section
from immure.policy.secrets import Argv, Secrets, check_secrets
from immure.policy.tools import Tools
from immure.policy.values import Duration, HomeName, HostPath, Labels, Size, VariableName, Variables

FORMAT_VERSION = 1

Wall = Literal["process", "container", "microvm"]
#: From the weakest up.
WALLS: tuple[str, ...] = get_args(Wall)

_SMALLEST = {"memory": 16 << 20, "disk": 64 << 10}


class Workspace(Section, frozen=True):
    """The folder that commands start in. Without a path it is the current project."""

    path: HostPath | None = None
    mode: Literal["live", "review", "readonly", "empty"] = "live"
    labels: Labels = ()


class FileGrant(Section, frozen=True):
    path: HostPath
    labels: Labels = ()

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


def usual_limits() -> dict[str, int]:
    """What holds where no policy says."""
    half_of_the_host = os.sysconf("SC_PHYS_PAGES") // 2 * os.sysconf("SC_PAGE_SIZE")
    return {"memory": half_of_the_host, "processes": 4096, "disk": 16 << 30, "output": 16 << 20}


class Approvals(Section, frozen=True):
    """Having this section says that somebody will answer questions."""

    #: None means five minutes.
    wait: Duration | None = None
    unlisted_hosts: Literal["deny", "ask"] = "deny"
    #: Run on the host, with a line about the question as its last argument.
    notify: Argv = ()
    #: Where that runs: by default, the policy's folder.
    folder: HostPath | None = None

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if table.get("notify"):
            table.setdefault("folder", ".")


class Recording(Section, frozen=True):
    #: Run on the host for as long as the task, with each line and checkpoint on its standard input.
    forward: Argv = ()
    #: Where that runs: by default, the policy's folder.
    folder: HostPath | None = None

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if table.get("forward"):
            table.setdefault("folder", ".")


class Quarantine(Section, frozen=True):
    #: So many denials, its children's included, quarantine the task.
    denials: Annotated[int, msgspec.Meta(ge=1)] | None = None


class Python(Section, frozen=True):
    """The interpreter for `run_code`."""

    #: A name on the sandbox's PATH, or a path inside.
    executable: Annotated[str, msgspec.Meta(pattern=r"^[^\x00]{1,4096}\Z")] = "python3"
    #: Sandboxes are forked from a parent that has imported these.
    preload: tuple[Annotated[str, msgspec.Meta(pattern=r"^[^\W\d]\w{0,99}(\.\w{1,100}){0,20}\Z")], ...] = ()


class VM(Section, frozen=True):
    #: Whether the micro-VM wall may use software emulation where KVM does not work.
    emulate: bool = False


class Policy(Section, frozen=True):
    """Everything that a task may do. An empty policy grants nothing."""

    version: int = FORMAT_VERSION
    agent: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] = "agent"
    purpose: Annotated[str, msgspec.Meta(max_length=100_000)] = ""
    isolation: Wall = "container"
    workspace: Workspace | None = None
    files: Files = Files()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    network: tuple[NetworkGrant, ...] = ()
    secrets: Secrets = msgspec.field(default_factory=Secrets)
    publish: tuple[Published, ...] = ()
    #: The file that this was loaded from.
    source: str | None = None
    tools: Tools = msgspec.field(default_factory=Tools)
    rules: tuple[RuleFile, ...] = ()
    approvals: Approvals | None = None
    record: Recording = Recording()
    quarantine: Quarantine = Quarantine()
    python: Python = Python()
    #: Without one, a sandbox has the host's programs.
    image: ImageName | None = None
    workdir: ImagePath | None = None
    user: ImageUser | None = None
    #: The weakest wall that a flag or a child may choose. For a child, that is otherwise `isolation` itself.
    min_isolation: Wall | None = None
    vm: VM = VM()

    internal = ("source",)

    def __post_init__(self) -> None:
        if self.min_isolation and WALLS.index(self.isolation) < WALLS.index(self.min_isolation):
            raise ValueError(
                f"the wall is `{self.isolation}`, and `min_isolation` asks for at least `{self.min_isolation}`"
            )
        check_claims(self.network, self.publish)
        check_secrets(self.secrets, self.network, self.env.passed, tuple(self.env.set))
        self._check_image()
        if self.python.preload and self.isolation == "microvm":
            raise ValueError("`python.preload` forks a process of the host's, so it cannot be used in a micro-VM")

    def _check_image(self) -> None:
        if self.image is None and (self.workdir or self.user):
            raise ValueError("`workdir` and `user` are those within an image, so they need `image`")
        if self.image and self.isolation == "process":
            raise ValueError("`image` needs the container wall or the micro-VM wall, and `isolation` is `process`")
        if self.image and self.python.preload:
            raise ValueError("`python.preload` forks the host's Python, so it cannot be used with `image`")

    @property
    def weakest_wall(self) -> Wall:
        """That a child may have."""
        return self.min_isolation or self.isolation

    @property
    def may_be_emulated(self) -> bool:
        return self.isolation == "microvm" and self.vm.emulate

    @property
    def asks_about_hosts(self) -> bool:
        return self.approvals is not None and self.approvals.unlisted_hosts == "ask"

    def secret_files(self) -> list[str]:
        """Every file that a secret is read from. Sandboxes never see them."""
        return [store.file for name, secret in self.secrets.items() for store in secret.stores(name) if store.file]

    def loaded_files(self) -> list[str]:
        """Every file that the policy is read from. Sandboxes see them read-only."""
        authorities = [*(grant.ca for grant in self.network), *(each.source.ca for each in self.secrets.values())]
        image = self.image and self.image.path
        return [str(path) for path in (self.source, *self.rules, *authorities, image) if path]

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
        policy = schema.convert(data, cls, base=base, origin=origin)
        if policy.rules:
            from immure.policy import cedar

            cedar.check(policy.rules, policy.tools)
        return policy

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


def as_policy_under(source: PolicySource, above: Policy, *, may_repeat: bool = False) -> Policy:
    """A policy for a child, or for what remains of a task. It has the agent of `above`, and can name its secrets."""

    def inheriting(data: Mapping[str, Any], base: str, origin: str) -> Mapping[str, Any]:
        require_cedar_files(data.get("rules"), above.rules, base, origin)
        data = {"image": str(above.image), **data} if above.image else data
        return data if may_repeat and data.get("secrets") else _inheriting(data, above, origin)

    if isinstance(source, str | os.PathLike):
        name = os.path.expanduser(source)
        path = os.path.abspath(name)
        data = inheriting(document.read(name), os.path.dirname(path), name)
        source = msgspec.structs.replace(Policy._read(data, base=os.path.dirname(path), origin=name), source=path)
    policy = as_policy(inheriting(source, os.getcwd(), "policy") if isinstance(source, Mapping) else source)
    policy = _in_image_of(above, policy)
    return msgspec.structs.replace(policy, agent=above.agent) if policy.agent == Policy().agent else policy


def _in_image_of(above: Policy, policy: Policy) -> Policy:
    """Without the image, it would have the host's programs, which `above` lacks."""
    if not above.image:
        return policy
    inherited = {key: getattr(policy, key) or getattr(above, key) for key in ("image", "workdir", "user")}
    try:
        policy = msgspec.structs.replace(policy, **inherited)
        policy._check_image()
    except ValueError as error:
        raise PolicyError(f"{policy.source or 'policy'}: {error}") from None
    return policy


def _inheriting(data: Mapping[str, Any], above: Policy, origin: str) -> dict[str, Any]:
    if data.get("secrets"):
        raise PolicyError(
            f"{origin}: secrets: only a root task can define a secret",
            fix='name one of its secrets on a grant, as in `secret = "API_TOKEN"`',
        )
    grants = data["network"] if isinstance(data.get("network"), list | tuple) else ()
    given = [grant.get("secret") for grant in grants if isinstance(grant, Mapping)]
    named = [name for each in given for name in (each if isinstance(each, list | tuple) else [each])]
    secrets = {name: schema.to_plain(secret) for name, secret in above.secrets.items() if name in named}
    return {"isolation": above.isolation, "vm": schema.to_plain(above.vm), **data, "secrets": secrets}
