"""Whose request is this, and for which sandbox?"""

import base64
import hashlib
import hmac
import time
from typing import Literal

from starlette.requests import Request

from immure.server import service, web
from immure.server.accounts import Account
from immure.server.hosted import Hosted
from immure.server.web import Refusal

#: Commands and files, and the interpreter.
_PORTS = ("49983", "49999")


def account(request: Request) -> Account:
    found = service.of(request).accounts.of(request.headers.get("x-api-key", ""), "tenant")
    _charge(request, found)
    return found


def _charge(request: Request, payer: Account) -> None:
    web.at_end(request).enter_context(payer.request())
    if request.scope["path"] != "/files":
        web.meter(request, payer.holding)


def owned(request: Request) -> Hosted:
    """The sandbox that the path names. Another tenant's is answered exactly as one that does not exist."""
    asker, hosted = account(request), service.of(request).fleet.find(request.path_params["sandbox"])
    if hosted is None or hosted.account is not asker:
        raise Refusal(404, "the sandbox was not found")
    return hosted


async def addressed(request: Request, *, wakes: bool = True) -> Hosted:
    """The sandbox that the headers name, for a client that has its token."""
    headers = request.headers
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not token:
        raise Refusal(401, "the sandbox's access token is missing")
    hosted = service.of(request).fleet.find(headers.get("e2b-sandbox-id", ""))
    if hosted is None or not hmac.compare_digest(token.encode(), hosted.token.encode()):
        raise web.gone("it has ended, or the token is not its own")
    if headers.get("e2b-sandbox-port", _PORTS[0]) not in _PORTS:
        raise web.unsupported("reaching a sandbox's own ports through the server")
    return await _entered(request, hosted, wakes=wakes)


async def signed_for(request: Request, operation: Literal["read", "write"]) -> Hosted:
    """For a URL that was made to be passed on. It names no sandbox, so each one's token is tried."""
    given = request.query_params
    if "signature" not in given:
        return await addressed(request)
    expiry, fleet = given.get("signature_expiration"), service.of(request).fleet
    start = hashlib.sha256(f"{given.get('path', '')}:{operation}:{given.get('username', '')}:".encode())
    for hosted in list(fleet.live.values()):
        (whole := start.copy()).update((hosted.token if expiry is None else f"{hosted.token}:{expiry}").encode())
        expected = b"v1_" + base64.b64encode(whole.digest()).rstrip(b"=")
        if hmac.compare_digest(expected, given["signature"].encode()) and _is_ahead(expiry) and fleet.find(hosted.id):
            return await _entered(request, hosted, wakes=True)
    raise Refusal(401, "the signature is wrong or has expired")


def _is_ahead(expiry: str | None) -> bool:
    return expiry is None or (expiry.isascii() and expiry.isdigit() and time.time() < float(expiry))


async def _entered(request: Request, hosted: Hosted, *, wakes: bool) -> Hosted:
    _charge(request, hosted.account)
    hosted.require_user(request.query_params.get("username") or _basic_user(request))
    if hosted.is_paused and wakes and hosted.terms.resumes_on_use:
        await hosted.resume(hosted.terms.timeout)
    if hosted.is_paused:
        raise web.gone("it is paused, and `connect` resumes it")
    return hosted


def _basic_user(request: Request) -> str | None:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(credentials).decode().partition(":")[0] if scheme == "Basic" else None
    except ValueError:
        raise Refusal(400, "the Authorization header cannot be read") from None
