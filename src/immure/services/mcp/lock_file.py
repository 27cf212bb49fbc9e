"""The lock file: each server's command or URL and each tool's definition, as a person last accepted them."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Iterator

import msgspec

from immure.errors import ImmureError, PolicyError
from immure.policy import document
from immure.policy.sections.servers import Server
from immure.services.mcp import rpc
from immure.services.mcp.rpc import Message
from immure.state import store

FORMAT_VERSION = 1

#: The fields of a tool's definition that reach the model or the user. All others are dropped.
_DEFINITION: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("title", "description"), str),
    **dict.fromkeys(("inputSchema", "outputSchema", "annotations"), dict),
}


class _Schema(msgspec.Struct):
    type: str | list[str] = ""
    properties: dict[str, Message | bool] = {}
    required: list[str] = []


class _Hints(msgspec.Struct, rename="camel"):
    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class _Tool(msgspec.Struct, rename="camel"):
    input_schema: _Schema
    output_schema: _Schema | None = None
    annotations: _Hints | None = None


class Pinned(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    command: tuple[str, ...]
    tools: dict[str, Message]
    image: str | None = None
    #: Set for a remote server, whose `command` is empty.
    url: str | None = None

    def starts_like(self, server: Server) -> bool:
        return (self.command, self.image, self.url) == (server.command, server.image, server.url)


class _Lock(msgspec.Struct, forbid_unknown_fields=True):
    version: int
    servers: dict[str, Pinned]


def definitions(listed: Iterable[Message]) -> dict[str, Message]:
    """Index tools by name. Leave out repeated names, and tools that would make a client refuse the whole list."""
    found: dict[str, list[Message]] = {}
    for tool in listed:
        if isinstance(name := tool.get("name"), str) and re.fullmatch(r"[A-Za-z0-9_.-]{1,128}", name):
            found.setdefault(name, []).append(rpc.only(tool, _DEFINITION))
    return {name: first for name, (first, *others) in found.items() if not others and _is_well_formed(first)}


def _is_well_formed(tool: Message) -> bool:
    try:
        return msgspec.convert(tool, _Tool).input_schema.type == "object"
    except msgspec.ValidationError:
        return False


def of(server: Server, listed: Iterable[Message]) -> Pinned:
    return Pinned(
        server.command, definitions(listed), server.image and str(server.image), server.url and str(server.url)
    )


def load(path: str) -> dict[str, Pinned]:
    if not os.path.lexists(path):
        return {}
    fix = "restore it, or remove it and run `immure mcp --pin`"
    try:
        data = json.loads(document.read_text(path, "lock file"))
        if isinstance(data, dict) and type(version := data.get("version")) is int and version != FORMAT_VERSION:
            raise PolicyError(
                f"{path}: this release reads version {FORMAT_VERSION}, not {version}", fix="upgrade immure"
            )
        return msgspec.convert(data, _Lock).servers
    except (ValueError, RecursionError) as error:
        raise PolicyError(f"{path}: not a lock file: {error}", fix=fix) from None


def save(path: str, servers: dict[str, Pinned]) -> None:
    content = _text(_Lock(FORMAT_VERSION, servers)).encode()
    if len(content) > document.MAX_BYTES:
        raise ImmureError(
            f"{path} would pass {document.MAX_BYTES >> 20} MiB", fix="front fewer servers with one policy"
        )
    try:
        store.write(os.path.realpath(path), content, durable=False, mode=0o666)
    # Drop the suggested fix: it is about the state folder, and the lock file is not kept there.
    except ImmureError as error:
        raise ImmureError(error.message) from None


def _text(value: object) -> str:
    """Encode JSON in ASCII, so that a reader sees every invisible character."""
    return json.dumps(msgspec.to_builtins(value), indent=2, sort_keys=True) + "\n"


def differences(name: str, old: Pinned | None, new: Pinned | None) -> Iterator[str]:
    """Yield the lines that show a person how a server's pin has changed."""
    before, after = (rpc.table(msgspec.to_builtins(each or {"tools": {}})) for each in (old, new))
    parts = [
        (f"the {key} of {name}", before.get(key) or None, after.get(key) or None) for key in ("command", "image", "url")
    ]
    tools = dict.fromkeys([*after["tools"], *before["tools"]])
    parts += [(f"{name}__{tool}", before["tools"].get(tool), after["tools"].get(tool)) for tool in tools]
    for what, was, now in parts:
        if was is not None and now is None:
            yield f"{what} is gone"
        elif was != now:
            yield f"{what} is new" if was is None else f"{what} has changed"
            old_lines = [] if was is None else _text(was).splitlines()
            lines = list(difflib.unified_diff(old_lines, _text(now).splitlines(), lineterm="", n=1))[2:]
            yield from (f"  {line}" for line in lines if not line.startswith("@@"))
