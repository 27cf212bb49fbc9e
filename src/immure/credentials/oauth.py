"""Mint and revoke access tokens with OAuth 2.0 client credentials (RFC 6749, section 4.4; RFC 7009)."""

import base64
import json
import math
import re
import urllib.parse
from typing import NamedTuple

from immure import http_client
from immure.credentials import sources
from immure.credentials.sources import Unavailable, Value
from immure.policy.sections.secrets import Source

SECONDS = 10.0

# Error messages quote only these codes from a response, since the rest of it could contain the client's secret.
_ERRORS = r"invalid_(request|client|grant|scope|target)|unauthorized_client|unsupported_(grant|token)_type"


class AccessToken(NamedTuple):
    value: Value
    #: The lifetime, which is infinite if the server does not state one.
    seconds: float


def mint(client: Source, secret: Value) -> AccessToken:
    form = [("grant_type", "client_credentials"), ("scope", " ".join(client.scopes)), ("audience", client.audience)]
    form += [("resource", each) for each in client.resource]
    body = _post(client, secret, client.token_url or "", [(name, value) for name, value in form if value])
    try:
        answer = json.loads(body)
        token = answer["access_token"].encode()
        seconds = float(answer.get("expires_in") or math.inf)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        raise Unavailable(f"{client} got an answer without an access token") from None
    return AccessToken(sources.checked(token, f"the token of {client}"), seconds if seconds > 0 else math.inf)


def revoke(client: Source, secret: Value, token: Value) -> None:
    form = [("token", token.reveal().decode()), ("token_type_hint", "access_token")]
    _post(client, secret, client.revocation_url or "", form)


def _post(client: Source, secret: Value, url: str, form: list[tuple[str, str]]) -> bytes:
    headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
    fields: list[tuple[str, str | bytes]] = list(form)
    if client.client_auth == "basic":
        pair = ":".join(urllib.parse.quote_plus(each) for each in ((client.client_id or "").encode(), secret.reveal()))
        headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
    else:
        fields += [("client_id", client.client_id or ""), ("client_secret", secret.reveal())]
    try:
        status, body = http_client.send(
            url, urllib.parse.urlencode(fields).encode(), headers, client.ca, SECONDS, ca_alone=False
        )
    except http_client.Unanswered as error:
        raise Unavailable(f"{client} {error.message}") from None
    if status // 100 != 2:
        code = re.search(_ERRORS, body.decode("latin-1"))
        raise Unavailable(f"{client} was refused with status {status}" + (f" ({code[0]})" if code else ""))
    return body
