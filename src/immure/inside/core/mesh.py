"""Link a task's sandboxes to each other, with a bridge for each network and a veth pair for each member of it.

The bridges are in a *switch*: a network namespace with no process and no address, which lasts as long as a netlink
socket in it is open. Nothing is made in the host's namespace. No privilege is needed, because the user who made a user
namespace has every capability over it from outside.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import struct
import time

from immure.inside.core import confine, linux, network, wire
from immure.inside.core.network import attribute, big_endian, compare, exchange, expression, nested, netlink_message
from immure.inside.core.wire import Message

_NEW_LINK, _DELETE_LINK, _GET_LINK, _REQUEST = 16, 17, 18, 1
_ADDRESS, _NAME, _MASTER, _LINK_INFO, _NAMESPACE = 1, 3, 10, 18, 28
_UP, _RUNNING = 0x1, 0x40
_DROP, _ACCEPT = network.verdict(network.DROP), network.verdict(network.ACCEPT)
_IN_INTERFACE, _OUT_INTERFACE, _FAMILY, _TRANSPORT = 4, 5, 15, 16
#: Multicast addresses, and the broadcast address of every network.
_GROUPS = ("224.0.0.0", 3)
_CARRIER_SECONDS = 10
_NS_GET_USERNS = 0xB701

#: The settings beneath /proc/sys/net of a sandbox with links. A new namespace copies the host's, which may be anything.
_SETTINGS = {
    "ipv4/ip_forward": (0, "a member of two networks does not route between them"),
    "ipv4/conf/all/arp_ignore": (1, "it claims only the address that it has on that link, and no stand-in"),
    "ipv4/conf/all/arp_announce": (2, "and it mentions no other in its own questions"),
}


def make_switch(control: socket.socket, user: int, group: int) -> None:
    """Make the bridges in this process's new namespace, and send the socket that keeps it."""
    request, _ = wire.read_trusted(control)
    if request is None:
        return
    try:
        _disable_ipv6("default")
        with network.netlink_socket() as switch:
            no_snooping = attribute(23, b"\0")
            for index in request["bridges"]:
                bridge = _interface(index, _UP) + _named(f"bridge{index}") + _of_kind("bridge", no_snooping)
                exchange(switch, netlink_message(_NEW_LINK, bridge))
            wire.send(control, {"kind": "ready", "handles": ["switch"]}, [switch.fileno()])
    except OSError as error:
        confine.report_failure(control, "bridge", error)


def link(control: socket.socket, user: int, group: int) -> None:
    """Give a sandbox its links. This short-lived process joins its namespaces, as `reconfigure` does."""
    request, handles = wire.read_config(control)
    if request is None:
        return
    links, part = request["links"], "veth"
    try:
        switch = socket.socket(fileno=handles["switch"])
        for number, each in enumerate(links):
            _plug(switch, each, f"eth{number}", handles["net"])
        linux.setns(fcntl.ioctl(handles["net"], _NS_GET_USERNS), linux.CLONE_NEWUSER)
        linux.setns(handles["net"], linux.CLONE_NEWNET)
        part = "/proc/sys/net"
        _apply_settings(len(links))
        part = "nf_tables"
        # Before the links are up, and ahead of the rule that steers connections to the supervisor.
        chains = {network.INWARD: _inward_rules(links), network.OUTWARD: _outward_rules(links)}
        network.add_chains(network.INET, chains, first=True)
        part = "veth"
        _bring_up(links)
        for each in links:
            _await_carrier(switch, each["port"])
        wire.send(control, {"kind": "ready", "handles": []})
    except OSError as error:
        confine.report_failure(control, part, error)


def _plug(switch: socket.socket, link: Message, name: str, namespace: int) -> None:
    """Make a veth pair, with one end on the bridge. The other is in the sandbox's namespace, and is down."""
    try:  # After a rollback, the kernel may not have removed the last sandbox's link yet.
        exchange(switch, netlink_message(_DELETE_LINK, _interface(link["port"]), _REQUEST))
    except OSError as error:
        if error.errno != errno.ENODEV:
            raise
    # The hardware address follows from the IP address, so what peers have cached stays true after a rollback.
    hardware = attribute(_ADDRESS, b"\x02\x00" + socket.inet_aton(link["address"]))
    inner = _interface(link["bridge"]) + _named(name) + hardware + _native(_NAMESPACE, namespace)
    outer = _interface(link["port"], _UP) + _named(f"port{link['port']}") + _native(_MASTER, link["bridge"])
    exchange(switch, netlink_message(_NEW_LINK, outer + _of_kind("veth", attribute(1, inner))))


def _apply_settings(count: int) -> None:
    _disable_ipv6(*(f"eth{number}" for number in range(count)))
    for name, (value, _) in _SETTINGS.items():
        confine.write_setting(f"/proc/sys/net/{name}", value)


def _disable_ipv6(*interfaces: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # This kernel has none.
        for name in interfaces:
            confine.write_setting(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6", 1)


def _inward_rules(links: list[Message]) -> list[list[bytes]]:
    """Accept from a link only what is addressed to the sandbox there.

    The kernel would also take packets for any other local address, such as the resolver's or a stand-in.
    """
    rules = []
    for each in links:
        on_link, is_udp = _meta(_IN_INTERFACE, each["bridge"]), _meta(_TRANSPORT, socket.IPPROTO_UDP, size=1)
        rules += [
            [*_meta(_IN_INTERFACE, network.LOOPBACK), *_sent_to(each["address"]), _ACCEPT],
            [*on_link, *_sent_to(each["address"]), _ACCEPT],
            [*on_link, *is_udp, *_sent_to(each["broadcast"]), _ACCEPT],
            [*on_link, *is_udp, *_sent_to(*_GROUPS), _ACCEPT],
            [*on_link, _DROP],
        ]
    return rules


def _outward_rules(links: list[Message]) -> list[list[bytes]]:
    """Send on the links only to peers. Each other address would take room in the ARP table, which is the host's."""
    addresses = [address for each in links for address in (*each["peers"], each["broadcast"])]
    rules = [[*match, _ACCEPT] for match in (*map(_sent_to, addresses), _sent_to(*_GROUPS))]
    return rules + [[*_meta(_OUT_INTERFACE, each["bridge"]), _DROP] for each in links]


def _bring_up(links: list[Message]) -> None:
    """Give each link its address and routes. An address that no member has fails at once, so a scan is quick."""
    messages = []
    for each in links:
        index, broadcast = each["bridge"], attribute(4, socket.inet_aton(each["broadcast"]))
        messages += [
            netlink_message(_NEW_LINK, _interface(index, _UP), _REQUEST),
            network.new_address(each["address"], each["prefix"], index, broadcast),
            network.new_route(each["subnet"], each["prefix"], network.UNREACHABLE),
            *(network.new_route(peer, 32, network.UNICAST, index) for peer in each["peers"]),
        ]
    messages.append(network.new_route(*_GROUPS, network.UNICAST, links[0]["bridge"]))
    with network.netlink_socket() as kernel:
        exchange(kernel, b"".join(messages))


def _await_carrier(switch: socket.socket, port: int) -> None:
    """Wait until the bridge forwards for a port. The kernel notices a carrier a moment late, and drops until then."""
    deadline = time.monotonic() + _CARRIER_SECONDS
    question = netlink_message(_GET_LINK, _interface(port), _REQUEST)
    while not struct.unpack_from("I", exchange(switch, question), 8)[0] & _RUNNING:
        if time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        time.sleep(0.0005)


def _interface(index: int, flags: int = 0) -> bytes:
    return struct.pack("4xiII", index, flags, flags)


def _named(name: str) -> bytes:
    return attribute(_NAME, f"{name}\0".encode())


def _native(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("I", value))


def _of_kind(kind: str, details: bytes) -> bytes:
    return nested(_LINK_INFO, attribute(1, kind.encode()), nested(2, details))


def _meta(key: int, value: int, *, size: int = 4) -> list[bytes]:
    packed = struct.pack("I", value) if size == 4 else bytes([value])
    return [expression("meta", big_endian(1, 1), big_endian(2, key)), compare(packed)]


def _sent_to(address: str, prefix: int = 32) -> list[bytes]:
    mask = (0xFFFFFFFF << (32 - prefix) & 0xFFFFFFFF).to_bytes(4)
    destination = network.load(1, 16, 4)
    return [
        *_meta(_FAMILY, socket.AF_INET, size=1),
        destination,
        network.masked(mask),
        compare(socket.inet_aton(address)),
    ]
