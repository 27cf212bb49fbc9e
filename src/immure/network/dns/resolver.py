"""A sandbox's DNS server. A granted name gets a stand-in address, and any other name gets NXDOMAIN.

A stand-in is a made-up address that leads to the supervisor, and tells it which name a connection is meant for.
"""

import contextlib
import math
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from immure.inside.core.network import OWN_ADDRESS, STAND_IN_PREFIX
from immure.network import limits
from immure.network.decisions import NetworkGate
from immure.network.dns import messages
from immure.policy import hosts
from immure.steps import Bell, Steps, Wait

if TYPE_CHECKING:
    from immure.network.topology import Place

_OWN = int.from_bytes(socket.inet_aton(OWN_ADDRESS))
_MAX_STREAMS = 64
_MAX_QUESTION_LENGTH = 4096


class StandIns:
    """The stand-in address of each name that a sandbox has looked up."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._lock = threading.Lock()

    def address_of(self, name: str) -> bytes | None:
        """Return a name's stand-in address, or None if the sandbox has looked up too many names."""
        with self._lock:
            if name not in self._numbers:
                if len(self._numbers) >= limits.NAMES:
                    return None
                count = len(self._numbers)
                number = self._numbers[name] = _OWN + 256 + count // 254 * 256 + count % 254  # Never .0 or .255.
                self._names[number] = name
            return self._numbers[name].to_bytes(4)

    def name_at(self, address: str) -> str | None:
        """Return the name behind a stand-in address, None for an unused one, and any other address as it is."""
        number = 0 if ":" in address else int.from_bytes(socket.inet_aton(address))
        return self._names.get(number) if (number ^ _OWN) >> (32 - STAND_IN_PREFIX) == 0 else address


class DnsResolver:
    def __init__(
        self, gate: NetworkGate, stand_ins: StandIns, hostname: str = "", place: "Place | None" = None
    ) -> None:
        """`hostname` is the sandbox's own host name, which resolves to its loopback address.

        A service's `place` gives the names of its peers, which outrank every grant.
        """
        self._hostname, self._place = hostname, place
        self._gate, self._stand_ins = gate, stand_ins
        #: Each TCP client's socket, its question so far and its deadline, by descriptor.
        self._streams: dict[int, tuple[socket.socket, bytearray, float]] = {}

    def reply(self, packet: bytes) -> bytes:
        try:
            question = messages.parse(packet)
        except ValueError:
            return messages.answer(packet, None, messages.MALFORMED)
        if self._is_own(question.name.lower().removesuffix(".")):
            # Never answer ::1. Clients would try it first, and a server on `localhost` listens only on 127.0.0.1.
            return messages.answer(packet, question, messages.NO_ERROR, socket.inet_aton("127.0.0.1"))
        if self._place and (reply := self._reply_to_service(packet, question, self._place)):
            return reply
        name = self._gate.look_up(question.name, is_companion=question.kind == messages.AAAA)
        if name is None:
            return messages.answer(packet, question, messages.NO_SUCH_NAME)
        address = self._stand_ins.address_of(name)
        if address is None:
            self._gate.over_limit("network.lookup", name, f"a sandbox can look up {limits.NAMES} different names")
        return messages.answer(packet, question, messages.NO_ERROR if address else messages.FAILURE, address)

    def _reply_to_service(self, packet: bytes, question: messages.DnsQuestion, place: "Place") -> bytes | None:
        """Return the reply for a name that the task's own networks settle, or None to leave it to the grants."""
        name = question.name.lower().removesuffix(".")
        if name in place.addresses:
            addresses = [socket.inet_aton(each) for each in place.addresses[name]]
            return messages.answer_with(packet, question, messages.NO_ERROR, messages.A, addresses)
        if name in place.reverse_names:
            names = [messages.encode_name(place.reverse_names[name])]
            return messages.answer_with(packet, question, messages.NO_ERROR, messages.PTR, names)
        if name in place.hidden_names and not (place.has_way_out and self._may_be_outside(name)):
            reason = "that service is on no network that gives this one its name"
        elif not place.has_way_out:
            reason = "this service is only on internal networks, or on none"
        else:
            return None
        if question.kind != messages.AAAA and not name.endswith(".arpa"):
            self._gate.refusal("network.lookup", name, "network.separate", reason, "change its `networks`")
        return messages.answer(packet, question, messages.NO_SUCH_NAME)

    def _may_be_outside(self, name: str) -> bool:
        """Return whether a name could be an outside host's. One with no dot is, only if a grant spells it out."""
        return "." in name or any(grant.host == name for grant in self._gate.scope.policy.network)

    def _is_own(self, name: str) -> bool:
        """Return whether a name means the sandbox's loopback. Its host name does, unless a grant names that host."""
        if name == hosts.LOCALHOST or hosts.is_beneath_localhost(name):
            return True
        if not name or name != self._hostname:
            return False
        return all(grant.host != name for grant in self._gate.scope.policy.network)

    def serve(
        self, datagrams: socket.socket | None, listener: socket.socket, bell: Bell, is_over: Callable[[], bool]
    ) -> Steps[None]:
        """Answer queries over UDP and TCP until `is_over`, and then close both sockets."""
        try:
            with datagrams or contextlib.nullcontext(), listener, bell.listening() as wakeup:
                while not is_over():
                    sockets = [datagrams.fileno()] if datagrams else []
                    if len(self._streams) < _MAX_STREAMS:
                        sockets.append(listener.fileno())
                    until = min((deadline for _, _, deadline in self._streams.values()), default=math.inf)
                    ready = yield Wait((wakeup, *sockets, *self._streams), until=until)
                    if datagrams and datagrams.fileno() in ready:
                        self._serve_datagram(datagrams)
                    for descriptor in list(self._streams):
                        self._serve_stream(descriptor, readable=descriptor in ready)
                    if listener.fileno() in ready and not self._accept(listener):
                        yield Wait((wakeup,), until=time.monotonic() + 0.1)
        finally:
            for stream, _, _ in self._streams.values():
                stream.close()

    def _serve_datagram(self, datagrams: socket.socket) -> None:
        with contextlib.suppress(OSError):
            packet, client = datagrams.recvfrom(_MAX_QUESTION_LENGTH, socket.MSG_DONTWAIT)
            if reply := self.reply(packet):
                datagrams.sendto(reply, socket.MSG_DONTWAIT, client)

    def _accept(self, listener: socket.socket) -> bool:
        """Accept a TCP client. Returns False if trying again at once would be of no use."""
        try:
            stream = listener.accept()[0]
            stream.setblocking(False)
        except OSError as error:
            return isinstance(error, BlockingIOError | ConnectionError)
        self._streams[stream.fileno()] = stream, bytearray(), time.monotonic() + limits.HANDSHAKE_SECONDS
        return True

    def _serve_stream(self, descriptor: int, *, readable: bool) -> None:
        stream, buffer, deadline = self._streams[descriptor]
        with contextlib.suppress(OSError):
            if not readable and time.monotonic() < deadline:
                return
            # At most one question in a turn, so that one client cannot starve the sandbox's others.
            if readable and (data := stream.recv(_bytes_missing(buffer))):
                buffer += data
                if 0 < _bytes_missing(buffer) <= _MAX_QUESTION_LENGTH:
                    return
                if not _bytes_missing(buffer) and (reply := self.reply(bytes(buffer[2:]))):
                    stream.sendall(len(reply).to_bytes(2) + reply)
                    buffer.clear()
                    return
        del self._streams[descriptor]
        stream.close()


def _bytes_missing(buffer: bytearray) -> int:
    """Return how many more bytes a TCP query needs. Until its two-byte length has arrived, only those are counted."""
    return 2 + (int.from_bytes(buffer[:2]) if len(buffer) >= 2 else 0) - len(buffer)
