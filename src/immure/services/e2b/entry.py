"""Authenticate a request, and find the sandbox that it is for."""

import base64
import hashlib
import hmac
import time
from typing import Literal

from starlette.requests import Request

from immure.services import web
from immure.services.hosting import service
from immure.services.hosting.accounts import Account
from immure.services.hosting.hosted import HostedSandbox
from immure.services.hosting.keys import digest_of
from immure.services.previews import names
from immure.services.web import Refusal


def account(request: Request) -> Account:
    found = service.of(request).accounts.authenticate(digest_of(request.headers.get("x-api-key", "")), "tenant")
    _charge(request, found)
    return found


def _charge(request: Request, payer: Account) -> None:
    web.at_end(request).enter_context(payer.request())
    if request.scope["path"] != "/files":
        web.meter(request, payer.body_bytes.using)


def owned(request: Request) -> HostedSandbox:
    """Return the sandbox that the path names. Another tenant's is treated exactly as one that does not exist."""
    asker = account(request)
    hosted = service.of(request).fleet.find(request.path_params["sandbox"])
    if hosted is None or hosted.account is not asker:
        raise Refusal(404, "the sandbox was not found")
    return hosted


async def addressed(request: Request, *, may_resume: bool = True) -> HostedSandbox:
    """Return the sandbox that the headers name, if the client has its token."""
    headers = request.headers
    token = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not token:
        raise Refusal(401, "the sandbox's access token is missing")
    hosted = service.of(request).fleet.find(headers.get("e2b-sandbox-id", ""))
    if hosted is None or not any(names.is_same(token, each) for each in _tokens_for(request, hosted)):
        raise web.gone("it has ended, or the token is not its own")
    return await _admit(request, hosted, may_resume=may_resume)


def _tokens_for(request: Request, hosted: HostedSandbox) -> list[str]:
    """List the tokens that open a route. Some releases of the SDKs send only the traffic token about contexts."""
    is_about_contexts = request.scope["path"].split("/")[1] == "contexts"
    return [hosted.token, names.traffic_token(hosted)] if is_about_contexts else [hosted.token]


async def signed_for(request: Request, operation: Literal["read", "write"]) -> HostedSandbox:
    """Like `addressed`, but also accept a signed URL. That names no sandbox, so each sandbox's token is tried."""
    given = request.query_params
    if "signature" not in given:
        return await addressed(request)
    expiry = given.get("signature_expiration")
    fleet = service.of(request).fleet
    start = hashlib.sha256(f"{given.get('path', '')}:{operation}:{given.get('username', '')}:".encode())
    for hosted in list(fleet.live.values()):
        (whole := start.copy()).update((hosted.token if expiry is None else f"{hosted.token}:{expiry}").encode())
        expected = b"v1_" + base64.b64encode(whole.digest()).rstrip(b"=")
        if hmac.compare_digest(expected, given["signature"].encode()) and fleet.find(hosted.id):
            if not _is_unexpired(expiry):
                raise Refusal(401, "signature is already expired")  # E2B's clients look for these words.
            return await _admit(request, hosted, may_resume=True)
    raise Refusal(401, "the signature is wrong")


def _is_unexpired(expiry: str | None) -> bool:
    return expiry is None or (expiry.isascii() and expiry.isdigit() and time.time() < float(expiry))


async def _admit(request: Request, hosted: HostedSandbox, *, may_resume: bool) -> HostedSandbox:
    _charge(request, hosted.account)
    await service.of(request).fleet.wake(hosted, may_resume=may_resume)
    return hosted
