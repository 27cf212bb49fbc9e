"""What attestation a task needs."""

from collections.abc import Sequence

from immure.errors import PolicyError
from immure.policy.attestation import Attestation
from immure.policy.model import Policy


def required(policy: Policy, ceilings: Sequence[Policy]) -> Attestation | None:
    """The strictest that any of them asks for. A secret from a broker asks for some."""
    said = [each.attestation for each in (policy, *ceilings) if each.attestation]
    if not said:
        return Attestation() if policy.uses_a_broker else None
    kinds = {each.require for each in said} - {"any"}
    if len(kinds) > 1:
        raise PolicyError("the policy and a ceiling require different kinds of attestation")
    kind = kinds.pop() if kinds else "any"
    for name, secret in policy.all_secrets() if kind == "confidential" else ():
        if not secret.source.broker or any(secret.stores(name)):
            problem = f"secrets.{name}: in a confidential guest, a secret comes from a broker alone"
            raise PolicyError(f"{policy.source or 'policy'}: {problem}", fix='use `from = { broker = "URL" }`')
    if kind == "confidential" and policy.devices:
        raise PolicyError(f"{policy.source or 'policy'}: devices: a confidential guest takes no site's key")
    pcrs = tuple(sorted({number for each in said for number in each.pcrs}))
    return Attestation(kind, pcrs, all(each.allow_emulator for each in said))
