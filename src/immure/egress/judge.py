"""Every network decision of one sandbox. It does no I/O but the gate's."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from immure.egress import budgets, limits, terms
from immure.egress.circuits import Circuit
from immure.egress.terms import Terms
from immure.egress.turns import Turns
from immure.errors import Denied, ImmureError
from immure.gate import Allow, Ask, Asked, Charge, Denial, Facts, Gate, Grant, Request, Verdict, strictest
from immure.policy import hosts
from immure.policy.network import NetworkGrant, deciding
from immure.policy.values import Label
from immure.text import clipped

if TYPE_CHECKING:
    from immure.credentials.lease import Lease

_MOST_KEPT = 100
_LONGEST_RESOURCE = 512


class Destination(NamedTuple):
    host: str
    port: int
    terms: Terms
    #: Ends the connection, from any thread.
    cut: Callable[[], None]
    #: Whether the client has gone, or has said all that it will.
    is_abandoned: Callable[[], bool]
    #: Whether `terms` still hold, or the task has been narrowed.
    stands: Callable[[], bool]
    #: Whether a secret may travel this way: over verified TLS, or to this machine's loopback.
    is_private: bool = False

    def __str__(self) -> str:
        return hosts.with_port(self.host, self.port)

    @property
    def grant(self) -> NetworkGrant:
        return self.terms.grant

    @property
    def entry(self) -> str:
        return f"the [[network]] entry for {self.grant.host}"


def narrowed(resource: str) -> Denial:
    return Denial(resource, "task.narrowed", "the task was narrowed meanwhile")


class Judge:
    """A method that allows returns; one that denies raises `Denied`, once that is recorded."""

    def __init__(self, gate: Gate, sandbox: int, leases: Mapping[str, "Lease"]) -> None:
        self.leases, self.turns, self.scope = leases, Turns(), gate.scope
        self.http2_places = threading.Semaphore(limits.HTTP2_CONNECTIONS)
        self._gate, self._sandbox = gate, sandbox
        self._denials: Counter[Denial] = Counter()
        self._lock = threading.Lock()
        self._last_unlisted = ""
        #: Granted destinations that could not be reached, and why. Inside, that looks just like a denial.
        self.failures: dict[str, str] = {}

    @property
    def labels(self) -> frozenset[Label]:
        return self.scope.tree.labels

    def unreachable(self, to: Destination, reason: str) -> None:
        with self._lock:
            if len(self.failures) < _MOST_KEPT:
                self.failures[str(to)] = reason

    def denials(self) -> Counter[Denial]:
        """Each denial so far, and how often it was made."""
        with self._lock:
            return self._denials.copy()

    def request(
        self, operation: str, resource: str, coarse: str, facts: Callable[[], Facts] | None = None, **details: object
    ) -> Request:
        details = {"sandbox": self._sandbox, **details}
        return Request(operation, clipped(resource, _LONGEST_RESOURCE), details, coarse, facts=facts)

    def require(
        self, request: Request, grant: Grant, charge: Charge | None = None, gone: Callable[[], object] = bool
    ) -> None:
        """It waits if a person must be asked."""
        if isinstance(verdict := self._gate.decide(request, grant, charge, gone), Denial):
            raise self._counted(verdict)

    def allows_at_once(self, request: Request, grant: Grant, charge: Charge | None) -> bool:
        """False, with nothing recorded, if a person must be asked."""
        if isinstance(verdict := self._gate.attempt(request, grant, charge), Denial):
            raise self._counted(verdict)
        return not isinstance(verdict, Asked)

    def _counted(self, denial: Denial) -> Denied:
        with self._lock:
            is_kept = denial in self._denials or len(self._denials) < _MOST_KEPT
            self._denials[denial if is_kept else Denial("(others)", denial.rule, "see the record")] += 1
        return denial.exception()

    def refusal(self, operation: str, resource: str, rule: str, reason: str, fix: str | None = None) -> Denied:
        """Record a denial, and return it to be raised."""
        resource = clipped(resource, _LONGEST_RESOURCE)
        try:
            denial = Denial(resource, rule, clipped(reason, 500), fix)
            self.require(self.request(operation, resource, "(others)"), lambda: denial)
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
        if terms.may_resolve(self.scope, name):
            return name
        if not (is_companion and name == self._last_unlisted):
            self._last_unlisted = name
            self.refusal("network.lookup", name, "network.unlisted", "no grant lists this host", f"--allow {name}")
        return None

    def connection(self, host: str, port: int, circuit: Circuit, is_abandoned: Callable[[], bool]) -> Destination:
        """`host` is normal. Where requests are read, the labels are judged at each request, whose content is known."""
        if host in ("127.0.0.1", "::1") and deciding(self.scope.policy.network, hosts.LOCALHOST, port):
            host = hosts.LOCALHOST
        resource = hosts.with_port(host, port)
        standing = self.scope.standing
        found = terms.for_destination(self.scope, host, port)
        if isinstance(found, Denial):
            raise self.refusal("network.connect", resource, found.rule, found.reason, found.fix)

        def stands() -> bool:
            if self.scope.standing == standing:
                return True
            now = terms.for_destination(self.scope, host, port)
            return isinstance(now, Terms) and now.signature() == found.signature()

        def verdict() -> Verdict:
            if not stands():
                return narrowed(resource)
            unlisted = Ask("network.unlisted", "no grant lists this host and port", f"--allow {resource}")
            asks = [unlisted for term in found.each if not term.is_listed]
            asks += () if found.is_opened else found.leaks(self.labels)
            return strictest(Allow("network.host", f"granted as {found.grant.host}"), asks)

        def begin(takes: bool) -> None:
            if takes:
                self.watch(circuit, resource, found.gives, stands, lambda: any(found.leaks(terms.PRIVATE)))

        facts = [{"host": host, "port": port}]
        request = self.request("network.connect", resource, found.grant.host, lambda: facts, opened=found.is_opened)
        self.require(request, verdict, begin, is_abandoned)
        to = Destination(host, port, found, circuit.cut, is_abandoned, stands)
        if not found.is_opened:
            self.take_labels(to)
        return to

    def watch(
        self,
        circuit: Circuit,
        resource: str,
        gives: frozenset[Label],
        stands: Callable[[], bool],
        would_leak: Callable[[], bool],
    ) -> None:
        """Cut an allowed connection once what allowed it no longer holds. Call it within that decision."""
        tree, is_cleared = self.scope.tree, "private" in self.labels | gives

        def look(cause: str) -> None:
            if circuit.is_cut:
                return
            if not is_cleared and "private" in tree.labels and would_leak():
                circuit.cut()
                self.refusal(
                    "network.connect", resource, "labels.private", f"it was closed for {cause}, which is private"
                )
            elif not stands():
                circuit.cut()
                self.refusal("network.connect", resource, "task.narrowed", "it was closed when the task was narrowed")

        tree.watch(look)
        circuit.at_close(lambda: tree.unwatch(look))

    def take_labels(self, to: Destination) -> None:
        """Before anything is fetched from it."""
        if gives := to.terms.gives:
            self.label(gives, str(to))

    def label(self, labels: frozenset[Label], resource: str) -> None:
        try:
            self.scope.tree.label(labels, resource)
        except ImmureError as error:
            raise self.refusal("network.connect", resource, "labels.error", error.message, error.fix) from None

    def addresses(self, to: Destination, found: Iterable[str]) -> list[str]:
        """Those of a name's addresses that may be dialled."""
        from immure.egress.addresses import classify

        kinds = {address: classify(address) for address in found}
        usable = [address for address, kind in kinds.items() if kind == "public" or to.terms.trusts_any_address]
        if kinds and not usable:
            address, kind = next(iter(kinds.items()))
            raise self.not_public(to, f"{address}, a {kind} address")
        return usable

    def not_public(self, to: Destination, what: str) -> Denied:
        is_listed = all(term.is_listed for term in to.terms.each)
        entry = to.entry if is_listed else f"a [[network]] entry for {to.host}"
        fix = f"--allow {to}" if terms.is_fixed(to.host) else f"set `private_addresses = true` or `address` in {entry}"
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

    def upload(self, to: Destination, count: int) -> None:
        if to.terms.budgeted:
            with self.scope.tree.lock:
                denial = budgets.charge(to.terms, str(to), True, upload=count)
            if denial:
                raise self.refusal("network.upload", denial.resource, denial.rule, denial.reason, denial.fix)
