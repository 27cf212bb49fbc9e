"""Answer a sandbox's requests to the token endpoint of a login, which only immure itself may use.

A client that renews its token gets the placeholder that it already has. No new login, and no exchange of one token for
another, is passed on.
"""

import json
import urllib.parse
from collections.abc import Collection, Iterator

from immure.credentials.lease import Lease
from immure.gate import Denial
from immure.network.buffered_body import BufferedBody
from immure.network.decisions import Destination
from immure.network.exchange import Head, HttpExchange, OwnAnswer
from immure.network.terms import login_denial
from immure.policy import hosts

_STATED_SECONDS = 365 * 24 * 3600
_MAX_FORM_BYTES = 64 << 10


def _endpoints(destination: Destination) -> Iterator[tuple[str, Lease]]:
    """Yield each login of this grant whose token endpoint is at this destination, after that endpoint's path."""
    for lease in (destination.gate.leases[name] for name in destination.grant.secret):
        if lease.source.login:
            url = urllib.parse.urlsplit(lease.source.token_url or "")
            place = hosts.normalise(url.hostname or ""), url.port or (443 if url.scheme == "https" else 80)
            if place == (destination.host, destination.port):
                yield url.path or "/", lease


def login_at(destination: Destination, paths: Collection[bytes]) -> Lease | None:
    """Return the login of this grant whose token endpoint is at one of these readings of a request's path."""
    return next((lease for path, lease in _endpoints(destination) if path.encode() in paths), None)


def explained(destination: Destination, denial: Denial) -> Denial:
    """Advise `immure login`, and not a new rule, where a grant's only use is a token endpoint."""
    for path, lease in _endpoints(destination) if denial.rule == "network.allow" else ():
        if {rule.path for rule in destination.grant.allow or ()} == {path}:
            return login_denial(denial.resource, lease.source.login or "")
    return denial


class TokenRequest(HttpExchange):
    """An exchange that sends nothing to the server. Its `release` raises the response."""

    def __init__(self, destination: Destination, head: Head, lease: Lease, resource: str) -> None:
        super().__init__(destination, head)
        self.holds_body = True
        self._lease, self._resource = lease, resource
        self._body = BufferedBody(destination, "answered")

    def hold(self, data: bytes) -> None:
        self._body.add(data)

    def release(self) -> bytes:
        lease, refusal = self._lease, self._destination.gate.refusal
        if _grant_type(bytes(self._body.data[:_MAX_FORM_BYTES])) != "refresh_token":
            denial = login_denial(self._resource, lease.source.login or "")
            raise refusal("network.request", self._resource, denial.rule, denial.reason, denial.fix)
        lease.freshen()
        if why := lease.why_unusable():
            reason = f"the lease of the secret {lease.name} {why}"
            raise refusal("network.request", self._resource, "secret.lease", reason, lease.remedy)
        kinds = ["access_token", "refresh_token", *(["id_token"] if lease.secret.placeholder.claims else [])]
        answer = {"token_type": "Bearer", "expires_in": _STATED_SECONDS, "scope": " ".join(lease.source.scopes)}
        raise OwnAnswer(json.dumps(answer | dict.fromkeys(kinds, lease.placeholder)).encode())

    def close(self) -> None:
        self._body.drop()


def _grant_type(body: bytes) -> object:
    try:
        return json.loads(body).get("grant_type")
    except (ValueError, AttributeError, RecursionError):
        return dict(urllib.parse.parse_qsl(body.decode("latin-1"))).get("grant_type")
