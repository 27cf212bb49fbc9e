"""Bytes arrive whole and in order, at the pace of the slower end, and so do endings."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.protocols import OPENED, WAYS, Stage, chunk, request, resident_bytes, response

from immure.network import limits

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

BLOCK = random.Random(0).randbytes(16_381)
FLAT = 20 << 20
UPGRADE = ["Connection: Upgrade", "Upgrade: websocket"]
SWITCHING = "\r\n".join(["HTTP/1.1 101 Switching Protocols", *UPGRADE, "", ""]).encode()


@pytest.fixture(params=WAYS)
def stage(request):
    with Stage(**WAYS[request.param]) as stage:
        yield stage


@pytest.fixture(params=["tcp", "unopened websocket", "opened websocket"])
def ends(request):
    """A client and a server that may now say anything to each other, without TLS."""
    with Stage(**OPENED if request.param == "opened websocket" else {}) as stage:
        yield stage.begin(b"\0\r\n\r\n") if request.param == "tcp" else switched(stage)


def switched(stage):
    client, server = stage.begin(request("GET /", *UPGRADE))
    server.send(SWITCHING)
    assert client.head() == SWITCHING
    client.send(b"\x81")
    assert server.read(1) == b"\x81"
    return client, server


def repeated(count):
    return (BLOCK * (count // len(BLOCK) + 1))[:count]


def assert_stalls_and_loses_nothing(writer, reader):
    before = resident_bytes()
    sent = writer.flood(BLOCK)
    assert resident_bytes() - before < FLAT
    is_intact = reader.read(sent) == repeated(sent)
    assert is_intact


def test_a_stalled_client_stalls_a_download(stage):
    client, server = stage.begin(request())
    server.send(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n")
    client.head()
    assert_stalls_and_loses_nothing(server, client)


def test_a_stalled_server_stalls_an_upload(stage):
    assert_stalls_and_loses_nothing(*stage.begin(request("PUT /", "Content-Length: 1000000000")))


def test_a_stalled_end_of_a_websocket_stalls_the_other(stage):
    client, server = switched(stage)
    assert_stalls_and_loses_nothing(client, server)
    assert_stalls_and_loses_nothing(server, client)


def test_pipelined_requests_wait_for_a_server_that_does_not_answer():
    with Stage(**OPENED) as stage:
        client, _ = stage.begin(request())
        before = resident_bytes()
        client.flood(request() * 500)
        assert resident_bytes() - before < FLAT


def test_large_bodies_arrive_exactly(stage):
    body = random.Random(1).randbytes(24 << 20)
    client, server = stage.begin(request("PUT /", f"Content-Length: {len(body)}"))
    with ThreadPoolExecutor() as pool:
        pool.submit(client.send, body)
        uploaded = server.read(len(body)) == body
    chunks = b"".join(chunk(body[start : start + 99_991]) for start in range(0, len(body), 99_991))
    with ThreadPoolExecutor() as pool:
        pool.submit(server.send, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + chunks + chunk(b""))
        downloaded = client.response().body == body
    assert (uploaded, downloaded) == (True, True)


def test_events_arrive_one_by_one_however_long_the_pauses(stage, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.7)
    client, server = stage.begin(request("GET /events"))
    time.sleep(0.8)
    server.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
    answer = client.begin_response()
    for pause, event in [(0, b"data: 1\n\n"), (0.8, b"data: 2\n\n")]:
        time.sleep(pause)
        server.send(chunk(event))
        assert answer.read(len(event)) == event


@pytest.mark.parametrize("order", [1, -1], ids=["client", "server"])
def test_an_end_that_has_finished_sending_still_receives(ends, order):
    first, second = ends[::order]
    first.send(b"question")
    first.half_close()
    assert second.read() == b"question"
    sent = second.flood(BLOCK)
    second.close()
    is_intact = first.read() == repeated(sent)
    assert is_intact


def test_an_end_that_waits_behind_unread_data_does_not_stop_the_other_way(monkeypatch, ends):
    client, server = ends
    sent = client.flood(BLOCK)
    monkeypatch.setattr(limits, "WINDOW", 32 << 20)  # Now the supervisor has room for the rest, and for the end.
    client.half_close()
    with ThreadPoolExecutor() as pool:
        for size in (1, 64 << 20):
            pool.submit(server.send, bytes(size))
            assert len(client.read(size)) == size
            time.sleep(0.2)
    assert len(server.read()) == sent


@pytest.mark.parametrize("order", [1, -1], ids=["client", "server"])
def test_a_reset_is_passed_on_as_a_reset(ends, order):
    first, second = ends[::order]
    first.reset()
    with pytest.raises(ConnectionResetError):
        second.read()


@pytest.mark.parametrize("order", [1, -1], ids=["client", "server"])
def test_a_stalled_writer_learns_that_its_reader_has_gone(ends, order):
    writer, reader = ends[::order]
    writer.flood(BLOCK)
    reader.reset()
    with pytest.raises(ConnectionError):
        writer.send(bytes(64 << 20))


@pytest.mark.parametrize("grant", [{}, OPENED], ids=["unopened", "opened"])
def test_a_client_that_has_finished_sending_gets_all_its_responses(grant):
    with Stage(**grant) as stage:
        client, server = stage.begin(request("GET /1") + request("GET /2"))
        client.half_close()
        server.send(response(b"1"))
        assert server.head() == request("GET /2")
        server.send(response(b"2"))
        assert [client.response().body, client.response().body] == [b"1", b"2"]


def test_a_server_may_speak_first():
    with Stage() as stage:
        client, server = stage.dial(), stage.accept()
        server.send(b"220 ready\r\n")
        assert client.readline() == b"220 ready\r\n"
        client.send(b"EHLO me\r\n")
        assert server.readline() == b"EHLO me\r\n"


def test_an_unopened_refusal_of_an_upload_reaches_the_client():
    with Stage() as stage:
        for _ in range(3):
            client, server = stage.begin(request("PUT /", f"Content-Length: {1 << 30}"))
            client.flood(BLOCK)
            server.send(response(b"too large", "413 Too Large"))
            server.close()
            assert client.response().body == b"too large"


def test_a_reset_during_an_upload_does_not_look_like_the_end_of_the_download(ends):
    client, server = ends
    client.flood(BLOCK)
    server.reset()
    with pytest.raises(ConnectionResetError):
        client.read()
