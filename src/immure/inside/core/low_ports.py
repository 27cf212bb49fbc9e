"""Let every user of an image listen on low ports and send pings, as in a container.

The settings belong to the sandbox's own network namespace, and need no capability of the workload's.
"""

from __future__ import annotations

import os
import socket

from immure.inside.core import network
from immure.inside.core.network import big_endian, compare, data_attribute, expression, load

#: The resolver's real port. With the one below it, which takes outbound connections, it stays closed to the workload.
_RESOLVER_PORT = 2
_DNS_PORT = 53
_CLIENT = "127.0.0.1"
_IPV4 = 2
#: The priorities of chains before connection tracking, and of address translation.
_RAW, _TRANSLATION = -300, -100


def settings() -> dict[str, str]:
    """Return what to write to which of the kernel's settings."""
    with open("/proc/self/gid_map", "rb") as file:
        ranges = [[int(word) for word in line.split()] for line in file]
    groups = [group for first, _, count in ranges for group in (first, first + count - 1)]
    return {
        "/proc/sys/net/ipv4/ip_unprivileged_port_start": str(_RESOLVER_PORT + 1),
        "/proc/sys/net/ipv4/ping_group_range": f"{min(groups)} {max(groups)}",
    }


def vacate_dns_port(handles: dict[str, int]) -> None:
    """Replace the resolver's sockets with ones on another port, to which the kernel moves what is sent to it.

    A socket on port 53 of one address would keep a server inside from binding that port on all of them.
    """
    try:
        _translate()
    except OSError:  # This kernel has no nf_tables or no NAT. A server must then name the address that it binds.
        return
    for name, descriptor in network.resolver_sockets(_RESOLVER_PORT).items():
        os.close(handles[name])
        handles[name] = descriptor


def _translate() -> None:
    """Add the nftables rules that redirect queries. The kernel tracks no other packet, so its table stays small."""
    query = _match(_CLIENT, network.RESOLVER, 2, _DNS_PORT)
    answer = _match(network.RESOLVER, _CLIENT, 0, _RESOLVER_PORT)
    accept = network.verdict(network.ACCEPT)
    redirect = [
        expression("immediate", big_endian(1, 1), data_attribute(2, socket.inet_aton(network.RESOLVER))),
        expression("immediate", big_endian(1, 2), data_attribute(2, _RESOLVER_PORT.to_bytes(2))),
        expression("nat", big_endian(1, 1), big_endian(2, _IPV4), big_endian(3, 1), big_endian(5, 2)),
    ]
    untracked = [expression("notrack")]
    chains = {
        ("filter", network.OUTPUT, _RAW): [[*query, accept], [*answer, accept], untracked],
        # A packet from loopback has passed the chain above, and this leaves it as it is.
        ("filter", network.PREROUTING, _RAW): [untracked],
        ("nat", network.OUTPUT, _TRANSLATION): [[*query, *redirect]],
    }
    network.add_chains(_IPV4, chains)


def _match(source: str, destination: str, port_at: int, port: int) -> list[bytes]:
    """Return the expressions that match a packet's addresses, and the port at this offset of its header."""
    network_header, transport_header = 1, 2
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    return [
        load(network_header, 12, 8),
        compare(addresses),
        load(transport_header, port_at, 2),
        compare(port.to_bytes(2)),
    ]
