import base64
import gzip
import html
import io
import json
import random
import re
import tracemalloc
import zlib
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.frames import Frame, Opcode
from websockets.protocol import Protocol, Side

from immure.network.secrets.compressed import CompressedRedactor, EchoError
from immure.network.secrets.redaction import GrpcMessages, PlainRedactor, ResponseRedaction, WebSocketFrames, spellings

SECRET, STAND_IN = b"dummy-4f9a1c7e2b8d6035aa17", b"immure_0123456789ABCDEFGHI"
ECHOES = ResponseRedaction(spellings(SECRET, STAND_IN))

# The secret among its own beginnings and endings, in and out of words.
_PLACES = st.integers(1, len(SECRET) - 1)
texts = st.lists(
    st.sampled_from([SECRET, b" ", b"\n", b"word"])
    | _PLACES.map(lambda place: SECRET[:place])
    | _PLACES.map(lambda place: SECRET[place:])
    | st.binary(max_size=8),
    max_size=12,
).map(b"".join)
cuts = st.lists(st.integers(0, 1000), max_size=20)


def cut(data, places):
    places = sorted(place % (len(data) + 1) for place in places)
    return [data[start:end] for start, end in pairwise([0, *places, len(data)])]


def through(sieve, pieces):
    return b"".join(map(sieve.feed, pieces)) + sieve.flush()


@pytest.mark.parametrize("echo", [rb"dummy\u002Btoken&0123==", rb"dummy+token\u00260123\u003d\u003d"])
def test_the_escapes_of_common_json_writers_are_known(echo):
    value = b"dummy+token&0123=="
    echo = echo.replace(b"&", rb"\u0026")
    assert json.loads(b'"%s"' % echo).encode() == value
    assert ResponseRedaction(spellings(value, STAND_IN)).replace(echo) == STAND_IN


@given(texts, cuts)
def test_any_way_of_cutting_a_stream_gives_the_same_output(text, places):
    assert through(PlainRedactor(ECHOES), cut(text, places)) == text.replace(SECRET, STAND_IN)


@given(st.lists(st.text("ab ", min_size=1, max_size=5), min_size=1, max_size=3), st.text("ab \n", max_size=40), cuts)
def test_cutting_makes_no_difference_where_secrets_overlap(secrets, text, places):
    echoes = ResponseRedaction((secret.encode(), b"<%d>" % number) for number, secret in enumerate(secrets))
    assert through(PlainRedactor(echoes), cut(text.encode(), places)) == echoes.replace(text.encode())


@given(st.binary(max_size=40), _PLACES, st.data(), cuts)
def test_what_is_held_back_does_not_tell_a_true_start_from_a_wrong_guess(before, length, data, places):
    guess = data.draw(st.text("dumy-0123456789abcdef", min_size=length, max_size=length)).encode()

    def passed(word):
        sieve = PlainRedactor(ECHOES)
        return [len(sieve.feed(piece)) for piece in cut(before + word, places)]

    assert passed(guess) == passed(SECRET[:length])


@pytest.mark.parametrize("secret", [SECRET, b"dummy pass: word!"])
def test_a_finished_line_is_not_held_back(secret):
    assert PlainRedactor(ResponseRedaction([(secret, b"x")])).feed(b"data: dummy\n") == b"data: dummy\n"


def test_no_more_than_a_secrets_length_is_held_back():
    assert len(PlainRedactor(ResponseRedaction([(SECRET, STAND_IN)])).feed(b"a" * 1000)) == 1000 - len(SECRET) + 1


@pytest.mark.parametrize(
    "encode",
    [json.dumps, lambda text: json.dumps(text).replace("/", "\\/"), html.escape, quote, quote_plus],
    ids=["json", "php-json", "html", "url", "form"],
)
def test_an_escaped_secret_is_replaced(encode):
    secret = 'dummy/"pass" <word>&more+='
    assert (
        ResponseRedaction(spellings(secret.encode(), b"gone")).replace(encode(secret).encode())
        == encode("gone").encode()
    )


@pytest.mark.parametrize("encode", [base64.b64encode, base64.urlsafe_b64encode])
@pytest.mark.parametrize("before", [b"", b"a", b"ab"])
def test_a_secret_within_base64_is_replaced_but_for_its_edges(encode, before):
    secret = b"dummy-???>>>~~~-4f9a1c7e2b"
    seen = ResponseRedaction(spellings(secret, STAND_IN)).replace(encode(before + secret + b"after"))
    assert STAND_IN[2:-2] in base64.urlsafe_b64decode(seen)


def test_a_stand_in_is_not_searched_again():
    assert ResponseRedaction([(b"one", b"two"), (b"two", b"three")]).replace(b"one two") == b"two three"


def flushed(pieces, wbits):
    packer = zlib.compressobj(wbits=wbits)
    return b"".join(packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces) + packer.flush()


#: Whether it is gzip, and how to pack and unpack it.
PACKINGS = {
    "gzip": (True, gzip.compress, gzip.decompress),
    "gzip-flushed": (True, lambda data: flushed([data[:9], data[9:30], data[30:]], 31), gzip.decompress),
    "zlib-flushed": (False, lambda data: flushed([data[:9], data[9:30], data[30:]], 15), zlib.decompress),
    "gzip-members": (True, lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:]), gzip.decompress),
    "zlib": (False, zlib.compress, zlib.decompress),
    "raw-deflate": (
        False,
        lambda data: zlib.compress(data, wbits=-15),
        lambda data: zlib.decompress(data, -15 if data[0] & 15 != 8 else 15),
    ),
}


@pytest.mark.parametrize("packing", PACKINGS)
@given(text=texts, places=cuts)
def test_a_compressed_stream_is_searched_however_it_is_cut(packing, text, places):
    is_gzip, pack, unpack = PACKINGS[packing]
    packed = pack(text)
    at_flushes = [match.end() for match in re.finditer(b"\0\0\xff\xff", packed)]
    seen = through(CompressedRedactor(ECHOES, is_gzip=is_gzip), cut(packed, places + at_flushes))
    assert unpack(seen) == text.replace(SECRET, STAND_IN)
    assert (seen == packed) == (SECRET not in text)


def test_a_secret_late_in_a_long_compressed_body_ends_it_well_before():
    text = random.Random(0).randbytes(1 << 20).hex().encode()
    assert through(CompressedRedactor(ECHOES, is_gzip=True), [clean := gzip.compress(text)]) == clean
    sieve, packed, seen = CompressedRedactor(ECHOES, is_gzip=True, may_change=False), gzip.compress(text + SECRET), b""
    with pytest.raises(EchoError):
        for start in range(0, len(packed), 10_000):
            seen += sieve.feed(packed[start : start + 10_000])
        sieve.flush()
    assert packed.startswith(seen)
    assert 0 < len(seen) < len(packed) - 200_000


def test_a_secret_in_the_header_of_a_gzip_file_is_left_out():
    packed = io.BytesIO()
    with gzip.GzipFile(SECRET.decode(), "wb", fileobj=packed) as file:
        file.write(b"text")
    seen = through(CompressedRedactor(ECHOES, is_gzip=True), [packed.getvalue()])
    assert (SECRET in packed.getvalue(), SECRET in seen, gzip.decompress(seen)) == (True, False, b"text")


@pytest.mark.parametrize(
    "body", [SECRET, gzip.compress(SECRET, mtime=0)[:-4], gzip.compress(b"text", mtime=0) + SECRET]
)
def test_a_body_that_is_not_compressed_as_it_says_is_refused(body):
    with pytest.raises(ConnectionError):
        through(CompressedRedactor(ECHOES, is_gzip=True), [body])


def test_a_body_that_expands_hugely_is_never_whole_in_memory():
    packed = gzip.compress(bytes(32 << 20) + SECRET, 1)
    tracemalloc.start()
    try:
        seen = through(CompressedRedactor(ECHOES, is_gzip=True), [packed])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 << 20
    assert gzip.decompress(seen)[32 << 20 :] == STAND_IN


def message(payload):
    return b"\0" + len(payload).to_bytes(4) + payload


@given(st.lists(texts, max_size=4), cuts)
def test_grpc_messages_keep_their_lengths_and_none_waits_for_the_next(payloads, places):
    sieve, stream = GrpcMessages(ResponseRedaction([(SECRET, STAND_IN + b"-longer")])), b"".join(map(message, payloads))
    assert b"".join(map(sieve.feed, cut(stream, places))) == stream.replace(SECRET, STAND_IN)


def test_a_compressed_grpc_message_is_refused():
    with pytest.raises(ConnectionError, match="compresses"):
        GrpcMessages(ECHOES).feed(b"\1" + message(SECRET)[1:])


def frames(payload, places):
    """One binary message in fragments, with a ping after each."""
    pieces = cut(payload, places)
    for number, piece in enumerate(pieces, 1):
        yield Frame(Opcode.BINARY if number == 1 else Opcode.CONT, piece, number == len(pieces)).serialize(mask=False)
        yield Frame(Opcode.PING, SECRET).serialize(mask=False)


def as_a_client_reads(stream):
    """The bytes of the one message, and the payloads of the pings."""
    client = Protocol(Side.CLIENT, max_size=None)
    client.receive_data(stream)
    heard = client.events_received()
    parts = [frame for frame in heard if frame.opcode is not Opcode.PING]
    assert (client.parser_exc, [frame.fin for frame in parts]) == (None, [False] * (len(parts) - 1) + [True])
    return b"".join(frame.data for frame in parts), {bytes(frame.data) for frame in heard if frame not in parts}


@given(texts, cuts, cuts)
def test_a_websocket_message_is_searched_across_fragments_and_pings(text, fragments, places):
    seen = through(WebSocketFrames(ECHOES), cut(b"".join(frames(text, fragments)), places))
    assert as_a_client_reads(seen) == (text.replace(SECRET, STAND_IN), {STAND_IN})


def test_a_large_websocket_frame_is_passed_on_before_its_end():
    sieve, stream = WebSocketFrames(ECHOES), b"".join(frames(SECRET * 20_000, []))
    early, late = sieve.feed(stream[:300_000]), sieve.feed(stream[300_000:])
    assert len(early) > 290_000
    assert as_a_client_reads(early + late)[0] == STAND_IN * 20_000


@pytest.mark.parametrize(
    "start", [b"\xc1\x01", b"\x81\x81", b"\x89\x7e\x01\x00"], ids=["packed", "masked", "long-ping"]
)
def test_a_websocket_frame_that_cannot_be_searched_is_refused(start):
    with pytest.raises(ConnectionError):
        WebSocketFrames(ECHOES).feed(start)
