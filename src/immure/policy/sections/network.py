"""`[[network]]` and `publish`: the hosts that a task may reach, and the ports that it offers.

Each field's `Key` says how two policies compare on it: what a new one adds to an old one (`widens`), and what an inner
one has that an outer one lacks (`within`). See `immure.policy.keys`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from immure.policy import hosts, joins, keys
from immure.policy.hosts import Address, HostPattern
from immure.policy.joins import Data
from immure.policy.keys import LAYERED, ROOT_ONLY, Finding, Key, Pair, PolicySection, when
from immure.policy.requests import RequestRule
from immure.policy.sections.labels import AcceptedLabels, GivenLabels
from immure.policy.values import HostPath, Size, VariableName

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]

WEB_PORTS = (80, 443)
#: Each port on localhost takes listening sockets in every sandbox.
MAX_LOCAL_PORTS = 50

_PAIRED = "Entries are paired by their host and ports, and one without a partner is a finding."
_NOW_SET = "{subject}: `{field}` is now set"
_BUDGET = keys.ceiling("{subject}: its {field} budget is larger, or gone")


class Budget(PolicySection, frozen=True):
    """What the whole task may send to a grant's hosts, across its sandboxes and connections."""

    requests: Annotated[Annotated[int, msgspec.Meta(ge=0)] | None, _BUDGET] = None
    upload: Annotated[Size | None, _BUDGET] = None


def _names_an_address(new: "NetworkGrant", old: "NetworkGrant") -> bool:
    """Whether `new` names an address where `old` has `*`. That is wider: a named address may be a private one."""
    return old.host == "*" and hosts.as_address(new.host) is not None


def _host_within(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if _names_an_address(pair.new, pair.old) and not pair.old.private_addresses:
        yield f"{pair.comparison.old_name} does not name this address"


def _secret_widens(pair: "Pair[NetworkGrant]") -> Iterator[str | Finding]:
    new, old = pair.new, pair.old
    yield from keys.added("{subject}: the secret {item} now works there")(pair)
    if old.secret and not new.secret and not (old.allow_foreign_credentials and new.is_opened):
        yield f"{pair.subject}: without a secret of its own, it takes anybody's credentials"


def _address_widens(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if pair.new.address != pair.old.address:
        yield f"{pair.subject}: it now leads to {pair.new.address or 'whatever its name resolves to'}"


def _address_within(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if pair.new.address not in (None, pair.old.address) and not pair.old.private_addresses:
        yield f"{pair.comparison.old_name} does not allow this address"


def _foreign_credentials_within(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if keys.turned_on(*pair.values) and pair.old.secret:
        yield f"{pair.comparison.old_name} does not set it"


def _is_covered(rule: RequestRule, *lists: Iterable[RequestRule] | None) -> bool:
    return any(other.covers(rule) for rules in lists for other in rules or ())


def _allow_widens(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    new, old = pair.new, pair.old
    if old.has_rules and not new.has_rules:
        yield f"{pair.subject}: every request is now allowed"
    elif old.has_rules:
        for rule in new.allow or ():
            still_asks = _is_covered(rule, new.ask) and _is_covered(rule, old.ask)
            if not (still_asks or _is_covered(rule, old.allow)):
                yield f'{pair.subject}: "{rule}" is now allowed'


def _ask_widens(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    new, old = pair.new, pair.old
    for rule in new.ask or ():
        if old.has_rules and not _is_covered(rule, old.allow, old.ask):
            yield f'{pair.subject}: "{rule}" can now be approved'
    for rule in old.ask or ():
        if not _is_covered(rule, new.ask) and any(map(rule.may_overlap, new.allow or ())):
            yield f'{pair.subject}: "{rule}" no longer asks'


def _rules_within(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    rules, _ = pair.values
    outer_rules = (*(pair.old.allow or ()), *(pair.old.ask or ()))
    for rule in rules or ():
        if pair.old.has_rules and not rule.is_matched_by(outer_rules):
            yield f'no rule of {pair.comparison.old_name} covers "{rule}"'


def _tls_widens(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if pair.old.opens_tls(pair.port) and not pair.new.opens_tls(pair.port) and any(pair.values):
        destination = hosts.with_port(pair.subject, pair.port)
        yield f"{destination}: its TLS is no longer read, so other sites behind its front end can be reached"


def _tls_within(pair: "Pair[NetworkGrant]") -> Iterator[str]:
    if pair.new.tls == "pass" and pair.old.opens_tls(pair.port):
        yield f"{pair.comparison.old_name} opens TLS at {hosts.with_port(pair.subject, pair.port)}"


def _join_tls(earlier: str, later: str, key: str) -> str:
    return "open" if "open" in (earlier, later) else later


_ADDRESS = Key(_address_widens, _address_within, root_only=keys.host_setting("an address"))
_NEW_AUTHORITY = when(lambda new, old: new not in (None, old), "{subject}: the authority {new} is now trusted")
_AUTHORITY = Key(_NEW_AUTHORITY, ROOT_ONLY, portable=keys.node_path, root_only=keys.host_setting("an authority"))


class NetworkGrant(PolicySection, frozen=True):
    host: Annotated[HostPattern, Key(_PAIRED, _host_within)]
    ports: Annotated[tuple[Port, ...], Key(_PAIRED)] = WEB_PORTS
    address: Annotated[Address | None, _ADDRESS] = None
    private_addresses: Annotated[bool, keys.permission(_NOW_SET, "{outer} does not set it")] = False
    ca: Annotated[HostPath | None, _AUTHORITY] = None
    #: The requests that are allowed. With neither this nor `ask`, every request is.
    allow: Annotated[tuple[RequestRule, ...] | None, Key(_allow_widens, _rules_within)] = None
    budget: Annotated[Budget, Key("`network_widens` adds up the entries that replace one.", LAYERED)] = Budget()
    #: The secrets that work here. One may be written without a list.
    secret: Annotated[tuple[VariableName, ...], Key(_secret_widens, "`compare._misplaced_secrets` checks it.")] = ()
    #: Lets requests carry credentials other than those secrets, and so lets data go to somebody else's account.
    allow_foreign_credentials: Annotated[bool, Key(when(keys.turned_on, _NOW_SET), _foreign_credentials_within)] = False
    #: Requests that wait for a person's approval, even if `allow` matches them too.
    ask: Annotated[tuple[RequestRule, ...] | None, Key(_ask_widens, _rules_within)] = None
    labels: GivenLabels = ()
    accepts: AcceptedLabels = ()
    #: "open" decrypts TLS, to check that each request is for `host`. "pass" relays it unread, for a client that pins a
    #: certificate or presents its own. By default, TLS is opened on `WEB_PORTS` and wherever `is_opened` is true.
    tls: Annotated[Literal["open", "pass"] | None, Key(_tls_widens, _tls_within, _join_tls)] = None

    load_time_keys = ("url_from", "optional")
    report_order = (
        "host",
        "labels",
        "accepts",
        "secret",
        "address",
        "ca",
        "private_addresses",
        "allow_foreign_credentials",
    )

    def __post_init__(self) -> None:
        if self.tls == "pass" and self.is_opened:
            raise ValueError('`tls = "pass"` reads no requests, so it cannot have rules, a request budget or a secret')

    @staticmethod
    def check_keys(table: dict[str, object]) -> None:
        if isinstance(table.get("ask"), bool):
            raise ValueError('`ask` lists requests here; for all of them, write `ask = ["* /**"]`')
        if isinstance(table.get("secret"), str):
            table["secret"] = [table["secret"]]
        if "host" in table and "ports" not in table and hosts.is_loopback(host := HostPattern.read(table["host"])):
            raise ValueError(f"{host} needs a port: it is granted one service at a time")

    @property
    def has_rules(self) -> bool:
        return self.allow is not None or self.ask is not None

    @property
    def is_opened(self) -> bool:
        """Whether the grant has rules, a request budget or a secret, for which every request must be read."""
        return self.has_rules or self.budget.requests is not None or bool(self.secret)

    def opens_tls(self, port: int) -> bool:
        """Whether immure decrypts TLS to this port. Port 80 counts as 443 does, since a server may take TLS on it."""
        return self.is_opened or self.tls == "open" or (self.tls is None and port in WEB_PORTS)


class Published(PolicySection, frozen=True):
    """A port of the sandbox's, offered on the host's loopback."""

    port: Annotated[Port, Key(_PAIRED)]
    host_port: Annotated[Port | None, Key(_PAIRED)] = None
    labels: GivenLabels = ()
    accepts: AcceptedLabels = ()

    shorthand = "port"

    @property
    def ports(self) -> tuple[int, int]:
        """The port inside the sandbox, and the one on the host."""
        return self.port, self.host_port or self.port


def matching(grants: Iterable[NetworkGrant], host: str, port: int) -> list[NetworkGrant]:
    return [grant for grant in grants if port in grant.ports and grant.host.covers(host)]


def deciding(grants: Iterable[NetworkGrant], host: str, port: int) -> NetworkGrant | None:
    """Return the most specific grant that matches a normalised host and a port."""
    return max(matching(grants, host, port), key=lambda grant: grant.host.specificity, default=None)


def check_claims(grants: Sequence[NetworkGrant], published: Sequence[Published]) -> None:
    """Raises ValueError where two entries claim the same thing."""
    claimed: dict[tuple[str, int], int] = {}
    for number, grant in enumerate(grants):
        for port in grant.ports:
            for host in addresses_inside(grant.host) if hosts.is_loopback(grant.host) else (grant.host,):
                if (first := claimed.setdefault((host, port), number)) != number:
                    both = f"network[{first}] and network[{number}]"
                    raise ValueError(f"{both} both grant {hosts.with_port(grant.host, port)}; merge them")
    local = {port for host, port in claimed if hosts.is_local(host)}
    if len(local) > MAX_LOCAL_PORTS or len(published) > MAX_LOCAL_PORTS:
        raise ValueError(f"at most {MAX_LOCAL_PORTS} ports can be granted on localhost, and as many published")
    outside = [each.ports[1] for each in published]
    for each, port in zip(published, outside, strict=True):
        if local & {each.port, port} or outside.count(port) > 1:
            raise ValueError(f"port {port} is published twice, or is both published and granted on localhost")


def addresses_inside(host: str) -> tuple[str, ...]:
    """Return the addresses at which a sandbox reaches a host on loopback, or none for any other host."""
    if host == hosts.LOCALHOST or hosts.is_beneath_localhost(host):
        return "127.0.0.1", "::1"
    return (host,) if hosts.is_loopback(host) else ()


def network_beneath(pair: "Pair[Any]") -> Iterator[Finding]:
    """Compare each entry, at each of its ports, with the outer entry that decides there."""
    for number, grant in enumerate(pair.new.network):
        for port in grant.ports:
            outer = deciding(pair.old.network, grant.host, port)
            if outer or pair.comparison.question == "root_only":
                yield from pair.descend(grant, outer or NetworkGrant(grant.host), f"[{number}]", grant.host, port)
            else:
                problem = f"{pair.comparison.old_name} does not grant {hosts.with_port(grant.host, port)}"
                yield Finding(f"{pair.key}[{number}]", problem)


def network_widens(pair: "Pair[Any]") -> Iterator[str | Finding]:
    """Report what the new policy adds, at each host and port that either policy lists. No others can differ."""
    new_grants, old_grants = pair.values
    successors: dict[NetworkGrant, set[NetworkGrant]] = {}
    for host, port in dict.fromkeys((each.host, port) for each in (*new_grants, *old_grants) for port in each.ports):
        new, old = deciding(new_grants, host, port), deciding(old_grants, host, port)
        destination = hosts.with_port(host, port)
        if new and old:
            successors.setdefault(old, set()).add(new)
        if new and (not old or (new.host == host and _names_an_address(new, old))):
            yield f"{destination} can now be reached"
        elif new and old:
            labelled = _with_all_labels(new, new_grants, host, port), _with_all_labels(old, old_grants, host, port)
            yield from pair.descend(*labelled, subject=host, port=port)
        elif old and pair.new.asks_about_hosts and _restricts(old) and not hosts.is_local(host):
            yield f"{destination} can now be approved, without the rules, budget and labels that it had"
    # Each entry has its own budget. So where several entries replace one, compare the sum of their budgets.
    for grant, replacements in successors.items():
        amounts = zip(*(msgspec.structs.astuple(each.budget) for each in replacements), strict=True)
        total = Budget(*(None if None in each else sum(each) for each in amounts))  # type: ignore[arg-type]
        yield from pair.descend(total, grant.budget, ".budget", grant.host)


def _with_all_labels(grant: NetworkGrant, grants: Iterable[NetworkGrant], host: str, port: int) -> NetworkGrant:
    """Return the deciding grant with the labels of every entry that matches, since all of them apply."""
    labels = tuple(label for each in matching(grants, host, port) for label in each.labels)
    return msgspec.structs.replace(grant, labels=labels)


def _restricts(grant: NetworkGrant) -> bool:
    return bool(grant.is_opened or grant.tls == "open" or grant.labels or grant.budget.upload is not None)


def _compare_published(pair: "Pair[Any]") -> Iterator[str | Finding]:
    old = {each.ports: each for each in pair.old.publish}
    for number, entry in enumerate(pair.new.publish):
        if entry.ports in old:
            yield from pair.descend(entry, old[entry.ports], f"[{number}]", f"port {entry.port}")
        else:
            widens = f"port {entry.port} is now published"
            yield pair.new_entry(f"[{number}]", widens, f"does not publish port {entry.port}")


def _join_published(earlier: list[Data], later: list[Data], key: str) -> list[Data]:
    """Merge two `publish` lists. All entries for one sandbox port share their labels, as they serve the same data."""
    join = joins.entries(lambda entry: (entry["port"], entry.get("host_port", entry["port"])), Published.join)
    joined = join(earlier, later, key)
    result = []
    for entry in joined:
        labels = {label for each in joined if each["port"] == entry["port"] for label in each.get("labels", ())}
        result.append({**entry, "labels": sorted(labels)})
    return result


PUBLISH = Key(_compare_published, join=_join_published)
