"""What a policy can say."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import msgspec

from immure.errors import PolicyError
from immure.policy import document, schema
from immure.policy.attestation import Attestation
from immure.policy.devices import DeviceGrant, with_tools_of
from immure.policy.image import ImageName, ImagePath, ImageUser
from immure.policy.memory import Namespaces
from immure.policy.network import NetworkGrant, Published, check_claims
from immure.policy.rules import RuleFile, require_cedar_files
from immure.policy.schema import Section
from immure.policy.secrets import Secret, Secrets, check_secrets
from immure.policy.sections import VM as VM
from immure.policy.sections import Approvals as Approvals
from immure.policy.sections import Env as Env
from immure.policy.sections import FileGrant as FileGrant
from immure.policy.sections import Files as Files
from immure.policy.sections import Limits as Limits
from immure.policy.sections import Python as Python
from immure.policy.sections import Quarantine as Quarantine
from immure.policy.sections import Recording as Recording
from immure.policy.sections import Workspace as Workspace
from immure.policy.sections import usual_limits as usual_limits
from immure.policy.servers import JOINT, Gateway, Server, Servers
from immure.policy.tools import Tools
from immure.policy.values import HostPath, Labels

FORMAT_VERSION = 1

Wall = Literal["process", "container", "microvm"]
#: From the weakest up.
WALLS: tuple[str, ...] = get_args(Wall)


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
    memory: Namespaces = msgspec.field(default_factory=Namespaces)
    mcp: Servers = msgspec.field(default_factory=Servers)
    gateway: Gateway = Gateway()
    #: For a server's policy alone, the files that the gateway's is read from.
    drawn_from: tuple[str, ...] | None = None
    attestation: Attestation | None = None
    devices: tuple[DeviceGrant, ...] = ()

    internal = ("source", "drawn_from")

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
        self._check_servers()
        if self.devices:
            self._take_devices()

    def _take_devices(self) -> None:
        msgspec.structs.force_setattr(self, "tools", with_tools_of(self.devices, self.tools, list(self.mcp)))
        passed = {name for part in self._parts() for name in part.env.passed}
        for variable in (grant.key.variable for grant in self.devices if grant.key and grant.key.variable in passed):
            raise ValueError(f"env.pass: {variable} is the key to a site's devices, so it cannot go inside")

    def _check_servers(self) -> None:
        for name in self.mcp:
            try:
                self.of_server(name)
            except ValueError as error:
                raise ValueError(f"mcp.{name}: {error}") from None
        parts = self._parts() if self.mcp else []
        sources = {
            store.variable for part in parts for name, each in part.secrets.items() for store in each.stores(name)
        }
        for variable in sorted(sources.intersection(name for part in parts for name in part.env.passed), key=str):
            raise ValueError(f"env.pass: {variable} is where a secret comes from, so it cannot go inside any sandbox")

    def _parts(self) -> "list[Policy | Server]":
        """Each has a sandbox."""
        return [self, *self.mcp.values()]

    def of_server(self, name: str) -> "Policy":
        """What the sandbox of an MCP server has: its own grants alone, behind this wall, less what this hides."""
        server, replace = self.mcp[name], msgspec.structs.replace
        own = {key: value for key, value in msgspec.structs.asdict(server.limits).items() if value is not None}
        hidden = (*server.files.hide, *self.files.hide, *map(HostPath, self.secret_files()))
        return Policy(
            **{key: getattr(self, key) for key in ("agent", "isolation", "min_isolation", "vm", "source")},
            **{
                key: getattr(server, key)
                for key in ("workspace", "env", "network", "secrets", "image", "workdir", "user")
            },
            purpose=f"the MCP server {name}",
            files=replace(server.files, hide=tuple(dict.fromkeys(hidden))),
            limits=replace(self.limits, **own),
            approvals=self.approvals and Approvals(wait=self.approvals.wait),
            drawn_from=tuple(self.loaded_files()),
        )

    def labels_of_server(self, tool: str) -> Labels:
        """Those that a tool gives because it is an MCP server's."""
        name, joint, _ = tool.partition(JOINT)
        return self.mcp[name].labels if joint and name in self.mcp else ()

    @property
    def is_a_servers(self) -> bool:
        return self.drawn_from is not None

    @property
    def lock_file(self) -> str | None:
        """Where its MCP servers are pinned."""
        return f"{self.source.removesuffix('.toml')}.lock" if self.source and self.mcp else None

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

    @property
    def uses_a_broker(self) -> bool:
        return any(secret.source.broker for _, secret in self.all_secrets())

    def as_confidential(self) -> Self:
        """For `--confidential`."""
        if self.attestation and self.attestation.require == "tpm":
            raise PolicyError(f"--confidential: {self.source or 'the policy'} requires a TPM")
        return msgspec.structs.replace(self, attestation=Attestation("confidential"))

    def all_secrets(self) -> list[tuple[str, Secret]]:
        """Its own, and its servers'."""
        return [each for part in self._parts() for each in part.secrets.items()]

    def secret_files(self) -> list[str]:
        """Every file that a secret is read from. Sandboxes never see them."""
        stores = [store for name, secret in self.all_secrets() for store in secret.stores(name)]
        return [store.file for store in (*stores, *(each.key for each in self.devices)) if store and store.file]

    def loaded_files(self) -> list[str]:
        """Every file that the policy is read from. Sandboxes see them read-only."""
        found: list[str | None] = [self.source, self.lock_file, *self.rules, *(self.drawn_from or ())]
        found += [grant.ca for grant in self.devices]
        for part in self._parts():
            found += [*(grant.ca for grant in part.network), *(each.source.ca for each in part.secrets.values())]
            found.append(part.image and part.image.path)
        return [str(path) for path in found if path]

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
        data: dict[str, Any] = schema.to_plain(msgspec.structs.replace(self, source=None, drawn_from=None))
        for name in (name for grant in self.devices for name, _ in grant.tools()):
            del data["tools"][name]
        return {"version": self.version, **{key: value for key, value in data.items() if key != "tools" or value}}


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

    source = {} if source is None else source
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
