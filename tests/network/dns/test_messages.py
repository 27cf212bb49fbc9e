import contextlib
import ctypes
import socket
import struct
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.invariants import STAND_IN, check_dns, wire_name

from immure.network.dns import messages
from immure.network.dns.resolver import DnsResolver, StandIns
from immure.policy import hosts
from immure.steps import Bell, ready_now

NAMES = st.lists(st.text("aZ9_", min_size=1, max_size=60), min_size=1, max_size=4).map(".".join)


def query(*labels, kind=messages.A, flags=0x0100, questions=1):
    return struct.pack("!6H", 0xBEEF, flags, questions, 0, 0, 0) + wire_name(labels) + struct.pack("!HH", kind, 1)


def libcs_query(name, kind):
    resolver = ctypes.CDLL("libresolv.so.2")
    make = getattr(resolver, "res_mkquery", None) or resolver["__res_mkquery"]
    packet = ctypes.create_string_buffer(512)
    length = make(0, name.encode(), 1, kind, None, 0, None, packet, len(packet))
    return packet.raw[:length]


@given(NAMES, st.sampled_from([messages.A, messages.AAAA, messages.ANY, 16, 65]))
def test_the_c_librarys_questions_are_read(name, kind):
    packet = libcs_query(name, kind)
    assert messages.parse(packet) == (name, kind, packet[12:])
    check_dns(packet)


def test_an_answer_repeats_the_question_and_gives_the_address():
    packet = query(b"A", b"test")
    expected = "beef 8580 0001 0001 0000 0000  0141 0474657374 00 0001 0001  c00c 0001 0001 00000e10 0004 c6120101"
    assert messages.answer(packet, messages.parse(packet), messages.NO_ERROR, STAND_IN) == bytes.fromhex(expected)


@pytest.mark.parametrize(
    ("kind", "code", "address"), [(messages.AAAA, 0, STAND_IN), (16, 0, STAND_IN), (messages.A, 3, None)]
)
def test_other_kinds_and_unknown_names_get_no_record(kind, code, address):
    packet = query(b"a", kind=kind)
    reply = messages.answer(packet, messages.parse(packet), code, address)
    assert (reply[3] & 15, reply[6:8], reply[12:]) == (code, b"\0\0", packet[12:])


def test_what_follows_the_question_is_ignored():
    assert messages.parse(query(b"a") + bytes.fromhex("00 0029 1000 00000000 0000")) == messages.parse(query(b"a"))


def test_the_longest_name_is_read():
    assert len(messages.parse(query(*[b"a" * 63] * 3, b"a" * 61)).name) == 253


@pytest.mark.parametrize(
    "packet",
    [
        *(query(b"a", flags=0x8000), query(b"a", flags=0x2800), query(b"a", questions=0), query(b"a", questions=2)),
        *(query(b"a" * 64), query(*[b"a" * 63] * 3, b"a" * 62), query()[:12] + b"\xc0\x0c\0\1\0\1"),
        *(query(b"abc")[:end] for end in (0, 11, 12, 14, 16, 20)),
    ],
)
def test_anything_but_one_plain_question_is_refused(packet):
    with pytest.raises(ValueError):
        messages.parse(packet)
    check_dns(packet)


@pytest.mark.parametrize("label", [b"a.granted", b"granted\0", b"\xff", "a\u3002granted".encode()])
def test_one_label_cannot_pass_for_several_or_for_another(label):
    with pytest.raises(ValueError):
        hosts.normalise(messages.parse(query(label, b"test")).name)


@given(st.lists(st.binary(min_size=1, max_size=70), max_size=5), st.integers(0, 40), st.binary(max_size=3))
def test_a_damaged_question_gets_a_sound_reply_or_none(labels, place, damage):
    packet = query(*labels)
    check_dns(packet[:place] + damage + packet[place + len(damage) :])


def test_a_stream_has_one_question_answered_in_a_turn(tmp_path):
    gate = mock.Mock(**{"look_up.return_value": "api.test"})
    question = query(b"api", b"test")
    listener = socket.create_server(str(tmp_path / "dns"), family=socket.AF_UNIX)
    with socket.socket(socket.AF_UNIX) as asker:
        asker.connect(listener.getsockname())
        asker.sendall((len(question).to_bytes(2) + question) * 5)
        datagrams, unused = socket.socketpair()
        turns = DnsResolver(gate, StandIns()).serve(datagrams, listener, Bell(), lambda: False)
        with unused, contextlib.closing(turns):
            wait, answered = next(turns), set()
            for _ in range(20):
                wait = turns.send(ready_now(wait._replace(until=0)))
                answered.add(gate.look_up.call_count)
    assert answered == set(range(6))
