"""Make the sockets by which the supervisor serves a sandbox's network, and steer connections to them.

The namespace has only loopback. Whatever is routable in it ends at one of these sockets, or nowhere.
"""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import struct

from immure.inside import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from immure.inside.wire import Message

RESOLVER = "127.0.0.53"
#: The sandbox's own address, in the block that granted names get their stand-in addresses from (RFC 2544).
OWN_ADDRESS, STAND_IN_PREFIX = "198.18.0.1", 15

# A port that only a capability can bind, so the workload loses none of its own.
_CATCH = {socket.AF_INET: (RESOLVER, 1), socket.AF_INET6: ("::1", 1)}
_TRANSPARENT = {socket.AF_INET: (socket.IPPROTO_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
_SIOCSIFFLAGS, _IFF_UP, _LOOPBACK = 0x8914, 1, 1
_REQUEST, _ACKNOWLEDGE, _CREATE, _APPEND = 1, 4, 0x400, 0x800
_NETFILTER, _NFTABLES, _INET = 12, 10, 1
# They go out in one message, beside init's other descriptors.
_MOST_DOORS = wire.MAX_DESCRIPTORS - 10


def start() -> dict[str, int]:
    """Bring loopback up, and return the resolver's sockets."""
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    fcntl.ioctl(datagrams, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    datagrams.bind((RESOLVER, 53))
    return {"dns": datagrams.detach(), "dns-stream": _listen(RESOLVER, 53)}


def open_doors(plan: Message) -> dict[str, int]:
    """Return the listeners that the plan's destinations lead to."""
    doors = {}
    local = plan["local"]
    if plan["ports"]:
        _route(plan["routes"])
        families = [socket.AF_INET, *{socket.AF_INET6 for address, _ in plan["routes"] if ":" in address}]
        try:
            _divert(families)
            doors = {f"door-any-{family:d}": _listen(*_CATCH[family], transparent=True) for family in families}
        except OSError:  # No nf_tables or no tproxy. Each granted port is then taken from the workload.
            everywhere = ["0.0.0.0", "::"][: len(families)]
            if len(plan["ports"]) * len(everywhere) + len(local) > _MOST_DOORS:
                raise OSError(errno.EMFILE, "too many ports are granted for a kernel without nf_tables") from None
            doors = {f"door-port-{port}-{each}": _listen(each, port) for port in plan["ports"] for each in everywhere}
            local = [(each, port) for each, port in local if not (port in plan["ports"] and _is_in(each, families))]
    for address, port in local:
        try:
            doors[f"door-local-{port}-{address}"] = _listen(address, port)
        except OSError as error:
            if ":" not in address or error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                raise  # A host without IPv6 is no fault.
    return doors


def lend_socket(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """A socket in this namespace, with which the supervisor reaches a published port."""
    with socket.socket(socket.AF_INET6 if order["ipv6"] else socket.AF_INET) as made:
        wire.send(channel, {"kind": "socket"}, [made.fileno()])
    return iter(())


def lend_listener(order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
    """One with an abstract name, on which the supervisor serves the task's tools."""
    with socket.socket(socket.AF_UNIX) as made:
        made.bind(order["name"])
        made.listen(128)
        wire.send(channel, {"kind": "socket"}, [made.fileno()])
    return iter(())


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_in(address: str, families: list[socket.AddressFamily]) -> bool:
    return _family(address) in families


def _packed(address: str) -> bytes:
    return socket.inet_pton(_family(address), address)


def _listen(address: str, port: int, *, transparent: bool = False) -> int:
    with socket.socket(_family(address)) as listener:
        if transparent:
            listener.setsockopt(*_TRANSPARENT[listener.family], 1)
            # Each connection that it accepts holds the port that was dialled, which a server inside may want.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if listener.family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        # This leg is only loopback, which a host's default of BBR would pace. Every kernel has Reno.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
        try:
            listener.bind((address, port))
        except OSError as error:
            raise OSError(error.errno, f"cannot listen inside on port {port} of {address}: {error.strerror}") from None
        listener.listen(512)
        return listener.detach()


def _route(routes: list[tuple[str, int]]) -> None:
    """An address on loopback makes its whole block local, and tells `getaddrinfo` that this host has IPv4."""
    new_address, new_route, local_table, host_scope, local_kind = 20, 24, 255, 254, 2
    own = struct.pack("BBBBI", socket.AF_INET, STAND_IN_PREFIX, 0, 0, _LOOPBACK) + _field(2, _packed(OWN_ADDRESS))
    messages = [_message(new_address, own)]
    for address, prefix in routes:
        head = struct.pack("8BI", _family(address), prefix, 0, 0, local_table, 3, host_scope, local_kind, 0)
        messages.append(
            _message(new_route, head + _field(1, _packed(address)) + _field(4, struct.pack("I", _LOOPBACK)))
        )
    for message in messages:
        _exchange(socket.NETLINK_ROUTE, message, 1)


def _divert(families: list[socket.AddressFamily]) -> None:
    """In nft's words: `tcp flags & (syn|ack) == syn`, not for the sandbox itself, `tproxy to` the catching listener."""
    table, chain = _field(1, b"immure\0"), b"divert\0"
    at_prerouting = _nest(4, _number(1, 0), _number(2, -150))
    changes = [
        (0, table),
        (3, table + _field(3, chain) + at_prerouting + _field(7, b"filter\0")),
        *((6, table + _field(2, chain) + _nest(4, *_rule(family))) for family in families),
    ]
    batch = struct.pack("!BBH", 0, 0, _NFTABLES)
    body = b"".join(_message(_NFTABLES << 8 | kind, bytes([_INET, 0, 0, 0]) + fields) for kind, fields in changes)
    _exchange(_NETFILTER, _message(16, batch, _REQUEST) + body + _message(17, batch, _REQUEST), len(changes))


def _rule(family: socket.AddressFamily) -> list[bytes]:
    protocol_family, transport, network_header, transport_header = 15, 16, 1, 2
    offset, spared = (16, [b"\x7f", _packed(OWN_ADDRESS)]) if family == socket.AF_INET else (24, [_packed("::1")])
    address, port = _CATCH[family]
    steps = [
        *(_expression("meta", _number(1, 1), _number(2, protocol_family)), _compare(bytes([family]))),
        *(_expression("meta", _number(1, 1), _number(2, transport)), _compare(bytes([socket.IPPROTO_TCP]))),
        _load(transport_header, 13, 1),
        _expression("bitwise", _number(1, 1), _number(2, 1), _number(3, 1), _data(4, b"\x12"), _data(5, b"\0")),
        _compare(b"\x02"),
    ]
    for prefix in spared:
        steps += [_load(network_header, offset, len(prefix)), _compare(prefix, equal=False)]
    return [
        *steps,
        _expression("immediate", _number(1, 1), _data(2, _packed(address))),
        _expression("immediate", _number(1, 2), _data(2, port.to_bytes(2))),
        _expression("tproxy", _number(1, family), _number(2, 1), _number(3, 2)),
    ]


def _load(header: int, offset: int, length: int) -> bytes:
    return _expression("payload", _number(1, 1), _number(2, header), _number(3, offset), _number(4, length))


def _compare(value: bytes, *, equal: bool = True) -> bytes:
    return _expression("cmp", _number(1, 1), _number(2, 0 if equal else 1), _data(3, value))


def _expression(name: str, *fields: bytes) -> bytes:
    return _nest(1, _field(1, f"{name}\0".encode()), _nest(2, *fields))


def _data(kind: int, value: bytes) -> bytes:
    return _nest(kind, _field(1, value))


def _number(kind: int, value: int) -> bytes:
    return _field(kind, struct.pack("!i", value))


def _nest(kind: int, *fields: bytes) -> bytes:
    return _field(kind | 0x8000, b"".join(fields))


def _field(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _message(kind: int, body: bytes, flags: int = _REQUEST | _ACKNOWLEDGE | _CREATE | _APPEND) -> bytes:
    return struct.pack("IHHII", 16 + len(body), kind, flags, 0, 0) + body


def _exchange(protocol: int, messages: bytes, acknowledgements: int) -> None:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.send(messages)
        for _ in range(acknowledgements):
            if code := -struct.unpack_from("i", kernel.recv(8192, socket.MSG_DONTWAIT), 16)[0]:
                raise OSError(code, f"netlink: {os.strerror(code)}")
