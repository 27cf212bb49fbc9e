"""E2B's network options, as a narrowing of a task."""

from collections.abc import Sequence

import msgspec

from immure.api.lifetime import Lifetime
from immure.api.narrowing import narrow
from immure.policy import NetworkGrant, Policy
from immure.policy.hosts import HostPattern
from immure.policy.network import deciding
from immure.policy.secrets import Secrets
from immure.server.web import Refusal, unsupported

_EVERYTHING = ("0.0.0.0/0", "::/0")


class Wishes(msgspec.Struct, frozen=True):
    allowed: Sequence[str] = ()
    denied: Sequence[str] = ()


def restrict(task: Lifetime, wishes: Wishes) -> None:
    if (remainder := _remainder(task.policy, wishes)) != task.policy:
        narrow(task, remainder, (), (), ())


def _remainder(policy: Policy, wishes: Wishes) -> Policy:
    """As in E2B, what is allowed beats what is denied, and without a denial nothing is taken away."""
    if any(each not in _EVERYTHING for each in wishes.denied):
        raise unsupported("denying part of the network: deny all traffic, and allow hosts by name")
    patterns = [_pattern(each) for each in wishes.allowed]
    grants: dict[tuple[str, int], NetworkGrant] = {}
    for pattern in patterns:
        if not (found := _within(policy.network, pattern)):
            raise Refusal(403, f"the sandbox's policy does not grant {pattern}, and a request can only narrow that")
        grants |= {(grant.host, grant.ports[0]): grant for grant in found}
    if not wishes.denied or "*" in patterns:
        return policy
    replace, used = msgspec.structs.replace, {name for grant in grants.values() for name in grant.secret}
    return replace(
        policy,
        network=tuple(grants.values()),
        secrets=Secrets({name: secret for name, secret in policy.secrets.items() if name in used}),
        approvals=policy.approvals and replace(policy.approvals, unlisted_hosts="deny"),
    )


def _pattern(text: str) -> HostPattern:
    try:
        return HostPattern.read("*" if text in _EVERYTHING else text.removesuffix("/32"))
    except ValueError as error:
        raise Refusal(400, f"allowOut: {error}") from None


def _within(grants: Sequence[NetworkGrant], pattern: HostPattern) -> list[NetworkGrant]:
    """The part of the grants that lies within the pattern, one port at a time."""
    found = []
    for grant in grants:
        host = grant.host if pattern == "*" or pattern.covers(grant.host) else pattern
        ports = [port for port in grant.ports if host is grant.host or deciding(grants, host, port) is grant]
        found += [msgspec.structs.replace(grant, host=host, ports=(port,)) for port in ports]
    return found
