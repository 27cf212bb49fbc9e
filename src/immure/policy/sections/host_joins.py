"""Merge the `[[network]]` entries of two policies.

Within one policy the most specific entry decides. Merely listing both policies' entries would let a plain grant in one
override the rules of the other. So each host and port gets one entry, joined from those that decide it in each policy.
"""

from collections.abc import Iterator
from typing import NamedTuple

from immure.policy import hosts
from immure.policy.hosts import HostPattern
from immure.policy.joins import Conflict, Data
from immure.policy.sections.network import WEB_PORTS, NetworkGrant, deciding

_RULES = ("allow", "ask", "budget")


class _Terms(NamedTuple):
    """The settings and budgets that apply at one host and port."""

    #: An entry without `host` and `ports`.
    settings: Data
    #: The host and ports of each entry whose budget is spent here.
    budgets: frozenset[NetworkGrant]


class _Side:
    """One policy's entries."""

    def __init__(self, entries: list[Data]) -> None:
        #: Each entry's settings, keyed by a grant that has only the entry's host and ports.
        self.entries = {
            NetworkGrant(HostPattern(entry["host"]), tuple(entry.get("ports", WEB_PORTS))): {
                key: value for key, value in entry.items() if key not in ("host", "ports")
            }
            for entry in entries
        }

    def terms(self, host: str, port: int) -> Iterator[_Terms]:
        """Yield what this policy asks of a destination that either policy grants."""
        if grant := deciding(self.entries, host, port):
            yield _Terms(self.entries[grant], frozenset([grant] if self.entries[grant].get("budget") else []))
            return
        # This policy lacks the port, but its entries for the host still count. Another port may serve the same data,
        # so their labels apply. And port 80 would bypass the rules for 443, or the reverse, so those apply too.
        covering = [grant for grant in self.entries if grant.host.covers(host)]
        for grant in covering:
            if labels := self.entries[grant].get("labels"):
                yield _Terms({"labels": labels}, frozenset())
        on_the_web = [grant for grant in covering if port in WEB_PORTS and not set(grant.ports).isdisjoint(WEB_PORTS)]
        if grant := max(on_the_web, key=lambda grant: grant.host.specificity, default=None):
            entry = self.entries[grant]
            rules = {key: value for key, value in entry.items() if key in _RULES}
            if entry.get("secret") and not entry.get("allow_foreign_credentials"):
                rules = {"allow": []}  # The secret is not granted here, so nothing would stop foreign credentials.
            yield _Terms(rules, frozenset([grant] if rules.get("budget") else []))


def join_grants(earlier: list[Data], later: list[Data], key: str) -> list[Data]:
    sides = _Side(earlier), _Side(later)
    grants = [grant for side in sides for grant in side.entries]
    by_host: dict[HostPattern, dict[int, _Terms]] = {grant.host: {} for grant in grants}
    for host in sorted(by_host, key=lambda host: host.specificity):
        for port in dict.fromkeys(port for grant in grants if _reaches(grant, host) for port in grant.ports):
            terms = _joined([each for side in sides for each in side.terms(host, port)], key)
            if not _is_implied(by_host, host, port, terms):
                by_host[host][port] = terms
    entries: list[Data] = []
    spent: set[NetworkGrant] = set()
    for host, ports in by_host.items():
        for terms in _distinct(list(ports.values())):
            if shared := spent & terms.budgets:
                problem = f"the other policy would split the budget of the entry for {shared.pop().host}, at {host}"
                raise Conflict(key, f"{problem}; give both entries the same host and ports")
            spent |= terms.budgets
            entries.append(
                {"host": str(host), "ports": [port for port in ports if ports[port] == terms], **terms.settings}
            )
    return entries


def _reaches(grant: NetworkGrant, host: str) -> bool:
    """Whether a grant's ports carry over to the merged entry for `host`.

    An entry that names an address trusts it even if it is private, so `*` adds ports only to a public address.
    """
    if grant.host == "*" and hosts.as_address(host):
        import ipaddress

        return ipaddress.ip_address(host).is_global
    return grant.host == host or grant.host.covers(host)


def _joined(parts: list[_Terms], key: str) -> _Terms:
    settings: Data = {}
    for part in parts:
        settings = NetworkGrant.join(settings, part.settings, key)
    return _Terms(settings, frozenset(grant for part in parts for grant in part.budgets))


def _is_implied(by_host: dict[HostPattern, dict[int, _Terms]], host: str, port: int, terms: _Terms) -> bool:
    """Whether a wildcard's entry says just the same, so that this destination needs none of its own."""
    wider = [each for each in by_host if each != host and each.covers(host) and port in by_host[each]]
    nearest = max(wider, key=lambda each: each.specificity, default=None)
    return nearest is not None and by_host[nearest][port] == terms and not hosts.as_address(host)


def _distinct(items: list[_Terms]) -> list[_Terms]:
    return [item for place, item in enumerate(items) if item not in items[:place]]
