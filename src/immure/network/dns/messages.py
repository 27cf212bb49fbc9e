"""Read DNS questions and write answers (RFC 1035). Nothing is ever passed on to a resolver."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

A, PTR, AAAA, ANY = 1, 12, 28, 255
NO_ERROR, MALFORMED, FAILURE, NO_SUCH_NAME = 0, 1, 2, 3

_HEADER = struct.Struct("!6H")
_IS_ANSWER, _OPCODE, _RECURSION = 0x8000, 0x7800, 0x0100
_AUTHORITATIVE_ANSWER = 0x8480
_SECONDS_VALID = 3600
#: As many addresses as fit in a 512-byte reply beside the longest question.
_MAX_RECORDS = 15


class DnsQuestion(NamedTuple):
    #: The name as it was asked. A dot within a label is escaped, and so is whatever is not ASCII.
    name: str
    kind: int
    #: The question's original bytes, which the answer repeats. Some resolvers check that the letter case is kept.
    wire: bytes


def parse(packet: bytes) -> DnsQuestion:
    """Read a query. Raises ValueError for anything but one plain question."""
    if len(packet) < _HEADER.size:
        raise ValueError("too short")
    _, flags, questions, *_ = _HEADER.unpack_from(packet)
    if flags & (_IS_ANSWER | _OPCODE) or questions != 1:
        raise ValueError("not one question")
    labels, offset = [], _HEADER.size
    while offset < len(packet) and (length := packet[offset]):
        if length > 63 or offset + length > _HEADER.size + 253:
            raise ValueError("a compressed or overlong name")
        labels.append(packet[offset + 1 : offset + 1 + length].replace(b".", b"\\."))
        offset += 1 + length
    if offset + 5 > len(packet):
        raise ValueError("cut short")
    kind = int.from_bytes(packet[offset + 1 : offset + 3])
    return DnsQuestion(b".".join(labels).decode("ascii", "backslashreplace"), kind, packet[_HEADER.size : offset + 5])


def answer(packet: bytes, question: DnsQuestion | None, code: int, address: bytes | None = None) -> bytes:
    """Return the reply to a packet, or b"" if none should be sent. `address` is used only for an A or ANY query."""
    return answer_with(packet, question, code, A, [address] if address else [])


def encode_name(name: str) -> bytes:
    return b"".join(bytes([len(label)]) + label for label in name.encode().split(b".")) + b"\0"


def answer_with(packet: bytes, question: DnsQuestion | None, code: int, kind: int, values: Sequence[bytes]) -> bytes:
    """Return a reply that has a record for each value, if the question asks for that kind."""
    if len(packet) < _HEADER.size or packet[2] & 0x80:
        return b""
    query_id, flags, *_ = _HEADER.unpack_from(packet)
    given = values[:_MAX_RECORDS] if question and question.kind in (kind, ANY) else ()
    records = (
        struct.pack("!HHHIH", 0xC000 | _HEADER.size, kind, 1, _SECONDS_VALID, len(each)) + each for each in given
    )
    flags = _AUTHORITATIVE_ANSWER | flags & _RECURSION | code
    header = _HEADER.pack(query_id, flags, bool(question), len(given), 0, 0)
    return header + (question.wire if question else b"") + b"".join(records)
