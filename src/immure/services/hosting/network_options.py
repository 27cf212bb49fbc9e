"""Apply E2B's network options to a task, by narrowing its policy."""

from collections.abc import Sequence

import msgspec

from immure.policy import NetworkGrant, Policy
from immure.policy.hosts import HostPattern
from immure.policy.sections.network import deciding
from immure.policy.sections.secrets import Secrets
from immure.runtime.narrowing import narrow
from immure.runtime.task import TaskRuntime
from immure.services.web import Refusal, unsupported

_EVERYTHING = ("0.0.0.0/0", "::/0")


class NetworkOptions(msgspec.Struct, frozen=True):
    allowed: Sequence[str] = ()
    denied: Sequence[str] = ()


def restrict(task: TaskRuntime, options: NetworkOptions) -> None:
    if (narrowed := _narrowed(task.policy, options)) != task.policy:
        narrow(task, narrowed, (), (), ())


def keep_only(task: TaskRuntime, hosts: Sequence[str]) -> None:
    """Narrow a task to those of the hosts that its policy grants."""
    granted = [host for host in hosts if _within(task.policy.network, _pattern(host))]
    restrict(task, NetworkOptions(granted, _EVERYTHING))


def _narrowed(policy: Policy, options: NetworkOptions) -> Policy:
    """Apply the options. As in E2B, allowing beats denying, and without a denial nothing is taken away."""
    if any(each not in _EVERYTHING for each in options.denied):
        raise unsupported("denying part of the network: deny all traffic, and allow hosts by name")
    patterns = [_pattern(each) for each in options.allowed]
    grants: dict[tuple[str, int], NetworkGrant] = {}
    for pattern in patterns:
        if not (found := _within(policy.network, pattern)):
            raise Refusal(403, f"the sandbox's policy does not grant {pattern}, and a request can only narrow that")
        grants |= {(grant.host, grant.ports[0]): grant for grant in found}
    if not options.denied or "*" in patterns:
        return policy
    return with_grants(policy, list(grants.values()))


def with_grants(policy: Policy, grants: Sequence[NetworkGrant]) -> Policy:
    """Return a policy whose network is only these grants, and which has only their secrets."""
    replace = msgspec.structs.replace
    used = {name for grant in grants for name in grant.secret}
    return replace(
        policy,
        network=tuple(grants),
        secrets=Secrets({name: secret for name, secret in policy.secrets.items() if name in used}),
        approvals=policy.approvals and replace(policy.approvals, unlisted_hosts="deny"),
    )


def _pattern(text: str) -> HostPattern:
    try:
        return HostPattern.read("*" if text in _EVERYTHING else text.removesuffix("/32"))
    except ValueError as error:
        raise Refusal(400, f"allowOut: {error}") from None


def _within(grants: Sequence[NetworkGrant], pattern: HostPattern) -> list[NetworkGrant]:
    """Return the part of the grants that lies within the pattern, as one grant for each port."""
    found = []
    for grant in grants:
        host = grant.host if pattern == "*" or pattern.covers(grant.host) else pattern
        ports = [port for port in grant.ports if host is grant.host or deciding(grants, host, port) is grant]
        found += [msgspec.structs.replace(grant, host=host, ports=(port,)) for port in ports]
    return found
