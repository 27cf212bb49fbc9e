"""Emulate datagram sockets. A real one could send to any address, so the workload gets half of a SEQPACKET pair.

For a UDP socket, init holds the other half and passes DNS queries to the supervisor's resolver. Nothing else can be
reached.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct

from immure.inside.core import wire
from immure.inside.core.calls import CONTINUE, Descriptor, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from immure.inside.core.calls import Handler, SystemCall
    from immure.inside.core.wire import Waits

#: The most UDP sockets that the workload may have at once. Each takes a descriptor of init's.
MAX_SOCKETS = 128

_DNS = 53
_MAX_PACKET_BYTES = 4096


class Datagrams:
    def __init__(self, resolver: Callable[[], socket.socket]) -> None:
        """`resolver` returns a new connection to the supervisor's DNS resolver."""
        self._resolver = resolver
        #: Adds work to init's loop.
        self.begin: Callable[[Waits], None]
        #: Where each UDP socket last sent to, by inode. Resolvers check that an answer comes from there.
        self.servers: dict[int, bytes] = {}

    def handlers(self) -> dict[str, Handler]:
        return {"socketpair": _pair, "sendto": self._send_to, "recvfrom": self._receive, "recvmsg": self._receive}

    def new_socket(self, kind: int) -> Descriptor:
        if len(self.servers) >= MAX_SOCKETS:
            raise refuse(errno.ENOBUFS)
        ours, theirs = wire.pair()
        theirs.setblocking(not kind & socket.SOCK_NONBLOCK)
        inode = os.fstat(theirs.fileno()).st_ino
        self.servers[inode] = b""
        self.begin(self._serve(ours, inode))
        return Descriptor(theirs.detach(), closes_on_exec=bool(kind & socket.SOCK_CLOEXEC))

    def bind(self, call: SystemCall) -> int:
        """Pretend to bind to port 0, as clients ask. Refuse a fixed port, since a server could never be reached."""
        if call.read(call.arguments[1], 4)[2:] != bytes(2):
            raise refuse(errno.EADDRNOTAVAIL)
        return 0

    def connect(self, call: SystemCall, inode: int, index: int = 1) -> int:
        """Remember the destination in argument `index` if its port is 53, and refuse any other."""
        address = call.read(call.arguments[index], min(max(call.integer(index + 1), 0), 28))
        if address[2:4] != _DNS.to_bytes(2, "big"):
            raise refuse(errno.ENETUNREACH)
        self.servers[inode] = address
        return 0

    def _send_to(self, call: SystemCall) -> int:
        """Check the address of a `sendto`, which the kernel ignores on these sockets."""
        if (inode := inode_of_socket(call)) in self.servers:
            self.connect(call, inode, 4)
        elif (
            inode and call.integer(5) >= 2 and struct.unpack("H", call.read(call.arguments[4], 2))[0] == socket.AF_UNIX
        ):
            raise refuse(errno.EISCONN)
        return CONTINUE

    def _receive(self, call: SystemCall) -> int:
        """Fill in the sender's address, which the kernel then leaves as it is."""
        if self.servers and (server := self.servers.get(inode_of_socket(call))):
            if call.name == "recvmsg":
                address, room = struct.unpack("QI", call.read(call.arguments[1], 12))
            else:
                address, (room,) = call.arguments[4], struct.unpack("I", call.read(call.arguments[5], 4))
            if address and room:
                call.write(address, server[:room])
        return CONTINUE

    def _serve(self, ours: socket.socket, inode: int) -> Waits:
        """Answer the look-ups that arrive on one socket, until the workload closes it."""
        with ours, contextlib.suppress(OSError):
            while True:
                yield ours.fileno(), select.POLLIN
                if not (question := ours.recv(_MAX_PACKET_BYTES, socket.MSG_DONTWAIT)):
                    break
                with self._resolver() as stream:
                    stream.send(len(question).to_bytes(2, "big") + question, socket.MSG_NOSIGNAL)
                    yield stream.fileno(), select.POLLIN
                    if answer := stream.recv(_MAX_PACKET_BYTES, socket.MSG_DONTWAIT)[2:]:
                        ours.send(answer, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        del self.servers[inode]


def inode_of_socket(call: SystemCall) -> int:
    """Return the inode of the socket in a call's first argument, or 0 if that is not a socket that init can see."""
    try:
        kind, _, inode = os.readlink(f"/proc/{call.pid}/fd/{call.integer(0)}").partition(":[")
    except OSError:
        return 0
    return int(inode[:-1]) if kind == "socket" else 0


def _pair(call: SystemCall) -> int:
    if call.integer(0) != socket.AF_UNIX:
        raise refuse(errno.EOPNOTSUPP)
    call.write(call.arguments[3], call.read(call.arguments[3], 8))  # Fail on a bad pointer before adding descriptors.
    kind = call.integer(1)
    numbers = []
    for end in wire.pair():
        end.setblocking(not kind & socket.SOCK_NONBLOCK)
        numbers.append(call.keep(end.detach()))
    closes_on_exec = bool(kind & socket.SOCK_CLOEXEC)
    added = [call.listener.add_descriptor(call, each, closes_on_exec=closes_on_exec) for each in numbers]
    call.write(call.arguments[3], struct.pack("2i", *added))
    return 0
