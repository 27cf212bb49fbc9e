"""`Policy`, the immutable description of all that a task may do, and the ways to load one.

Each field is annotated with a `Key`, which says how it is compared and merged: see `immure.policy.keys`. A *wall* is
the kind of isolation: process, container or micro-VM.
"""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self, cast

import msgspec

from immure.errors import PolicyError
from immure.policy import document, schema, settings, top_level
from immure.policy.cedar.rules import RuleFile, require_cedar_files
from immure.policy.document import FORMAT_VERSION, Document, PolicyFile
from immure.policy.hosts import HostPattern
from immure.policy.keys import harmless
from immure.policy.sections.attestation import ATTESTATION, Attestation
from immure.policy.sections.basic import (
    VM,
    WORKSPACE,
    Approvals,
    Env,
    Files,
    Limits,
    Python,
    Quarantine,
    Recording,
    Terminal,
    Workspace,
)
from immure.policy.sections.devices import DEVICES, DeviceGrant, with_tools_of
from immure.policy.sections.hiding import HiddenPath
from immure.policy.sections.home import Home
from immure.policy.sections.image import ImageName, ImagePath, ImageUser
from immure.policy.sections.memory import MEMORY, Namespaces
from immure.policy.sections.network import PUBLISH, NetworkGrant, Published, check_claims
from immure.policy.sections.previews import PREVIEWS, Previews
from immure.policy.sections.secrets import SECRETS, Secret, Secrets, check_secrets
from immure.policy.sections.servers import (
    NETWORK,
    SEPARATOR,
    SERVERS,
    WORKDIR,
    Gateway,
    SandboxSection,
    Server,
    Servers,
)
from immure.policy.sections.ssh import SIGN, SSH, SshGrant, check_ssh
from immure.policy.sections.tools import TOOLS, Tools
from immure.policy.values import WALLS, Labels, Wall

if TYPE_CHECKING:
    from immure.policy.cedar.checks import Rule

#: The default `isolation`. It is a distinct string object, so that `is` tells it from an explicit "container".
_UNNAMED_WALL = cast(Wall, "".join(["con", "tainer"]))
_ORIGIN = harmless("It says how the policy was read.")
_QUIET = harmless("These hosts are refused either way, unless a person says yes.")


class Policy(SandboxSection, frozen=True):
    """Everything that a task may do. An empty policy grants nothing."""

    version: Annotated[int, _ORIGIN] = FORMAT_VERSION
    agent: Annotated[str, msgspec.Meta(min_length=1, max_length=200), top_level.AGENT] = "agent"
    purpose: Annotated[str, msgspec.Meta(max_length=100_000), top_level.PURPOSE] = ""
    isolation: Annotated[Wall, top_level.ISOLATION] = _UNNAMED_WALL
    workspace: Annotated[Workspace | None, WORKSPACE] = None
    files: Files = Files()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    network: Annotated[tuple[NetworkGrant, ...], NETWORK] = ()
    secrets: Annotated[Secrets, SECRETS] = msgspec.field(default_factory=Secrets)
    publish: Annotated[tuple[Published, ...], PUBLISH] = ()
    #: The file that the policy was loaded from. For several files it joins their names, and is only for messages.
    source: Annotated[str | None, _ORIGIN] = None
    tools: Annotated[Tools, TOOLS] = msgspec.field(default_factory=Tools)
    rules: Annotated[tuple[RuleFile, ...], top_level.RULES] = ()
    approvals: Approvals | None = None
    record: Recording = Recording()
    quarantine: Quarantine = Quarantine()
    python: Python = Python()
    #: The container image. Without one, a sandbox has the host's programs.
    image: Annotated[ImageName | None, top_level.IMAGE] = None
    workdir: Annotated[ImagePath | None, WORKDIR] = None
    user: Annotated[ImageUser | None, top_level.USER] = None
    #: The weakest wall that a flag or a child task may choose. If None, a child may go no weaker than `isolation`.
    min_isolation: Annotated[Wall | None, top_level.MIN_ISOLATION] = None
    vm: VM = VM()
    memory: Annotated[Namespaces, MEMORY] = msgspec.field(default_factory=Namespaces)
    mcp: Annotated[Servers, SERVERS] = msgspec.field(default_factory=Servers)
    gateway: Gateway = Gateway()
    #: Set only in an MCP server's policy: the files of the main policy that it was derived from.
    drawn_from: Annotated[tuple[str, ...] | None, _ORIGIN] = None
    attestation: Annotated[Attestation | None, ATTESTATION] = None
    devices: Annotated[tuple[DeviceGrant, ...], DEVICES] = ()
    terminal: Terminal = Terminal()
    home: Home = msgspec.field(default_factory=Home)
    #: The values that pass for a `trusted` argument. None means the words of `purpose`.
    trusted: Annotated[tuple[str | int | float, ...] | None, top_level.TRUSTED] = None
    #: Hosts that programs call in the background. Unless granted, they are refused with no question and no advice.
    quiet_hosts: Annotated[tuple[HostPattern, ...], _QUIET] = ()
    ssh: Annotated[tuple[SshGrant, ...], SSH] = ()
    #: Whether git's commits and tags are signed with the caller's key.
    sign: Annotated[bool, SIGN] = False
    #: The terms on which `immure serve` lets visitors reach the sandbox's ports. Without it, every port may be reached.
    previews: Annotated[Previews | None, PREVIEWS] = None
    #: The files that were merged into this policy, if there are several. Those of profiles come last.
    added_up: Annotated[tuple[PolicyFile, ...], _ORIGIN] = ()
    #: The user's settings file, if `isolation` comes from there.
    isolation_from: Annotated[str | None, _ORIGIN] = None
    #: A sentence for each thing that was worked out from the host when the policy was loaded.
    resolved: Annotated[tuple[str, ...], _ORIGIN] = ()
    #: Each host at which a login is used, with that login's name, also if it was left out as nobody is logged in.
    login_hosts: Annotated[tuple[tuple[str, str], ...], _ORIGIN] = ()

    internal = ("source", "drawn_from", "added_up", "isolation_from", "resolved", "login_hosts")
    load_time_keys = document.LOAD_TIME_KEYS
    report_order = (
        "workspace", "files", "network", "secrets", "env", "limits", "publish", "tools", "trusted", "image",
        "user", "isolation", "min_isolation", "vm", "terminal", "rules", "agent", "approvals", "record", "quarantine",
        "memory", "gateway",
    )  # fmt: skip

    def __post_init__(self) -> None:
        if self.min_isolation and WALLS.index(self.isolation) < WALLS.index(self.min_isolation):
            raise ValueError(
                f"the wall is `{self.isolation}`, and `min_isolation` asks for at least `{self.min_isolation}`"
            )
        check_claims(self.network, self.publish)
        check_ssh(self.ssh)
        check_secrets(self.secrets, self.network, self.env.passed, tuple(self.env.set))
        for number, value in enumerate(self.trusted or ()):
            if not (value.strip() if isinstance(value, str) else abs(value) < math.inf):
                raise ValueError(f"trusted[{number}]: no argument passes with a value that is empty or not finite")
        self._check_image()
        if self.python.preload and self.isolation == "microvm":
            raise ValueError("`python.preload` forks a process of the host's, so it cannot be used in a micro-VM")
        self._check_servers()
        if self.devices:
            self._add_device_tools()

    @staticmethod
    def check_keys(table: dict[str, Any]) -> None:
        if "mcp" in table:
            from immure.policy.sections.remote_servers import hand_out_secrets

            hand_out_secrets(table)

    def _add_device_tools(self) -> None:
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
        """Return the policy and its MCP servers, each of which has a sandbox."""
        return [self, *self.mcp.values()]

    def of_server(self, name: str) -> "Policy":
        """Return the policy of an MCP server's sandbox: its own grants, with this policy's wall and hidden paths."""
        from immure.policy.sections.remote_servers import grants_of

        server, replace = self.mcp[name], msgspec.structs.replace
        own = {key: value for key, value in msgspec.structs.asdict(server.limits).items() if value is not None}
        hidden = (*server.files.hide, *self.files.hide, *map(HiddenPath, [*self.secret_files(), *self.dotenv_files()]))
        has_settings = self.files.settings and server.files.settings
        return Policy(
            **{key: getattr(self, key) for key in ("agent", "isolation", "min_isolation", "vm", "source", "added_up")},
            **{key: getattr(server, key) for key in ("workspace", "env", "secrets", "image", "workdir", "user")},
            network=grants_of(server),
            purpose=f"the MCP server {name}",
            files=replace(server.files, hide=tuple(dict.fromkeys(hidden)), settings=has_settings),
            limits=replace(self.limits, **own),
            approvals=self.approvals and Approvals(wait=self.approvals.wait),
            drawn_from=tuple(self.loaded_files()),
            isolation_from=self.isolation_from,
        )

    def labels_of_server(self, tool: str) -> Labels:
        """Return the labels that a tool gives because it belongs to an MCP server."""
        name, joint, _ = tool.partition(SEPARATOR)
        return self.mcp[name].labels if joint and name in self.mcp else ()

    @property
    def is_for_server(self) -> bool:
        return self.drawn_from is not None

    @property
    def sources(self) -> list[str]:
        """The paths of the policy's TOML files."""
        if self.added_up:
            return [each.path for each in self.added_up]
        return [self.source] if self.source else []

    @property
    def lock_files(self) -> dict[str, tuple[str, ...]]:
        """Each file in which MCP servers are pinned, with their names."""
        files = self.added_up or [PolicyFile(path, tuple(self.mcp)) for path in self.sources]
        return {f"{each.path.removesuffix('.toml')}.lock": each.servers for each in files if each.servers and self.mcp}

    def _check_image(self) -> None:
        if self.image is None and (self.workdir or self.user):
            raise ValueError("`workdir` and `user` are those within an image, so they need `image`")
        if self.image and self.isolation == "process":
            raise ValueError("`image` needs the container wall or the micro-VM wall, and `isolation` is `process`")
        if self.image and self.python.preload:
            raise ValueError("`python.preload` forks the host's Python, so it cannot be used with `image`")

    @property
    def names_a_wall(self) -> bool:
        return self.isolation is not _UNNAMED_WALL

    def with_default_wall(self) -> Self:
        """Return this policy with the user's default wall, unless it names a wall or cannot run behind that one."""
        if self.names_a_wall or settings.load().isolation != "process" or self.python.preload:
            return self
        try:
            weaker = msgspec.structs.replace(self, isolation="process", isolation_from=settings.path())
            weaker.__post_init__()
        except ValueError:  # It has a `min_isolation` or an image.
            return self
        return weaker

    @property
    def weakest_wall(self) -> Wall:
        """The weakest wall that a child may have."""
        return self.min_isolation or self.isolation

    @property
    def may_be_emulated(self) -> bool:
        return self.isolation == "microvm" and self.vm.emulate

    @property
    def asks_about_hosts(self) -> bool:
        return self.approvals is not None and self.approvals.unlisted_hosts == "ask"

    def is_quiet_about(self, host: str) -> bool:
        return any(pattern.covers(host) for pattern in self.quiet_hosts)

    @property
    def uses_a_broker(self) -> bool:
        return any(secret.source.broker for _, secret in self.all_secrets())

    @property
    def needed_attestation(self) -> Attestation | None:
        """The `[attestation]` table. A secret from a broker needs evidence even without one."""
        return self.attestation or (Attestation() if self.uses_a_broker else None)

    @property
    def initial_labels(self) -> set[str]:
        """The labels that a task has from its start, by its workspace and its file grants."""
        grants = (self.workspace, *self.files.read, *self.files.write)
        return {label for grant in grants if grant for label in grant.labels}

    def may_be_labelled(self, label: str) -> bool:
        """Whether a task could ever gain a label. A kept folder, memory or an MCP server can bring any label."""
        keeps_files = self.files.home or self.files.cache
        if keeps_files or self.mcp or self.is_for_server or any(each.read for each in self.memory.values()):
            return True
        given = [each.labels for table in (self.network, self.ssh, self.publish, self.tools.values()) for each in table]
        return label in self.initial_labels.union(*given, self.previews.labels if self.previews else ())

    def checked_rules(self) -> "Sequence[Rule]":
        """Return the policy's Cedar rules. Cedar is imported only if there are any."""
        if not self.rules:
            return ()
        from immure.policy.cedar import checks

        return checks.check(self.rules, self.tools).rules

    def without_settings(self) -> Self:
        """Return this policy without the caller's tool settings (git's, say), for a sandbox run for someone else."""
        return msgspec.structs.replace(self, files=msgspec.structs.replace(self.files, settings=False))

    def as_confidential(self) -> Self:
        """Return this policy with a confidential guest required, as `--confidential` asks."""
        if self.attestation and self.attestation.require == "tpm":
            raise PolicyError(f"--confidential: {self.source or 'the policy'} requires a TPM")
        return msgspec.structs.replace(self, attestation=Attestation("confidential"))

    def all_secrets(self) -> list[tuple[str, Secret]]:
        """Return the policy's own secrets and those of its MCP servers, each with its name."""
        return [each for part in self._parts() for each in part.secrets.items()]

    def secret_files(self) -> list[str]:
        """Every file whose whole content is a secret. Sandboxes never see them."""
        stores = [store for name, secret in self.all_secrets() for store in secret.stores(name)]
        return [store.file for store in (*stores, *(each.key for each in self.devices)) if store and store.file]

    def dotenv_files(self) -> list[str]:
        """Every `.env` file that a secret is read from. Sandboxes see them with dummy values for the secrets."""
        stores = [store for name, secret in self.all_secrets() for store in secret.stores(name)]
        return list(dict.fromkeys(store.dotenv for store in stores if store.dotenv))

    def loaded_files(self) -> list[str]:
        """Every file that the policy is read from. Sandboxes see them read-only."""
        found: list[str | None] = [*self.sources, *self.lock_files, *self.rules, *(self.drawn_from or ())]
        found += [grant.ca for grant in self.devices]
        for part in self._parts():
            found += [*(grant.ca for grant in part.network), *(each.source.ca for each in part.secrets.values())]
            found.append(part.image and part.image.path)
        return [str(path) for path in found if path]

    @classmethod
    def load(
        cls, path: str | os.PathLike[str] | None = None, *more: str | os.PathLike[str], profiles: Sequence[str] = ()
    ) -> Self:
        """Read a policy file, or merge several on top of some profiles. Paths in each file are relative to it."""
        paths = more if path is None else (path, *more)
        return cls._add_up([*map(Document.read, paths)], [profiles] if isinstance(profiles, str) else profiles)

    @classmethod
    def load_fixed(cls, path: str, *, is_ceiling: bool = True) -> Self:
        """Read a policy file without looking at the caller's variables: every optional secret and written host stays.

        A ceiling must mean the same whoever loads it, so it cannot use `discover` or a user's own profiles either.
        """
        return cls._add_up([Document.read(path)], is_fixed=True, is_ceiling=is_ceiling)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any], *, base: str | os.PathLike[str] | None = None) -> Self:
        """Read the same structure as a file's. Paths are relative to `base`, by default the current folder."""
        return cls._add_up([Document("policy", os.path.abspath(base or "."), data)])

    @classmethod
    def _add_up(cls, documents: list[Document], profiles: Sequence[str] = (), **how: bool) -> Self:
        named = [f"the profile {name}" for name in dict.fromkeys(profiles)]
        source = " + ".join([*named, *(each.path for each in documents if each.path)]) or None
        if len(documents) == 1 and not profiles and not document.load_time_key(documents[0].data):
            policy = cls._read(documents[0].data, base=documents[0].base, origin=documents[0].origin)
        else:
            from immure.policy.loading import read_together

            loaded = read_together(documents, profiles, cls, **how)
            policy = cls._read(loaded.data, base="/", origin=" + ".join([*named, *(each.origin for each in documents)]))
            policy = msgspec.structs.replace(
                policy, added_up=loaded.files, resolved=loaded.notes, login_hosts=loaded.login_hosts
            )
        for each in (each for each in documents if each.rules):
            each.require_same_rules({file: file.digest for file in policy.rules})
        return msgspec.structs.replace(policy, source=source) if source else policy

    @classmethod
    def _read(cls, data: Mapping[str, Any], *, base: str, origin: str) -> Self:
        document.require_known_version(data, origin)
        policy = schema.convert(data, cls, base=base, origin=origin)
        if policy.rules:
            from immure.policy.cedar import checks

            known = {"Agent": [policy.agent], "Memory": policy.memory, "Server": policy.mcp}
            known["Secret"] = [name for name, _ in policy.all_secrets()]
            checks.check_names(checks.check(policy.rules, policy.tools), known, origin)
        return policy

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `from_dict` reads back, without the keys that have their defaults."""
        data = {key: value for key, value in schema.to_plain(self).items() if key not in self.internal}
        if self.names_a_wall and os.path.exists(settings.path()):  # The user's settings may change the default wall.
            data["isolation"] = self.isolation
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
    """Read the policy for a child task, or for a task that is giving up grants.

    It inherits the agent and the image of `above`, and may use that policy's secrets by name.
    """

    def inheriting(data: Mapping[str, Any], base: str, origin: str) -> Mapping[str, Any]:
        if key := document.load_time_key(data):  # A model may have written it, and these keys look at the host.
            raise PolicyError(
                f"{origin}: only a root task's policy can use `{key}`", fix="name the hosts and secrets that it needs"
            )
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
    """Give a child its parent's image. Otherwise it would have the host's programs, which the parent lacks."""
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
