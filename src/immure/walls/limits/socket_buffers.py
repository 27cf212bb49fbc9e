"""Ask the kernel how much memory the sockets of a network namespace hold, with `sock_diag`, as `ss` does."""

import errno
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from immure.inside.core.network import OWN_ADDRESS

#: What a socket holds when its buffer, of the usual size, is full.
USUAL_BUFFER = 208 << 10

_BY_FAMILY, _DUMP_REQUEST, _ERROR, _DONE = 20, 0x301, 2, 3
_HEADER, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")
_EVERY_STATE, _TIME_WAIT, _LISTENING = 0xFFFFFFFF, 6, 10
_UNIX_PEER, _UNIX_QUEUES, _UNIX_MEMORY, _UNIX_SHOWN = 2, 4, 5, 0x34
_INET_MEMORY, _NETLINK_MEMORY, _NETLINK_SHOWN, _EVERY_PROTOCOL = 7, 0, 1, 255
#: The approximate bytes of kernel memory that a one-byte message takes.
_LEAST_MESSAGE = 768


class SocketUsage(NamedTuple):
    #: Zero for a connection that has been closed, or has yet to be accepted.
    inode: int
    size: int
    is_unix: bool = False
    #: Whether it is a Unix stream whose other end has no inode. What that end sent is then in `size`.
    covers_peer: bool = False
    #: Whether it has the addresses that only the supervisor's side of an outward connection has.
    is_outward: bool = False


def sockets(diagnostics: socket.socket) -> Iterator[SocketUsage]:
    """Every socket of a kind that a workload can make, where this kernel can list that kind."""
    yield from _unix_sockets(diagnostics)
    for family in (socket.AF_INET, socket.AF_INET6):
        for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
            yield from _inet_sockets(diagnostics, family, protocol)
    request = struct.pack("BB2xII8x", socket.AF_NETLINK, _EVERY_PROTOCOL, 0, _NETLINK_SHOWN)
    for head, attributes in _dump(diagnostics, request, 28):
        yield SocketUsage(struct.unpack_from("I", head, 16)[0], _held(attributes.get(_NETLINK_MEMORY)))


def _unix_sockets(diagnostics: socket.socket) -> Iterator[SocketUsage]:
    """List the Unix sockets.

    The kernel charges queued data to the sender, which is no longer listed once it is closed.
    """
    request = struct.pack("B3xIII8x", socket.AF_UNIX, _EVERY_STATE, 0, _UNIX_SHOWN)
    for head, attributes in _dump(diagnostics, request, 16):
        _, kind, state, inode = struct.unpack_from("BBBxI", head)
        size = _held(attributes.get(_UNIX_MEMORY))
        covers_peer = kind == socket.SOCK_STREAM and state != _LISTENING and attributes.get(_UNIX_PEER) == bytes(4)
        if covers_peer:
            (unread,) = struct.unpack_from("I", attributes[_UNIX_QUEUES])
            size += max(unread, min(unread * _LEAST_MESSAGE, USUAL_BUFFER))
        yield SocketUsage(inode, size, is_unix=True, covers_peer=covers_peer)


def _inet_sockets(diagnostics: socket.socket, family: int, protocol: int) -> Iterator[SocketUsage]:
    request = struct.pack("BBBxI48x", family, protocol, 1 << (_INET_MEMORY - 1), _EVERY_STATE & ~(1 << _TIME_WAIT))
    for head, attributes in _dump(diagnostics, request, 72):
        near, far = head[8:12], head[24:28]
        # A socket whose far end is anywhere else is linked to another service, and is the workload's.
        is_outward = family == socket.AF_INET and not _is_own(near) and (_is_own(far) or far == near)
        (inode,) = struct.unpack_from("I", head, 68)
        yield SocketUsage(inode, _held(attributes.get(_INET_MEMORY)), is_outward=is_outward)


def _is_own(address: bytes) -> bool:
    return address[0] == 127 or address == socket.inet_aton(OWN_ADDRESS)


def _held(memory: bytes | None) -> int:
    if memory is None:
        return 0
    received, _, sent, _, _, queued, options = struct.unpack_from("7I", memory)
    return int(received + max(sent, queued) + options)


def _dump(diagnostics: socket.socket, request: bytes, head_size: int) -> Iterator[tuple[bytes, dict[int, bytes]]]:
    """Ask the kernel for a list of sockets, and yield the fixed part and the attributes of each answer."""
    diagnostics.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
    while True:
        packet = diagnostics.recv(65536, socket.MSG_DONTWAIT)
        start = 0
        while start < len(packet):
            length, kind, *_ = _HEADER.unpack_from(packet, start)
            body = packet[start + _HEADER.size : start + length]
            start = start + _aligned(length)
            if kind in (_ERROR, _DONE):
                # ENOENT means that the kernel cannot list this kind of socket.
                if (code := -struct.unpack_from("i", body)[0]) not in (0, errno.ENOENT):
                    raise OSError(code, f"sock_diag: {os.strerror(code)}")
                return
            yield body[:head_size], dict(_attributes(body[head_size:]))


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        yield kind, data[_ATTRIBUTE.size : length]
        data = data[_aligned(length) :]


def _aligned(length: int) -> int:
    return (length + 3) & ~3
