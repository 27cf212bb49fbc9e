"""What the client is offered, and the way of each request through the gate to its tool or server."""

import asyncio
import json
from collections.abc import Awaitable, Callable

import msgspec

from immure.api.lifetime import Lifetime
from immure.api.result import Notice
from immure.api.sites import Site
from immure.api.things import in_a_thread
from immure.errors import Denied, ImmureError
from immure.mcp import permits, pins, rpc
from immure.mcp.own import OwnTools
from immure.mcp.rpc import Failure, Message
from immure.mcp.upstream import Caller, Down, Upstream
from immure.policy.servers import JOINT
from immure.steps import await_on
from immure.text import clipped
from immure.tools.calls import Call

_Kinds = dict[str, type | tuple[type, ...]]

#: Seconds for which a list of tools waits for a slow server.
_LIST_PATIENCE = 20
_ABOUT: _Kinds = dict.fromkeys(("name", "title", "description", "mimeType"), str)
#: For each list: the key of its items, the gate's operation, and the field that names one.
_LISTS = {
    "resources": ("resources", "mcp.resource", "uri"),
    "resources/templates": ("resourceTemplates", "mcp.resource", "uriTemplate"),
    "prompts": ("prompts", "mcp.prompt", "name"),
}


class Gateway:
    def __init__(self, task: Lifetime, pinned: dict[str, pins.Pinned], say: Callable[[str], None]) -> None:
        self._task, self._pinned, self._say = task, pinned, say
        self._own = OwnTools(task)
        self._devices = {name: site for site in task.sites for name in site.offers}
        self._owner = task.tool_owner()
        #: Set by the client's side: to say that the tools may have changed, and to ask outside any call.
        self.on_change: Callable[[], None] = lambda: None
        self.idle_caller: Caller | None = None
        self._told: set[Notice] = set()
        self._accepted: dict[str, tuple[list[Message], dict[str, Message]]] = {}
        self._servers: dict[str, Upstream] = {}
        for name, server in task.policy.mcp.items():
            if name in pinned and pinned[name].starts_like(server):
                self._servers[name] = Upstream(task, name, say, self._relay, lambda: self.on_change())
            else:
                self._withhold(f"the server {name}", "has another command" if name in pinned else "is new")
        self.methods: dict[str, Callable[[Message, Caller], Awaitable[Message]]] = {
            "tools/list": self.list_tools,
            "tools/call": self._call_tool,
            "resources/list": lambda *_: self._list("resources"),
            "resources/templates/list": lambda *_: self._list("resources/templates"),
            "resources/read": self._read_resource,
            "prompts/list": lambda *_: self._list("prompts"),
            "prompts/get": self._get_prompt,
        }

    def offers(self) -> list[str]:
        grants = self._task.policy.mcp.values()
        return ["tools", *(kind for kind in ("resources", "prompts") if any(getattr(each, kind) for each in grants))]

    @property
    def may_ask(self) -> bool:
        return any(each.grant.may_ask for each in self._servers.values())

    def _withhold(self, what: str, why: str) -> None:
        self._tell(
            Notice("withheld", what, f"{why}, and is withheld until a person accepts it with `immure mcp --pin`")
        )

    def _tell(self, notice: Notice) -> None:
        if notice not in self._told:
            self._told.add(notice)
            self._task.notify(notice, aloud=False)
            self._say(str(notice))

    async def _tools_of(self, server: Upstream, *, afresh: bool = False) -> dict[str, Message]:
        """Those that are granted, and are as they were pinned."""
        listed = await server.tools(afresh=afresh)
        if self._accepted.get(server.name, (None,))[0] is not listed:
            accepted, pinned = {}, self._pinned[server.name].tools
            for short, definition in pins.definitions(listed).items():
                if (name := f"{server.name}{JOINT}{short}") not in self._task.policy.tools:
                    continue
                if definition == pinned.get(short):
                    accepted[name] = {**pinned[short], "name": name}
                else:
                    self._withhold(f"the tool {name}", "has changed" if short in pinned else "is new")
            self._accepted[server.name] = listed, accepted
        return self._accepted[server.name][1]

    async def list_tools(self, *_: object) -> Message:
        async def of(server: Upstream) -> list[Message]:
            try:
                async with asyncio.timeout(_LIST_PATIENCE):
                    return list((await self._tools_of(server, afresh=True)).values())
            except TimeoutError:
                server.announce_when_started()
                return []
            except Down:
                return []

        found = await asyncio.gather(*map(of, self._servers.values()))
        return {
            "tools": [
                *(each.definition for each in self._own.table.values()),
                *(_definition(name, site) for name, site in self._devices.items()),
                *(each for some in found for each in some),
            ]
        }

    async def _call_tool(self, params: Message, caller: Caller) -> Message:
        name, arguments = _text(params, "name"), _arguments(params)
        try:
            self._task.require_running()
            if name in self._own.table:
                return await self._call_own(name, arguments)
            if name in self._devices:
                return await self._gated(name, arguments, lambda checked: self._call_device(name, checked))
            return await self._call_fronted(clipped(name, 200) or "?", arguments, caller)
        except Denied as denied:
            return rpc.text_result(_explained(denied), is_error=True)
        except (ImmureError, Failure) as error:
            return rpc.text_result(error.message, is_error=True)

    async def _call_own(self, name: str, arguments: Message) -> Message:
        """What it does passes the gate in any case. A `[tools]` entry under its name can only add to that."""
        if not any(name in layer.policy.tools for layer in self._task.scope.layers):
            return await self._own.call(name, arguments)
        return await self._gated(name, arguments, lambda checked: self._own.call(name, checked))

    async def _call_device(self, name: str, arguments: Message) -> Message:
        outcome = await in_a_thread(lambda gone: self._devices[name].call(name, arguments, gone))
        return rpc.text_result(json.dumps(msgspec.to_builtins(outcome)), is_error=outcome.status != "confirmed")

    async def _call_fronted(self, name: str, arguments: Message, caller: Caller) -> Message:
        prefix, _, short = name.partition(JOINT)

        async def offering() -> Upstream:
            if (server := self._servers.get(prefix)) and name in await self._tools_of(server):
                return server
            self._task.note("tool.withheld", name)
            raise Down(f"{name} is not available: it is gone, or is new or changed and waits for a person to accept it")

        if name in self._task.policy.tools:
            await offering()

        async def forward(checked: Message) -> Message:
            server = await offering()  # Again: a question may have taken long.
            result = await server.call("tools/call", {"name": short, "arguments": checked}, caller)
            return {"content": [], **rpc.only(result, {"content": list, "structuredContent": object, "isError": bool})}

        return await self._gated(name, arguments, forward)

    async def _gated(self, name: str, arguments: Message, run: Callable[[Message], Awaitable[Message]]) -> Message:
        call = Call(self._owner, name, arguments, ())
        call.begin(await await_on(self._task.gate.deciding(call.request, call.verdict, call.charge)))
        try:
            result = await run(call.values)
        except BaseException as error:
            call.end(error)
            raise
        if not result.get("isError"):
            call.took([result.get("structuredContent"), *(rpc.table(each).get("text") for each in result["content"])])
        call.end(None)
        return result

    async def _list(self, kind: str) -> Message:
        key, operation, named_by = _LISTS[kind]

        async def of(server: Upstream) -> list[Message]:
            if not (patterns := getattr(server.grant, kind.partition("/")[0])):
                return []
            try:
                await permits.require(self._task.gate, operation, server.name, permits.LIST)
                listed = await server.listed(kind, key)
            except (Down, Denied):
                return []
            known = [rpc.only(each, _ABOUT | {named_by: str}) | _prompt_arguments(each) for each in listed]
            granted = [
                each
                for each in known
                if {"name", named_by} <= each.keys() and permits.matches(patterns, each[named_by])
            ]
            return [each | {"name": f"{server.name}{JOINT}{each['name']}"} for each in granted]

        return {key: [each for some in await asyncio.gather(*map(of, self._servers.values())) for each in some]}

    async def _read_resource(self, params: Message, caller: Caller) -> Message:
        """From the first server whose grant covers it. No other is shown the URI."""
        uri, servers = _text(params, "uri"), list(self._servers.values())
        server = next(
            (each for each in (*(s for s in servers if permits.matches(s.grant.resources, uri)), *servers)), None
        )
        result = await self._fetch(server, "mcp.resource", uri, "resources/read", {"uri": uri}, caller)
        return {"contents": [], **rpc.only(result, {"contents": list})}

    async def _get_prompt(self, params: Message, caller: Caller) -> Message:
        prefix, _, short = _text(params, "name").partition(JOINT)
        asked = {"name": short, "arguments": _arguments(params)}
        result = await self._fetch(self._servers.get(prefix), "mcp.prompt", short, "prompts/get", asked, caller)
        return {"messages": [], **rpc.only(result, {"messages": list, "description": str})}

    async def _fetch(
        self, server: Upstream | None, operation: str, name: str, method: str, params: Message, caller: Caller
    ) -> Message:
        if server is None:
            raise Failure(rpc.INVALID_PARAMS, "no server offers that")
        try:
            await permits.require(self._task.gate, operation, server.name, name, params)
            return await server.call(method, params, caller)
        except Denied as denied:
            raise Failure(rpc.INVALID_PARAMS, _explained(denied)) from None
        except ImmureError as error:
            raise Failure(rpc.INTERNAL_ERROR, error.message) from None

    async def _relay(self, server: Upstream, method: str, params: Message, caller: Caller | None) -> Message:
        # Not through the gate, where a server's refusals would count towards the whole task's quarantine.
        if permits.ASKINGS.get(method) not in server.grant.may_ask:
            self._tell(
                Notice("refused", f"the server {server.name}", "asked the client for what `may_ask` does not list")
            )
            raise Failure(rpc.NO_SUCH_METHOD, "the policy's `may_ask` does not grant that")
        params = permits.harmless_request(server.name, method, params)
        try:
            await permits.require(self._task.gate, "mcp.ask", server.name, permits.ASKINGS[method], params)
        except Denied as denied:
            raise Failure(rpc.INVALID_REQUEST, _explained(denied)) from None
        if not (caller := caller or self.idle_caller):
            raise Failure(rpc.INVALID_REQUEST, "this client can be asked only during a call")
        return {key: value for key, value in (await caller.ask(method, params)).items() if key != "_meta"}

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers.values()))


def _prompt_arguments(prompt: Message) -> Message:
    """One of the wrong shape would make a client refuse the whole list."""
    given = prompt["arguments"] if isinstance(prompt.get("arguments"), list) else []
    known = [rpc.only(rpc.table(each), _ABOUT | {"required": bool}) for each in given]
    return {"arguments": [each for each in known if "name" in each]} if given else {}


def _explained(denied: Denied) -> str:
    """For a model, which should neither try again nor look for a way round."""
    advice = "Do without it, or tell the user" + (f", who can {denied.fix}" if denied.fix else "")
    return f"Denied by the policy ({denied.rule}): {denied.message}. {advice}."


def _definition(name: str, site: Site) -> Message:
    return {"name": name, "description": site.offers[name].description, "inputSchema": site.offers[name].schema}


def _text(params: Message, key: str) -> str:
    if not isinstance(value := params.get(key), str):
        raise Failure(rpc.INVALID_PARAMS, f"`{key}` must be a string")
    return value


def _arguments(params: Message) -> Message:
    if not isinstance(arguments := params.get("arguments"), dict | None):
        raise Failure(rpc.INVALID_PARAMS, "`arguments` must be an object")
    return arguments or {}
