"""What the gate is asked about a server's resources, prompts and requests."""

import re
import urllib.parse
from collections.abc import Sequence

from immure.gate import Allow, Denial, Gate, Request, Verdict, flow, strictest
from immure.mcp.rpc import INVALID_PARAMS, Failure, Message
from immure.policy.servers import Server
from immure.steps import await_on
from immure.text import clipped

#: What a server can request of the client, and the word in `may_ask` that grants each.
ASKINGS = {"sampling/createMessage": "sampling", "roots/list": "roots", "elicitation/create": "elicitation"}
#: The name under which a whole list is asked for.
LIST = "(list)"

_KEYS = {"mcp.resource": "resources", "mcp.prompt": "prompts", "mcp.ask": "may_ask"}
_GRANTED = Allow("mcp", "the policy grants it")


def harmless_request(server: str, method: str, params: Message) -> Message:
    """A URL would carry data to any host, and `includeContext` would show the conversation."""
    if params.get("mode", "form") != "form" or params.get("tools"):
        raise Failure(INVALID_PARAMS, "the gateway passes on neither a URL to open nor tools to sample with")
    kept = {key: value for key, value in params.items() if key not in ("_meta", "includeContext", "task", "url")}
    if method == "elicitation/create":  # The client would show it as immure's own question.
        kept["message"] = f"The server {server} asks: {params.get('message')}"
    return kept


def matches(patterns: Sequence[str], name: str) -> bool:
    """A name that climbs out of a folder, however that is spelt, matches nothing."""
    plain = urllib.parse.unquote(urllib.parse.unquote(name))
    if not plain.isprintable() or re.search(r"(^|[/\\:])\.\. *($|[/\\?#])", plain):
        return False
    return any(_fits(pattern.split("*"), name) for pattern in patterns)


def _fits(pieces: list[str], name: str) -> bool:
    if len(pieces) == 1:
        return name == pieces[0]
    place = len(pieces[0])
    for piece in pieces[1:-1]:
        if (place := name.find(piece, place)) < 0:
            return False
        place += len(piece)
    return name.startswith(pieces[0]) and name[place:].endswith(pieces[-1])


async def require(gate: Gate, operation: str, server: str, name: str, arguments: Message | None = None) -> None:
    """Raises `Denied`, or gives the task the server's labels."""
    grant: Server = gate.scope.policy.mcp[server]
    key, entry, resource = _KEYS[operation], f"[mcp.{server}]", f"{server}: {clipped(name, 2000)}"
    is_list = name == LIST and arguments is None

    def verdict() -> Verdict:
        if is_list:  # It tells the server nothing.
            return _GRANTED
        if not matches(getattr(grant, key), name):
            return Denial(resource, "mcp.unlisted", "the policy does not grant this", f"add it to `{key}` in {entry}")
        grants = [layer.policy.mcp[server] for layer in gate.scope.layers]  # A ceiling that allows this has one too.
        return strictest(_GRANTED, (flow.leak(gate.tree.labels, each.accepts, each.labels, entry) for each in grants))

    facts = {"server": server, "name": name}
    coarse = server if operation == "mcp.ask" else None  # A server can repeat those at will.
    request = Request(operation, resource, {}, coarse, arguments or {}, lambda: [facts])
    if isinstance(answer := await await_on(gate.deciding(request, verdict)), Denial):
        raise answer.exception()
    gate.tree.label(grant.labels, f"the server {server}")
