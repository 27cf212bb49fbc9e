"""Apply the site's ceiling to the requests that discovery makes, which come before any task and its gate."""

import urllib.parse

from immure.gate import Request
from immure.gate.scope import Layer
from immure.network.http import targets
from immure.network.indexes.index import Origin
from immure.policy import Policy, hosts
from immure.policy.sections.network import deciding


class Ceiling:
    def __init__(self, policy: Policy | None) -> None:
        """`policy` is None if the site has no ceiling."""
        self._policy = policy
        self._rules = Layer(policy).rules if policy else None
        #: Whatever its answers depend on.
        self.key = policy and (policy.network, [file.digest for file in policy.rules])

    def lists(self, origin: Origin) -> bool:
        return self._policy is None or deciding(self._policy.network, origin.granted_as, origin.port) is not None

    def allows(self, url: str, *, is_private: bool) -> bool:
        """Whether a task could GET a URL with no question. `is_private` says that its host has a private address."""
        if self._policy is None:
            return True
        origin, parts = Origin.of(url), urllib.parse.urlsplit(url)
        host = origin.granted_as
        grant = deciding(self._policy.network, host, origin.port)
        # An entry with `address` allows that one address, and the name may lead to another.
        if grant is None or grant.address or grant.budget.requests == 0:
            return False
        is_spelt_out = grant.host == host and (hosts.is_local(host) or hosts.as_address(host))
        if is_private and not (grant.private_addresses or is_spelt_out):
            return False
        for reading in targets.normalise((parts.path or "/").encode())[1]:
            is_allowed = not grant.has_rules or any(rule.matches("GET", reading) for rule in grant.allow or ())
            if not is_allowed or any(rule.matches("GET", reading) for rule in grant.ask or ()):
                return False
        place = {"host": host, "port": origin.port}
        asked = {"method": "GET", "path": parts.path, "query": parts.query}
        requests = (
            Request("network.connect", host, facts=lambda: [place]),
            Request("network.request", host, facts=lambda: [{**place, "request": asked}]),
        )
        return not (self._rules and any(list(self._rules.objections(Policy().agent, each, ())) for each in requests))
