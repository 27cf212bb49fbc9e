"""Find the credentials that a request bears: which are this task's placeholders, and which are somebody else's."""

import base64
import binascii
import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from immure.credentials import sigv4
from immure.credentials.lease import Lease

#: Where a placeholder is swapped unless its secret names a `header`.
USUAL_HEADERS = (
    *(b"authorization", b"x-api-key", b"api-key", b"apikey", b"x-goog-api-key", b"x-auth-token", b"x-access-token"),
    *(b"x-api-token", b"private-token", b"ocp-apim-subscription-key", b"x-vault-token"),
)
#: Never swapped, but a value in one is a credential all the same.
OTHER_HEADERS = (b"cookie", b"x-amz-security-token", b"job-token", b"deploy-token", b"x-auth-key")
PARAMETERS = (
    *(b"access-token", b"api-key", b"apikey", b"key", b"token", b"auth-token", b"oauth-token", b"private-token"),
    *(b"client-secret", b"x-amz-credential", b"x-goog-credential", b"awsaccesskeyid", b"sig", b"accesstoken"),
)

#: Beside a placeholder in Basic encoding: a user name, or one of the dummy passwords that go with a token as the user.
_USER_NAME = re.compile(
    rb"(?!gl[a-z]+-|gh[a-z]_|[sr]k[-_]|xox[a-z]-|hf_|npm_)(?:[^:]{0,30}|[^:@]{1,64}@[^:@]{1,200})"  # No token's prefix.
)
#: Before a placeholder. Outside Authorization, a server may well take the first word for the key.
_ANY_SCHEME = re.compile(rb"(?:[A-Za-z][A-Za-z-]{0,18}[0-9]? +)?(?:[A-Za-z_]{1,16}=)?")
_KNOWN_SCHEME = re.compile(rb"(?:(?:bearer|token|key|api-?key) +)?(?:(?:token|key)=)?", re.IGNORECASE)
#: Browsers cannot give a WebSocket headers, so services take keys among its subprotocols.
_KEY_AS_PROTOCOL = re.compile(rb"api[-_.]?key|bearer|token|authorization", re.IGNORECASE)
_DUMMY_PASSWORDS = (b"", b"x", b"X", b"x-oauth-basic", b"api_token")


class Use(NamedTuple):
    """A placeholder in the header at `place`. The secret goes between `before` and `after`."""

    lease: Lease
    place: int
    before: bytes = b""
    after: bytes = b""
    #: With a scheme, all three are in base64 behind it.
    scheme: bytes = b""
    claim: sigv4.Claim | None = None

    def holding(self, secret: bytes) -> bytes:
        whole = self.before + secret + self.after
        return self.scheme + base64.b64encode(whole) if self.scheme else whole


class Borne(NamedTuple):
    uses: list[Use]
    #: Where each other credential is.
    foreign: list[str]


def examine(target: bytes, headers: Sequence[tuple[bytes, bytes]], leases: Sequence[Lease]) -> Borne:
    named = {_plain(lease.secret.header.encode()) for lease in leases if lease.secret.header}
    borne = Borne([], [])
    for index, (name, value) in enumerate(headers):
        if (plain := _plain(name)) in (*USUAL_HEADERS, *OTHER_HEADERS, *named) and value:
            use = next(filter(None, (_use(lease, index, plain, value) for lease in leases)), None)
            if use is None:
                borne.foreign.append(f"the {plain.decode()} header")
            elif _is_swapped_in(use, plain):
                borne.uses.append(use)
        elif plain == b"sec-websocket-protocol" and _KEY_AS_PROTOCOL.search(value):
            borne.foreign.append(f"the {plain.decode()} header")
    placeholders = [lease.placeholder.encode() for lease in leases]
    for pair in re.split(rb"[&;]", target.partition(b"?")[2]):
        name, _, value = pair.partition(b"=")
        if (plain := _plain(unquote_to_bytes(name))) in PARAMETERS and value and value not in placeholders:
            borne.foreign.append(f"the query's `{name.decode()}`" if b"%" not in name else "the query")
    return borne


def _plain(name: bytes) -> bytes:
    return name.lower().partition(b"[")[0].replace(b"_", b"-").replace(b".", b"-")


def _is_swapped_in(use: Use, header: bytes) -> bool:
    if use.lease.aws:
        return use.claim is not None and header == b"authorization"
    return header == _plain(use.lease.secret.header.encode()) if use.lease.secret.header else header in USUAL_HEADERS


def _use(lease: Lease, index: int, header: bytes, value: bytes) -> Use | None:
    """The header must hold the placeholder and nothing else that could be a credential."""
    if lease.aws and (claim := sigv4.parse(value)) and claim.key_id == lease.aws.placeholder_id.encode():
        return Use(lease, index, claim=claim)
    placeholder = lease.placeholder.encode()
    before, found, after = value.partition(placeholder)
    if found:
        is_alone = (_ANY_SCHEME if header in (b"authorization", b"cookie") else _KNOWN_SCHEME).fullmatch(
            before.replace(b'"', b"")
        )
        return Use(lease, index, before, after) if is_alone and after in (b"", b'"') else None
    if not (basic := re.fullmatch(rb"(basic +)(\S+)", value, re.IGNORECASE)):
        return None
    try:
        user, colon, password = base64.b64decode(basic[2], validate=True).partition(b":")
    except binascii.Error:
        return None
    if password == placeholder and (_USER_NAME.fullmatch(user) or user == lease.secret.username.encode()):
        return Use(lease, index, user + colon, b"", basic[1])
    return (
        Use(lease, index, b"", colon + password, basic[1])
        if user == placeholder and password in _DUMMY_PASSWORDS
        else None
    )
