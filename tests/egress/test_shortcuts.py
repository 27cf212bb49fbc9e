"""Whatever a shortcut accepts, h11 must read the same way."""

import h11
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from immure.egress import http1, shortcuts

GET = b"GET /a HTTP/1.1\r\nHost: a.test\r\nAccept: */*\r\n\r\n"
LINES = st.lists(
    st.sampled_from(
        [
            *(b"Content-Length: 2\r\n", b"content-length:2\r\n", b"Content-Length: 0\r\n", b"Content-Length: 02\r\n"),
            *(b"Content-Length : 2\r\n", b"Content-Length: 2, 2\r\n", b"Transfer-Encoding: chunked\r\n"),
            *(b"Connection: keep-alive\r\n", b"Connection: close\r\n", b"Upgrade: websocket\r\n", b"Alt-Svc: h3\r\n"),
            *(b"Host: b.test\r\n", b"X-A: b\r\n", b"X-A: b\n", b" folded\r\n", b"\r\n", b"\n", b"X-A: \x00\r\n"),
        ]
    ),
    max_size=4,
).map(b"".join)


def events_in(parser, data):
    parser.receive_data(data)
    events = [parser.next_event()]
    while not isinstance(events[-1], h11.EndOfMessage):
        assert events[-1] is not h11.NEED_DATA
        events.append(parser.next_event())
    assert parser.trailing_data[0] == b""
    return events


def habit_of(data):
    parser = http1.parser()
    parser.receive_data(data)
    try:
        request = parser.next_event()
        return shortcuts.habit_of(data, request, http1.head_of(request)) if isinstance(request, h11.Request) else None
    except (h11.RemoteProtocolError, ValueError):
        return None


@given(LINES, st.sampled_from([b"", b"ab", GET]), st.binary(max_size=8))
@example(b"X-A: b\r\n", b"", b"b?c=d")
def test_a_repeated_request_is_one_whole_request_with_the_same_head(lines, after, target):
    rest = b" HTTP/1.1\r\nHost: a.test\r\n" + lines + b"\r\n" + after
    habit = habit_of(b"GET /" + rest)
    if head := habit and habit.repeated_in(b"GET /" + target + rest):
        for data in (b"GET /" + target + rest, shortcuts.written(head)):
            request, _ = events_in(http1.parser(), data)
            assert http1.head_of(request) == head


@pytest.mark.parametrize(
    "other", [GET + GET, GET[:-2], GET.replace(b"a.test", b"b.test"), GET.replace(b"GET", b"PUT"), b"\r\n" + GET]
)
def test_only_the_target_may_differ(other):
    assert habit_of(GET).repeated_in(GET.replace(b"/a", b"/b?c")).target == b"/b?c"
    assert habit_of(GET).repeated_in(other) is None


@given(st.sampled_from([100, 101, 200, 204, 304, 404]), LINES, st.sampled_from([b"", b"a", b"ab", b"abc"]))
@example(200, b"X-A: b\r\nContent-Length: 2\r\n", b"ab")
@example(200, b"Content-Length: 0\r\nContent-Length: 2\r\n", b"ab")
def test_a_whole_response_is_one_that_leaves_its_connection_ready(status, lines, body):
    data = b"HTTP/1.1 %d OK\r\n%s\r\n%s" % (status, lines, body)
    if shortcuts.is_whole_response(data):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "a.test")]))
        response, *_ = events_in(parser, data)
        assert parser.their_state is h11.DONE
        assert b"alt-svc" not in dict(response.headers)


def test_a_usual_small_response_takes_the_shortcut():
    assert shortcuts.is_whole_response(b"HTTP/1.1 200 OK\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\nab")
