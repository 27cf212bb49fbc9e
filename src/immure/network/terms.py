"""Combine what all the policies over a task say about one destination. There is no I/O here.

Each of those policies is a *layer*: the task's own, each ancestor's, and any *ceiling*, a policy that bounds even the
root task. A `Term` is one layer's grant for the destination, and `Terms` combines them all.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import msgspec

from immure.gate import Ask, Denial, Layer, Scope, flow
from immure.policy import Policy, hosts
from immure.policy.hosts import HostPattern
from immure.policy.sections.network import Budget, NetworkGrant, deciding, matching
from immure.policy.values import Label

PRIVATE: tuple[Label] = ("private",)
#: The rule that refuses a host which has no grant, and is among a policy's `quiet_hosts`.
QUIET = "network.quiet"


class Term(NamedTuple):
    """The grant by which one layer of policy allows a destination."""

    layer: Layer
    grant: NetworkGrant
    #: The labels of every matching grant, in this layer and those above it.
    gives: frozenset[Label]
    #: False where no grant matches, and the policy leaves that to a person.
    is_listed: bool = True

    @property
    def entry(self) -> str:
        return self.layer.describe(f"the [[network]] entry for {self.grant.host}")


class Terms(NamedTuple):
    """The combined grants of all layers for one destination."""

    #: Each layer's term, from the outermost in.
    each: tuple[Term, ...]
    #: The root task's grant, with the address to dial and only those secrets that every layer names.
    grant: NetworkGrant
    trusts_any_address: bool
    #: Whether the gate decides each request. Otherwise it decides only the connection.
    is_opened: bool
    #: Whether immure decrypts TLS, even if only to check that each request names the granted host.
    opens_tls: bool
    #: Whether requests are matched against `allow`, `ask` or Cedar rules, and so must be unambiguous.
    has_rules: bool
    #: Whether the root task may send a secret here. If so, the server could echo it, even to a task that may not.
    knows_a_secret: bool
    budgeted: tuple[Term, ...]

    @property
    def gives(self) -> frozenset[Label]:
        return self.each[-1].gives

    def leaks(self, labels: Collection[Label]) -> Iterator[Ask]:
        """Yield a request for approval for each layer that does not let private data go to this destination.

        The destination's own labels count as the task's, so a child task cannot avoid the question by labelling it.
        """
        if "private" in labels or "private" in self.gives:
            for term in self.each:
                if ask := flow.leak(PRIVATE, term.grant.accepts, term.gives, term.entry):
                    yield ask if term.is_listed else Ask(ask.rule, ask.reason)

    def signature(self) -> object:
        """Return a value that is equal for terms that allow the same."""
        grants = {
            (term.grant.allow, term.grant.ask, term.grant.budget, term.grant.accepts, term.gives, term.is_listed)
            for term in self.each
        }
        rules = {text for term in self.each if term.layer.rules for text in term.layer.rules.texts}
        return grants, rules, self.grant, self.trusts_any_address, self.opens_tls


def opens_tls(layers: Iterable[Layer]) -> bool:
    """Return whether a task under these layers may need a certificate authority."""
    return any(
        (layer.rules and layer.rules.read_requests)
        or layer.policy.asks_about_hosts
        or any(grant.opens_tls(port) for grant in layer.policy.network for port in grant.ports)
        for layer in layers
    )


def may_resolve(scope: Scope, name: str) -> bool:
    return not is_dropped(scope, name) and all(_lists(layer, name) for layer in scope.layers)


def unlisted_rule(scope: Scope, name: str) -> str:
    """Return the rule under which a name that no grant lists is refused."""
    return QUIET if scope.policy.is_quiet_about(name) else "network.unlisted"


def login_denial(resource: str, login: str) -> Denial:
    """Refuse a request to a login's provider. The fix is never a grant, which could put a real token inside."""
    reason = f"it is for the login {login}, which is made and kept outside the sandbox"
    return Denial(resource, "secret.login", reason, f"run `immure login {login}` on the host")


def missing_login(policy: Policy, host: str) -> str | None:
    """Return the login that would grant a host which no grant lists, if somebody were logged in."""
    login = dict(policy.login_hosts).get(host)
    return None if not login or any(grant.host.covers(host) for grant in policy.network) else login


def ceiling_against(scope: Scope, name: str) -> Layer | None:
    """Return a ceiling that lacks a name, if there is one. No flag can then allow it."""
    return next((layer for layer in scope.layers if layer.is_ceiling and not _lists(layer, name)), None)


def _is_never_asked_about(policy: Policy, host: str) -> bool:
    return policy.is_quiet_about(host) or missing_login(policy, host) is not None


def _lists(layer: Layer, name: str) -> bool:
    policy = layer.policy
    may_ask = policy.asks_about_hosts and not _is_never_asked_about(policy, name)
    return may_ask or any(grant.ports and grant.host.covers(name) for grant in policy.network)


def for_destination(scope: Scope, host: str, port: int) -> Terms | Denial:
    """Return the terms for a normalised host and a port, or the denial if a layer does not grant them."""
    resource = hosts.with_port(host, port)
    if is_dropped(scope, host):
        return Denial(resource, "task.narrowed", "the task has given up this host")
    terms: list[Term] = []
    gives: frozenset[Label] = frozenset()
    for layer in reversed(scope.layers):
        grants = layer.policy.network
        name = hosts.LOCALHOST if host in ("127.0.0.1", "::1") and deciding(grants, hosts.LOCALHOST, port) else host
        gives |= {label for grant in matching(grants, name, port) for label in grant.labels}
        if grant := deciding(grants, name, port):
            terms.append(Term(layer, grant, gives))
        elif _may_ask_about(layer, host):
            # An unlisted port may serve the same data as the host's listed ports, so it gives the same labels.
            gives |= {label for grant in grants if grant.host.covers(host) for label in grant.labels}
            terms.append(Term(layer, NetworkGrant(HostPattern("*"), (port,)), gives, is_listed=False))
        else:
            return _unlisted(layer, host, port)
    return _combine(scope, tuple(terms), host, port)


def is_dropped(scope: Scope, host: str) -> bool:
    names = (host, hosts.LOCALHOST) if host in ("127.0.0.1", "::1") or hosts.is_beneath_localhost(host) else (host,)
    return any(pattern == "*" or any(map(pattern.covers, names)) for pattern in scope.dropped.hosts)


def _may_ask_about(layer: Layer, host: str) -> bool:
    """Return whether a person may be asked about an unlisted destination.

    Not if the host has a grant under which each request is decided, because another port would bypass that grant.
    """
    policy = layer.policy
    is_ruled = any(grant.is_opened and grant.host.covers(host) for grant in policy.network)
    return policy.asks_about_hosts and not (hosts.is_local(host) or is_ruled or _is_never_asked_about(policy, host))


def _unlisted(layer: Layer, host: str, port: int) -> Denial:
    resource = hosts.with_port(host, port)
    ruled = [grant.host for grant in layer.policy.network if grant.has_rules and grant.host.covers(host)]
    if layer.is_ceiling:
        return Denial(resource, "network.unlisted", f"{layer.policy.source} does not list this host and port")
    if login := missing_login(layer.policy, host):
        return login_denial(resource, login)
    fix = hosts.as_flag("--allow", host, port)
    if ruled:  # A flag would grant the port without the rules.
        fix = f"add {port} to `ports` in the [[network]] entry for {max(ruled, key=lambda each: each.specificity)}"
    return Denial(resource, "network.unlisted", "no grant lists this host and port", fix)


def _combine(scope: Scope, terms: tuple[Term, ...], host: str, port: int) -> Terms | Denial:
    resource = hosts.with_port(host, port)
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
        opens_tls=is_read or any(term.grant.opens_tls(port) for term in terms),
        has_rules=is_read or any(term.grant.has_rules for term in terms),
        knows_a_secret=bool(root.secret),
        budgeted=tuple(term for term in terms if term.grant.budget != Budget()),
    )


def _trusts_any_address(grant: NetworkGrant, host: str) -> bool:
    """Return whether a grant may lead to a private address, as it may if the policy spells that address out."""
    is_named = grant.host == host or (hosts.is_local(grant.host) and hosts.is_local(host))
    return bool(grant.private_addresses or grant.address or (is_named and is_fixed(host)))


def is_fixed(host: str) -> bool:
    """Return whether a host is an address, `localhost` or a name beneath that, and so needs no look-up."""
    return hosts.is_local(host) or hosts.as_address(host) is not None
