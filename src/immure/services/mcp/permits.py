"""Ask the gate about an MCP server's resources and prompts, and about the server's own requests to the client."""

import fnmatch
import re
import urllib.parse
from collections.abc import Sequence

from immure.gate import Allow, Denial, Gate, Request, Verdict, flow, strictest
from immure.policy.sections.servers import Server
from immure.services.mcp.rpc import INVALID_PARAMS, Message, RpcError
from immure.steps import await_on
from immure.text import clipped

#: What a server can request of the client, and the word in `may_ask` that grants each.
SERVER_REQUESTS = {"sampling/createMessage": "sampling", "roots/list": "roots", "elicitation/create": "elicitation"}
#: The name that is given to the gate when the client asks for a whole list.
LIST = "(list)"

_KEYS = {"mcp.resource": "resources", "mcp.prompt": "prompts", "mcp.ask": "may_ask"}
_GRANTED = Allow("mcp", "the policy grants it")


def sanitized_request(server: str, method: str, params: Message) -> Message:
    """Remove the unsafe parts of a server's request to the client.

    A URL could carry data to any host, and `includeContext` would show the conversation to the server.
    """
    if params.get("mode", "form") != "form" or params.get("tools"):
        raise RpcError(INVALID_PARAMS, "the gateway passes on neither a URL to open nor tools to sample with")
    kept = {key: value for key, value in params.items() if key not in ("_meta", "includeContext", "task", "url")}
    if method == "elicitation/create":  # The client would show it as immure's own question.
        kept["message"] = f"The server {server} asks: {params.get('message')}"
    return kept


def matches(patterns: Sequence[str], name: str) -> bool:
    """Return whether a name matches any pattern, in which only `*` is special. A name with a `..` part never does."""
    plain = urllib.parse.unquote(urllib.parse.unquote(name))
    if not plain.isprintable() or re.search(r"(^|[/\\:])\.\. *($|[/\\?#])", plain):
        return False
    return any(fnmatch.fnmatchcase(name, re.sub(r"[?[]", r"[\g<0>]", pattern)) for pattern in patterns)


async def require(gate: Gate, operation: str, server: str, name: str, arguments: Message | None = None) -> None:
    """Ask the gate, and raise `Denied` if it refuses. Otherwise add the server's labels to the task."""
    grant: Server = gate.scope.policy.mcp[server]
    key = _KEYS[operation]
    entry = f"[mcp.{server}]"
    resource = f"{server}: {clipped(name, 2000)}"
    is_list = name == LIST and arguments is None

    def verdict() -> Verdict:
        if is_list:  # Asking for a list tells the server nothing.
            return _GRANTED
        if not matches(getattr(grant, key), name):
            return Denial(resource, "mcp.unlisted", "the policy does not grant this", f"add it to `{key}` in {entry}")
        # Any ceiling policy that allows this server has an entry for it too.
        grants = [layer.policy.mcp[server] for layer in gate.scope.layers]
        return strictest(_GRANTED, (flow.leak(gate.tree.labels, each.accepts, each.labels, entry) for each in grants))

    facts = {"server": server, "name": name}
    coarse = server if operation == "mcp.ask" else None  # A server can repeat its requests to the client without limit.
    request = Request(operation, resource, {}, coarse, arguments or {}, lambda: [facts])
    if isinstance(answer := await await_on(gate.deciding(request, verdict)), Denial):
        raise answer.exception()
    gate.tree.label(grant.labels, f"the server {server}")
