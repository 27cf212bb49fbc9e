"""Mint and revoke access tokens with OAuth 2.0 client credentials (RFC 6749, section 4.4; RFC 7009)."""

import base64
import http.client
import json
import math
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from typing import NamedTuple

from immure.credentials import sources
from immure.credentials.sources import Unavailable, Value
from immure.policy import hosts
from immure.policy.secrets import Source

SECONDS = 10.0

_LONGEST_ANSWER = 1 << 20
# Only these are repeated from a server's answer, which could otherwise quote the client's secret.
_ERRORS = r"invalid_(request|client|grant|scope)|unauthorized_client|unsupported_(grant|token)_type"


class Token(NamedTuple):
    value: Value
    #: Infinite if the server does not say.
    seconds: float


def mint(client: Source, secret: Value) -> Token:
    form = {"grant_type": "client_credentials", **({"scope": " ".join(client.scopes)} if client.scopes else {})}
    body = _post(client, secret, client.token_url or "", form)
    try:
        answer = json.loads(body)
        token, seconds = answer["access_token"].encode(), float(answer.get("expires_in") or math.inf)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Unavailable(f"{client} got an answer without an access token") from None
    return Token(sources.checked(token, f"the token of {client}"), seconds if seconds > 0 else math.inf)


def revoke(client: Source, secret: Value, token: Value) -> None:
    form = {"token": token.reveal().decode(), "token_type_hint": "access_token"}
    _post(client, secret, client.revocation_url or "", form)


def _post(client: Source, secret: Value, url: str, form: dict[str, str]) -> bytes:
    headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
    fields: dict[str, str | bytes] = dict(form)
    if client.client_auth == "basic":
        pair = ":".join(urllib.parse.quote_plus(each) for each in ((client.client_id or "").encode(), secret.reveal()))
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    else:
        fields |= {"client_id": client.client_id or "", "client_secret": secret.reveal()}
    request = urllib.request.Request(url, urllib.parse.urlencode(fields).encode(), headers)
    try:
        with _opener(client, url).open(request, timeout=SECONDS) as response:
            status, body = response.status, bytes(response.read(_LONGEST_ANSWER))
    except OSError as error:
        cause = getattr(error, "reason", error) if isinstance(error, urllib.error.URLError) else error
        reason = getattr(cause, "verify_message", None) or getattr(cause, "strerror", None) or type(cause).__name__
        raise Unavailable(f"{client} could not reach its server: {reason}") from None
    except (http.client.HTTPException, ValueError):
        raise Unavailable(f"{client} got an answer that is not HTTP") from None
    if status // 100 != 2:
        code = re.search(_ERRORS, body.decode("latin-1"))
        raise Unavailable(f"{client} was refused with status {status}" + (f" ({code[0]})" if code else ""))
    return body


def _opener(client: Source, url: str) -> urllib.request.OpenerDirector:
    """It follows no redirect, which would carry the client's secret elsewhere."""
    opener = urllib.request.OpenerDirector()
    if not hosts.is_loopback(urllib.parse.urlsplit(url).hostname or ""):
        opener.add_handler(urllib.request.ProxyHandler())
    if url.startswith("https:"):
        context = ssl.create_default_context()
        if client.ca:
            context.load_verify_locations(client.ca)
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
    opener.add_handler(urllib.request.HTTPHandler())
    return opener
