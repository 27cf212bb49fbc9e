"""Tell a visit to a preview from a request for the server itself, and take it through the token, quotas and gate."""

import asyncio
import contextlib
import socket
import weakref
from urllib.parse import unquote

import h11
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from immure.errors import Denied, ImmureError, SandboxGone
from immure.network import publish
from immure.network.previews import Visit
from immure.network.transport.connections import Connection
from immure.runtime.features.network import Network
from immure.services import web
from immure.services.hosting.accounts import Account, Quota
from immure.services.hosting.hosted import HostedSandbox
from immure.services.hosting.service import Service
from immure.services.previews import access, names, proxy
from immure.services.previews.access import Headers
from immure.services.previews.names import Address, Site
from immure.services.web import Refusal
from immure.steps import await_on

#: The requests and WebSockets that may be open to a key's previews at once.
MAX_VISITS = 512
#: The connections that may be under way for one key. Each takes a thread, and a place in its init's queue.
MAX_DIALLING = 8

#: The ports at which E2B's SDKs expect commands and files, and the code interpreter. The server answers these itself.
_SERVERS_PORTS = (49983, 49999)
_OWN_PAGE = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}
#: These say where a request came from, so only the server may set them.
_FORWARDING = (b"host", b"forwarded", b"x-forwarded-host", b"x-forwarded-proto")
#: These address a sandbox at the server's own name, where a client may send its key as well.
_ADDRESSING = (b"e2b-sandbox-id", b"e2b-sandbox-port", b"x-api-key")
#: A response at the server's own name must never run as a page, or be kept for one: the console's login is there.
_INERT = [(b"content-security-policy", b"sandbox"), (b"cache-control", b"no-store")]
#: The only headers of such a response that are passed on. Any other might act on the server's name.
_DESCRIBING = (
    b"content-type",
    b"content-length",
    b"content-encoding",
    b"content-range",
    b"location",
    b"sec-websocket-",
)


class _Visitors:
    """What a key's visitors are using. It is apart from the key's own allowance, so they cannot lock its owner out."""

    def __init__(self, owner: Account) -> None:
        self.account = Account(owner.key)
        self.visits = Quota(MAX_VISITS, f"this key's previews may have {MAX_VISITS} requests open at once")
        self.dialling = asyncio.Semaphore(MAX_DIALLING)


class _Lifetime:
    """Ends a sandbox's visits when its wall comes down. A visitor who reads nothing would otherwise keep a place."""

    def __init__(self, hosted: HostedSandbox) -> None:
        self._is_over = asyncio.Event()

    async def close(self) -> None:
        self._is_over.set()

    async def raise_at_end(self) -> None:
        await self._is_over.wait()
        raise web.gone("it has ended, or has been paused")


class Previews:
    """An application that serves previews, and passes every other request to `app`."""

    def __init__(self, app: ASGIApp, shared: Service, site: Site) -> None:
        self._app, self._service, self._site = app, shared, site
        self._visitors = weakref.WeakKeyDictionary[Account, _Visitors]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(_in_origin_form(scope) | {"previews": self._site}, receive)
        named = self._site.address(request.headers.get("host", ""))
        address = named or _addressed_by_headers(request)
        if address and address.port not in _SERVERS_PORTS:
            await self._answer(request, send, address)
            return
        if named:
            others = [each for each in scope["headers"] if not each[0].startswith(b"e2b-sandbox-")]
            request.scope["headers"] = [(b"e2b-sandbox-id", named.sandbox.encode()), *others]
        await self._app(request.scope, receive, send)

    async def _answer(self, request: Request, send: Send, address: Address) -> None:
        try:
            hosted = self._find(address)
            if response := address.domain and access.log_in(request, hosted):
                await response(request.scope, request.receive, send)
                return
            if not (address.domain and self._is_public(hosted)):
                access.require_token(request, hosted)
            if request.method == "CONNECT" or not request.scope["raw_path"].startswith(b"/"):
                raise Refusal(400, "a preview takes only requests for a path")
            await self._visit(request, send, hosted, address)
        except (*web.EXPECTED, h11.ProtocolError) as error:
            if request.state.connection.has_begun_response():
                request.state.connection.abort()  # The visitor must not take a part for the whole.
            else:
                await _page(request, _refusal(error, address), address)(request.scope, request.receive, send)

    def _find(self, address: Address) -> HostedSandbox:
        hosted = self._service.fleet.find(address.sandbox)
        if hosted is None or (address.domain and not names.is_same(address.domain, self._site.domain_of(hosted))):
            raise Refusal(502, "The sandbox was not found")  # E2B's clients look for these words.
        if not 0 < address.port < 65536:
            raise Refusal(400, "a port is from 1 to 65535")
        return hosted

    def _is_public(self, hosted: HostedSandbox) -> bool:
        """Whether a sandbox's previews need no token. Its client can only ask for less than the operator allows."""
        if self._site.is_local or not hosted.options.allows_public_traffic:
            return hosted.options.allows_public_traffic
        try:
            ceilings = self._service.fleet.pauser.ceilings_of(hosted)
        except web.EXPECTED:  # The error is about the operator's files, and is not for a stranger to read.
            return False
        return bool(ceilings) and all(each.previews and each.previews.public for each in ceilings)

    async def _visit(self, request: Request, send: Send, hosted: HostedSandbox, address: Address) -> None:
        if (visitors := self._visitors.get(hosted.account)) is None:
            visitors = self._visitors[hosted.account] = _Visitors(hosted.account)
        with visitors.account.request(), visitors.visits.using(), contextlib.closing(Connection()) as connection:
            await self._service.fleet.wake(hosted, may_resume=True)
            lifetime = hosted.part(_Lifetime)
            visit = Visit(hosted.task.gate, hosted.sandbox.feature(Network).own.gate, address.port, connection)
            await await_on(visit.admit(request.state.connection.has_hung_up))
            async with visitors.dialling:
                inside = await _dial(hosted, connection, address.port)
            reader, writer = await asyncio.open_connection(sock=inside.dup(), limit=proxy.CHUNK)
            try:
                exchange = proxy.Exchange(request, send, (reader, writer), visit.send_out)
                edit = access.confined if address.domain else _inert
                headers = self._headers(request, hosted, address)
                await proxy.until_either(exchange.run(headers, edit), lifetime.raise_at_end())
            finally:
                writer.transport.abort()

    def _headers(self, request: Request, hosted: HostedSandbox, address: Address) -> Headers:
        dropped = _FORWARDING if address.domain else _FORWARDING + _ADDRESSING
        kept = [each for each in access.without_tokens(request.scope["headers"], hosted) if each[0] not in dropped]
        host = request.headers.get("host", "localhost")
        masked = hosted.options.request_host.replace("${PORT}", str(address.port))
        scheme = "https" if self._site.domain else request.scope["scheme"]
        own = {b"host": masked or host, b"x-forwarded-host": host, b"x-forwarded-proto": scheme}
        return [*((name, value.encode("latin-1")) for name, value in own.items()), *kept]


def _in_origin_form(scope: Scope) -> dict[str, object]:
    """Reduce a whole URL, which a client sends if it takes the server for its proxy, to the path."""
    if not scope["raw_path"].startswith(b"http://"):
        return dict(scope)
    path = b"/" + scope["raw_path"].removeprefix(b"http://").partition(b"/")[2]
    return {**scope, "raw_path": path, "path": unquote(path.decode())}


def _addressed_by_headers(request: Request) -> Address | None:
    """Read the headers with which a client names a sandbox's port at the server's own name. There is no domain."""
    sandbox, port = request.headers.get("e2b-sandbox-id"), request.headers.get("e2b-sandbox-port")
    if sandbox is None or port is None:
        return None
    return Address(int(port) if port.isascii() and port.isdigit() and len(port) < 6 else 0, sandbox, "")


def _inert(headers: Headers) -> Headers:
    return [*(each for each in headers if each[0].startswith(_DESCRIBING)), *_INERT]


async def _dial(hosted: HostedSandbox, connection: Connection, port: int) -> socket.socket:
    try:
        return await asyncio.to_thread(publish.dial, connection, hosted.sandbox.init.lend_socket, port)
    except OSError:
        raise Refusal(502, f"the sandbox is running, but nothing in it answers on port {port}") from None
    except asyncio.CancelledError:
        connection.cut()  # This wakes the thread.
        raise


def _refusal(error: Exception, address: Address) -> Refusal:
    if isinstance(error, h11.ProtocolError | OSError):
        return Refusal(502, f"port {address.port} of the sandbox gave no valid HTTP response")
    if isinstance(error, Denied):  # Its reason names the operator's files, so that stays in the record.
        return Refusal(403, f"the sandbox's policy does not allow this visit ({error.rule}); its record says why")
    if isinstance(error, ImmureError) and not isinstance(error, SandboxGone):
        return Refusal(502, "the sandbox cannot be resumed; its owner's `connect` says why")
    return web.as_refusal(error)


def _page(request: Request, refusal: Refusal, address: Address) -> Response:
    """Return a refusal as text for a browser, and otherwise in E2B's form."""
    headers = {**(refusal.headers or {}), **_OWN_PAGE}
    if "text/html" in request.headers.get("accept", ""):
        return PlainTextResponse(f"No preview: {refusal.message}.\n", refusal.status, headers)
    facts = {"code": refusal.status, "message": refusal.message, "sandboxId": address.sandbox, "port": address.port}
    return web.answer(facts, refusal.status, headers)
