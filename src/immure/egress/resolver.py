"""A sandbox's resolver. A granted name gets a stand-in address that leads to the supervisor; no other exists."""

import contextlib
import socket
import threading
import time
from collections.abc import Callable

from immure.egress import dns, limits
from immure.egress.judge import Judge
from immure.inside.network import OWN_ADDRESS, STAND_IN_PREFIX
from immure.steps import Bell, Steps, Wait

_OWN = int.from_bytes(socket.inet_aton(OWN_ADDRESS))
_MOST_STREAMS = 64
_LONGEST_QUESTION = 4096


class StandIns:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._names: dict[int, str] = {}
        self._lock = threading.Lock()

    def address_of(self, name: str) -> bytes | None:
        """None once there are too many."""
        with self._lock:
            if name not in self._numbers:
                if len(self._numbers) >= limits.NAMES:
                    return None
                count = len(self._numbers)
                number = self._numbers[name] = _OWN + 256 + count // 254 * 256 + count % 254  # Never .0 or .255.
                self._names[number] = name
            return self._numbers[name].to_bytes(4)

    def name_at(self, address: str) -> str | None:
        """The name that an address stands for; the address itself if it is no stand-in; None for an unused one."""
        number = 0 if ":" in address else int.from_bytes(socket.inet_aton(address))
        return self._names.get(number) if (number ^ _OWN) >> (32 - STAND_IN_PREFIX) == 0 else address


class Resolver:
    def __init__(self, judge: Judge, stand_ins: StandIns, own_names: tuple[str, ...] = ()) -> None:
        self._own_names = own_names
        self._judge, self._stand_ins = judge, stand_ins
        self._streams: dict[int, tuple[socket.socket, bytearray, float]] = {}

    def reply(self, packet: bytes) -> bytes:
        try:
            question = dns.parse(packet)
        except ValueError:
            return dns.answer(packet, None, dns.MALFORMED)
        if question.name.lower().removesuffix(".") in self._own_names:
            return dns.answer(packet, question, dns.NO_ERROR, socket.inet_aton("127.0.0.1"))
        name = self._judge.look_up(question.name, is_companion=question.kind == dns.AAAA)
        if name is None:
            return dns.answer(packet, question, dns.NO_SUCH_NAME)
        address = self._stand_ins.address_of(name)
        if address is None:
            self._judge.over_limit("network.lookup", name, f"a sandbox can look up {limits.NAMES} different names")
        return dns.answer(packet, question, dns.NO_ERROR if address else dns.FAILURE, address)

    def serve(
        self, datagrams: socket.socket | None, listener: socket.socket, bell: Bell, is_over: Callable[[], bool]
    ) -> Steps[None]:
        """Answer until the bell rings. It owns both sockets."""
        try:
            with datagrams or contextlib.nullcontext(), listener, bell.listening() as rung:
                while not is_over():
                    doors = [
                        *([datagrams.fileno()] if datagrams else ()),
                        *[listener.fileno()] * (len(self._streams) < _MOST_STREAMS),
                    ]
                    until = min((deadline for _, _, deadline in self._streams.values()), default=Wait().until)
                    ready = yield Wait((rung, *doors, *self._streams), until=until)
                    if datagrams and datagrams.fileno() in ready:
                        self._answer(datagrams)
                    for descriptor in list(self._streams):
                        self._continue(descriptor, readable=descriptor in ready)
                    if listener.fileno() in ready and not self._accept(listener):
                        yield Wait((rung,), until=time.monotonic() + 0.1)
        finally:
            for stream, _, _ in self._streams.values():
                stream.close()

    def _answer(self, datagrams: socket.socket) -> None:
        with contextlib.suppress(OSError):
            packet, asker = datagrams.recvfrom(_LONGEST_QUESTION, socket.MSG_DONTWAIT)
            if reply := self.reply(packet):
                datagrams.sendto(reply, socket.MSG_DONTWAIT, asker)

    def _accept(self, listener: socket.socket) -> bool:
        """False if trying again at once would be of no use."""
        try:
            stream = listener.accept()[0]
            stream.setblocking(False)
        except OSError as error:
            return isinstance(error, BlockingIOError | ConnectionError)
        self._streams[stream.fileno()] = stream, bytearray(), time.monotonic() + limits.HANDSHAKE_SECONDS
        return True

    def _continue(self, descriptor: int, *, readable: bool) -> None:
        stream, held, deadline = self._streams[descriptor]
        with contextlib.suppress(OSError):
            if not readable and time.monotonic() < deadline:
                return
            # At most one question in a turn: this thread also keeps every sandbox's limits.
            if readable and (data := stream.recv(_missing(held))):
                held += data
                if 0 < _missing(held) <= _LONGEST_QUESTION:
                    return
                if not _missing(held) and (reply := self.reply(bytes(held[2:]))):
                    stream.sendall(len(reply).to_bytes(2) + reply)
                    held.clear()
                    return
        del self._streams[descriptor]
        stream.close()


def _missing(held: bytearray) -> int:
    """How many more bytes complete a question on a stream, or else the length that comes before it."""
    return 2 + (int.from_bytes(held[:2]) if len(held) >= 2 else 0) - len(held)
