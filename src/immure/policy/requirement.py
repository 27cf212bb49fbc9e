"""Work out which hardware attestation a task needs, from its policy and the *ceilings*, the policies that bound it."""

from collections.abc import Sequence

from immure.errors import PolicyError
from immure.policy.model import Policy
from immure.policy.sections.attestation import Attestation


def required(policy: Policy, ceilings: Sequence[Policy]) -> Attestation | None:
    """Return the strictest attestation that a policy or its ceilings ask for, or None if they ask for none."""
    stated = [each.attestation for each in (policy, *ceilings) if each.attestation]
    if not stated:
        return policy.needed_attestation
    kinds = {each.require for each in stated} - {"any"}
    if len(kinds) > 1:
        raise PolicyError("the policy and a ceiling require different kinds of attestation")
    kind = kinds.pop() if kinds else "any"
    for name, secret in policy.all_secrets() if kind == "confidential" else ():
        if not secret.source.broker or any(secret.stores(name)):
            problem = f"secrets.{name}: in a confidential guest, a secret comes from a broker alone"
            raise PolicyError(f"{policy.source or 'policy'}: {problem}", fix='use `from = { broker = "URL" }`')
    if kind == "confidential" and (policy.ssh or policy.sign):
        key = "ssh" if policy.ssh else "sign"
        raise PolicyError(f"{policy.source or 'policy'}: {key}: a confidential guest uses no key but a broker's")
    if kind == "confidential" and policy.devices:
        raise PolicyError(f"{policy.source or 'policy'}: devices: a confidential guest takes no site's key")
    pcrs = tuple(sorted({number for each in stated for number in each.pcrs}))
    return Attestation(kind, pcrs, all(each.allow_emulator for each in stated))
