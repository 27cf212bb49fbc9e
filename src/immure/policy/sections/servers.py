"""`[mcp]` and `[gateway]`: the MCP servers that the gateway (`immure mcp`) proxies, and its built-in tools.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

import msgspec

from immure.policy import hosts, joins, keys
from immure.policy.joins import Data
from immure.policy.keys import Finding, Key, Pair, PolicySection
from immure.policy.requests import RequestRule
from immure.policy.sections.basic import Env, Files, Limits, Workspace
from immure.policy.sections.image import ImageName, ImagePath, ImageUser
from immure.policy.sections.network import NetworkGrant, network_beneath, network_widens
from immure.policy.sections.secrets import Argv, Endpoint, Secrets
from immure.policy.values import Labels, Table, VariableName

#: The separator between a server's name and the name of one of its tools or prompts.
SEPARATOR = "__"

SandboxTool = Literal["run_command", "run_python", "read_file", "write_file", "list_files"]
Asking = Literal["sampling", "roots", "elicitation"]

_Wildcard = Annotated[str, msgspec.Meta(min_length=1, max_length=2000)]

WORKDIR = keys.harmless("A command can change to any folder of its image.")
_AS_POLICY = "A server's sandbox is compared as a policy of its own, from `Policy.of_server`."
_LISTED = keys.grants(
    "the server {subject} now has `{item}` in `{field}`", "{outer} does not list `{item}` for this server"
)


def read_name(value: object) -> str:
    if not isinstance(value, str) or len(value) > 40 or not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", value):
        expected = "use up to 40 letters, digits and dashes, with single underscores between them"
        raise ValueError(f"{str(value)[:200]!r} is not a server's name: {expected}")
    return value


class UrlParts(NamedTuple):
    is_tls: bool
    host: str
    port: int
    #: The host and port as they were written, and the path with its query.
    authority: str
    target: str


class ServerUrl(str):
    """The endpoint of a streamable HTTP server."""

    @classmethod
    def read(cls, value: object) -> Self:
        url = cls(Endpoint.read(value))
        if "#" in url or not url.isascii():
            raise ValueError("expected a URL in ASCII, with no `#` part")
        url.rules()
        return url

    @property
    def parts(self) -> UrlParts:
        scheme, _, rest = self.partition("://")
        authority, _, path = rest.partition("/")
        host, port = hosts.split_port(authority)
        is_tls = scheme == "https"
        return UrlParts(is_tls, hosts.normalise(host), port or (443 if is_tls else 80), authority, f"/{path}")

    def rules(self) -> tuple[RequestRule, ...]:
        path = self.parts.target.partition("?")[0].replace("*", "%2A")
        return tuple(RequestRule.read(f"{method} {path}") for method in ("POST", "GET", "DELETE"))


def _join_network(earlier: list[Data], later: list[Data], key: str) -> list[Data]:
    from immure.policy.sections import host_joins

    return host_joins.join_grants(earlier, later, key)


NETWORK = Key(network_widens, network_beneath, _join_network, root_only=network_beneath)


class SandboxSection(PolicySection, frozen=True):
    """A policy or an MCP server, either of which has the grants of a sandbox."""

    @classmethod
    def join(cls, earlier: Data, later: Data, key: str) -> Data:
        from immure.policy.sections import file_joins

        return file_joins.settle(earlier, later, super().join(earlier, later, key), key)


def _command_within(pair: "Pair[Server]") -> Iterator[str]:
    if (pair.new.command, pair.new.image) != (pair.old.command, pair.old.image):
        yield f"in {pair.comparison.old_name} this server has another command or image"


def _url_within(pair: "Pair[Server]") -> Iterator[str]:
    if pair.new.url != pair.old.url:
        yield f"in {pair.comparison.old_name} this server has another URL"


def _labels_widen(pair: "Pair[Server]") -> Iterator[str | Finding]:
    if "private" in pair.new.labels and "private" not in pair.old.labels:
        yield f"the server {pair.subject} now accepts private data"
    yield from keys.removed("the server {subject} is no longer labelled {item}")(pair)


class Server(SandboxSection, frozen=True):
    """A command and the grants of the sandbox that it runs in, or else a URL. Its tools are granted under `[tools]`."""

    command: Annotated[
        Argv, Key("A server with another command counts as a new one.", _command_within, joins.require_equal)
    ] = ()
    url: Annotated[
        ServerUrl | None, Key("A server with another URL counts as a new one.", _url_within, joins.require_equal)
    ] = None
    #: The secret that goes with each request to `url`.
    secret: Annotated[VariableName | None, Key(_AS_POLICY, join=joins.require_equal)] = None
    workspace: Workspace | None = None
    files: Files = Files()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    network: Annotated[tuple[NetworkGrant, ...], Key(_AS_POLICY, join=_join_network)] = ()
    secrets: Secrets = msgspec.field(default_factory=Secrets)
    image: Annotated[ImageName | None, Key(_AS_POLICY, portable="A cluster has no servers.")] = None
    workdir: Annotated[ImagePath | None, WORKDIR] = None
    user: ImageUser | None = None
    #: The URIs and the names that the client may read. `*` stands for any text.
    resources: Annotated[tuple[_Wildcard, ...], _LISTED] = ()
    prompts: Annotated[tuple[_Wildcard, ...], _LISTED] = ()
    #: What the server may request of the client.
    may_ask: Annotated[tuple[Asking, ...], _LISTED] = ()
    #: The labels that a task gains from anything that this server returns.
    labels: Annotated[Labels, Key(_labels_widen, keys.removed("in {outer} it is labelled `{item}`"))] = ()
    #: The labels that its resources, prompts and requests accept. Each tool has its own.
    accepts: Annotated[Labels, _LISTED] = ()

    compared_elsewhere = _AS_POLICY
    report_order = ("command", "resources", "prompts", "may_ask", "accepts")

    def __post_init__(self) -> None:
        if self.url:
            for key in ("command", "workspace", "files", "env", "image", "workdir", "user"):
                if getattr(self, key) not in ((), None, Files(), Env()):
                    raise ValueError(f"`{key}` is for a server that runs here, so it does not go with `url`")
            return
        if not self.command or not self.command[0]:
            raise ValueError('`command` is a program and its arguments, as in ["mcp-server-git"]; or give a `url`')
        if self.secret:
            raise ValueError("`secret` goes with `url`; a command gets one through an entry of its `network`")
        if self.files.home or self.files.cache:
            raise ValueError("a server has no kept home or cache; grant it a folder with `files.write`")


class Servers(Table[Server]):
    section = Server
    most = 50
    read_name = staticmethod(read_name)


def _servers_widen(pair: "Pair[Any]") -> Iterator[str | Finding]:
    for name, server in pair.new.mcp.items():
        if name not in pair.old.mcp or pair.old.mcp[name].command != server.command:
            yield f"the server {name} is new, or has another command"
            continue
        if pair.old.mcp[name].url != server.url:
            yield f"the server {name} has another URL"
            continue
        new = pair.new.of_server(name)
        old = pair.old.of_server(name)
        for found in keys.findings(Pair(msgspec.structs.replace(pair.comparison, new=new, old=old), new, old)):
            yield f"for the server {name}, {found.message}"
        yield from pair.descend(server, pair.old.mcp[name], f".{name}", name)


def _servers_within(pair: "Pair[Any]") -> Iterator[Finding]:
    """Compare each server with the outer policy's. One that it does not list may run, but may only offer tools."""
    for name, server in pair.new.mcp.items():
        outer = pair.old.mcp.get(name) or Server(server.command, server.url, image=server.image)
        yield from pair.descend(server, outer, f".{name}", name)


def _other_servers(pair: "Pair[Any]") -> list[Finding]:
    repeatable = pair.old.mcp if pair.comparison.may_repeat else {}
    return [pair.defines("a server", f".{name}") for name, each in pair.new.mcp.items() if repeatable.get(name) != each]


SERVERS = Key(_servers_widen, _servers_within, portable=keys.node_state, root_only=_other_servers)

_IN_SANDBOX = "Whatever these tools do in the sandbox passes the outer policy."
_BUILT_IN_TOOLS = Key(keys.added("the gateway now offers {item}"), _IN_SANDBOX, joins.common)


class Gateway(PolicySection, frozen=True):
    #: The gateway's built-in tools, which work in the policy's own sandbox.
    tools: Annotated[tuple[SandboxTool, ...], _BUILT_IN_TOOLS] = get_args(SandboxTool)
