"""Make the sockets through which the supervisor serves a sandbox's network, and steer connections to them.

The network namespace has no link to the host, so an outbound connection either reaches one of these sockets or fails.
The supervisor's resolver answers for each granted name with a made-up "stand-in" address, which is routed here.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket
import struct
from collections.abc import Container

from immure.inside.core import handshakes, wire
from immure.inside.core.wire import Message, Waits

RESOLVER = "127.0.0.53"
#: The sandbox's own address, in the block that granted names get their stand-in addresses from (RFC 2544).
OWN_ADDRESS, STAND_IN_PREFIX = "198.18.0.1", 15
#: Room for the look-ups or connections that parallel clients begin at once. The kernel may give less.
QUEUE_BYTES = 4 << 20
#: The index of the loopback interface, the kinds of route, and netfilter's hooks.
LOOPBACK = 1
UNICAST, LOCAL, UNREACHABLE = 1, 2, 7
PREROUTING, OUTPUT = 0, 3
#: The nftables family that covers IPv4 and IPv6, the chains in it for arriving and leaving packets, and two verdicts.
INET = 1
INWARD, OUTWARD = ("filter", PREROUTING, -150), ("filter", OUTPUT, -150)
DROP, ACCEPT = 0, 1

# Binding port 1 needs a capability, so this takes no port that the workload could use.
_TPROXY_TO = {socket.AF_INET: (RESOLVER, 1), socket.AF_INET6: ("::1", 1)}
_WILDCARDS = {socket.AF_INET: "0.0.0.0", socket.AF_INET6: "::"}
_TRANSPARENT = {socket.AF_INET: (socket.IPPROTO_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_REQUEST, _CREATE, _APPEND = 1, 0x400, 0x800
_ERROR, _NEW_ADDRESS, _NEW_ROUTE, _LOCAL_TABLE = 2, 20, 24, 255
_SCOPES = {UNICAST: 253, LOCAL: 254, UNREACHABLE: 0}
_NETFILTER, _NFTABLES = 12, 10
# The listeners go to the supervisor in one message, beside init's other descriptors.
_MAX_LISTENERS = wire.MAX_DESCRIPTORS - 15


def start() -> dict[str, int]:
    """Bring loopback up. Returns the DNS sockets, and the raw sockets from `handshakes`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return resolver_sockets(53) | handshakes.open_sockets()


def resolver_sockets(port: int) -> dict[str, int]:
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    datagrams.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, QUEUE_BYTES)
    datagrams.bind((RESOLVER, port))
    return {"dns": datagrams.detach(), "dns-stream": _listen(RESOLVER, port)}


def open_listeners(plan: Message, existing: Container[str] = ()) -> dict[str, int]:
    """Open the listeners that receive the workload's connections to the destinations in the plan.

    For a running sandbox, `existing` has the names of those that are open already.
    """
    listeners = {}
    local, ports = plan["local"], plan["ports"]
    if ports:
        _route(plan["routes"])
        has_ipv6 = any(":" in address for address, _ in plan["routes"])
        wanted = [socket.AF_INET, socket.AF_INET6] if has_ipv6 else [socket.AF_INET]
        families = [each for each in wanted if f"outbound-any-{each:d}" not in existing]
        try:
            if families:
                _divert(families)
            listeners = {f"outbound-any-{each:d}": _listen(*_TPROXY_TO[each], transparent=True) for each in families}
        except OSError:  # No nf_tables or no tproxy. Listen on each granted port, which the workload then cannot bind.
            if len(ports) * len(families) + len(local) > _MAX_LISTENERS:
                raise OSError(errno.EMFILE, "too many ports are granted for a kernel without nf_tables") from None
            places = {_on_every_address(port, each): (_WILDCARDS[each], port) for port in ports for each in families}
            listeners = {name: _listen(*place) for name, place in places.items() if name not in existing}
    for address, port in local:
        name = f"outbound-local-{port}-{address}"
        if any(each in existing or each in listeners for each in (name, _on_every_address(port, _family(address)))):
            continue
        try:
            listeners[name] = _listen(address, port)
        except OSError as error:
            if ":" not in address or error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise  # Only a lack of IPv6 on the host is tolerated.
    return listeners


def _on_every_address(port: int, family: socket.AddressFamily) -> str:
    """Return the name of the listener that takes a whole port, on a kernel without tproxy."""
    return f"outbound-port-{port}-{_WILDCARDS[family]}"


def send_namespaces(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Send the supervisor the namespaces that `reconfigure` joins."""
    names = ["net", "mnt"]
    for name in names:
        descriptors.append(os.open(f"/proc/self/ns/{name}", os.O_RDONLY))
    wire.send(channel, {"kind": "ready", "handles": names}, descriptors)
    return iter(())


def send_socket(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Send the supervisor a socket in this namespace, with which it reaches a published port."""
    with socket.socket(socket.AF_INET6 if request["ipv6"] else socket.AF_INET) as made:
        wire.send(channel, {"kind": "socket"}, [made.fileno()])
    return iter(())


def send_listener(request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
    """Send the supervisor a listener with an abstract name, on which it serves the task's tools."""
    with socket.socket(socket.AF_UNIX) as made:
        made.bind(request["name"])
        made.listen(128)
        wire.send(channel, {"kind": "socket"}, [made.fileno()])
    return iter(())


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _packed(address: str) -> bytes:
    return socket.inet_pton(_family(address), address)


def _listen(address: str, port: int, *, transparent: bool = False) -> int:
    with socket.socket(_family(address)) as listener:
        if transparent:
            listener.setsockopt(*_TRANSPARENT[listener.family], 1)
        # An accepted connection occupies the port that was dialled, even after its end. That must stop neither a server
        # inside from binding the port, nor this from binding one that such a server has left.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # If the host's default were BBR, it would pace this loopback connection for nothing. Every kernel has Reno.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        try:
            listener.bind((address, port))
        except OSError as error:
            raise OSError(error.errno, f"cannot listen inside on port {port} of {address}: {error.strerror}") from None
        listener.listen(socket.SOMAXCONN)
        return listener.detach()


def _route(routes: list[tuple[str, int]]) -> None:
    """Add these routes as local ones, and give loopback the sandbox's own address.

    That address makes the whole stand-in block local, and tells `getaddrinfo` that there is IPv4.
    """
    messages = [new_address(OWN_ADDRESS, STAND_IN_PREFIX, LOOPBACK)]
    messages += [new_route(address, prefix, LOCAL, LOOPBACK) for address, prefix in routes]
    with netlink_socket() as kernel:
        for message in messages:
            with contextlib.suppress(FileExistsError):  # A running sandbox may have it already.
                exchange(kernel, message)


def new_address(address: str, prefix: int, interface: int, *more: bytes) -> bytes:
    head = struct.pack("BBBBI", socket.AF_INET, prefix, 0, 0, interface)
    return netlink_message(_NEW_ADDRESS, head + attribute(2, _packed(address)) + b"".join(more))


def new_route(address: str, prefix: int, kind: int, interface: int = 0) -> bytes:
    """Return the message that adds a route to the local table, which outranks the main one."""
    head = struct.pack("8BI", _family(address), prefix, 0, 0, _LOCAL_TABLE, 3, _SCOPES[kind], kind, 0)
    fields = attribute(1, _packed(address)) + attribute(4, struct.pack("I", interface))
    return netlink_message(_NEW_ROUTE, head + fields)


def _divert(families: list[socket.AddressFamily]) -> None:
    """Add the nftables rule `tcp flags & (syn|ack) == syn tproxy to LISTENER`, sparing the sandbox's addresses."""
    add_chains(INET, {INWARD: [_rule(family) for family in families]})


def add_chains(family: int, chains: dict[tuple[str, int, int], list[list[bytes]]], *, first: bool = False) -> None:
    """Add nftables rules, all or none, to the sandbox's chains: after the rules that those have, or `first`.

    A chain is given by its type, hook and priority.
    """
    table = attribute(1, b"immure\0")
    new_table, new_chain, new_rule, batch_begin, batch_end = 0, 3, 6, 16, 17
    changes = [(new_table, table)]
    for (kind, hook, priority), rules in chains.items():
        chain = f"{kind}-{hook}\0".encode()
        at_hook = nested(4, big_endian(1, hook), big_endian(2, priority))
        changes.append((new_chain, table + attribute(3, chain) + at_hook + attribute(7, f"{kind}\0".encode())))
        for rule in reversed(rules) if first else rules:
            changes.append((new_rule, table + attribute(2, chain) + nested(4, *rule)))
    flags = _REQUEST | _CREATE | (0 if first else _APPEND)
    batch = struct.pack("!BBH", 0, 0, _NFTABLES)
    body = [netlink_message(_NFTABLES << 8 | kind, bytes([family, 0, 0, 0]) + each, flags) for kind, each in changes]
    messages = [netlink_message(batch_begin, batch, _REQUEST), *body, netlink_message(batch_end, batch, _REQUEST)]
    with netlink_socket(_NETFILTER) as kernel:
        exchange(kernel, b"".join(messages))


def _rule(family: socket.AddressFamily) -> list[bytes]:
    protocol_family, transport, network_header, transport_header = 15, 16, 1, 2
    offset, spared = (16, [b"\x7f", _packed(OWN_ADDRESS)]) if family == socket.AF_INET else (24, [_packed("::1")])
    address, port = _TPROXY_TO[family]
    steps = [
        expression("meta", big_endian(1, 1), big_endian(2, protocol_family)),
        compare(bytes([family])),
        expression("meta", big_endian(1, 1), big_endian(2, transport)),
        compare(bytes([socket.IPPROTO_TCP])),
        load(transport_header, 13, 1),
        masked(b"\x12"),
        compare(b"\x02"),
    ]
    for prefix in spared:
        steps += [load(network_header, offset, len(prefix)), compare(prefix, equal=False)]
    return [
        *steps,
        expression("immediate", big_endian(1, 1), data_attribute(2, _packed(address))),
        expression("immediate", big_endian(1, 2), data_attribute(2, port.to_bytes(2))),
        expression("tproxy", big_endian(1, family), big_endian(2, 1), big_endian(3, 2)),
    ]


def load(header: int, offset: int, length: int) -> bytes:
    return expression("payload", big_endian(1, 1), big_endian(2, header), big_endian(3, offset), big_endian(4, length))


def masked(mask: bytes) -> bytes:
    sizes = big_endian(1, 1), big_endian(2, 1), big_endian(3, len(mask))
    return expression("bitwise", *sizes, data_attribute(4, mask), data_attribute(5, bytes(len(mask))))


def compare(value: bytes, *, equal: bool = True) -> bytes:
    return expression("cmp", big_endian(1, 1), big_endian(2, 0 if equal else 1), data_attribute(3, value))


def verdict(code: int) -> bytes:
    return expression("immediate", big_endian(1, 0), nested(2, nested(2, big_endian(1, code))))


def expression(name: str, *fields: bytes) -> bytes:
    return nested(1, attribute(1, f"{name}\0".encode()), nested(2, *fields))


def data_attribute(kind: int, value: bytes) -> bytes:
    return nested(kind, attribute(1, value))


def big_endian(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!i", value))


def nested(kind: int, *fields: bytes) -> bytes:
    return attribute(kind | 0x8000, b"".join(fields))


def attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def netlink_message(kind: int, body: bytes, flags: int = _REQUEST | _CREATE | _APPEND) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body


def netlink_socket(protocol: int = socket.NETLINK_ROUTE) -> socket.socket:
    return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)


def exchange(kernel: socket.socket, messages: bytes) -> bytes:
    """Send netlink messages, and return the body of the reply, if there is one. Raises OSError if one fails.

    The kernel has acted by the time that it has taken them, and answers a change only if that failed.
    """
    # With an explicit address, the kernel checks the sender's capabilities, and not also those of the socket's maker.
    kernel.sendto(messages, (0, 0))
    try:
        reply = kernel.recv(65536, socket.MSG_DONTWAIT)
    except BlockingIOError:
        return b""
    kind, code = struct.unpack_from("4xH10xi", reply)
    if kind == _ERROR:
        raise OSError(-code, f"netlink: {os.strerror(-code)}")
    return reply[16:]
