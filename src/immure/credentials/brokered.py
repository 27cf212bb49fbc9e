"""Get a secret from a key broker, in return for attestation evidence."""

from immure.attest import evidence, protocol, sealing
from immure.attest.attester import Attester
from immure.credentials import sources
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.http_client import Service
from immure.policy.sections.secrets import Source


def fetch(source: Source, name: str, task: str, attester: Attester) -> tuple[Value, float]:
    """Return the secret, and the seconds for which it may be used."""
    broker = Service(source.broker or "", source.ca, str(source))
    name = source.name or name
    try:
        request = protocol.ChallengeRequest(name, attester.identity())
        challenge = broker.call(protocol.CHALLENGE, request, protocol.Challenge)
        proof = attester.evidence(task, bytes.fromhex(challenge.nonce), challenge.credential)
        release = broker.call(protocol.RELEASE, protocol.Proof(challenge.nonce, proof), protocol.Release)
        opened = attester.receiver.open(release.sealed, sealing.purpose(task, name, challenge.nonce))
        content = evidence.parsed(opened, protocol.Content, "what the broker sent")
    except ImmureError as error:
        raise Unavailable(error.message, fix=error.fix) from None
    return sources.checked(content.value, source), content.seconds
