"""Read DNS questions and write answers (RFC 1035). Nothing is ever passed on to a resolver."""

import struct
from typing import NamedTuple

A, AAAA, ANY = 1, 28, 255
NO_ERROR, MALFORMED, FAILURE, NO_SUCH_NAME = 0, 1, 2, 3

_HEADER = struct.Struct("!6H")
_IS_ANSWER, _OPCODE, _RECURSION = 0x8000, 0x7800, 0x0100
_AUTHORITATIVE_ANSWER = 0x8480
_SECONDS_VALID = 3600


class Question(NamedTuple):
    #: As it was asked, not yet normalised. A dot within a label is escaped, and so is whatever is not ASCII.
    name: str
    kind: int
    #: The question as it came, to be repeated: some resolvers check its capitals.
    wire: bytes


def parse(packet: bytes) -> Question:
    """Raises ValueError for anything but one plain question."""
    if len(packet) < _HEADER.size:
        raise ValueError("too short")
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_IS_ANSWER | _OPCODE) or questions != 1:
        raise ValueError("not one question")
    labels, place = [], _HEADER.size
    while place < len(packet) and (length := packet[place]):
        if length > 63 or place + length > _HEADER.size + 253:
            raise ValueError("a compressed or overlong name")
        labels.append(packet[place + 1 : place + 1 + length].replace(b".", b"\\."))
        place += 1 + length
    if place + 5 > len(packet):
        raise ValueError("cut short")
    kind = int.from_bytes(packet[place + 1 : place + 3])
    return Question(b".".join(labels).decode("ascii", "backslashreplace"), kind, packet[_HEADER.size : place + 5])


def answer(packet: bytes, question: Question | None, code: int, address: bytes | None = None) -> bytes:
    """The reply to a packet, or nothing if it deserves none. `address` is used only if an IPv4 one was asked for."""
    if len(packet) < _HEADER.size or packet[2] & 0x80:
        return b""
    identity, flags, *_ = _HEADER.unpack_from(packet)
    record = b""
    if question and address and question.kind in (A, ANY):
        record = struct.pack("!HHHIH", 0xC000 | _HEADER.size, A, 1, _SECONDS_VALID, 4) + address
    flags = _AUTHORITATIVE_ANSWER | flags & _RECURSION | code
    return (
        _HEADER.pack(identity, flags, bool(question), bool(record), 0, 0)
        + (question.wire if question else b"")
        + record
    )
