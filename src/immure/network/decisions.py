"""Make one sandbox's network decisions by asking the gate, which decides and records. There is no socket I/O here.

A destination's `Terms` combine the grants of all the policies over the task. TLS is *opened* where immure decrypts it
to read the requests, and *passed* where it is relayed as it is. A task is *narrowed* when it gives up grants.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from immure.errors import Denied, ImmureError
from immure.gate import Allow, Ask, Asked, Charge, Denial, Facts, Gate, Grant, Request, Verdict, strictest
from immure.network import budgets, limits, terms
from immure.network.terms import Terms
from immure.network.tls.handshakes import Handshakes
from immure.network.transport.connections import Connection
from immure.network.transport.parse_lock import ParseLock
from immure.policy import hosts
from immure.policy.sections import ssh
from immure.policy.sections.network import NetworkGrant, deciding
from immure.policy.values import Label
from immure.text import clipped

if TYPE_CHECKING:
    from immure.credentials.lease import Lease

_MAX_KEPT = 100
_MAX_RESOURCE_LENGTH = 512
#: A denial never suggests granting these kinds of address. Clouds serve a machine's credentials at the first two.
_NEVER_SUGGESTED = ("link-local", "cloud metadata", "unspecified", "multicast")
#: The kinds of non-public address that are trusted when /etc/hosts gives them. Other kinds are not, because clouds
#: list their metadata service in that file, and blocklists map names to 0.0.0.0.
_BELIEVED_OF_HOSTS_FILE = ("loopback", "private", "own")


class Destination(NamedTuple):
    """The host and port of one allowed connection, with the checks that remain to be made on its traffic."""

    gate: "NetworkGate"
    host: str
    port: int
    terms: Terms
    #: Ends the connection, from any thread.
    cut: Callable[[], None]
    #: Tells whether the client has gone, or has finished sending.
    is_abandoned: Callable[[], bool]
    #: Tells whether `terms` still hold. They stop holding when the task is narrowed.
    still_holds: Callable[[], bool]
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

    @property
    def how_to_pass_tls(self) -> str:
        """The fix for a program that cannot work through opened TLS."""
        flag = hosts.as_flag("--pass-tls", self.host, self.port)
        if self.terms.is_opened:
            return f'`tls = "pass"` ({flag}) needs a grant without request rules, a request budget or a secret'
        if self.grant.tls == "open":
            return f'set `tls = "pass"` in {self.entry} ({flag} cannot loosen its `tls = "open"`)'
        return f'{flag} (in a policy, `tls = "pass"` in the [[network]] entry for {self.host})'

    def refusal(self, rule: str, reason: str, fix: str | None = None) -> Denied:
        """Record a denial of this connection, and return it to be raised."""
        return self.gate.refusal("network.connect", str(self), rule, reason, fix)

    def over_limit(self, reason: str) -> Denied:
        return self.refusal("network.limit", reason)

    def malformed(self, reason: str) -> Denied:
        return self.refusal("network.malformed", reason)

    def not_http(self, reason: str) -> Denied:
        """Deny traffic whose host cannot be checked because it is not HTTP. The fix is to pass its TLS through."""
        return self.refusal("network.malformed", reason, self.how_to_pass_tls)

    def not_public(self, address: str, kind: str) -> Denied:
        """Deny a destination that resolves to a non-public address. The fix grants only that one address."""
        entry = self.entry if self.grant.host == self.host else f"a [[network]] entry for {self.host}"
        fix = None if kind in _NEVER_SUGGESTED else f'set `address = "{address}"` in {entry}'
        if fix and terms.is_fixed(self.host):
            fix = hosts.as_flag("--allow", self.host, self.port)
        what = "this machine's own address" if kind == "own" else f"{address}, a {kind} address"
        return self.refusal("network.private", f"it leads to {what}", fix)

    def trusts(self, address: str, kind: str) -> bool:
        """Return whether an address that is not public may be dialled.

        An entry in /etc/hosts counts like a grant's `address`, since no DNS answer can change it. That holds only if
        every policy names the host exactly, without a wildcard.
        """
        from immure.network import local_names

        if self.terms.trusts_any_address:
            return True
        is_spelt_out = all(term.grant.host == self.host for term in self.terms.each)
        return is_spelt_out and kind in _BELIEVED_OF_HOSTS_FILE and address in local_names.in_hosts_file(self.host)

    def usable_addresses(self, found: Iterable[str]) -> list[str]:
        """Return those of a name's addresses that may be dialled."""
        from immure.policy.addresses import classify

        kinds = {address: classify(address) for address in found}
        usable = [address for address, kind in kinds.items() if kind == "public" or self.trusts(address, kind)]
        if kinds and not usable:
            raise self.not_public(*next(iter(kinds.items())))
        return usable

    def require_name(self, claimed: str, where: str) -> None:
        """Deny unless `claimed`, a TLS server name or an HTTP Host, is the host that was connected to."""
        try:
            # Refuse non-ASCII: the server gets the name unchanged, and would not map it to ASCII as `normalise` does.
            name = hosts.normalise(hosts.split_port(claimed)[0]) if claimed.isascii() else None
        except ValueError:
            name = None
        if name != self.host and not (name and self._is_another_name(name)):
            reason = f"its {where} is {name or 'not a host name'}, which is not the host that it connected to"
            raise self.refusal("network.name", reason)

    def _is_another_name(self, name: str) -> bool:
        """Return whether `name` is an acceptable alias for this destination, as only one on loopback can have.

        A name such as `app.localhost` may select another site on the same server. So it is no alias if requests here
        are judged or get a secret, if it has a grant of its own, or if the task has given it up.
        """
        if not hosts.is_beneath_localhost(name):
            return hosts.is_loopback(name) and hosts.is_loopback(self.host)
        scope = self.gate.scope
        has_grant = any(deciding(layer.policy.network, name, self.port) for layer in scope.layers)
        is_apart = self.terms.is_opened or has_grant or terms.is_dropped(scope, name)
        return hosts.is_loopback(self.host) and not is_apart

    def apply_labels(self) -> None:
        """Give the task this destination's labels. Call this before anything is fetched from it."""
        if self.terms.gives:
            self.gate.label(self.terms.gives, str(self))

    def upload(self, count: int) -> None:
        """Charge bytes to the upload budgets before they are sent. Raises `Denied`."""
        if self.terms.budgeted:
            with self.gate.scope.tree.lock:
                denial = budgets.charge(self.terms.budgeted, str(self), True, upload=count)
            if denial:
                raise self.gate.refusal("network.upload", denial.resource, denial.rule, denial.reason, denial.fix)


def narrowed(resource: str) -> Denial:
    return Denial(resource, "task.narrowed", "the task was narrowed meanwhile")


class NetworkGate:
    """A sandbox's way to ask the gate. A method returns to allow, and records and raises `Denied` to deny."""

    def __init__(self, gate: Gate, sandbox: int, leases: Mapping[str, "Lease"]) -> None:
        self.leases = leases
        self.parse_lock = ParseLock()
        self.scope = gate.scope
        self.handshakes = Handshakes()
        self.http2_slots = threading.Semaphore(limits.HTTP2_CONNECTIONS)
        self._gate, self._sandbox = gate, sandbox
        self._denials: Counter[Denial] = Counter()
        self._lock = threading.Lock()
        self._last_unlisted = ""
        #: Granted destinations that could not be reached, and why. To the sandbox, that looks just like a denial.
        self.failures: dict[str, str] = {}
        #: The URLs of the workspace's remotes.
        self.git_remotes: Sequence[str] = ()

    @property
    def labels(self) -> frozenset[Label]:
        return self.scope.tree.labels

    def note_failure(self, resource: str, reason: str) -> None:
        with self._lock:
            if len(self.failures) < _MAX_KEPT:
                self.failures[resource] = reason

    def denials(self) -> Counter[Denial]:
        """Return each denial so far, and how often it was made."""
        self.handshakes.await_denials()
        with self._lock:
            return self._denials.copy()

    def request(
        self, operation: str, resource: str, coarse: str, facts: Callable[[], Facts] | None = None, **details: object
    ) -> Request:
        details = {"sandbox": self._sandbox, **details}
        return Request(operation, clipped(resource, _MAX_RESOURCE_LENGTH), details, coarse, facts=facts)

    def require(
        self, request: Request, grant: Grant, charge: Charge | None = None, gone: Callable[[], object] = lambda: False
    ) -> None:
        """Ask the gate, and wait if a person must answer. Raises `Denied`."""
        if isinstance(verdict := self._gate.decide(request, grant, charge, gone), Denial):
            raise self._counted(verdict)

    def allows_at_once(self, request: Request, grant: Grant, charge: Charge | None) -> bool:
        """Ask the gate without waiting. Returns False, with nothing recorded, if a person must answer."""
        if isinstance(verdict := self._gate.attempt(request, grant, charge), Denial):
            raise self._counted(verdict)
        return not isinstance(verdict, Asked)

    def _counted(self, denial: Denial) -> Denied:
        with self._lock:
            is_kept = denial in self._denials or len(self._denials) < _MAX_KEPT
            self._denials[denial if is_kept else Denial("(others)", denial.rule, "see the record")] += 1
        denied = denial.exception()
        denied.fix = denial.fix and hosts.while_running(denial.fix, self._gate.task)  # The workload reads this one.
        return denied

    def refusal(self, operation: str, resource: str, rule: str, reason: str, fix: str | None = None) -> Denied:
        """Record a denial, and return it to be raised."""
        resource = clipped(resource, _MAX_RESOURCE_LENGTH)
        try:
            denial = Denial(resource, rule, clipped(reason, 500), fix)
            self.require(self.request(operation, resource, "(others)"), lambda: denial)
        except Denied as denied:
            return denied
        raise RuntimeError("the gate allowed what no grant allows")

    def over_limit(self, operation: str, resource: str, reason: str) -> Denied:
        return self.refusal(operation, resource, "network.limit", reason)

    def look_up(self, asked: str, *, is_companion: bool = False) -> str | None:
        """Return the normal form of a name that some grant covers, or None. No DNS query leaves the host.

        Programs send A and AAAA queries together. `is_companion` marks the AAAA one, which is not a second denial.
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
            denial = self._unlisted(name)
            self.refusal("network.lookup", name, denial.rule, denial.reason, denial.fix)
        return None

    def _unlisted(self, name: str) -> Denial:
        rule = terms.unlisted_rule(self.scope, name)
        if ceiling := terms.ceiling_against(self.scope, name):
            return Denial(name, rule, f"{ceiling.policy.source} does not list this host")
        if login := terms.missing_login(self.scope.policy, name):
            return terms.login_denial(name, login)
        return Denial(name, rule, "no grant lists this host", self._with_ssh_flag(f"--allow {name}", name, None))

    def _with_ssh_flag(self, fix: str, host: str, port: int | None) -> str:
        """Add `--ssh` to the fix for a destination that git may have wanted for SSH. A look-up has no port."""
        remotes = filter(None, map(ssh.destination_of, self.git_remotes))
        ports = [each or ssh.USUAL_PORT for name, each in remotes if name == host]
        wanted = port or next(iter(ports), None)
        if wanted not in (*ports, ssh.USUAL_PORT) or any(grant.name == host for grant in self.scope.policy.ssh):
            return fix
        return f"{fix}{ssh.OR_FOR_GIT}{ssh.ssh_flag(host, wanted)}"

    def connection(self, host: str, port: int, connection: Connection, is_abandoned: Callable[[], bool]) -> Destination:
        """Decide a connection to a normalised host. Where requests are read, labels are checked at each request."""
        if host in ("127.0.0.1", "::1") and deciding(self.scope.policy.network, hosts.LOCALHOST, port):
            host = hosts.LOCALHOST
        resource = hosts.with_port(host, port)
        revision = self.scope.revision
        found = terms.for_destination(self.scope, host, port)
        if isinstance(found, Denial):
            fix = found.fix and self._with_ssh_flag(found.fix, host, port)
            raise self.refusal("network.connect", resource, found.rule, found.reason, fix)

        def still_holds() -> bool:
            if self.scope.revision == revision:
                return True
            now = terms.for_destination(self.scope, host, port)
            return isinstance(now, Terms) and now.signature() == found.signature()

        def verdict() -> Verdict:
            if not still_holds():
                return narrowed(resource)
            flag = self._with_ssh_flag(hosts.as_flag("--allow", host, port), host, port)
            unlisted = Ask("network.unlisted", "no grant lists this host and port", flag)
            asks = [unlisted for term in found.each if not term.is_listed]
            if not found.is_opened:
                asks.extend(found.leaks(self.labels))
            return strictest(Allow("network.host", f"granted as {found.grant.host}"), asks)

        def begin(commit: bool) -> None:
            if commit:
                self.watch(connection, resource, found.gives, still_holds, lambda: any(found.leaks(terms.PRIVATE)))

        facts = [{"host": host, "port": port}]
        request = self.request("network.connect", resource, found.grant.host, lambda: facts, opened=found.opens_tls)
        self.require(request, verdict, begin, is_abandoned)
        destination = Destination(self, host, port, found, connection.cut, is_abandoned, still_holds)
        if not found.is_opened:
            destination.apply_labels()
        return destination

    def watch(
        self,
        connection: Connection,
        resource: str,
        gives: frozenset[Label],
        still_holds: Callable[[], bool],
        would_leak: Callable[[], bool],
    ) -> None:
        """Cut a connection if the task is later narrowed, or gains private data that could leak through it.

        Call this while the gate is deciding the connection, so that no change is missed in between.
        """
        tree, is_cleared = self.scope.tree, "private" in self.labels | gives

        def recheck(cause: str) -> None:
            if connection.is_cut:
                return
            if not is_cleared and "private" in tree.labels and would_leak():
                connection.cut()
                self.refusal(
                    "network.connect", resource, "labels.private", f"it was closed for {cause}, which is private"
                )
            elif not still_holds():
                connection.cut()
                self.refusal("network.connect", resource, "task.narrowed", "it was closed when the task was narrowed")

        tree.watch(recheck)
        connection.at_close(lambda: tree.unwatch(recheck))

    def label(self, labels: frozenset[Label], resource: str) -> None:
        try:
            self.scope.tree.label(labels, resource)
        except ImmureError as error:
            raise self.refusal("network.connect", resource, "labels.error", error.message, error.fix) from None
