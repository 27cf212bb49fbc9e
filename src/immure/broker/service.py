"""Challenge, check, record, and only then release."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from immure.api.lifetime import Lifetime
from immure.attest import appraisal, endorsing, material, protocol, sealing
from immure.attest.evidence import Evidence, Refused
from immure.attest.findings import Findings
from immure.broker.rules import Rule, Rules
from immure.credentials.lease import Lease
from immure.errors import ImmureError
from immure.gate import Allow, Denial, Request
from immure.policy.secrets import Secret
from immure.text import clipped
from immure.web.small import Caller, Refusal, Route

#: Seconds in which a challenge must be answered, and how many may be open.
NONCE_LIFETIME, MOST_NONCES = 60.0, 10_000
#: From one address in any ten seconds. It bounds how fast a stranger can grow the record.
MOST_REQUESTS = 400

_OPERATION = "secret.release"


class _Open(NamedTuple):
    secret: str
    until: float
    kept: material.Challenge | None


class Broker:
    def __init__(self, rules: Rules, task: Lifetime) -> None:
        """`task` has its record and its gate."""
        self._rules, self._task = rules, task
        self._lock = threading.Lock()
        self._open: dict[str, _Open] = {}
        self._counts: dict[str, int] = {}
        self._period = 0
        self._leases: list[Lease] = []
        self.routes = {
            protocol.CHALLENGE: Route(protocol.Greeting, self._challenge, self._garbled),
            protocol.RELEASE: Route(protocol.Proof, self._release, self._garbled),
        }

    def _count(self, caller: Caller) -> None:
        with self._lock:
            if self._period != (period := int(time.monotonic() // 10)):
                self._period, self._counts = period, {}
            count = self._counts[caller.address] = self._counts.get(caller.address, 0) + 1
        if count > MOST_REQUESTS:
            if count == MOST_REQUESTS + 1:
                self._deny(caller, "(any)", "broker.rate", "it has passed the rate, and is refused for up to 10 s")
            raise Refusal(429, "too many requests")

    def _deny(self, caller: Caller, secret: str, rule: str, reason: str, **details: object) -> ImmureError:
        denial = Denial(secret, rule, reason)
        self._task.gate.decide(Request(_OPERATION, secret, {"address": caller.address, **details}), lambda: denial)
        return denial.exception()

    def _garbled(self, caller: Caller, problem: str) -> None:
        self._count(caller)
        self._deny(caller, "(unknown)", "broker.request", problem)

    def _rules_for(self, secret: str, kind: str) -> list[Rule]:
        return [rule for rule in self._rules.release if (rule.secret, rule.kind) == (secret, kind)]

    def _challenge(self, caller: Caller, greeting: protocol.Greeting) -> protocol.Challenge:
        self._count(caller)
        nonce, (credential, kept) = os.urandom(32).hex(), self._credential(caller, greeting)
        with self._lock:
            self._open[nonce] = _Open(greeting.secret, time.monotonic() + NONCE_LIFETIME, kept)
            if len(self._open) > MOST_NONCES:
                del self._open[next(iter(self._open))]
        return protocol.Challenge(nonce, credential)

    def _credential(
        self, caller: Caller, greeting: protocol.Greeting
    ) -> tuple[bytes | None, material.Challenge | None]:
        """For a TPM that some rule's root endorses. Any other is left to be refused with its evidence."""
        for rule in self._rules_for(greeting.secret, "tpm"):
            with contextlib.suppress(Refused), self._recording_faults(caller, greeting.secret):
                if greeting.tpm and (given := material.load(rule.files)).certificates:
                    return endorsing.challenge(greeting.tpm, given, datetime.now(UTC))
        return None, None

    @contextlib.contextmanager
    def _recording_faults(self, caller: Caller, secret: str) -> Iterator[None]:
        """The cause of a fault of the broker's own is for its record, and not for the caller."""
        try:
            yield
        except Refused:
            raise
        except Exception as error:
            self._task.note("broker.fault", secret, address=caller.address, reason=clipped(str(error), 500))
            raise Refused("a rule cannot be used; the broker's record says why") from None

    def _release(self, caller: Caller, proof: protocol.Proof) -> protocol.Release:
        self._count(caller)
        with self._lock:  # Whatever comes of it, the nonce is spent.
            asked = self._open.pop(proof.nonce, None)
        if asked is None or time.monotonic() > asked.until:
            raise self._deny(
                caller, "(unknown)", "broker.nonce", "the nonce is unknown, used or expired", nonce=proof.nonce
            )
        try:
            rule, found = self._rule_met(caller, asked, proof.nonce, proof.evidence)
        except ImmureError as error:
            raise self._deny(caller, asked.secret, "broker.evidence", error.message, **_traces(proof)) from None
        if (claims := found.claims) is None:
            raise self._deny(caller, asked.secret, "broker.evidence", "it has no claims", nonce=proof.nonce)
        details: dict[str, object] = {
            "address": caller.address,
            "nonce": proof.nonce,
            "for": claims.task,
            "level": found.level,
        }
        details |= {"seconds": float(rule.ttl), "evidence": msgspec.to_builtins(proof.evidence)}
        reason = f"release[{self._rules.release.index(rule)}]: {found.assurance}"
        self._task.gate.require(Request(_OPERATION, asked.secret, details), Allow("broker", reason))
        content = msgspec.json.encode(protocol.Content(self._value(rule, claims.task), float(rule.ttl)))
        purpose = sealing.purpose(claims.task, asked.secret, proof.nonce)
        return protocol.Release(sealing.seal(content, claims.receiving_key, purpose))

    def _rule_met(self, caller: Caller, asked: _Open, nonce: str, evidence: Evidence) -> tuple[Rule, Findings]:
        problems = []
        for rule in self._rules_for(asked.secret, evidence.kind):
            try:
                with self._recording_faults(caller, asked.secret):
                    given = material.load(rule.files)
                    given.challenges += [asked.kept] if asked.kept else []
                    found = appraisal.appraise(evidence, given, rule.expected(bytes.fromhex(nonce), datetime.now(UTC)))
                if found.claims:  # Before the release is recorded, in case the key is of no use.
                    sealing.seal(b"", found.claims.receiving_key, b"")
                if found.level == "emulator" and not rule.allow_emulator:
                    raise Refused("the TPM is an emulator")
                if found.kind != "tpm" and not (found.claims and found.claims.is_confidential):
                    raise Refused("the guest's supervisor is not in the confidential mode")
                return rule, found
            except Refused as error:
                problems.append(error.message)
        raise Refused(
            "; ".join(dict.fromkeys(problems)) or f"no rule releases {asked.secret} on {evidence.kind} evidence"
        )

    def _value(self, rule: Rule, task: str) -> bytes:
        """What its source can revoke is revoked when the time is up, whatever the runtime does."""
        own, path = self._task.record.task, os.environ.get("PATH") or os.defpath
        lease = Lease(rule.secret.lower(), Secret(rule.source, rule.ttl), own, (f"task {task}",), self._task.note, path)
        try:
            lease.begin()
        except ImmureError as error:
            self._task.note("secret.end", rule.secret, lease=lease.id, ended="failed", reason=error.message)
            lease.end("ended")
            raise ImmureError(f"its source for {rule.secret} gave no value; its record says why") from None
        value = lease.values[-1].reveal()
        if rule.source.revoke or rule.source.revocation_url:
            with self._lock:
                self._leases = [*(each for each in self._leases if not each.ended), lease]
        else:
            lease.end("ended")
        return value

    def close(self) -> None:
        for lease in self._leases:
            lease.end("ended")


def _traces(proof: protocol.Proof) -> dict[str, object]:
    """Of evidence that was refused. A stranger's could be long."""
    digest = hashlib.sha256(msgspec.json.encode(proof.evidence)).hexdigest()
    return {"nonce": proof.nonce, "claimed": (proof.evidence.claims or "")[:400], "evidence_sha256": digest}
