"""HTTP/1.1 on opened connections, and what is checked on the others."""

import http.client
import ssl

import pytest
from support import record
from support.protocols import HOST, OPENED, Stage, chunk, denied_rules, request, response
from support.servers import Authority, Http

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

RULES = ["GET /public/**", "HEAD /public/**", "POST /inbox"]
CHUNKED = "Transfer-Encoding: chunked"


@pytest.fixture(params=[False, True], ids=["plain", "tls"])
def stage(request):
    with Stage(tls=request.param, **OPENED) as stage:
        yield stage


@pytest.fixture
def ruled():
    with Stage(Http(lambda asked: asked.target.encode()), allow=RULES) as stage:
        yield stage


def targets(stage):
    return [each.target for each in stage.server.requests]


def rule_of(answer):
    return answer.status, answer.getheader("x-immure-rule")


@pytest.mark.parametrize("pipelined", [False, True])
def test_each_request_on_a_connection_is_judged(ruled, pipelined):
    lines = ["GET /public/a", "GET /private", "HEAD /private", "DELETE /public/a", "GET /public/b"]
    client, statuses = ruled.dial(), []
    if pipelined:
        client.send(b"".join(map(request, lines)))
    for line in lines:
        if not pipelined:
            client.send(request(line))
        statuses.append(client.response(line.split()[0]).status)
    assert statuses == [200, 403, 403, 403, 200]
    assert (targets(ruled), ruled.server.connections) == (["/public/a", "/public/b"], 1)


def test_a_denial_names_its_rule_and_the_way_out(ruled):
    client = ruled.dial()
    client.send(request("GET /private?token=dummy-query"))
    answer = client.response()
    assert rule_of(answer) == (403, "network.allow")
    assert b'add "GET /private" to `allow`' in answer.body
    assert "dummy-query" not in str(record())


def test_the_body_of_a_denied_request_is_not_taken_for_the_next(ruled):
    inner, client = request("GET /public/inner"), ruled.dial()
    client.send(request("POST /private", f"Content-Length: {len(inner)}", body=inner))
    assert client.response().status == 403
    assert (client.read(), ruled.server.connections) == (b"", 0)


def test_no_spelling_of_a_path_climbs_out_of_its_rule(ruled):
    client = ruled.dial()
    for climb in ["../", "%2e%2E/", ".%2e/", "..%2f", "..%5c", "..\\", "..;x/", "%252e%252e/", "%c0%ae%c0%ae/"]:
        client.send(request(f"GET /public/{climb}private"))
        assert client.response().status == 403, climb
    assert ruled.server.connections == 0


def test_the_server_gets_the_path_that_was_judged(ruled):
    client = ruled.dial()
    for target in ["/private/../public/./a%20b?q=../x", f"http://{HOST}/public/a%20b?q=../x"]:
        client.send(request(f"GET {target}"))
        assert client.response().body == b"/public/a%20b?q=../x"


def test_a_later_request_for_another_host_is_denied(stage):
    client, server = stage.begin(request())
    server.send(response())
    assert client.response().status == 200
    client.send(request("GET /", "Connection: close", host="other.test"))
    assert rule_of(client.response()) == (403, "network.name")
    client.close()
    assert server.remainder() == b""


@pytest.mark.parametrize("earlier", [0, 1])
def test_every_plain_request_must_name_the_granted_host_when_unopened(earlier):
    with Stage(Http()) as stage:
        client = stage.dial()
        for _ in range(earlier):
            client.send(request("POST /first", CHUNKED, body=chunk(b"data") + chunk(b"")))
            assert client.response().status == 200
        client.send(request("GET /second", host="other.test"))
        assert rule_of(client.response()) == (403, "network.name")
        assert targets(stage) == ["/first"] * earlier


@pytest.mark.parametrize("grant", [{}, OPENED], ids=["unopened", "opened"])
def test_a_hello_for_another_server_goes_nowhere(grant):
    with Stage(**grant) as stage:
        with pytest.raises((ConnectionError, ssl.SSLError)):
            stage.dial(server_name="other.test", tls=True)
        assert denied_rules() == ["network.name"]
        assert stage.server.connections == 0 if grant else stage.accept().remainder() == b""


AMBIGUOUS = {
    "both lengths": request("POST /inbox", "Content-Length: 5", CHUNKED, body=chunk(b"")),
    "two lengths": request("POST /inbox", "Content-Length: 1", "Content-Length: 2", body=b"ab"),
    "a signed length": request("POST /inbox", "Content-Length: +2", body=b"ab"),
    "an endless length": request("POST /inbox", "Content-Length: " + "9" * 5000),
    "an unknown coding": request("POST /inbox", "Transfer-Encoding: gzip, chunked", body=chunk(b"")),
    "a space before a colon": request("POST /inbox", "Transfer-Encoding : chunked", body=chunk(b"")),
    "chunks in HTTP/1.0": request("POST /inbox", CHUNKED, body=chunk(b"")).replace(b"HTTP/1.1", b"HTTP/1.0"),
    "a chunk's size in 0x": request("POST /inbox", CHUNKED, body=b"0x2\r\nab\r\n" + chunk(b"")),
    "a chunk that overruns": request("POST /inbox", CHUNKED, body=b"2\r\nabcd" + chunk(b"")),
    "two hosts": request("POST /inbox", "Host: other.test"),
    "a target on another host": request("POST http://other.test/inbox"),
    "a bare carriage return": request("POST /inbox", "X-Note: a\rContent-Length: 2"),
}


@pytest.mark.parametrize("grant", [{}, {"allow": RULES}], ids=["unopened", "opened"])
def test_nothing_of_an_ambiguous_request_reaches_the_server(grant):
    with Stage(**grant) as stage:
        for name, data in AMBIGUOUS.items():
            client = stage.dial()
            client.send(data)
            assert rule_of(client.response()) == (403, "network.malformed"), name
            client.close()
        stage.settle()
        assert {stage.accept().remainder() for _ in range(stage.server.connections)} <= {b""}


def test_a_chunked_upload_streams_and_loses_its_trailers(stage):
    client, server = stage.begin(request("POST /", CHUNKED))
    for piece in (b"one", b"two"):
        client.send(chunk(piece))
        assert server.read(len(chunk(piece))) == chunk(piece)
    client.send(b"0\r\nX-HTTP-Method-Override: DELETE\r\n\r\n")
    assert server.head() == chunk(b"")
    server.send(response(b"done"))
    assert client.response().body == b"done"


def test_it_is_the_server_that_says_continue(stage):
    client, server = stage.begin(request("PUT /", "Expect: 100-continue", "Content-Length: 4"))
    assert b"Expect: 100-continue" in server.first_head
    server.send(b"HTTP/1.1 100 Go on\r\n\r\n")
    assert client.head() == b"HTTP/1.1 100 Go on\r\n\r\n"
    client.send(b"data")
    assert server.read(4) == b"data"
    server.send(response(status="201 Created"))
    assert client.response().status == 201


def test_a_denied_upload_is_never_told_to_continue(ruled):
    client = ruled.dial()
    client.send(request("PUT /private", "Expect: 100-continue", "Content-Length: 4"))
    assert client.head().startswith(b"HTTP/1.1 403")


def test_responses_without_a_body_keep_the_connection_in_step(stage):
    client, server = stage.begin(request())
    server.send(response())
    client.response()
    for method, status, length in [("HEAD", 200, "7"), ("GET", 204, None), ("GET", 304, "7"), ("GET", 200, "0")]:
        client.send(request(f"{method} /"))
        server.head()
        server.send(f"HTTP/1.1 {status} X\r\n{f'Content-Length: {length}' if length else 'A: b'}\r\n\r\n".encode())
        answer = client.response(method)
        assert (answer.status, answer.getheader("content-length"), answer.body) == (status, length, b"")


def test_an_old_client_gets_no_chunks(stage):
    client, server = stage.begin(b"GET / HTTP/1.0\r\n\r\n")
    assert f"Host: {HOST}".encode() in server.first_head
    server.send(f"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n".encode())
    server.send(chunk(b"whole") + b"0\r\nX-Sum: 1\r\n\r\n")
    assert client.head().startswith(b"HTTP/1.1 200")
    assert client.read() == b"whole"


@pytest.mark.parametrize("version", [b"1.0", b"1.1"])
def test_a_response_may_end_with_its_connection(stage, version):
    client, server = stage.begin(request())
    server.send(b"HTTP/%s 200 OK\r\n\r\nwhole" % version)
    server.close()
    assert client.response().body == b"whole"


@pytest.mark.parametrize("framing", ["Content-Length: 99\r\n\r\npart", f"{CHUNKED}\r\n\r\n4\r\npart\r\n", "\r\npart"])
def test_a_response_that_is_cut_short_never_looks_whole(stage, framing):
    client, server = stage.begin(request())
    server.send(f"HTTP/1.1 200 OK\r\n{framing}".encode())
    answer = client.begin_response()
    assert answer.read(4) == b"part"
    server.reset() if framing == "\r\npart" else server.close()
    with pytest.raises((ConnectionError, http.client.IncompleteRead)):
        answer.read()


@pytest.mark.parametrize(
    "answer", [b"", b"nonsense\r\n\r\n", b"HTTP/1.1 200 OK\r\nContent-Length: %s\r\n\r\n" % (b"9" * 5000)], ids=len
)
def test_a_server_that_gives_no_response_is_a_bad_gateway(stage, answer):
    client, server = stage.begin(request())
    server.send(answer)
    server.close()
    assert client.response().status == 502


def test_a_server_can_refuse_an_upload_that_it_has_not_read(stage):
    client, server = stage.begin(request("PUT /", f"Content-Length: {1 << 30}"))
    client.flood(bytes(1 << 14))
    server.send(response(b"too large", "413 Too Large"))
    server.close()
    assert client.response().body == b"too large"


def test_a_server_that_closed_an_idle_connection_is_dialled_again(stage):
    client, server = stage.begin(request())
    server.send(response())
    client.response()
    server.close()
    client.send(request("GET /again"))
    server = stage.accept()
    assert server.head().startswith(b"GET /again")
    server.send(response(b"again"))
    assert client.response().body == b"again"


def test_a_kept_connection_that_dies_under_a_request_dies_for_the_client_too(stage):
    """Clients repeat such a request on a new connection, which they would not do after a 502."""
    client, server = stage.begin(request())
    server.send(response())
    client.response()
    client.send(request())
    server.head()
    server.close()
    assert client.remainder() == b""


def test_a_silent_server_hears_that_its_client_has_left(stage):
    client, server = stage.begin(request())
    client.close()
    assert server.remainder() == b""
    server.close()
    stage.settle()


def test_an_upgrade_to_http2_is_not_passed_on(stage):
    upgrade = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk"]
    client, server = stage.begin(request("GET /", *upgrade))
    assert server.first_head == request()
    server.send(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: h2c\r\n\r\n")
    assert client.response().status == 502


def test_a_refused_websocket_leaves_later_requests_judged(ruled):
    client = ruled.dial()
    client.send(request("GET /public/a", "Connection: Upgrade", "Upgrade: websocket") + request("GET /private"))
    assert [client.response().status, client.response().status] == [200, 403]
    assert targets(ruled) == ["/public/a"]


@pytest.mark.parametrize("alpn", [(), ("h2", "http/1.1")], ids=["one protocol", "a choice"])
@pytest.mark.parametrize("flaw", ["issuer", "name"])
def test_nothing_is_sent_to_a_server_that_cannot_be_verified(tmp_path, flaw, alpn):
    trusted, stranger = Authority(tmp_path), Authority(tmp_path, "Stranger")
    context = stranger.context(HOST) if flaw == "issuer" else trusted.context("other.test")
    with Stage(Http(tls=context), tls=True, alpn=alpn, ca=trusted.path, **OPENED) as stage:
        client = stage.dial()
        client.send(request())
        answer = client.response()
        assert (answer.status, b"could not be verified" in answer.body) == (502, True)
        assert (stage.server.requests, denied_rules()) == ([], ["network.certificate"])


@pytest.mark.parametrize(
    ("query", "headers", "rule"),
    [
        ("_method=DELETE", [], "network.allow"),
        ("_%6dethod=DELETE", [], "network.allow"),
        ("a=b;_method=DELETE", [], "network.allow"),
        ("a=b&+.method=DELETE", [], "network.allow"),
        ("", ["X-HTTP-Method-Override: DELETE"], "network.allow"),
        ("", ["X_Method_Override: DELETE"], "network.allow"),
        ("_method=PUT", ["X-HTTP-Method: POST"], "network.malformed"),
        ("", ["X-Original-URL: /b"], "network.malformed"),
        ("_method=put&_method=PUT", [], None),
        ("pay_method=card&next=%2Fb%3F_method%3DDELETE", [], None),
    ],
)
def test_what_a_request_asks_to_be_taken_for_is_judged(query, headers, rule):
    with Stage(Http(), allow=["POST /a", "PUT /a"]) as stage:
        client = stage.dial()
        client.send(request(f"POST /a?{query}", *headers))
        assert client.response().getheader("x-immure-rule") == rule
        assert len(stage.server.requests) == (rule is None)


@pytest.mark.parametrize("grant", [{}, {"allow": ["GET /"]}], ids=["unopened", "opened"])
def test_a_host_that_only_maps_to_the_granted_name_is_another(grant):
    with Stage(Http(), **grant) as stage:
        client = stage.dial()
        client.send(b"GET / HTTP/1.1\r\nHost: a\xadpi.test\r\n\r\n")
        assert client.response().getheader("x-immure-rule") == "network.name"
        assert not stage.server.requests


def test_requests_that_repeat_their_headers_get_any_kind_of_answer(stage):
    client, server = stage.begin(request("GET /0"))
    answers = [
        (response(b"first"), b"first"),
        (response(b"whole"), b"whole"),
        (f"HTTP/1.1 200 OK\r\n{CHUNKED}\r\n\r\n".encode() + chunk(b"chunked") + chunk(b""), b"chunked"),
        (response(b"x" * 50_000), b"x" * 50_000),
        (b"HTTP/1.1 304 Not Modified\r\nContent-Length: 5\r\n\r\n", b""),
        (response(b"last").replace(b"OK\r\n", b"OK\r\nAlt-Svc: h3\r\n"), b"last"),
    ]
    for number, (answer, body) in enumerate(answers, 1):
        server.send(answer)
        got = client.response()
        assert (got.body, got.getheader("alt-svc")) == (body, None)
        client.send(request(f"GET /{number}"))
        assert server.head() == request(f"GET /{number}")
    client.half_close()
    assert server.read(1) == b""
