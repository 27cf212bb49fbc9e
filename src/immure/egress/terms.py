"""What every policy over a task says of one destination, taken together. It does no I/O."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from immure.gate import Ask, Denial, Layer, Scope, flow
from immure.policy import hosts
from immure.policy.hosts import HostPattern
from immure.policy.network import Budget, NetworkGrant, deciding, matching
from immure.policy.values import Label

PRIVATE: tuple[Label] = ("private",)


class Term(NamedTuple):
    layer: Layer
    grant: NetworkGrant
    #: The labels of every match, in this layer and those above it.
    gives: frozenset[Label]
    #: False where no grant matches, and the policy leaves that to a person.
    is_listed: bool = True

    @property
    def entry(self) -> str:
        return self.layer.describe(f"the [[network]] entry for {self.grant.host}")


class Terms(NamedTuple):
    #: From the outermost layer in.
    each: tuple[Term, ...]
    #: The root task's, with the address to dial and only those secrets that every layer names.
    grant: NetworkGrant
    trusts_any_address: bool
    is_opened: bool
    #: Whether requests are matched against rules of either kind, and so must be unambiguous.
    has_rules: bool
    #: Whether this is a secret's destination, even if not for this task. It may then echo one.
    knows_a_secret: bool
    budgeted: tuple[Term, ...]

    @property
    def gives(self) -> frozenset[Label]:
        return self.each[-1].gives

    def leaks(self, labels: Collection[Label]) -> Iterator[Ask]:
        """The labels that the destination is about to give count too: a child cannot clear it by labelling it."""
        if "private" in labels or "private" in self.gives:
            for term in self.each:
                if ask := flow.leak(PRIVATE, term.grant.accepts, term.gives, term.entry):
                    yield ask if term.is_listed else Ask(ask.rule, ask.reason)

    def signature(self) -> object:
        """Equal for terms that allow the same."""
        said = {
            (each.allow, each.ask, each.budget, each.accepts, term.gives, term.is_listed)
            for term in self.each
            for each in [term.grant]
        }
        rules = {text for term in self.each if term.layer.rules for text in term.layer.rules.texts}
        return said, rules, self.grant, self.trusts_any_address


def opens_tls(layers: Iterable[Layer]) -> bool:
    """Whether a task under these layers may need a certificate authority."""
    return any(
        (layer.rules and layer.rules.read_requests) or any(grant.is_opened for grant in layer.policy.network)
        for layer in layers
    )


def may_resolve(scope: Scope, name: str) -> bool:
    return not _is_dropped(scope, name) and all(
        layer.policy.asks_about_hosts or any(grant.ports and grant.host.covers(name) for grant in layer.policy.network)
        for layer in scope.layers
    )


def for_destination(scope: Scope, host: str, port: int) -> Terms | Denial:
    """`host` is normal."""
    resource = hosts.with_port(host, port)
    if _is_dropped(scope, host):
        return Denial(resource, "task.narrowed", "the task has given up this host")
    terms: list[Term] = []
    gives: frozenset[Label] = frozenset()
    for layer in reversed(scope.layers):
        grants = layer.policy.network
        name = hosts.LOCALHOST if host in ("127.0.0.1", "::1") and deciding(grants, hosts.LOCALHOST, port) else host
        gives |= {label for grant in matching(grants, name, port) for label in grant.labels}
        if grant := deciding(grants, name, port):
            terms.append(Term(layer, grant, gives))
        elif _is_open_to_question(layer, host):
            # This port may well serve what the host's listed ports do.
            gives |= {label for grant in grants if grant.host.covers(host) for label in grant.labels}
            terms.append(Term(layer, NetworkGrant(HostPattern("*"), (port,)), gives, is_listed=False))
        else:
            return _unlisted(layer, host, port)
    return _together(scope, tuple(terms), host, resource)


def _is_dropped(scope: Scope, host: str) -> bool:
    names = (host, hosts.LOCALHOST) if host in ("127.0.0.1", "::1") else (host,)
    return any(pattern == "*" or any(map(pattern.covers, names)) for pattern in scope.dropped.hosts)


def _is_open_to_question(layer: Layer, host: str) -> bool:
    """Another port of a host that has rules would be a way round them."""
    policy = layer.policy
    is_ruled = any(grant.is_opened and grant.host.covers(host) for grant in policy.network)
    return policy.asks_about_hosts and not hosts.is_loopback(host) and not is_ruled


def _unlisted(layer: Layer, host: str, port: int) -> Denial:
    resource = hosts.with_port(host, port)
    ruled = [grant.host for grant in layer.policy.network if grant.has_rules and grant.host.covers(host)]
    if layer.is_ceiling:
        return Denial(resource, "network.unlisted", f"{layer.policy.source} does not list this host and port")
    fix = f"--allow {resource}"
    if ruled:  # A flag would grant the port without the rules.
        fix = f"add {port} to `ports` in the [[network]] entry for {max(ruled, key=lambda each: each.specificity)}"
    return Denial(resource, "network.unlisted", "no grant lists this host and port", fix)


def _together(scope: Scope, terms: tuple[Term, ...], host: str, resource: str) -> Terms | Denial:
    ceilings = [term for term in reversed(terms) if term.layer.is_ceiling]
    root, *inner = (term.grant for term in terms[len(ceilings) :])
    grant = root
    for layer, ceiling, *_ in ceilings:
        if grant.address not in (None, ceiling.address) and not ceiling.private_addresses:
            return Denial(resource, "network.private", f"{layer.policy.source} does not allow this address")
        grant = msgspec.structs.replace(grant, address=grant.address or ceiling.address, ca=grant.ca or ceiling.ca)
    trusts = all(_trusts_any_address(each, host) for each in (grant, *(term.grant for term in ceilings)))
    if root.host == host and is_fixed(host) and not (root.address or root.private_addresses):
        trusts &= all(each.host != "*" for each in inner)
    if root.secret:
        kept = set(root.secret).intersection(*(each.secret for each in inner)) - scope.dropped.secrets
        grant = msgspec.structs.replace(
            grant,
            secret=tuple(name for name in root.secret if name in kept),
            allow_foreign_credentials=all(term.grant.allow_foreign_credentials for term in terms if term.grant.secret),
        )
    is_read = any(term.layer.rules and term.layer.rules.read_requests_to(host) for term in terms)
    return Terms(
        terms,
        grant,
        trusts_any_address=trusts,
        is_opened=is_read or any(term.grant.is_opened for term in terms),
        has_rules=is_read or any(term.grant.has_rules for term in terms),
        knows_a_secret=bool(root.secret),
        budgeted=tuple(term for term in terms if term.grant.budget != Budget()),
    )


def _trusts_any_address(grant: NetworkGrant, host: str) -> bool:
    """An address that a policy spells out is meant, whatever its kind."""
    is_named = grant.host == host or (grant.host == hosts.LOCALHOST and hosts.is_loopback(host))
    return bool(grant.private_addresses or grant.address or (is_named and is_fixed(host)))


def is_fixed(host: str) -> bool:
    return host == hosts.LOCALHOST or hosts.as_address(host) is not None
