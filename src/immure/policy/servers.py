"""`[mcp]` and `[gateway]`: the servers that `immure mcp` fronts, and its own tools."""

import re
from typing import Annotated, Literal, get_args

import msgspec

from immure.policy.image import ImageName, ImagePath, ImageUser
from immure.policy.network import NetworkGrant
from immure.policy.schema import Section
from immure.policy.secrets import Argv, Secrets
from immure.policy.sections import Env, Files, Limits, Workspace
from immure.policy.values import Labels, Table

#: Between a server's name and that of its tool or prompt.
JOINT = "__"

SandboxTool = Literal["run_command", "run_python", "read_file", "write_file", "list_files"]
Asking = Literal["sampling", "roots", "elicitation"]

_Wildcard = Annotated[str, msgspec.Meta(min_length=1, max_length=2000)]


def read_name(value: object) -> str:
    if not isinstance(value, str) or len(value) > 40 or not re.fullmatch(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*", value):
        expected = "use up to 40 letters, digits and dashes, with single underscores between them"
        raise ValueError(f"{str(value)[:200]!r} is not a server's name: {expected}")
    return value


class Server(Section, frozen=True):
    """A command, and the grants of the sandbox that it runs in. Its tools are granted under `[tools]`."""

    command: Argv
    workspace: Workspace | None = None
    files: Files = Files()
    env: Env = msgspec.field(default_factory=Env)
    limits: Limits = Limits()
    network: tuple[NetworkGrant, ...] = ()
    secrets: Secrets = msgspec.field(default_factory=Secrets)
    image: ImageName | None = None
    workdir: ImagePath | None = None
    user: ImageUser | None = None
    #: The URIs and the names that the client may read. `*` stands for any text.
    resources: tuple[_Wildcard, ...] = ()
    prompts: tuple[_Wildcard, ...] = ()
    #: What the server may request of the client.
    may_ask: tuple[Asking, ...] = ()
    #: Of all that it says.
    labels: Labels = ()
    #: For its resources, prompts and requests. Each tool has its own.
    accepts: Labels = ()

    def __post_init__(self) -> None:
        if not self.command or not self.command[0]:
            raise ValueError('`command` is a program and its arguments, as in ["mcp-server-git"]')
        if self.files.home:
            raise ValueError("a server has no kept home; grant it a folder with `files.write`")


class Servers(Table[Server]):
    section, most, read_name = Server, 50, staticmethod(read_name)


class Gateway(Section, frozen=True):
    #: Those that work in the policy's own sandbox.
    tools: tuple[SandboxTool, ...] = get_args(SandboxTool)
