"""HTTP/1.1 messages, read and written with no connection. h11 is the second opinion."""

import contextlib
import random

import h11
import pytest
from support.protocols import chunk, request

from immure.network import limits
from immure.network.http.messages import BodyWriter, Delimiter, Malformed, Reader, write_head

CHUNKED = "Transfer-Encoding: chunked"
TRICKY = b"\r\n\r\n0\r\n\r\nGET /inner HTTP/1.1\r\n\r\n"
STREAM = b"".join(
    [
        request("POST /a", CHUNKED, body=chunk(TRICKY) + b"2; note=x\r\nab\r\n0\r\nX-Sum: 1\r\n\r\n"),
        request("PURGEALL /b", f"Content-Length: {len(TRICKY)}", body=TRICKY),
        request("POST /c", "Connection: Upgrade", "Upgrade: h2c", "Content-Length: 2", body=b"hi"),
        request("PUT /d", CHUNKED, body=chunk(b"")),
        request("GET /e", "X-Empty:", "X-Padded:  a b \t"),
    ]
)


def read_requests(pieces):
    """Return each whole request as its method, target, headers and body, up to the first that is refused."""
    reader, found, begun, body = Reader(), [], None, b""
    with contextlib.suppress(Malformed):
        for piece in pieces:
            reader.feed(piece)
            while begun := begun or reader.request():
                body += reader.body()
                if reader.is_in_body:
                    break
                found.append((begun.method, begun.target, begun.headers, body))
                begun, body = None, b""
    return found


def read_with_h11(data):
    found = []
    with contextlib.suppress(h11.RemoteProtocolError):
        while True:
            parser, events = h11.Connection(h11.SERVER), []
            parser.receive_data(data.lstrip(b"\r\n"))
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if not isinstance(event, h11.Request | h11.Data):
                    return found
                events.append(event)
            body = b"".join(each.data for each in events[1:])
            found.append((events[0].method, events[0].target, events[0].headers.raw_items(), body))
            data = parser.trailing_data[0]
    return found


def response_of(head):
    reader = Reader()
    reader.feed(head)
    return reader.response()


def test_requests_are_split_the_same_way_wherever_the_reads_fall():
    expected = read_with_h11(STREAM)
    assert [target for _, target, _, _ in expected] == [b"/a", b"/b", b"/c", b"/d", b"/e"]
    assert read_requests(STREAM[at : at + 1] for at in range(len(STREAM))) == expected
    for cut in range(len(STREAM)):
        assert read_requests([STREAM[:cut], STREAM[cut:]]) == expected, cut


def test_a_damaged_stream_is_refused_or_has_the_bodies_that_h11_finds():
    chance = random.Random(7)
    damage = [b"", b"\r", b"\n", b"\r\n", b" ", b"\t", b"0", b"f", b":", b";", b",", b"\0", b"\xff", b"-"]
    for _ in range(2000):
        at = chance.randrange(len(STREAM))
        damaged = STREAM[:at] + chance.choice(damage) + STREAM[at + chance.randrange(2) :]
        for ours, theirs in zip(read_requests([damaged]), read_with_h11(damaged), strict=False):
            assert (*ours[:2], ours[3]) == (*theirs[:2], theirs[3]), damaged


def test_a_head_that_was_typed_with_bare_line_feeds_is_passed_on_with_crlf():
    reader = Reader()
    reader.feed(b"\r\nGET / HTTP/1.0\nA: b\n\n")
    assert reader.request().raw == b"GET / HTTP/1.0\r\nA: b\r\n\r\n"


@pytest.mark.parametrize(
    "head",
    [
        b"GET /\r\n\r\n",
        b"GET / HTTP/2.0\r\nHost: a\r\n\r\n",
        b"GET / RTSP/1.0\r\nHost: a\r\n\r\n",
        b"GET  / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"G\rT / HTTP/1.1\r\nHost: a\r\n\r\n",
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\nhost: a\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a\r\n b\r\n\r\n",
        b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: identity\r\n\r\n",
        b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n\r\n",
        b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding:\r\nContent-Length: 1\r\n\r\n",
        b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: %s2\r\n\r\n" % (b"0" * 5000),
        b"\x16\x03\x01",
    ],
)
def test_a_request_that_servers_could_read_differently_is_refused(head):
    reader = Reader()
    reader.feed(head)
    with pytest.raises(Malformed):
        reader.request()


@pytest.mark.parametrize("start", [b"0\r\nX-Long: ", b"1;name="], ids=["trailer", "extension"])
def test_what_surrounds_chunks_is_bounded(start):
    reader = Reader()
    reader.feed(request("PUT /", CHUNKED, body=start))
    reader.request()
    reader.feed(b"x" * (limits.HEAD_BYTES // 2))
    assert reader.body() == b""
    reader.feed(b"x" * limits.HEAD_BYTES)
    with pytest.raises(Malformed, match="longer than"):
        reader.body()


@pytest.mark.parametrize(
    ("lines", "headers"),
    [
        (b"A: b\n", [(b"A", b"b")]),
        (b"A: b\r\n c\r\n", [(b"A", b"b c")]),
        (b"Set-Cookie: a\x01b\r\n", [(b"Set-Cookie", b"a\x01b")]),
        (b"Content-Length: 2\r\nA: b\r\ncontent-length: 2, 2\r\n", [(b"A", b"b"), (b"Content-Length", b"2")]),
    ],
)
def test_a_sloppy_server_is_understood(lines, headers):
    assert response_of(b"HTTP/1.1 200\r\n" + lines + b"\r\n").headers == headers


@pytest.mark.parametrize(
    "lines", [b"Content-Length: 1\r\nContent-Length: 12", b"Content-Length : 1", b"Transfer-Encoding : chunked"]
)
def test_a_response_whose_length_is_in_doubt_is_refused(lines):
    with pytest.raises(Malformed):
        response_of(b"HTTP/1.1 200 OK\r\n%s\r\n\r\n" % lines)


def test_a_trailer_says_nothing_of_the_length():
    reader = Reader()
    reader.feed(request("PUT /", CHUNKED, body=chunk(b"ab") + b"0\r\nContent-Length: 2\r\nA: b\r\n\r\n"))
    reader.request()
    assert (reader.body(), reader.trailers, reader.is_in_body) == (b"ab", [(b"A", b"b")], False)


@pytest.mark.parametrize("value", [b"a\r\nB: c", b"a\nb", b"a\rb", b"a\0b"])
def test_no_value_can_add_a_line_to_a_head(value):
    assert write_head(b"GET / HTTP/1.1", [(b"A", b"a")]) == b"GET / HTTP/1.1\r\nA: a\r\n\r\n"
    with pytest.raises(Malformed):
        write_head(b"GET / HTTP/1.1", [(b"A", value)])


def test_a_body_is_written_at_its_stated_length_or_not_at_all():
    writer = BodyWriter(3)
    assert writer.piece(b"ab") == b"ab"
    with pytest.raises(Malformed, match="shorter"):
        writer.end([])
    with pytest.raises(Malformed, match="longer"):
        writer.piece(b"cd")
    assert BodyWriter(Delimiter.LAST_CHUNK).piece(b"") == b""
