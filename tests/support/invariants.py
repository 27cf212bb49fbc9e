"""What must hold for any input to the network's parsers. The property tests and the fuzzer share these."""

import ipaddress
import posixpath
import re
import socket
import struct
from urllib.parse import unquote_to_bytes

from immure.network import limits
from immure.network.dns import messages
from immure.network.http import targets
from immure.network.tls import client_hello
from immure.policy import addresses, hosts
from immure.policy.requests import RequestRule

STAND_IN = bytes([198, 18, 1, 1])


def check_host(text):
    try:
        name = hosts.normalise(text)
    except ValueError:
        return
    assert hosts.normalise(name) == hosts.normalise(name.upper()) == name
    assert hosts.normalise(hosts.split_port(hosts.with_port(name, 443))[0]) == name
    assert hosts.HostPattern.read(name).covers(name)
    if hosts.as_address(name):
        written = ipaddress.ip_address(text.strip("[]"))
        assert ipaddress.ip_address(name) == (getattr(written, "ipv4_mapped", None) or written)
        return
    assert re.fullmatch(r"[a-z0-9_.-]{1,253}", name)
    assert all(0 < len(label) <= 63 for label in name.split("."))
    assert hosts.normalise(f"{name}.") == name
    assert not _libc_reads_an_address_in(name)


def _libc_reads_an_address_in(name):
    try:
        return bool(socket.inet_aton(name))
    except OSError:
        return False


def check_target(target):
    try:
        sent, readings = targets.normalise(target)
    except ValueError:
        return
    path, _, query = sent.partition(b"?")
    assert targets.normalise(sent) == (sent, readings)
    assert query == target.partition(b"?")[2]
    assert not re.search(rb"[\x00-\x20\x7f#]", sent)
    assert tuple(map(unquote_to_bytes, path.split(b"/")[1:])) in readings
    once = unquote_to_bytes(path)
    for decoded in (path, once, unquote_to_bytes(once)):
        slashed = decoded.replace(b"\\", b"/")
        for served in (decoded, slashed, re.sub(rb";[^/]*", b"", decoded), re.sub(rb";[^/]*", b"", slashed)):
            # A server that resolves dot segments finds none left to resolve.
            assert _segments(posixpath.normpath(served)) == _segments(served)
    assert tuple(once.replace(b"\\", b"/").split(b"/")[1:]) in readings


def _segments(path):
    return [each for each in path.split(b"/") if each]


def check_rule(text, path):
    """A rule matches what the regular expression that it stands for does."""
    try:
        rule = RequestRule.read(f"GET {text}")
    except ValueError:
        return
    segments = path.split(b"/")[1:]
    expression = b"".join(map(_as_expression, rule.path.encode().split(b"/")[1:]))
    assert rule.matches("GET", segments) == bool(re.fullmatch(expression, b"".join(b"/" + each for each in segments)))
    assert not rule.matches("POST", segments)


def _as_expression(pattern):
    if pattern == b"**":
        return rb"(?:/[^/]*)*"
    pieces = [unquote_to_bytes(piece) for piece in pattern.split(b"*")]
    if any(b"/" in piece for piece in pieces):
        return rb"(?!)"
    return (rb"/(?=[^/])" if len(pieces) > 1 else b"/") + rb"[^/]*".join(map(re.escape, pieces))


def check_dns(packet):
    try:
        question = messages.parse(packet)
    except ValueError:
        question = None
    reply = messages.answer(packet, question, messages.NO_ERROR if question else messages.MALFORMED, STAND_IN)
    if not reply:
        assert question is None
        return
    _, flags, questions, answers, authorities, extras = struct.unpack_from("!6H", reply)
    assert reply[:2] == packet[:2] and flags & 0x8000 and (authorities, extras) == (0, 0)
    assert messages.answer(reply, None, messages.MALFORMED) == b"", "two resolvers could answer each other for ever"
    assert len(reply) <= min(512, len(packet) + 16)
    if question is None:
        assert (questions, answers, len(reply)) == (0, 0, 12)
        return
    assert packet[12:].startswith(question.wire) and reply[12:].startswith(question.wire)
    assert answers == (question.kind in (messages.A, messages.ANY))
    assert len(reply) == 12 + len(question.wire) + 16 * answers
    check_host(question.name)
    if re.fullmatch(r"[\w.-]+", question.name, re.ASCII):
        assert question.wire[:-4] == wire_name(question.name.encode().split(b"."))


def wire_name(labels):
    return b"".join(bytes([len(label)]) + label for label in labels) + b"\0"


def check_hello(data):
    outcome = _outcome(data)
    assert outcome is not None or len(data) <= limits.HEAD_BYTES
    if not data.startswith(b"\x16\x03"):
        return
    assert outcome in (None, "refused") or outcome.protocol == "tls"
    # However it is cut into packets, an early answer is the final one.
    for end in range(0, len(data), len(data) // 8 + 1):
        assert _outcome(data[:end]) in (None, outcome)
    if isinstance(outcome, client_hello.Opening) and len(data) < limits.HEAD_BYTES // 6:
        assert client_hello.recognise(in_records(payload_of(data), [1, 7])) == outcome


def _outcome(data):
    try:
        return client_hello.recognise(data)
    except ValueError:
        return "refused"


def payload_of(records):
    payload = b""
    while records:
        end = 5 + int.from_bytes(records[3:5])
        payload, records = payload + records[5:end], records[end:]
    return payload


def in_records(message, sizes):
    """Handshake records of these sizes, and one more for the rest."""
    records = b""
    for size in (*sizes, len(message)):
        piece, message = message[:size], message[size:]
        records += b"\x16\x03\x01" + len(piece).to_bytes(2) + piece if piece else b""
    return records


def check_address(packed):
    """For 4 or 16 bytes."""
    address = ipaddress.ip_address(packed)
    kind = addresses.classify(str(address))
    assert addresses.classify(hosts.normalise(str(address))) == kind
    if address.version == 4:
        number = int(address)
        for carrier in (0xFFFF << 32 | number, 0x64FF9B << 96 | number, 0x2002 << 112 | number << 80 | 1):
            assert addresses.classify(str(ipaddress.IPv6Address(carrier))) == kind
    elif packed.startswith(bytes.fromhex("0064ff9b") + bytes(8)):
        address = ipaddress.ip_address(packed[12:])
    else:
        address = address.ipv4_mapped or address.sixtofour or address
    if kind == "public":
        assert address.is_global and not address.is_multicast and not address.is_reserved
