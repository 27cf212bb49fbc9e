"""Get a secret from a key broker, in return for evidence."""

from immure.attest import evidence, protocol, sealing
from immure.attest.attester import Attester
from immure.credentials import sources
from immure.credentials.sources import Unavailable, Value
from immure.errors import ImmureError
from immure.policy.secrets import Source
from immure.web.calling import Service


def fetch(source: Source, name: str, task: str, attester: Attester) -> tuple[Value, float]:
    """With the seconds for which it may be used."""
    broker, name = Service(source.broker or "", source.ca, str(source)), source.name or name
    try:
        challenge = broker.call(protocol.CHALLENGE, protocol.Greeting(name, attester.identity()), protocol.Challenge)
        proof = attester.evidence(task, bytes.fromhex(challenge.nonce), challenge.credential)
        release = broker.call(protocol.RELEASE, protocol.Proof(challenge.nonce, proof), protocol.Release)
        opened = attester.receiver.open(release.sealed, sealing.purpose(task, name, challenge.nonce))
        content = evidence.parsed(opened, protocol.Content, "what the broker sent")
    except ImmureError as error:
        raise Unavailable(error.message, fix=error.fix) from None
    return sources.checked(content.value, source), content.seconds
