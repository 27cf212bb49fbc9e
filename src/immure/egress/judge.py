"""Every network decision of one sandbox. It does no I/O but the gate's record."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from immure.egress import limits
from immure.egress.turns import Turns
from immure.errors import Denied
from immure.gate import Allow, Denial, Gate, Request, Verdict
from immure.policy import hosts
from immure.policy.network import NetworkGrant, deciding
from immure.text import clipped, size

if TYPE_CHECKING:
    from immure.credentials.lease import Lease

_MOST_KEPT = 100
_LONGEST_RESOURCE = 512


class Destination(NamedTuple):
    host: str
    port: int
    grant: NetworkGrant
    #: Whether a secret may travel this way: over verified TLS, or to this machine's loopback.
    is_private: bool = False
    #: Ends the connection, from any thread.
    cut: Callable[[], None] = lambda: None

    def __str__(self) -> str:
        return hosts.with_port(self.host, self.port)

    @property
    def trusts_any_address(self) -> bool:
        """An address that the policy spells out is meant, whatever its kind."""
        grant = self.grant
        return bool(grant.private_addresses or grant.address or (grant.host == self.host and _is_fixed(self.host)))

    @property
    def entry(self) -> str:
        return f"the [[network]] entry for {self.grant.host}"


class Spending:
    """What a task has used of its grants' budgets."""

    def __init__(self) -> None:
        self._used: Counter[tuple[NetworkGrant, str]] = Counter()
        self._lock = threading.Lock()

    def take(self, grant: NetworkGrant, *, requests: int = 0, upload: int = 0, to_follow: int = 0) -> str | None:
        """Spend all of it or none. Returns the budget that is too small, if one is. `to_follow` must fit as well."""
        wanted = {"requests": (requests, 0), "upload": (upload, to_follow)}
        wanted = {name: each for name, each in wanted.items() if getattr(grant.budget, name) is not None}
        with self._lock:
            for name, amounts in wanted.items():
                if sum(amounts) and self._used[grant, name] + sum(amounts) > getattr(grant.budget, name):
                    return name
            for name, (amount, _) in wanted.items():
                self._used[grant, name] += amount
        return None


class Judge:
    """A method that allows returns; one that denies raises `Denied`, once that is recorded."""

    def __init__(
        self,
        grants: Sequence[NetworkGrant],
        gate: Gate,
        spending: Spending,
        sandbox: int,
        leases: Mapping[str, "Lease"],
    ) -> None:
        self.leases, self.turns = leases, Turns()
        self.http2_places = threading.Semaphore(limits.HTTP2_CONNECTIONS)
        self._grants, self._gate, self._spending, self._sandbox = grants, gate, spending, sandbox
        self._denials: Counter[Denial] = Counter()
        self._lock = threading.Lock()
        self._last_unlisted = ""
        #: Granted destinations that could not be reached, and why. Inside, that looks just like a denial.
        self.failures: dict[str, str] = {}

    def unreachable(self, to: Destination, reason: str) -> None:
        with self._lock:
            if len(self.failures) < _MOST_KEPT:
                self.failures[str(to)] = reason

    def denials(self) -> Counter[Denial]:
        """Each denial so far, and how often it was made."""
        with self._lock:
            return self._denials.copy()

    def ask(self, operation: str, resource: str, coarse: str, grant: Callable[[], Verdict], **details: object) -> None:
        request = Request(
            operation, clipped(resource, _LONGEST_RESOURCE), {"sandbox": self._sandbox, **details}, coarse
        )
        verdict = self._gate.decide(request, grant)
        if isinstance(verdict, Denial):
            with self._lock:
                is_kept = verdict in self._denials or len(self._denials) < _MOST_KEPT
                self._denials[verdict if is_kept else Denial("(others)", verdict.rule, "see the record")] += 1
            raise verdict.exception()

    def refusal(self, operation: str, resource: str, rule: str, reason: str, fix: str | None = None) -> Denied:
        """Record a denial, and return it to be raised."""
        resource = clipped(resource, _LONGEST_RESOURCE)
        try:
            self.ask(operation, resource, "(others)", lambda: Denial(resource, rule, clipped(reason, 500), fix))
        except Denied as denied:
            return denied
        raise RuntimeError("the gate allowed what no grant allows")

    def over_limit(self, operation: str, resource: str, reason: str) -> Denied:
        return self.refusal(operation, resource, "network.limit", reason)

    def look_up(self, asked: str, *, is_companion: bool = False) -> str | None:
        """The normal form of a name that some grant covers, or None. Nothing leaves for a look-up.

        Programs ask for both families at once. The companion question is not counted as a second denial.
        """
        try:
            name = hosts.normalise(asked)
        except ValueError as error:
            self.refusal("network.lookup", asked, "network.malformed", str(error))
            return None
        if name.endswith((".in-addr.arpa", ".ip6.arpa")) or hosts.as_address(name):
            return None  # Programs ask for these in passing, and no grant would answer them.
        if any(grant.ports and grant.host.covers(name) for grant in self._grants):
            return name
        if not (is_companion and name == self._last_unlisted):
            self._last_unlisted = name
            self.refusal("network.lookup", name, "network.unlisted", "no grant lists this host", f"--allow {name}")
        return None

    def connection(self, host: str, port: int) -> Destination:
        """`host` is normal."""
        resource = hosts.with_port(host, port)
        if host in ("127.0.0.1", "::1") and deciding(self._grants, hosts.LOCALHOST, port):
            host, resource = hosts.LOCALHOST, hosts.with_port(hosts.LOCALHOST, port)
        grant = deciding(self._grants, host, port)
        if grant is None:
            reason = "no grant lists this host and port"
            raise self.refusal("network.connect", resource, "network.unlisted", reason, self._way_to(host, port))
        allow = Allow("network.host", f"granted as {grant.host}")
        self.ask("network.connect", resource, grant.host, lambda: allow, opened=grant.is_opened)
        return Destination(host, port, grant)

    def _way_to(self, host: str, port: int) -> str:
        """Where the host has rules, a flag would grant the port without them."""
        ruled = [grant.host for grant in self._grants if grant.allow is not None and grant.host.covers(host)]
        if not ruled:
            return f"--allow {hosts.with_port(host, port)}"
        return f"add {port} to `ports` in the [[network]] entry for {max(ruled, key=lambda each: each.specificity)}"

    def addresses(self, to: Destination, found: Iterable[str]) -> list[str]:
        """Those of a name's addresses that may be dialled."""
        from immure.egress.addresses import classify

        kinds = {address: classify(address) for address in found}
        usable = [address for address, kind in kinds.items() if kind == "public" or to.trusts_any_address]
        if kinds and not usable:
            address, kind = next(iter(kinds.items()))
            raise self.not_public(to, f"{address}, a {kind} address")
        return usable

    def not_public(self, to: Destination, what: str) -> Denied:
        fix = f"--allow {to}" if _is_fixed(to.host) else f"set `private_addresses = true` or `address` in {to.entry}"
        return self.refusal("network.connect", str(to), "network.private", f"it leads to {what}", fix)

    def name_agrees(self, to: Destination, claimed: str, where: str) -> None:
        """`claimed` is a TLS server name or an HTTP Host, perhaps with a port."""
        try:
            # The server gets it as it is, and would not map Unicode to the granted name as `normalise` does.
            name = hosts.normalise(hosts.split_port(claimed)[0]) if claimed.isascii() else None
        except ValueError:
            name = None
        if name != to.host and not (name and hosts.is_loopback(name) and hosts.is_loopback(to.host)):
            reason = f"its {where} is {name or 'not a host name'}, which is not the host that it connected to"
            raise self.refusal("network.connect", str(to), "network.name", reason)

    def malformed(self, to: Destination, reason: str) -> Denied:
        return self.refusal("network.connect", str(to), "network.malformed", reason)

    def spend(self, to: Destination, resource: str, **amounts: int) -> Denial | None:
        if name := self._spending.take(to.grant, **amounts):
            budget = getattr(to.grant.budget, name)
            reason = f"it would pass the {name} budget of {size(budget) if name == 'upload' else budget}"
            return Denial(resource, f"network.budget.{name}", reason, f"raise `budget.{name}` in {to.entry}")
        return None

    def upload(self, to: Destination, count: int) -> None:
        if to.grant.budget.upload is not None and (denial := self.spend(to, str(to), upload=count)):
            raise self.refusal("network.upload", denial.resource, denial.rule, denial.reason, denial.fix)


def _is_fixed(host: str) -> bool:
    return host == hosts.LOCALHOST or hosts.as_address(host) is not None
