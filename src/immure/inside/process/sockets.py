"""The workload's sockets. init makes each one and keeps a copy, with which it binds, listens and connects for it.

The sandbox has one IPv4 address of its own, chosen at random on the host's loopback. Its servers listen there.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import stat
import struct
import time

from immure.inside import linux, wire
from immure.inside.network import OWN_ADDRESS, STAND_IN_PREFIX
from immure.inside.process.calls import Call, lies_within, refuse

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    from immure.inside.process.calls import Handler
    from immure.inside.wire import Message

    K = TypeVar("K")
    V = TypeVar("V")

#: Sockets that are not yet connected, ports, and named sockets. Past this many, the one unused for longest is dropped.
MOST_KEPT = 200

_KINDS = {
    socket.AF_INET: (socket.SOCK_STREAM,),
    socket.AF_INET6: (socket.SOCK_STREAM,),
    socket.AF_UNIX: (socket.SOCK_STREAM, socket.SOCK_SEQPACKET),
}
_BIND_ADDRESS_NO_PORT, _DNS = 24, 53
_MAPPED = bytes(10) + b"\xff\xff"
_PATIENCE = 2000
#: CLOCK_REALTIME_COARSE, which never runs ahead of the times that files are given.
_FILE_CLOCK = 5


def _keep(table: dict[K, V], key: K, value: V, close: Callable[[V], object]) -> None:
    if (earlier := table.pop(key, value)) is not value:
        close(earlier)
    table[key] = value
    if len(table) > MOST_KEPT:
        close(table.pop(next(iter(table))))


def _number(address: str) -> int:
    return int.from_bytes(socket.inet_aton(address), "big")


class Sockets:
    def __init__(self, plan: Message) -> None:
        self._address: str = plan["process"]["address"]
        self._abstract: str = plan["process"]["abstract"]
        self._writable: list[str] = plan["process"]["writable"]
        doors = plan["doors"]
        self._local = {(address, port) for address, port in doors["local"]}
        routes = [(OWN_ADDRESS, STAND_IN_PREFIX), *doors["routes"]] if doors["ports"] else []
        self._routes = [(_number(address), 32 - prefix) for address, prefix in routes if ":" not in address]
        self._copies: dict[int, socket.socket] = {}
        #: A bound socket for each port of the workload's. While it is there, no server of the host's has that port.
        self._ports: dict[int, socket.socket] = {}
        #: The named sockets that may be reached, each held open so that its inode's number cannot pass to another.
        self._named: dict[tuple[int, int], int] = {}
        self._granted = {_identity(os.open(path, os.O_PATH | os.O_NOFOLLOW)) for path in plan["process"]["sockets"]}
        self._meeting: socket.socket | None = None
        self._passes: dict[str, socket.socket] = {}

    def open_passes(self) -> dict[str, int]:
        """On each, the supervisor is sent the far end of a connection, and where the workload meant it to go."""
        handles = {}
        for name in ("passes-dns", "passes-door"):
            self._passes[name], theirs = wire.pair()
            self._passes[name].setblocking(False)
            handles[name] = theirs.detach()
        return handles

    def handlers(self) -> dict[str, Handler]:
        return {"socket": self._socket, "bind": self._bind, "listen": self._listen, "connect": self._connect}

    def _socket(self, call: Call) -> None:
        family, kind, protocol = (call.integer(place) for place in range(3))
        if family not in _KINDS:
            raise refuse(errno.EAFNOSUPPORT)
        if kind & 0xF not in _KINDS[socket.AddressFamily(family)] or protocol not in (0, socket.IPPROTO_TCP):
            raise refuse(errno.EPROTONOSUPPORT)
        made = socket.socket(family, kind & 0xF)
        os.set_blocking(made.fileno(), not kind & socket.SOCK_NONBLOCK)
        _keep(self._copies, os.fstat(made.fileno()).st_ino, made, socket.socket.close)
        call.give(made.fileno(), closes_on_exec=bool(kind & socket.SOCK_CLOEXEC))

    def _copy(self, call: Call, otherwise: int) -> tuple[int, socket.socket]:
        status = os.fstat(call.descriptor(call.integer(0)))
        if not stat.S_ISSOCK(status.st_mode):
            raise refuse(errno.ENOTSOCK)
        if status.st_ino not in self._copies:
            raise refuse(otherwise)
        return status.st_ino, self._copies[status.st_ino]

    @staticmethod
    def _asked(call: Call, copy: socket.socket) -> bytes:
        """The address, without its family."""
        if not 2 <= call.integer(2) <= 128:
            raise refuse(errno.EINVAL)
        data = call.read(call.arguments[1], call.integer(2))
        if struct.unpack_from("H", data)[0] != copy.family:
            raise refuse(errno.EAFNOSUPPORT)
        return data[2:]

    def _is_own(self, address: str) -> bool:
        return address in ("0.0.0.0", OWN_ADDRESS) or address.startswith("127.")

    def _at(self, copy: socket.socket, port: int) -> tuple[str, int]:
        return ("" if copy.family == socket.AF_INET else "::ffff:") + self._address, port

    def _bind(self, call: Call) -> int:
        _, copy = self._copy(call, errno.EINVAL)
        asked = self._asked(call, copy)
        if copy.family == socket.AF_UNIX:
            if asked[:1] in (b"", b"\0"):
                self._bind_abstract(copy, asked or os.urandom(8))
            else:
                os.fchdir(call.descriptor(linux.AT_FDCWD))
                self._bind_named(copy, asked.partition(b"\0")[0])
            return 0
        address, port = _internet(copy, asked)
        if not address or not self._is_own(address):
            raise refuse(errno.EADDRNOTAVAIL)
        self._bind_port(copy, port)
        return 0

    def _bind_port(self, copy: socket.socket, port: int) -> None:
        if any(port == each for _, each in self._local):
            raise refuse(errno.EADDRINUSE)
        if (holder := self._ports.get(port)) is None:
            holder = socket.socket()
            try:
                holder.bind((self._address, port))
            except OSError:
                holder.close()
                raise
        _keep(self._ports, port := holder.getsockname()[1], holder, socket.socket.close)
        with _sharing(holder, copy):
            copy.bind(self._at(copy, port))

    def _place_of(self, name: bytes) -> bytes:
        """Abstract names are the whole host's and have no owner, so each stands for a file in a private folder."""
        return os.fsencode(f"{self._abstract}/{hash(name) & (1 << 64) - 1:x}")

    def _bind_abstract(self, copy: socket.socket, name: bytes) -> None:
        place = self._place_of(name)
        with socket.socket(socket.AF_UNIX, copy.type | socket.SOCK_NONBLOCK) as probe, contextlib.suppress(OSError):
            if self._reach_named(probe, os.open(place, os.O_PATH | os.O_NOFOLLOW), closes=True) == errno.ECONNREFUSED:
                os.unlink(place)
        self._bind_named(copy, place)

    def _bind_named(self, copy: socket.socket, path: bytes) -> None:
        """The workload could move a host's socket to that name meanwhile. Only a new one has the time of now."""
        before = time.clock_gettime_ns(_FILE_CLOCK)
        copy.bind(path)
        status = os.fstat(made := os.open(path, os.O_PATH | os.O_NOFOLLOW))
        # Its time can be set only through init, which is busy here; and init sets none on a socket.
        is_new = stat.S_ISSOCK(status.st_mode) and status.st_mtime_ns >= before
        if is_new and lies_within(os.readlink(f"/proc/self/fd/{made}"), self._writable):
            _keep(self._named, _identity(made), made, os.close)
        else:
            os.close(made)

    def _listen(self, call: Call) -> int:
        if (status := os.fstat(call.descriptor(call.integer(0)))).st_ino not in self._copies:
            return 0 if stat.S_ISSOCK(status.st_mode) else self._copy(call, errno.EINVAL)[0]  # It listens already.
        inode, copy = self._copy(call, errno.EINVAL)
        if copy.family == socket.AF_UNIX:
            copy.listen(call.integer(1))
        else:
            if not copy.getsockname()[1]:
                self._bind_port(copy, 0)
            if (holder := self._ports.get(copy.getsockname()[1])) is None:
                raise refuse(errno.EADDRINUSE)
            with _sharing(holder, copy):
                copy.listen(call.integer(1))
        self._copies.pop(inode).close()
        return 0

    def _connect(self, call: Call) -> int:
        inode, copy = self._copy(call, errno.EISCONN)
        asked = self._asked(call, copy)
        if copy.family != socket.AF_UNIX:
            address, port = _internet(copy, asked)
            code = self._reach_internet(copy, address, port) if address else errno.ENETUNREACH
        else:
            is_abstract = asked.startswith(b"\0")
            try:
                file = call.resolve(self._place_of(asked) if is_abstract else asked.partition(b"\0")[0])
            except FileNotFoundError:
                raise refuse(errno.ECONNREFUSED if is_abstract else errno.ENOENT) from None
            code = self._reach_named(copy, file, closes=False)
        if code in (0, errno.EINPROGRESS):
            self._copies.pop(inode).close()
        if code:
            raise refuse(code)
        return 0

    def _reach_named(self, copy: socket.socket, file: int, *, closes: bool) -> int:
        try:
            if (identity := _identity(file)) in self._named:
                self._named[identity] = self._named.pop(identity)
            elif identity not in self._granted:
                return errno.EACCES
            return _connect(copy, f"/proc/self/fd/{file}")
        finally:
            wire.close_all([file] * closes)

    def _reach_internet(self, copy: socket.socket, address: str, port: int) -> int:
        address = "127.0.0.1" if address in ("0.0.0.0", self._address) else address
        if (address, port) in self._local:
            return self._pass(copy, "passes-door", address, port)
        if self._is_own(address) and port in self._ports:
            self._ports[port] = self._ports.pop(port)
            return self._from_own_address(copy, port)
        is_routed = any((_number(address) ^ start) >> shift == 0 for start, shift in self._routes)
        if port == _DNS and (self._is_own(address) or not is_routed):
            return self._pass(copy, "passes-dns", address, port)
        if self._is_own(address):
            return errno.ECONNREFUSED
        return self._pass(copy, "passes-door", address, port) if is_routed else errno.ENETUNREACH

    def _from_own_address(self, copy: socket.socket, port: int) -> int:
        if not copy.getsockname()[1]:
            copy.setsockopt(socket.IPPROTO_IP, _BIND_ADDRESS_NO_PORT, 1)
            copy.bind(self._at(copy, 0))
        return _connect(copy, self._at(copy, port))

    def _pass(self, copy: socket.socket, way: str, address: str, port: int) -> int:
        if self._meeting is None:
            self._meeting = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._meeting.bind((self._address, 0))
            self._meeting.listen()
        if (code := self._from_own_address(copy, self._meeting.getsockname()[1])) not in (0, errno.EINPROGRESS):
            return code
        while _is_ready(self._meeting, select.POLLIN):
            far_end, peer = self._meeting.accept()
            with far_end:
                if peer == (self._address, copy.getsockname()[1]):
                    with contextlib.suppress(BlockingIOError):  # The supervisor is behind. The connection just ends.
                        wire.send(self._passes[way], {"address": address, "port": port}, [far_end.fileno()])
                    return 0
        return errno.ETIMEDOUT

    def lend_socket(self, order: Message, channel: socket.socket, descriptors: list[int]) -> Iterator[tuple[int, int]]:
        """One that is connected to a port of the workload's, for the supervisor to publish."""
        with socket.socket() as made:
            if (
                code := self._from_own_address(made, order["port"])
                if order["port"] in self._ports
                else errno.ECONNREFUSED
            ):
                raise refuse(code)
            wire.send(channel, {"kind": "socket"}, [made.fileno()])
        return iter(())

    def lend_listener(
        self, order: Message, channel: socket.socket, descriptors: list[int]
    ) -> Iterator[tuple[int, int]]:
        with socket.socket(socket.AF_UNIX) as made:
            made.bind(place := self._place_of(order["name"].encode()))
            made.listen(128)
            self._granted.add(_identity(os.open(place, os.O_PATH)))
            wire.send(channel, {"kind": "socket"}, [made.fileno()])
        return iter(())


def _internet(copy: socket.socket, asked: bytes) -> tuple[str | None, int]:
    """As IPv4. There is no address for one that only IPv6 could reach."""
    port, address = int.from_bytes(asked[:2], "big"), asked[2:6]
    if copy.family == socket.AF_INET6:
        whole = asked[6:22] if not copy.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY) else b""
        address = whole[12:] if whole.startswith(_MAPPED) or whole == bytes(16) else b""
    return socket.inet_ntoa(address) if len(address) == 4 else None, port


def _identity(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _sharing(holder: socket.socket, copy: socket.socket) -> Iterator[None]:
    for each in (holder, copy):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        yield
    finally:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)


def _is_ready(line: socket.socket, event: int, milliseconds: int = _PATIENCE) -> bool:
    poll = select.poll()
    poll.register(line, event)
    return bool(poll.poll(milliseconds))


def _connect(copy: socket.socket, address: str | tuple[str, int]) -> int:
    """A server that accepts nothing must not hold init up for long."""
    was_blocking = os.get_blocking(copy.fileno())
    os.set_blocking(copy.fileno(), False)
    try:
        code = copy.connect_ex(address)
        if code == errno.EINPROGRESS and _is_ready(copy, select.POLLOUT, _PATIENCE * was_blocking):
            return copy.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return code
    finally:
        os.set_blocking(copy.fileno(), was_blocking)
