import contextlib
import functools
import ssl

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.invariants import check_hello, in_records, payload_of

from immure.network import limits
from immure.network.tls.client_hello import HTTP2_PREFACE, Opening, recognise

VERSIONS = [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3]
SIZES = st.lists(st.integers(1, 100), max_size=20)


@functools.cache
def real_hello(name="a.test", alpn=("h2",), version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.maximum_version = False, version
    context.set_alpn_protocols(alpn)
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def name_that_openssl_reads(data):
    names, received = [], ssl.MemoryBIO()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.sni_callback = lambda _connection, name, _context: names.append(name)
    received.write(data)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(received, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[0] if names else None


def vector(length_bytes, content):
    return len(content).to_bytes(length_bytes) + content


def server_names(*names):
    return b"\0\0" + vector(2, vector(2, b"".join(b"\0" + vector(2, name) for name in names)))


def made_hello(extensions):
    body = b"\3\3" + bytes(32) + vector(1, b"") + vector(2, b"\x13\1") + vector(1, b"\0") + vector(2, extensions)
    return in_records(b"\1" + vector(3, body), [])


@given(
    st.sampled_from([None, "a.test", "A.Test", "a" * 63 + ".test"]),
    st.sampled_from([(), ("h2",), ("h2", "http/1.1")]),
    st.sampled_from(VERSIONS),
    SIZES,
)
def test_a_real_hello_is_read_however_it_is_split_over_records(name, alpn, version, sizes):
    data = in_records(payload_of(real_hello(name, alpn, version)), sizes)
    assert recognise(data) == Opening("tls", name, alpn)
    check_hello(data)


def test_nothing_is_decided_before_the_last_byte():
    data = in_records(payload_of(real_hello()), [1, 2, 50])
    assert {recognise(data[:end]) for end in range(len(data))} == {None}


def test_early_data_after_the_hello_is_ignored():
    assert recognise(real_hello() + b"\x17\3\3\0\1x").server_name == "a.test"


@given(st.integers(2, 250), st.integers(0, 127))
def test_a_damaged_hello_never_gives_openssl_another_name(place, byte):
    data = bytearray(real_hello())
    assert name_that_openssl_reads(data) == "a.test"
    data[place] = byte
    check_hello(bytes(data))
    try:
        opening = recognise(bytes(data))
    except ValueError:
        return
    if opening and (opening.server_name or "").isascii() and "\\" not in (opening.server_name or ""):
        assert name_that_openssl_reads(data) in (None, opening.server_name)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (made_hello(server_names(b"a.test", b"b.test")), "more than one"),
        (made_hello(server_names(b"a.test") + server_names(b"b.test")), "more than one"),
        (made_hello(server_names(b"a.test")[:-1]), "malformed"),
        (in_records(b"\1\0", []) + b"\x17\3\3\0\1x", "interrupted"),
        (b"\x16\3\1\0\0", "interrupted"),
        (in_records(b"\2\0\0\0", []), "does not start"),
        (in_records(b"\1\xff\xff\xff" + bytes(limits.HEAD_BYTES), [16384] * 4), "longer than"),
        (b"GET /" + b"a" * limits.HEAD_BYTES, "longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_endless_opening_is_refused(data, reason):
    with pytest.raises(ValueError, match=reason):
        recognise(data)


@pytest.mark.parametrize(
    ("data", "protocol"),
    [
        (b"GET / HTTP/1.1\r\n", "http"),
        (b"\r\nPOST http://a.test/ HTTP/1.0\r\n", "http"),
        (b"get\t/\tHTTP/1.1\n", "http"),
        (HTTP2_PREFACE, "h2"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", "other"),
        (b"EHLO a.test\r\n", "other"),
        (b"\0\0\0\x08\x04\xd2\x16\x2f", "other"),
    ],
)
def test_other_protocols_are_told_apart(data, protocol):
    assert recognise(data) == Opening(protocol)


@pytest.mark.parametrize("data", [b"OPTIONS * HTTP/1", b"GET http://a.test/ HTTP/1", HTTP2_PREFACE])
def test_the_start_of_a_request_is_waited_on(data):
    assert {recognise(data[:end]) for end in range(len(data))} == {None}


@given(st.binary() | st.binary().map(made_hello))
def test_any_bytes_are_recognised_or_refused(data):
    check_hello(data)
