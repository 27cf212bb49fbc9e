"""Draft a policy from a client's `mcpServers`. It copies no variable's value, and grants no host."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from immure.errors import PolicyError
from immure.mcp import rpc
from immure.mcp.rpc import Message
from immure.policy import document
from immure.policy.servers import JOINT
from immure.text import clipped, harmless

_STRING = r'"(?:[^"\\]|\\.)*"'
_SECRET_FLAG = re.compile(r"-.*(token|key|secret|password).*", re.IGNORECASE)
_LEFT_OUT = "LEFT_OUT"


class Found(NamedTuple):
    #: Empty for a server that is reached by a URL.
    command: list[str]
    variables: list[str]
    #: The files and folders that its command names.
    paths: list[str]

    def section(self) -> dict[str, Any]:
        return {"command": self.command, "files": {"read": self.paths}}


def read(path: str) -> dict[str, Found]:
    text = document.read_text(path, "settings file")
    # Editors allow comments and trailing commas.
    bare = re.sub(
        rf"({_STRING})|//[^\n]*|/\*.*?(?:\*/|\Z)",
        lambda part: part[1] or "\n" * part[0].count("\n"),
        text,
        flags=re.DOTALL,
    )
    try:
        data = json.loads(re.sub(rf"({_STRING})|,(?=\s*[}}\]])", lambda part: part[1] or "", bare))
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: not valid JSON: {error}", fix=document.stray_in(text)) from None
    top = rpc.table(data)
    listed = rpc.table(top.get("mcpServers") or top.get("servers") or rpc.table(top.get("mcp")).get("servers"))
    found: dict[str, Found] = {}
    for name, server in listed.items():
        if not rpc.table(server).get("disabled"):
            found[_name(name, found)] = _server(rpc.table(server), f"{path}: {clipped(name, 80)}")
    if not found:
        raise PolicyError(f"{path} has no server under `mcpServers`")
    return found


def _name(given: str, taken: Mapping[str, object]) -> str:
    name = stem = re.sub(r"[^A-Za-z0-9-]+", "_", given)[:30].strip("_") or "server"
    for number in range(2, len(taken) + 2):
        name = f"{stem}-{number}" if name in taken else name
    return name


def _server(server: Message, where: str) -> Found:
    if "command" not in server and any(key.lower().endswith("url") for key in server):
        return Found([], [], [])
    program, arguments = server.get("command"), server.get("args") or []
    if not (program and isinstance(arguments, list) and all(isinstance(each, str) for each in (program, *arguments))):
        raise PolicyError(f"{where}: expected a `command` in quotes, and `args` as a list of strings")
    command = list(_without_secrets([program, *arguments]))
    named = [word.rpartition("=")[2] for word in command]
    paths = [word for word in named if os.path.isabs(word) and os.path.exists(word)]
    return Found(command, list(rpc.table(server.get("env"))), list(dict.fromkeys(paths)))


def _without_secrets(command: list[str]) -> Iterator[str]:
    for before, word in zip(["", *command], command, strict=False):
        flag, equals, _ = word.partition("=")
        if equals and _SECRET_FLAG.fullmatch(flag):
            yield f"{flag}={_LEFT_OUT}"
        elif "=" not in before and _SECRET_FLAG.fullmatch(before) and not word.startswith("-"):
            yield _LEFT_OUT
        else:
            yield re.sub(r"(://[^/:@]*:)[^/@]+@", rf"\1{_LEFT_OUT}@", os.path.expanduser(word))


def policy(found: Mapping[str, Found], tools: Mapping[str, Mapping[str, Message]]) -> str:
    """`tools` has those of each server that started."""
    lines = [
        "# A draft. Read it, grant what each server needs, and then run `immure mcp -p THIS_FILE --pin`.",
        "version = 1",
    ]
    for name, server in found.items():
        if not server.command:
            lines += ["", f"# {name} is reached by a URL. Only a server that runs as a command can be fronted."]
            continue
        lines += ["", *_section(name, server)]
        if name not in tools:
            lines.append("# It did not start with these grants. Once it does, `--pin` suggests entries for its tools.")
        lines += [line for tool, definition in tools.get(name, {}).items() for line in grant(name, tool, definition)]
    return "\n".join(lines) + "\n"


def _section(name: str, server: Found) -> Iterator[str]:
    yield f"[mcp.{name}]"
    yield f"command = {_quoted(server.command)}" + "  # What looked like a secret is left out." * (
        _LEFT_OUT in str(server.command)
    )
    if server.paths:
        yield f"files.read = {_quoted(server.paths)}  # Move to `files.write` what it must change."
    yield '# network = [{ host = "api.example.com" }]'
    for variable in (harmless(each) for each in server.variables):
        yield f'# It had ${variable}. If that is a credential, add `secret = "{variable}"` to its host, and:'
        yield f'# secrets.{variable}.from = "env:{variable}"'
        yield f'# Otherwise: env.set.{variable} = "..."'


def grant(server: str, tool: str, definition: Message) -> list[str]:
    """The most cautious entry that lets the tool be used. A server's hints are its own claims."""
    hints = rpc.table(definition.get("annotations"))
    claim = "  # The server says that it only reads." * (hints.get("readOnlyHint") is True)
    name = f"{server}{JOINT}{tool}"
    return ["", f"[tools.{_quoted(name) if '.' in name else name}]", f'operation = "write"{claim}', "ask = true"] * (
        len(name) <= 128
    )


def _quoted(value: str | list[str]) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    escaped = (
        f"\\{char}" if char in '"\\' else char if char.isprintable() else f"\\U{ord(char):08x}" for char in value
    )
    return f'"{"".join(escaped)}"'
