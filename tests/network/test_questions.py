"""Requests that wait for a person, in each protocol that immure reads."""

import collections
import contextlib
import hashlib

import h2.config
import h2.connection
import pytest
from h2 import events
from support import eventually
from support.person import Person, decisions
from support.protocols import HOST, Stage, chunk, network_threads, request, response

from immure import Approval, Task
from immure.gate.approvals.questions import SHOWN_BYTES
from immure.network import limits
from immure.network.buffered_body import BufferedBody

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

RULES = {"allow": ["GET /**", "POST /**"], "ask": ["POST /pay", "GET /chat", "DELETE /**"]}
UPGRADE = ("Connection: Upgrade", "Upgrade: websocket")
SWITCH = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"


@pytest.fixture
def person():
    with Person() as person:
        yield person


@pytest.fixture
def start(person, monkeypatch):
    monkeypatch.setattr("support.protocols.Task", lambda policy: Task(policy, approver=person))
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Stage(**RULES | options))
    eventually(lambda: not network_threads())
    assert BufferedBody._total_bytes == 0


def post(target, body, *headers):
    return request(f"POST {target}", f"Content-Length: {len(body)}", *headers, body=body)


@pytest.mark.parametrize("tls", [False, True])
def test_what_is_sent_is_what_was_shown(start, person, tls):
    stage = start(tls=tls)
    client = stage.dial()
    client.send(post("/pay?to=bob", b"amount=5\xff", "X-Note: hi"))
    question = person.next()
    shown = question.arguments
    assert (shown["path"], shown["query"], shown["body"]) == ("/pay", "to=bob", "amount=5\udcff")
    assert (shown["headers"], stage.server.connections) == (["Content-Length: 9", "X-Note: hi"], 0)
    person.answer(question, True)
    server = stage.accept()
    assert server.head() + server.read(9) == post("/pay?to=bob", b"amount=5\xff", "X-Note: hi")
    server.send(response(b"paid"))
    assert client.response().body == b"paid"


def test_a_body_in_pieces_is_asked_about_once_it_is_whole_and_loses_its_trailers(start, person):
    stage = start()
    client = stage.dial()
    client.send(request("POST /pay", "Transfer-Encoding: chunked", "Expect: 100-continue"))
    assert client.head().startswith(b"HTTP/1.1 100")
    client.send(chunk(b"to=bob"))
    client.send(chunk(b"&to=eve") + b"0\r\nX-Unseen: 1\r\n\r\n")
    question = person.next()
    assert question.arguments["body"] == "to=bob&to=eve"
    person.answer(question, True)
    server, body = stage.accept(), chunk(b"to=bob&to=eve") + chunk(b"")
    server.head()
    assert server.read(len(body)) == body


def test_a_request_queued_behind_an_approved_one_needs_its_own_yes(start, person):
    stage = start()
    client = stage.dial()
    client.send(post("/pay", b"one") + post("/pay", b"two"))
    person.answer(person.next(), True)
    server = stage.accept()
    assert (server.head() + server.read(3)).endswith(b"one")
    server.send(response())
    second = person.next()
    person.answer(second, False)
    assert (second.arguments["body"], client.response().status, client.response().status) == ("two", 200, 403)
    client.close()
    assert server.remainder() == b""


def test_no_spelling_of_a_request_escapes_ask_into_a_wider_allow(start, person):
    stage, person.says = start(), False
    for data in (
        *(post(target, b"") for target in ("/pay", "/%70ay", "/PAY", "/pay/", "/pay?x", f"http://{HOST}/pay")),
        *(post(target, b"") for target in ("//pay", "/x/../pay", "/./pay", "/pay;x", "/pay#x", "/x/%2e%2e/pay")),
        request("GET /pay", "X-HTTP-Method-Override: POST"),
        request("GET /other?_method=delete"),
        request("post /pay"),
    ):
        client = stage.dial()
        client.send(data)
        assert client.response().status == 403, data
    assert stage.server.connections == 0
    assert stage.begin(post("/payroll", b""))[1].first_head.startswith(b"POST /payroll ")


def test_a_yes_for_the_task_binds_the_part_of_a_body_that_is_too_long_to_show(start, person):
    stage, person.says = start(), Approval(for_task=True)
    first, second = (bytes(SHOWN_BYTES) + end for end in (b"bob", b"eve"))
    client, server = stage.begin(post("/pay", first))
    assert server.read(len(first)) == first
    assert person.asked[0].arguments["body_sha256"] == hashlib.sha256(first).hexdigest()
    server.send(response())
    person.says = False
    client.send(post("/pay", second))
    assert (client.response().status, client.response().status) == (200, 403)


def test_a_body_too_large_to_hold_is_denied_unasked(start, person, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BODY", 100)
    stage, person.says = start(), True
    client = stage.dial()
    client.send(post("/pay", bytes(101)))
    assert (client.response().headers["x-immure-rule"], person.asked) == ("network.limit", [])
    assert stage.begin(post("/pay", bytes(100)))[1].read(100) == bytes(100)


def test_a_refusal_spends_no_budget_and_nobody_is_asked_for_what_the_budget_forbids(start, person):
    stage, person.says = start(budget={"requests": 1}), False
    client = stage.dial()
    client.send(post("/pay", b"x"))
    assert client.response().headers["x-immure-rule"] == "network.ask"
    person.says = True
    stage.begin(post("/pay", b"x"))
    client = stage.dial()
    client.send(post("/pay", b"x"))
    assert (client.response().headers["x-immure-rule"], len(person.asked)) == ("network.budget.requests", 2)


def test_two_approvals_cannot_share_the_last_of_a_budget(start, person):
    stage, waiting = start(budget={"requests": 1}), []
    for _ in range(2):
        client = stage.dial()
        client.send(post("/pay", b"x"))
        waiting.append((client, person.next()))
    person.answer(waiting[0][1], True)
    assert stage.accept().head().startswith(b"POST /pay")
    person.answer(waiting[1][1], True)
    assert waiting[1][0].response().headers["x-immure-rule"] == "network.budget.requests"


def test_a_websocket_begins_only_after_the_yes(start, person):
    stage = start(tls=True)
    client = stage.dial()
    client.send(request("GET /chat?room=1", *UPGRADE, body=b"early"))
    question = person.next()
    assert (question.arguments["query"], question.arguments["headers"]) == ("room=1", ["Upgrade: websocket"])
    assert stage.server.connections == 0
    person.answer(question, True)
    server = stage.accept()
    assert b"Upgrade: websocket" in server.head()
    server.send(SWITCH + b"down")
    assert (client.head().split()[1], client.read(4), server.read(5)) == (b"101", b"down", b"early")


def test_a_yes_for_a_plain_request_does_not_cover_its_upgrade(start, person):
    stage, person.says = start(), Approval(for_task=True)
    stage.begin(request("GET /chat"))
    person.says = False
    client = stage.dial()
    client.send(request("GET /chat", *UPGRADE))
    assert (client.response().status, stage.server.connections) == (403, 1)
    assert stage.begin(request("GET /chat"))[1].first_head == request("GET /chat")


class Peer(h2.connection.H2Connection):
    def __init__(self, end, *, is_client):
        super().__init__(h2.config.H2Configuration(is_client, header_encoding="ascii"))
        self._end, self._heard = end, collections.deque()
        self.initiate_connection()

    def flush(self):
        self._end.send(self.data_to_send())

    def expect(self, kind):
        while True:
            while self._heard:
                if isinstance(event := self._heard.popleft(), kind):
                    return event
            self.flush()
            data = self._end.socket.recv(1 << 20)
            assert data, "the connection ended"
            self._heard += self.receive_data(data)

    def post(self, path, body=b""):
        stream = self.get_next_available_stream_id()
        start = [(":method", "POST"), (":scheme", "https"), (":authority", HOST), (":path", path)]
        self.send_headers(stream, start, end_stream=not body)
        if body:
            self.send_data(stream, body, end_stream=True)
        self.flush()
        return stream

    def serve(self, *, has_body=False):
        """Answer the next request, and return its path and body."""
        asked = self.expect(events.RequestReceived)
        body = self.expect(events.DataReceived).data if has_body else b""
        self.send_headers(asked.stream_id, [(":status", "200")], end_stream=True)
        self.flush()
        return dict(asked.headers)[":path"], body

    def answer(self):
        event = self.expect(events.ResponseReceived)
        return event.stream_id, dict(event.headers)[":status"]


@pytest.fixture
def http2(start):
    return start(tls=True, alpn=["h2"])


def test_other_streams_go_on_while_one_waits(http2, person):
    client = Peer(http2.dial(), is_client=True)
    waiting, question = client.post("/pay?to=bob", b"amount=5"), person.next()
    assert (question.arguments["query"], question.arguments["body"]) == ("to=bob", "amount=5")
    free = client.post("/free")
    server = Peer(http2.accept(), is_client=False)
    assert (server.serve(), client.answer()) == (("/free", b""), (free, "200"))
    person.answer(question, True)
    assert (server.serve(has_body=True), client.answer()) == (("/pay?to=bob", b"amount=5"), (waiting, "200"))


def test_each_stream_gets_its_own_answer_in_any_order(http2, person):
    client = Peer(http2.dial(), is_client=True)
    (first, for_first), (second, for_second) = ((client.post(f"/pay?{n}"), person.next()) for n in (1, 2))
    person.answer(for_second, True)
    server = Peer(http2.accept(), is_client=False)
    assert (server.serve()[0], client.answer()) == ("/pay?2", (second, "200"))
    person.answer(for_first, False)
    assert client.answer() == (first, "403")
    client.post("/free")
    assert server.serve()[0] == "/free"


def test_resetting_a_stream_withdraws_its_question(http2, person):
    client = Peer(http2.dial(), is_client=True)
    stream, question = client.post("/pay", b"amount=5"), person.next()
    client.reset_stream(stream)
    client.flush()
    eventually(lambda: "withdrawn" in decisions(http2.task, "network.request")[-1]["reason"])
    person.answer(question, True)
    client.post("/free")
    assert Peer(http2.accept(), is_client=False).serve()[0] == "/free"


def test_a_yes_is_not_lost_when_the_server_tires_of_waiting(start, person):
    """The server is dialled at once, to learn which version it speaks, and a person can outlast its patience."""
    stage = start(tls=True, alpn=["h2", "http/1.1"])
    client, idle = Peer(stage.dial(), is_client=True), stage.accept()
    stream, question = client.post("/pay"), person.next()
    idle.half_close()
    person.answer(question, True)
    assert (Peer(stage.accept(), is_client=False).serve()[0], client.answer()) == ("/pay", (stream, "200"))
