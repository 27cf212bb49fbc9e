"""`rules`: files of Cedar policies, and the schema that they are written against."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Self, get_args

import msgspec

from immure.errors import PolicyError
from immure.policy import document
from immure.policy.sections.tools import Operation
from immure.policy.values import HostPath

TOOL_OPERATIONS: tuple[str, ...] = get_args(Operation)
TIME_FIELDS = ("year", "month", "day", "weekday", "hour", "minute", "epoch")

# Cedar's parser recurses, and past some depth takes the whole process down.
_DEEPEST, _MAX_TOKENS = 30, 1500
_TOKEN = r'(?s)//[^\n]*|"(?:[^"\\]|\\.)*"|\w+|\S'


class Action(msgspec.Struct, frozen=True):
    """What Cedar rules can see of one operation."""

    #: The entity type of its resource.
    resource: str
    #: The context field that holds the resource entity's id. If None, the id is the request's `resource`.
    named_by: str | None = None
    #: Its context beyond `labels` and `time`, with Cedar's types.
    context: Mapping[str, str] = {}


_AT_A_HOST = {"host": "String", "port": "Long"}
_AT_A_REPOSITORY = {**_AT_A_HOST, "user": "String", "repository": "String"}
_AS_A_USER = {"user": "String", "uid": "Long"}
_IN_MEMORY = {"namespace": "String", "key": "String"}
_AT_A_SERVER = {"server": "String", "name": "String"}

#: Every operation that the gate decides. A new effect needs a row here, or any policy with rules denies it.
ACTIONS = {
    **dict.fromkeys(TOOL_OPERATIONS, Action("Tool")),
    "network.connect": Action("Host", "host", _AT_A_HOST),
    "network.request": Action(
        "Host", "host", {**_AT_A_HOST, "request": "{method: String, path: String, query: String}"}
    ),
    "network.accept": Action("Host", "host", _AT_A_HOST),
    "secret.lease": Action("Secret"),
    "secret.release": Action("Secret"),
    "secret.use": Action("Secret", "secret", {**_AT_A_HOST, "secret": "String"}),
    "device.token": Action("Client"),
    "image.load": Action("Image"),
    "sandbox.start": Action("Wall"),
    **dict.fromkeys(("sandbox.checkpoint", "sandbox.rollback", "sandbox.fork", "sandbox.save"), Action("Wall")),
    **dict.fromkeys(("command.start", "code.run"), Action("Command", "command", {"command": "String", **_AS_A_USER})),
    **{f"workspace.{name}": Action("File", "path", {"path": "String"}) for name in ("apply", "undo", "discard")},
    **{
        f"files.{name}": Action("File", "path", {"path": "String", **_AS_A_USER})
        for name in ("read", "write", "list", "stat", "remove")
    },
    **dict.fromkeys(("memory.read", "memory.write"), Action("Memory", "namespace", _IN_MEMORY)),
    **dict.fromkeys(("mcp.resource", "mcp.prompt", "mcp.ask"), Action("Server", "server", _AT_A_SERVER)),
    "git.config": Action("File"),
    "git.sign": Action("Key", "key", {"key": "String", "kind": "String"}),
    "ssh.fetch": Action("Host", "host", _AT_A_REPOSITORY),
    "ssh.push": Action("Host", "host", {**_AT_A_REPOSITORY, "ref": "String", "deletes": "Bool"}),
    "task.delegate": Action("Task"),
    "task.widen": Action("Host"),
}


def schema(argument_types: Mapping[str, str]) -> str:
    """Return the schema, in Cedar's own syntax. `argument_types` are those of the tools' arguments."""
    arguments = ", ".join(f'"{name}"?: {kind}' for name, kind in argument_types.items())
    shared = {"labels": "Set<String>", "time": f"{{{', '.join(f'{name}: Long' for name in TIME_FIELDS)}}}"}
    lines = [f"entity Agent, {', '.join(sorted({action.resource for action in ACTIONS.values()}))};"]
    for name, action in ACTIONS.items():
        fields = {**shared, **action.context, **({"args": f"{{{arguments}}}"} if name in TOOL_OPERATIONS else {})}
        context = ", ".join(f"{field}: {kind}" for field, kind in fields.items())
        applies = f"principal: Agent, resource: {action.resource}, context: {{{context}}}"
        lines.append(f'action "{name}" appliesTo {{{applies}}};')
    return "\n".join(lines)


def require_cedar_files(names: object, known: Collection[str], base: str, origin: str) -> None:
    """Refuse `rules` entries that are neither `.cedar` files nor in `known`.

    Call this before reading a policy that a model may have written. An error in a rules file quotes that file, so
    the model could otherwise read any file on the host.
    """
    for number, name in enumerate(names if isinstance(names, list | tuple) else ()):
        try:
            path = HostPath.read(name, base)
        except ValueError:  # Reading the policy reports this error.
            continue
        if path not in known and not (os.path.realpath(path).endswith(".cedar") and os.path.isfile(path)):
            raise PolicyError(
                f"{origin}: rules[{number}]: {path} is not a `.cedar` file, and only a root task can name another kind"
            )


def without_layout(rule: str) -> str:
    """Return a rule's text without comments and white space, so that two that say the same are equal."""
    return "".join(token for token in re.findall(_TOKEN, rule) if not token.startswith("//"))


class RuleFile(str):
    """The path of a rules file. `text` is the file's content at the time when the policy was read."""

    takes_base = True
    text: str

    @classmethod
    def read(cls, value: object, base: str) -> Self:
        file = cls(HostPath.read(value, base))
        try:
            file.text = document.read_text(file, "rules")
        except PolicyError as error:
            raise ValueError(f"{error.message}; {error.fix}" if error.fix else error.message) from None
        if not file.text.strip():  # Perhaps a failed copy. An empty file would look like protection and be none.
            raise ValueError(f"{file} is empty; if it is meant to have no rules, say so in a `//` comment")
        return file

    @property
    def digest(self) -> str:
        import hashlib

        return hashlib.sha256(self.text.encode()).hexdigest()

    def statements(self) -> list[tuple[int, str]]:
        """Each rule, and the line on which it starts."""
        found, start, depth, count, line, counted = [], 0, 0, 0, 1, 0
        for token in re.finditer(_TOKEN, self.text):
            if token[0].startswith("//"):
                continue
            if not count:
                start = token.start()
                line = line + self.text.count("\n", counted, start)
                counted = start
            count += 1
            depth += (token[0] in ("(", "[", "{", "if")) - (token[0] in (")", "]", "}"))
            if depth > _DEEPEST or count > _MAX_TOKENS:
                raise PolicyError(f"{self}: line {line}: the rule is too long or nested too deeply", fix="split it")
            if token[0] == ";":
                found.append((line, self.text[start : token.end()]))
                depth = count = 0
        if count:
            raise PolicyError(
                f"{self}: line {line}: the rule does not end with `;`", fix=document.stray_in(self.text[start:])
            )
        return found
