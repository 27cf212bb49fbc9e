"""The workload's sockets. init makes each one and keeps a copy, which it uses to bind, listen and connect.

The sandbox has two IPv4 addresses of its own, chosen at random on the host's loopback. Its servers listen on the first.
The second is used in place of `::1`, because the real `::1` is shared with the whole host.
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

from immure.inside.core import linux, wire
from immure.inside.core.calls import CONTINUE, Descriptor, SystemCall, refuse
from immure.inside.core.network import OWN_ADDRESS, QUEUE_BYTES, STAND_IN_PREFIX
from immure.inside.files.paths import enclosing
from immure.inside.process.datagrams import Datagrams, inode_of_socket
from immure.inside.process.private_files import callers_umask

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import TypeVar

    from immure.inside.core.calls import Handler
    from immure.inside.core.wire import Message, Waits
    from immure.inside.files.broker import Broker
    from immure.inside.process.view import View

    K = TypeVar("K")
    V = TypeVar("V")

#: The most ports that init keeps, and the most named sockets. Past this, the one unused for longest is dropped.
MAX_KEPT = 200
#: The most unconnected sockets that init keeps. A parallel client makes many before it connects any.
MAX_UNCONNECTED = 600
_MAX_ALIASES = 10_000

_KINDS = {
    socket.AF_INET: (socket.SOCK_STREAM,),
    socket.AF_INET6: (socket.SOCK_STREAM,),
    socket.AF_UNIX: (socket.SOCK_STREAM, socket.SOCK_SEQPACKET),
}
_BIND_ADDRESS_NO_PORT, _DNS = 24, 53
_MAPPED = bytes(10) + b"\xff\xff"
_IPV6_LOOPBACK = "::1"
_TIMEOUT_MS = 2000
#: CLOCK_REALTIME_COARSE, which never runs ahead of the times that files are given.
_FILE_CLOCK = 5


def _cache(table: dict[K, V], key: K, value: V, close: Callable[[V], object], most: int = MAX_KEPT) -> None:
    """Add an entry to a least-recently-used table, and close the one that it replaces or evicts."""
    if (earlier := table.pop(key, value)) is not value:
        close(earlier)
    table[key] = value
    if len(table) > most:
        close(table.pop(next(iter(table))))


def _as_integer(address: str) -> int:
    return int.from_bytes(socket.inet_aton(address), "big")


class Sockets:
    def __init__(self, plan: Message, view: View) -> None:
        self._view = view
        self._address: str = plan["process"]["address"]
        network, _, last = self._address.rpartition(".")
        self._ipv6_address = f"{network}.{255 - int(last)}"
        self.datagrams = Datagrams(self._connect_to_resolver)
        self._abstract: str = plan["process"]["abstract"]
        self._private: list[str] = plan["process"]["writable"]
        self._writable: list[str] = [*self._private, *plan["process"]["brokered"]]
        #: The file broker, which makes the names of sockets in host folders.
        self.broker: Broker | None = None
        self._local: set[tuple[str, int]] = set()
        self._routes: set[tuple[int, int]] = set()
        self._steer(plan["listeners"])
        self._copies: dict[int, socket.socket] = {}
        #: A socket bound to each of the workload's ports, which keeps servers on the host from taking that port.
        self._ports: dict[tuple[str, int], socket.socket] = {}
        #: For each port that an IPv6 socket has bound, the address that a connection to `::1` is sent to.
        self._ipv6_ports: dict[int, str] = {}
        #: What `getsockname` and `getpeername` give for each socket that the kernel knows by another name.
        self._aliases: dict[tuple[str, int], bytes] = {}
        #: The named sockets that may be reached, each held open so that its inode's number cannot pass to another.
        self._named: dict[tuple[int, int], int] = {}
        self._granted = {_identity(os.open(path, os.O_PATH | os.O_NOFOLLOW)) for path in plan["process"]["sockets"]}
        self._relay: socket.socket | None = None
        self._handover_channels: dict[str, socket.socket] = {}

    def _steer(self, listeners: Message) -> None:
        """Send connections to these destinations to the supervisor, from now on."""
        self._local |= {(address, port) for address, port in listeners["local"]}
        routes = [(OWN_ADDRESS, STAND_IN_PREFIX), *listeners["routes"]] if listeners["ports"] else []
        self._routes |= {(_as_integer(address), 32 - prefix) for address, prefix in routes if ":" not in address}

    def reconfigure(self, request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        """Add destinations and replaced files, unless a server inside listens on a port that would be taken."""
        ports = {port for _, port in request["listeners"]["local"]}
        for (address, port), holder in self._ports.items():
            if port in ports:
                with socket.socket() as probe, _reusing_address(holder, probe):
                    try:
                        probe.bind((address, port))
                    except OSError as error:
                        raise OSError(error.errno, f"cannot listen inside on port {port}: {error.strerror}") from None
        if not request["is_trial"]:
            self._steer(request["listeners"])
            self._view.replace_files(request["replaced"], request["link_names"])
        wire.send(channel, {"kind": "ready", "handles": []})
        return iter(())

    def open_handover_channels(self) -> dict[str, int]:
        """Make the channels on which the supervisor receives each connection's far end, and the address dialled."""
        handles = {}
        for name in ("handoff-dns", "handoff-outbound"):
            self._handover_channels[name], theirs = wire.pair()
            self._handover_channels[name].setblocking(False)
            self._handover_channels[name].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, QUEUE_BYTES)
            handles[name] = theirs.detach()
        return handles

    def handlers(self) -> dict[str, Handler]:
        return {
            "socket": self._socket,
            "bind": self._bind,
            "listen": self._listen,
            "connect": self._connect,
            **dict.fromkeys(("getsockname", "getpeername"), self._tell_name),
            **self.datagrams.handlers(),
        }

    def _socket(self, call: SystemCall) -> Descriptor:
        family, kind, protocol = (call.integer(path) for path in range(3))
        if family not in _KINDS:
            raise refuse(errno.EAFNOSUPPORT)
        if family != socket.AF_UNIX and kind & 0xF == socket.SOCK_DGRAM and protocol in (0, socket.IPPROTO_UDP):
            udp = self.datagrams.new_socket(kind)
            unbound = struct.pack("H14x" if family == socket.AF_INET else "H26x", family)
            self._alias("getsockname", os.fstat(udp.number).st_ino, unbound)
            return udp
        if kind & 0xF not in _KINDS[socket.AddressFamily(family)] or protocol not in (0, socket.IPPROTO_TCP):
            raise refuse(errno.EPROTONOSUPPORT)
        made = socket.socket(family, kind & 0xF)
        os.set_blocking(made.fileno(), not kind & socket.SOCK_NONBLOCK)
        _cache(self._copies, os.fstat(made.fileno()).st_ino, made, socket.socket.close, MAX_UNCONNECTED)
        return Descriptor(os.dup(made.fileno()), closes_on_exec=bool(kind & socket.SOCK_CLOEXEC))

    def _copy_of(self, call: SystemCall, error_if_unknown: int) -> tuple[int, socket.socket]:
        status = os.fstat(call.descriptor(call.integer(0)))
        if not stat.S_ISSOCK(status.st_mode):
            raise refuse(errno.ENOTSOCK)
        if status.st_ino not in self._copies:
            raise refuse(error_if_unknown)
        return status.st_ino, self._copies[status.st_ino]

    @staticmethod
    def _read_address(call: SystemCall, copy: socket.socket) -> bytes:
        """Return the call's socket address, without its family."""
        if not 2 <= call.integer(2) <= 128:
            raise refuse(errno.EINVAL)
        data = call.read(call.arguments[1], call.integer(2))
        if struct.unpack_from("H", data)[0] != copy.family:
            raise refuse(errno.EAFNOSUPPORT)
        return data[2:]

    def _alias(self, call_name: str, inode: int, sockaddr: bytes) -> None:
        _cache(self._aliases, (call_name, inode), sockaddr, lambda _: None, _MAX_ALIASES)

    def _tell_name(self, call: SystemCall) -> int:
        if not self._aliases or (sockaddr := self._aliases.get((call.name, inode_of_socket(call)))) is None:
            return CONTINUE
        (room,) = struct.unpack("I", call.read(call.arguments[2], 4))
        call.write(call.arguments[1], sockaddr[:room])
        call.write(call.arguments[2], struct.pack("I", len(sockaddr)))
        return 0

    def _on_the_host(self, call: SystemCall, path: bytes, *, follows: bool) -> bytes:
        real, differs = self._view.resolve(call.pid, linux.AT_FDCWD, os.fsdecode(path) or ".", follows=follows)
        return os.fsencode(real) if differs else path

    def _is_own(self, address: str) -> bool:
        return address in ("0.0.0.0", OWN_ADDRESS) or address.startswith("127.")

    def _bind(self, call: SystemCall) -> int:
        if inode_of_socket(call) in self.datagrams.servers:
            return self.datagrams.bind(call)
        inode, copy = self._copy_of(call, errno.EINVAL)
        sockaddr = self._read_address(call, copy)
        if copy.family == socket.AF_UNIX:
            sockaddr = sockaddr or b"\0" + os.urandom(8).hex().encode()
            if sockaddr[0]:
                self._bind_path(call, copy, sockaddr.partition(b"\0")[0])
            else:
                self._bind_abstract(copy, sockaddr)
            self._alias("getsockname", inode, _unix_address(sockaddr))
            return 0
        address, port = _parse_address(copy, sockaddr)
        if address in (_IPV6_LOOPBACK, self._ipv6_address):
            self._bind_port(copy, self._ipv6_address, port)
        elif address and self._is_own(address):
            self._bind_port(copy, self._address, port)
        else:
            raise refuse(errno.EADDRNOTAVAIL)
        return 0

    def _bind_path(self, call: SystemCall, copy: socket.socket, given: bytes) -> None:
        """Bind a Unix socket relative to its open folder.

        Given the whole path, init would resolve it with its own rights and its own /proc/self.
        """

        def bind_in(folder: int, name: str) -> None:
            os.fchdir(folder)
            self._bind_named(copy, os.fsencode(name or "."))

        path = os.fsdecode(self._on_the_host(call, given, follows=False))
        if self.broker and self.broker.bind(call, path, lambda target: bind_in(target.folder, target.name)) != CONTINUE:
            return
        parent, name = os.path.split(path)
        folder = call.resolve(os.fsencode(parent or "."))
        if not enclosing(os.readlink(f"/proc/self/fd/{folder}"), self._private):
            raise refuse(errno.EACCES)
        with callers_umask(call):
            bind_in(folder, name)

    def _bind_port(self, copy: socket.socket, address: str, port: int) -> None:
        if any(port == each for _, each in self._local):
            raise refuse(errno.EADDRINUSE)
        if (holder := self._ports.get((address, port))) is None:
            holder = socket.socket()
            try:
                holder.bind((address, port))
            except OSError:
                holder.close()
                raise
        port = holder.getsockname()[1]
        _cache(self._ports, (address, port), holder, socket.socket.close)
        with _reusing_address(holder, copy):
            copy.bind(_address_for(copy, address, port))
        if copy.family == socket.AF_INET6:
            self._ipv6_ports[port] = address

    def _path_for_abstract(self, name: bytes) -> bytes:
        """Return the private path used in place of an abstract name, since those are host-wide and have no owner."""
        return os.fsencode(f"{self._abstract}/{hash(name) & (1 << 64) - 1:x}")

    def _bind_abstract(self, copy: socket.socket, name: bytes) -> None:
        path = self._path_for_abstract(name)
        with socket.socket(socket.AF_UNIX, copy.type | socket.SOCK_NONBLOCK) as probe, contextlib.suppress(OSError):
            if self._connect_named(probe, os.open(path, os.O_PATH | os.O_NOFOLLOW), closes=True) == errno.ECONNREFUSED:
                os.unlink(path)
        self._bind_named(copy, path)

    def _bind_named(self, copy: socket.socket, path: bytes) -> None:
        """Bind to a path, and allow connections to the socket there only if it is new.

        The workload could move one of the host's sockets to that path just after the bind.
        """
        before = time.clock_gettime_ns(_FILE_CLOCK)
        copy.bind(path)
        status = os.fstat(made := os.open(path, os.O_PATH | os.O_NOFOLLOW))
        # The mtime cannot be forged: only init sets times for the workload, and it sets none on a socket.
        is_new = stat.S_ISSOCK(status.st_mode) and status.st_mtime_ns >= before
        if is_new and enclosing(os.readlink(f"/proc/self/fd/{made}"), self._writable):
            _cache(self._named, _identity(made), made, os.close)
        else:
            os.close(made)

    def _listen(self, call: SystemCall) -> int:
        status = os.fstat(call.descriptor(call.integer(0)))
        if status.st_ino not in self._copies:
            if not stat.S_ISSOCK(status.st_mode):
                raise refuse(errno.ENOTSOCK)
            return 0  # It listens already.
        inode, copy = self._copy_of(call, errno.EINVAL)
        if copy.family == socket.AF_UNIX:
            copy.listen(call.integer(1))
        else:
            if not copy.getsockname()[1]:
                self._bind_port(copy, self._address, 0)
            if (holder := self._ports.get(_bound_to(copy))) is None:
                raise refuse(errno.EADDRINUSE)
            with _reusing_address(holder, copy):
                copy.listen(call.integer(1))
        self._copies.pop(inode).close()
        return 0

    def _connect(self, call: SystemCall) -> int:
        if (inode := inode_of_socket(call)) in self.datagrams.servers:
            return self.datagrams.connect(call, inode)
        inode, copy = self._copy_of(call, errno.EISCONN)
        sockaddr = self._read_address(call, copy)
        if copy.family != socket.AF_UNIX:
            address, port = _parse_address(copy, sockaddr)
            code = self._connect_internet(copy, address, port) if address else errno.ENETUNREACH
        else:
            is_abstract = sockaddr.startswith(b"\0")
            try:
                if is_abstract:
                    file = call.resolve(self._path_for_abstract(sockaddr))
                else:
                    file = call.resolve(self._on_the_host(call, sockaddr.partition(b"\0")[0], follows=True))
            except FileNotFoundError:
                raise refuse(errno.ECONNREFUSED if is_abstract else errno.ENOENT) from None
            if not (code := self._connect_named(copy, file, closes=False)):
                self._alias("getpeername", inode, _unix_address(sockaddr))
        if code in (0, errno.EINPROGRESS):
            self._copies.pop(inode).close()
        if code:
            raise refuse(code)
        return 0

    def _connect_named(self, copy: socket.socket, file: int, *, closes: bool) -> int:
        try:
            if (identity := _identity(file)) in self._named:
                self._named[identity] = self._named.pop(identity)
            elif identity not in self._granted:
                return errno.EACCES
            return _connect(copy, f"/proc/self/fd/{file}")
        finally:
            if closes:
                os.close(file)

    def _connect_internet(self, copy: socket.socket, address: str, port: int) -> int:
        own = self._address
        if address in (_IPV6_LOOPBACK, self._ipv6_address):
            own = self._ipv6_ports.get(port, "")
            address = "127.0.0.1"
        address = "127.0.0.1" if address in ("0.0.0.0", self._address) else address
        if (address, port) in self._local:
            return self._connect_to_supervisor(copy, "handoff-outbound", address, port)
        if self._is_own(address) and (own, port) in self._ports:
            self._ports[own, port] = self._ports.pop((own, port))
            return self._connect_to_own_port(copy, own, port)
        is_routed = any((_as_integer(address) ^ start) >> shift == 0 for start, shift in self._routes)
        if port == _DNS and (self._is_own(address) or not is_routed):
            return self._connect_to_supervisor(copy, "handoff-dns", address, port)
        if self._is_own(address):
            return errno.ECONNREFUSED
        return self._connect_to_supervisor(copy, "handoff-outbound", address, port) if is_routed else errno.ENETUNREACH

    def _connect_to_own_port(self, copy: socket.socket, address: str, port: int) -> int:
        if not copy.getsockname()[1]:
            copy.setsockopt(socket.IPPROTO_IP, _BIND_ADDRESS_NO_PORT, 1)
            copy.bind(_address_for(copy, self._address, 0))
        return _connect(copy, _address_for(copy, address, port))

    def _connect_to_resolver(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            _hand_over(self._handover_channels["handoff-dns"], theirs, {"address": "127.0.0.1", "port": _DNS})
        return ours

    def _connect_to_supervisor(self, copy: socket.socket, channel: str, address: str, port: int) -> int:
        if self._relay is None:
            self._relay = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._relay.bind((self._address, 0))
            self._relay.listen()
        if (code := self._connect_to_own_port(copy, *self._relay.getsockname())) not in (0, errno.EINPROGRESS):
            return code
        while _is_ready(self._relay, select.POLLIN):
            far_end, peer = self._relay.accept()
            with far_end:
                if peer == _bound_to(copy):
                    return _hand_over(self._handover_channels[channel], far_end, {"address": address, "port": port})
        return errno.ETIMEDOUT

    def send_socket(self, request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        """Send the supervisor a socket that is connected to a port of the workload's, for it to publish."""
        with socket.socket() as made:
            held = [each for each in (self._address, self._ipv6_address) if (each, request["port"]) in self._ports]
            if not held:
                raise refuse(errno.ECONNREFUSED)
            if code := self._connect_to_own_port(made, held[0], request["port"]):
                raise refuse(code)
            wire.send(channel, {"kind": "socket"}, [made.fileno()])
        return iter(())

    def send_listener(self, request: Message, channel: socket.socket, descriptors: list[int]) -> Waits:
        with socket.socket(socket.AF_UNIX) as made:
            made.bind(path := self._path_for_abstract(request["name"].encode()))
            made.listen(128)
            self._granted.add(_identity(os.open(path, os.O_PATH)))
            wire.send(channel, {"kind": "socket"}, [made.fileno()])
        return iter(())


def _hand_over(channel: socket.socket, far_end: socket.socket, dialled: Message) -> int:
    """Send the supervisor a connection, and wait a little if it is behind. Returns an error number, or 0."""
    for is_last_try in (False, True):
        with contextlib.suppress(BlockingIOError):
            wire.send(channel, dialled, [far_end.fileno()])
            return 0
        if not is_last_try:
            _is_ready(channel, select.POLLOUT)
    return errno.ETIMEDOUT


def _parse_address(copy: socket.socket, sockaddr: bytes) -> tuple[str | None, int]:
    """Return a socket address's IPv4 address or `::1`, and its port. Any other IPv6 address is None."""
    port = int.from_bytes(sockaddr[:2], "big")
    address = sockaddr[2:6]
    if copy.family == socket.AF_INET6:
        whole = sockaddr[6:22]
        is_only = copy.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
        if whole == bytes(15) + b"\1" or (whole == bytes(16) and is_only):
            return _IPV6_LOOPBACK, port
        address = whole[12:] if not is_only and (whole.startswith(_MAPPED) or whole == bytes(16)) else b""
    return socket.inet_ntoa(address) if len(address) == 4 else None, port


def _address_for(copy: socket.socket, address: str, port: int) -> tuple[str, int]:
    """Return an IPv4 address in the form that a socket takes, and let an IPv6-only socket take it."""
    if copy.family == socket.AF_INET:
        return address, port
    if copy.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY):
        copy.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    return f"::ffff:{address}", port


def _bound_to(copy: socket.socket) -> tuple[str, int]:
    address, port, *_ = copy.getsockname()
    return address.removeprefix("::ffff:"), port


def _unix_address(name: bytes) -> bytes:
    """Return a whole Unix socket address as the kernel reports it, with a path cut at its first null byte."""
    return struct.pack("H", socket.AF_UNIX) + (name.partition(b"\0")[0] + b"\0" if name[0] else name)


def _identity(file: int) -> tuple[int, int]:
    status = os.fstat(file)
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _reusing_address(holder: socket.socket, copy: socket.socket) -> Iterator[None]:
    for each in (holder, copy):
        each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        yield
    finally:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)


def _is_ready(sock: socket.socket, event: int, milliseconds: int = _TIMEOUT_MS) -> bool:
    poll = select.poll()
    poll.register(sock, event)
    return bool(poll.poll(milliseconds))


def _connect(copy: socket.socket, address: str | tuple[str, int]) -> int:
    """Connect with a timeout, so that a server that accepts nothing cannot hold init up. Returns an errno or 0."""
    was_blocking = os.get_blocking(copy.fileno())
    os.set_blocking(copy.fileno(), False)
    try:
        code = copy.connect_ex(address)
        if code == errno.EINPROGRESS and _is_ready(copy, select.POLLOUT, _TIMEOUT_MS if was_blocking else 0):
            return copy.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        return code
    finally:
        os.set_blocking(copy.fileno(), was_blocking)
