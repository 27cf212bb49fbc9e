"""Lay out a task's own networks: each service's addresses, and the names that it can look up. There is no I/O here."""

import ipaddress
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

import msgspec

from immure.errors import PolicyError
from immure.policy import hosts

MAX_SERVICES, MAX_NETWORKS, MAX_LINKS = 64, 64, 8

#: Where subnets come from. Docker's own are avoided, since a grant may well name one of its containers by address.
_POOL = IPv4Network("10.213.0.0/16")
#: What a fixed subnet must leave alone: loopback, link-local, the stand-in addresses, multicast and the like.
_RESERVED = ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "198.18.0.0/15", "224.0.0.0/3")
#: The address of a service's own names, where no other service shares any of its networks.
_ALONE = "127.0.1.1"
_LONGEST_HOSTNAME = 64


class Segment(msgspec.Struct, frozen=True, kw_only=True):
    """One network."""

    #: A service that is only on internal networks has no way out.
    internal: bool = False
    subnet: str | None = None
    #: False for `network_mode: bridge`, whose members know each other only by address and by `links`.
    has_names: bool = True


class Attachment(msgspec.Struct, frozen=True, kw_only=True):
    """A service's part in one network."""

    aliases: Sequence[str] = ()
    address: str | None = None


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """One service. With no `networks` it has only loopback."""

    networks: Mapping[str, Attachment] = {}
    hostname: str | None = None
    container_name: str | None = None
    #: More names that only this service knows, each with the service that it stands for.
    links: Mapping[str, str] = {}
    #: More lines for its /etc/hosts: an address for each name.
    extra_hosts: Mapping[str, str] = {}
    #: The ports that lead to it, if the task publishes them. Any other that it publishes leads to the default service.
    ports: Collection[int] = ()
    is_default: bool = False


class Link(NamedTuple):
    """A sandbox's interface on one network, as `inside.core.mesh` takes it."""

    #: The indexes in the switch of the network's bridge and of this link's port. They never coincide, because the
    #: sandbox's end has the bridge's index, and the kernel is slow to notice a carrier between ends of equal index.
    bridge: int
    port: int
    address: str
    subnet: str
    prefix: int
    broadcast: str
    peers: tuple[str, ...]


class Place(NamedTuple):
    """What one sandbox has of its task's networks."""

    hostname: str
    has_way_out: bool
    links: tuple[Link, ...]
    #: The addresses of each name that it can look up, and the service behind each `in-addr.arpa` name.
    addresses: Mapping[str, Sequence[str]]
    reverse_names: Mapping[str, str]
    #: The names of the services that it cannot look up.
    hidden_names: frozenset[str]
    hosts_file: str
    #: The subnets of all the task's networks that have links.
    subnets: tuple[IPv4Network, ...]
    #: Tells whether a port that the task publishes leads to this service.
    receives: Callable[[int], bool]

    def is_private(self, address: str) -> bool:
        """Return whether an address is on one of the task's networks, and so never means a host outside."""
        return any(ipaddress.ip_address(address) in subnet for subnet in self.subnets)


class Topology:
    """Every address is settled beforehand, so a name resolves whether or not its service has started."""

    def __init__(self, segments: Mapping[str, Segment], members: Mapping[str, Member]) -> None:
        """Raises `PolicyError` for what cannot be laid out."""
        _check(segments, members)
        self.segments, self.members = segments, members
        self.subnets = _choose_subnets({name: segments[name] for name in segments if self._needs_links(name)})
        #: For each network that has links, the address of each member.
        self.addresses = {name: self._assign(name, subnet) for name, subnet in self.subnets.items()}
        self.bridges = {name: index for index, name in enumerate(self.subnets, 2)}

    def members_of(self, network: str) -> list[str]:
        return [service for service, member in self.members.items() if network in member.networks]

    def _needs_links(self, network: str) -> bool:
        attachments = [self.members[service].networks[network] for service in self.members_of(network)]
        return len(attachments) > 1 or any(each.address for each in attachments)

    def _assign(self, network: str, subnet: IPv4Network) -> dict[str, str]:
        wanted = {service: self.members[service].networks[network].address for service in self.members_of(network)}
        fixed = [address for address in wanted.values() if address]
        for service, address in wanted.items():
            if address and (fixed.count(address) > 1 or not _is_host_in(address, subnet)):
                problem = f"service {service}: {address} is not a free address of the network {network} ({subnet})"
                raise PolicyError(problem, fix="give each service its own `ipv4_address` within the network's `subnet`")
        # The first address is left out, as it is under Docker, where the gateway has it.
        usual = map(str, itertools.islice(subnet.hosts(), 1, None))
        free = (address for address in usual if address not in fixed and _is_host_in(address, subnet))
        assigned = {service: address or next(free, "") for service, address in wanted.items()}
        if not all(assigned.values()):
            raise PolicyError(f"network {network}: {subnet} is too small for its services", fix="widen its `subnet`")
        return assigned

    def place(self, service: str, *, is_fork: bool = False) -> Place:
        """Return a service's place. A fork is not the service: it has no peers, and a way out only if that has."""
        member = self.members[service]
        linked = [] if is_fork else [name for name in member.networks if name in self.subnets]
        own = [self.addresses[name][service] for name in linked] or [_ALONE]
        hostname = member.hostname or service[:_LONGEST_HOSTNAME]
        addresses = self._visible_names(service, linked)
        for name in (hostname.lower(), *self._all_names(service)):
            addresses.setdefault(name, own[:1])
        entries = [("127.0.0.1", "localhost"), ("::1", "localhost ip6-localhost")]
        entries += [(address, name) for name, address in member.extra_hosts.items()]
        entries += [(address, hostname) for address in own if hostname != hosts.LOCALHOST]
        peers = {address: peer for name in linked for peer, address in self.addresses[name].items() if _is_name(peer)}
        return Place(
            hostname=hostname,
            has_way_out=any(not self.segments[name].internal for name in member.networks),
            links=tuple(self._link(service, name) for name in linked),
            addresses=addresses,
            reverse_names={IPv4Address(address).reverse_pointer: peer for address, peer in peers.items()},
            hidden_names=frozenset(name for each in self.members for name in self._all_names(each)).difference(
                addresses
            ),
            hosts_file="".join(f"{address} {names}\n" for address, names in entries),
            subnets=tuple(self.subnets.values()),
            receives=lambda port: self._receiver(port) == service,
        )

    def _receiver(self, port: int) -> str | None:
        """Return the service that a published port leads to. Of several that list it, the default one comes first."""
        default = [service for service, member in self.members.items() if member.is_default]
        listing = (service for service in (*default, *self.members) if port in self.members[service].ports)
        return next(listing, default[0] if default else None)

    def _visible_names(self, service: str, linked: Sequence[str]) -> dict[str, list[str]]:
        """Return the addresses of each name. They are those on the first of the service's networks that has it."""
        found: dict[str, list[str]] = {}
        for network in reversed(linked):
            here, assigned = dict[str, list[str]](), self.addresses[network]
            for peer in assigned if self.segments[network].has_names else ():
                for name in self._names(peer, network):
                    here.setdefault(name, []).append(assigned[peer])
            links = self.members[service].links.items()
            found |= here | {alias.lower(): [assigned[peer]] for alias, peer in links if peer in assigned}
        return found

    def _names(self, service: str, network: str | None) -> set[str]:
        member = self.members[service]
        aliases = member.networks[network].aliases if network else ()
        return {name.lower() for name in (service, member.hostname, member.container_name, *aliases) if name}

    def _all_names(self, service: str) -> Iterator[str]:
        for network in (None, *self.members[service].networks):
            yield from self._names(service, network)

    def _link(self, service: str, network: str) -> Link:
        subnet, assigned, bridge = self.subnets[network], self.addresses[network], self.bridges[network]
        return Link(
            bridge=bridge,
            port=bridge * 1000 + list(assigned).index(service),
            address=assigned[service],
            subnet=str(subnet.network_address),
            prefix=subnet.prefixlen,
            broadcast=str(subnet.broadcast_address),
            peers=tuple(address for peer, address in assigned.items() if peer != service),
        )


def _check(segments: Mapping[str, Segment], members: Mapping[str, Member]) -> None:
    if len(members) > MAX_SERVICES or len(segments) > MAX_NETWORKS:
        raise PolicyError(f"there may be {MAX_SERVICES} services and {MAX_NETWORKS} networks", fix="use fewer")
    for service, member in members.items():
        if len(member.networks) > MAX_LINKS:
            raise PolicyError(f"service {service}: it may be on {MAX_LINKS} networks", fix="use fewer")
        for name in member.networks.keys() - segments.keys():
            raise PolicyError(f"service {service}: there is no network {name}", fix="define it under `networks`")
        for name in set(member.links.values()) - members.keys():
            raise PolicyError(f"service {service}: it links to {name}, which is no service", fix="correct `links`")
        if member.hostname and not (_is_name(member.hostname) and len(member.hostname) <= _LONGEST_HOSTNAME):
            problem = f"service {service}: {member.hostname!r} is not a host name"
            raise PolicyError(problem, fix=f"use up to {_LONGEST_HOSTNAME} letters, digits, hyphens and dots")
        for name, address in member.extra_hosts.items():
            if not (_is_name(name) and hosts.as_address(address)):
                problem = f"service {service}: `extra_hosts` has {name!r} at {address!r}"
                raise PolicyError(problem, fix="give a host name and an IP address")


def _is_name(text: str) -> bool:
    try:
        return hosts.normalise(text) == text.lower()
    except ValueError:
        return False


def _is_host_in(address: str, subnet: IPv4Network) -> bool:
    try:
        return subnet.network_address < IPv4Address(address) < subnet.broadcast_address
    except ValueError:
        return False


def _choose_subnets(segments: Mapping[str, Segment]) -> dict[str, IPv4Network]:
    chosen: dict[str, IPv4Network] = {}
    for name, text in ((name, each.subnet) for name, each in segments.items() if each.subnet):
        fix = "use a private IPv4 subnet of its own, such as 172.28.0.0/24"
        try:
            subnet = IPv4Network(text)
        except ValueError:
            raise PolicyError(f"network {name}: {text!r} is not an IPv4 subnet", fix=fix) from None
        if other := next(filter(subnet.overlaps, [*map(IPv4Network, _RESERVED), *chosen.values()]), None):
            raise PolicyError(f"network {name}: {subnet} overlaps {other}", fix=fix)
        chosen[name] = subnet
    free = (each for each in _POOL.subnets(new_prefix=24) if not any(map(each.overlaps, chosen.values())))
    for name in (name for name in segments if name not in chosen):
        if (spare := next(free, None)) is None:
            raise PolicyError(f"network {name}: the other subnets leave nothing of {_POOL}", fix="give it a `subnet`")
        chosen[name] = spare
    return chosen
