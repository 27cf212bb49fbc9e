"""A request at a secret's destination: swap the placeholder on the way out, and the secret on the way back."""

import functools
import re
import weakref
from collections.abc import Iterable, Iterator

from immure.credentials import sigv4
from immure.credentials.lease import Lease
from immure.credentials.sources import Value
from immure.egress import bearers, echoes
from immure.egress.bearers import Borne, Use
from immure.egress.echoes import Echoes, Sieve
from immure.egress.held import HeldBody
from immure.egress.judge import Destination, Judge
from immure.egress.passage import Head, Headers, Passage
from immure.gate import Allow, Denial

_SEARCHABLE = (b"gzip", b"x-gzip", b"deflate", b"identity")
# Each would let the server answer in a form that cannot be searched.
_NOT_ASKED = (b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions")
# They describe the server's own compressed bytes, so a client would reject a body that was compressed again.
_CHECKSUMS = (
    b"content-md5",
    b"content-digest",
    b"repr-digest",
    b"digest",
    b"x-amz-checksum-",
    b"x-amz-crc32",
    b"x-goog-hash",
)
_AWS_OWN = (b"x-amz-date", b"x-amz-security-token")
_AT_ITS_DESTINATION = Allow("secrets", "this is one of its destinations")


def borne_by(judge: Judge, to: Destination, head: Head) -> Borne:
    return bearers.examine(head.target, head.headers, [judge.leases[name] for name in to.grant.secret])


def concealed(judge: Judge, path: bytes) -> bytes:
    """For the record. A caller's shell may have put a real value in the URL."""
    for lease in judge.leases.values():
        for value in (each.reveal() for each in lease.held() if len(each.reveal()) >= 8):
            path = path.replace(value, b"[the secret %s]" % lease.name.encode())
    return path


def objection(judge: Judge, to: Destination, head: Head, borne: Borne, resource: str) -> Denial | None:
    if borne.foreign and not to.grant.allow_foreign_credentials:
        for name in judge.leases.keys() - set(to.grant.secret):
            if any(judge.leases[name].placeholder.encode() in value for _, value in head.headers):
                return Denial(resource, "secret.foreign", f"this is not a destination of the secret {name}")
        reason = f"{borne.foreign[0]} holds a credential that is not this task's, so data could go to another account"
        return Denial(resource, "secret.foreign", reason, f"set `allow_foreign_credentials = true` in {to.entry}")
    for use in borne.uses:
        if why := use.lease.why_unusable():
            return _over(use.lease, resource, why)
        if not to.is_private:
            return Denial(
                resource, "secret.cleartext", f"the secret {use.lease.name} travels only over TLS", "use https"
            )
        if use.claim and any(b"AWS4" in value for value in head.values(b"x-amz-content-sha256")):
            return Denial(resource, "secret.signing", "a body that is signed chunk by chunk cannot be signed again")
    return None


def _over(lease: Lease, resource: str, why: str) -> Denial:
    return Denial(resource, "secret.lease", f"the lease of the secret {lease.name} {why}")


# Weak, so that a value does not outlast its lease in here.
_spellings: "weakref.WeakKeyDictionary[Value, list[tuple[bytes, bytes]]]" = weakref.WeakKeyDictionary()


def _known_echoes(leases: Iterable[Lease]) -> Iterator[tuple[bytes, bytes]]:
    for lease in leases:
        pairs = [(value, lease.placeholder) for value in lease.values.copy()]
        if lease.aws:
            pairs.append((lease.aws.key_id, lease.aws.placeholder_id))
            pairs += [(lease.aws.session_token, lease.placeholder)] if lease.aws.session_token else []
        for value, stand_in in pairs:
            if value not in _spellings:
                found = echoes.spellings(value.reveal(), stand_in.encode())
                # S3's clients need Content-Length, so nothing may change a length.
                _spellings[value] = list(map(echoes.fitted, found) if lease.aws else found)
            yield from _spellings[value]


class Lending(Passage):
    leaves_answers_alone = False

    def __init__(self, judge: Judge, to: Destination, head: Head, borne: Borne) -> None:
        super().__init__(judge, to, head)
        self._uses = borne.uses
        self._sent: list[tuple[bytes, bytes]] = []
        self._sieve: Sieve | None = None
        self._body = HeldBody(judge, to, "signed")
        # AWS signs the body too. Where the client does not state its hash, as it does for S3, that must be computed.
        self.holds_body = any(use.claim for use in self._uses) and not head.values(b"x-amz-content-sha256")
        if not self.holds_body:
            self._dress(head.values(b"x-amz-content-sha256")[0] if any(use.claim for use in self._uses) else b"")

    def hold(self, data: bytes) -> None:
        self.upload(data)
        self._body.add(data)

    def release(self) -> bytes:
        self.holds_body = False
        self._dress(sigv4.digest(self._body.data))
        return bytes(self._body.data)

    def _dress(self, payload_hash: bytes) -> None:
        """Put the secrets in. If a lease has just ended, this raises `Denied`."""
        headers = list(self.head.headers)
        try:
            values = [self._take(use.lease) for use in self._uses]
        except BaseException:
            self.close()
            raise
        for use, value in zip(self._uses, values, strict=True):
            name, written = headers[use.place]
            if use.claim is None:
                headers[use.place] = name, use.holding(value.reveal())
                self._sent += [(headers[use.place][1][len(use.scheme) :], written[len(use.scheme) :])] * bool(
                    use.scheme
                )
        headers = _searchable(headers)
        for use, value in zip(self._uses, values, strict=True):
            headers = self._signed(use, value, headers, payload_hash)
        self.head = self.head._replace(headers=headers)

    def _take(self, lease: Lease) -> Value:
        value, to = None, self._to

        def take(takes: bool) -> Denial | None:
            nonlocal value
            if takes and (value := lease.take(self, to.cut)) is None:
                return _over(lease, lease.name, lease.why_unusable() or "is over")
            return None

        facts = [{"host": to.host, "port": to.port, "secret": lease.name}]
        request = self._judge.request("secret.use", f"{lease.name} at {to}", lease.name, lambda: facts, lease=lease.id)
        self._judge.require(request, _AT_ITS_DESTINATION, take, to.is_abandoned)
        if value is None:
            raise RuntimeError("the gate allowed what no lease allows")
        return value

    def _signed(self, use: Use, secret: Value, headers: Headers, payload_hash: bytes) -> Headers:
        if use.claim is None or use.lease.aws is None:
            return headers
        key = use.lease.aws
        # With our own time: a signature for a date of the workload's choosing could outlast the lease.
        own = [(b"x-amz-date", sigv4.moment())]
        own += [(b"x-amz-security-token", key.session_token.reveal())] if key.session_token else []
        headers = [each for each in headers if each[0].lower() not in (b"authorization", *_AWS_OWN)] + own
        claim = use.claim._replace(key_id=key.key_id.reveal(), signed=(*use.claim.signed, b"host", *_AWS_OWN))
        everything = [(b"host", self.head.authority), *headers]
        value = sigv4.authorization(
            claim, secret.reveal(), self.head.method, self.head.target, everything, payload_hash
        )
        self._sent.append((value[-64:], b"0" * 64))
        return [*headers, (b"authorization", value)]

    @functools.cached_property
    def _echoes(self) -> Echoes:
        """Every secret of the task, since a server may keep what it was sent and show it to a later request."""
        return Echoes([*_known_echoes(self._judge.leases.values()), *self._sent])

    def text(self, data: bytes) -> bytes:
        return self._echoes.replace(data)

    def fields(self, headers: Headers) -> Headers:
        # A session cookie is a credential too.
        dropped = () if self._to.grant.allow_foreign_credentials else (b"set-cookie",)
        return [
            (self.text(name), self.text(value))
            for name, value in super().fields(headers)
            if name.lower() not in dropped
        ]

    def respond(self, status: int, headers: Headers) -> Headers:
        if status == 101:
            self._sieve = echoes.WebSocketFrames(self._echoes)
        if status < 200 or status in (204, 304) or self.head.method == b"HEAD":
            return self.fields(headers)
        answer = self.head._replace(headers=headers)
        is_grpc = any(re.fullmatch(rb"application/grpc(\+\w+)?", each) for each in answer.values(b"content-type"))
        self._sieve = echoes.GrpcMessages(self._echoes) if is_grpc else echoes.Plain(self._echoes)
        codings = [each for each in _listed(answer.values(b"content-encoding")) if each != b"identity"]
        if len(codings) > 1 or not set(codings) <= set(_SEARCHABLE):
            raise ConnectionError("its answer has an encoding in which an echoed secret could not be found")
        if codings:
            self._sieve = echoes.Compressed(self._sieve, is_gzip=codings != [b"deflate"])
            headers = [each for each in headers if not each[0].lower().startswith(_CHECKSUMS)]
        if codings or not (is_grpc or self._echoes.keeps_length):
            headers = [each for each in headers if each[0].lower() != b"content-length"]
        return self.fields(headers)

    def download(self, data: bytes) -> bytes:
        return self._sieve.feed(data) if self._sieve else b""

    def finish(self) -> bytes:
        return self._sieve.flush() if self._sieve else b""

    def close(self) -> None:
        for use in self._uses:
            use.lease.give_back(self)
        self._body.drop()


def _listed(values: list[bytes]) -> list[bytes]:
    return [item.strip().lower() for value in values for item in value.split(b",") if item.strip()]


def _searchable(headers: Headers) -> Headers:
    asked = _listed([value for name, value in headers if name.lower() == b"accept-encoding"])
    usable = [each for each in asked if each.partition(b";")[0].strip() in _SEARCHABLE]
    kept = [each for each in headers if each[0].lower() not in _NOT_ASKED]
    return [*kept, (b"accept-encoding", b", ".join(usable) or b"identity")]
