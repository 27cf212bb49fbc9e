"""On a grant without rules, each request must name the granted host, and all else works as it does outside."""

import contextlib
import socket
import ssl
from pathlib import Path

import h2.connection
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from support import eventually, need, record
from support.island import NameServer, neighbour, on_an_island
from support.protocols import HOST, Stage, chunk, denied_rules, request, response
from support.servers import Authority, Http, Tcp

from immure import Sandbox, Task

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

OTHER = "other.test"


@pytest.fixture(params=[True, False], ids=["tls", "plain"])
def stage(request):
    with Stage(tls=request.param, opens_tls=True) as stage:
        yield stage


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def http2_requests(*hosts):
    connection = h2.connection.H2Connection()
    connection.initiate_connection()
    for host in hosts:
        fields = [(":method", "GET"), (":scheme", "https"), (":authority", host), (":path", "/")]
        connection.send_headers(connection.get_next_available_stream_id(), fields, end_stream=True)
        yield connection.data_to_send()


@pytest.mark.parametrize(
    "fronted",
    [request(host=OTHER), request(f"GET https://{OTHER}/"), request(f"CONNECT {OTHER}:443")],
    ids=["host", "target", "connect"],
)
def test_a_later_request_cannot_name_another_host(stage, fronted):
    client, server = stage.begin(request())
    server.send(response())
    assert client.response().status == 200
    client.send(fronted)
    assert client.response().status == 403
    client.close()
    assert server.remainder() == b""


@pytest.mark.parametrize(
    "way", [{"tls": True, "opens_tls": True, "alpn": ["h2"]}, {"opens_tls": True}, {}], ids=["tls", "80", "other-port"]
)
def test_an_http2_request_cannot_name_another_host(way):
    with Stage(**way) as stage:
        client, (honest, fronted) = stage.dial(), http2_requests(HOST, OTHER)
        client.send(honest)
        assert stage.accept().readline() == b"PRI * HTTP/2.0\r\n"
        assert denied_rules() == []
        client.send(fronted)
        eventually(lambda: denied_rules() == ["network.name"])


@pytest.mark.parametrize("opens_tls", [True, False])
def test_a_request_without_a_host_is_given_the_granted_one(opens_tls):
    with Stage(opens_tls=opens_tls) as stage:
        assert f"Host: {HOST}:".encode() in stage.begin(b"GET / HTTP/1.0\r\n\r\n")[1].first_head


@pytest.mark.parametrize("after_upgrade", [False, True])
def test_a_request_cannot_pass_for_another_protocol_by_arriving_in_pieces(after_upgrade):
    with Stage(Tcp()) as stage:
        client = stage.dial()
        for piece in [request("GET /", "Upgrade: refused")] * after_upgrade + [b"get", b" / HT"]:
            client.send(piece)
            assert client.read(len(piece)) == piece
        client.send(f"TP/1.1\r\nHost: {OTHER}\r\n\r\n".encode())
        client.remainder()
        assert (OTHER.encode() in stage.server.received, denied_rules()) == (False, ["network.malformed"])


def test_a_programs_own_login_passes_both_ways_and_is_not_recorded(stage):
    login = ("Authorization: Bearer dummy-login", "Cookie: session=dummy-login", "Accept-Encoding: br")
    client, server = stage.begin(sent := request("GET /dummy-login/../a?key=dummy-login", *login))
    assert server.first_head == sent
    server.send(answer := b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b\r\nContent-Encoding: br\r\nContent-Length: 1\r\n\r\nx")
    assert client.read(len(answer)) == answer
    assert "dummy-login" not in str(record())


def test_a_requests_trailers_arrive_but_for_a_host(stage):
    body = chunk(b"a") + f"0\r\nX-Sum: 1\r\nHost: {OTHER}\r\n\r\n".encode()
    _, server = stage.begin(request("PUT /", "Transfer-Encoding: chunked", "Trailer: X-Sum", body=body))
    assert server.head() == chunk(b"a") + b"0\r\nX-Sum: 1\r\n\r\n"


def test_a_connection_may_switch_to_a_protocol_that_carries_no_requests(stage):
    assert b"h2c" not in stage.begin(request("GET /", "Connection: Upgrade", "Upgrade: h2c"))[1].first_head
    client, server = stage.begin(request("POST /exec", "Connection: Upgrade", "Upgrade: SPDY/3.1"))
    assert b"Upgrade: SPDY/3.1" in server.first_head
    server.send(b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: SPDY/3.1\r\n\r\n")
    client.head()
    client.send(b"\x80\x03")
    assert server.read(2) == b"\x80\x03"


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_body_that_ends_by_closing_has_the_servers_own_ending(is_whole):
    with Stage(tls=True, opens_tls=True) as stage:
        client, server = stage.begin(request())
        server.send(b"HTTP/1.1 200 OK\r\n\r\nbody")
        client.head()
        assert client.read(4) == b"body"
        if is_whole:
            server.socket.setblocking(False)
            with contextlib.suppress(ssl.SSLError):
                server.socket.unwrap()
        else:
            server.half_close()
        # Beneath the TLS, `close_notify` is all that can still come.
        assert bool(socket.socket.recv(client.socket, 1)) == is_whole


def test_ssh_and_a_server_that_speaks_first_work_on_an_opened_port():
    with Stage(Tcp(), opens_tls=True) as stage:
        client = stage.dial()
        client.send(greeting := b"SSH-2.0-Test\r\n\0\0\0")
        assert client.read(len(greeting)) == greeting
    with Stage(Tcp(lambda line: line.sendall(b"220 ready\r\n")), opens_tls=True) as stage:
        assert stage.dial().readline() == b"220 ready\r\n"


@pytest.mark.parametrize("start", [b"\x10\x00\r\n\r\n", b"\x16\x02\x00\x00\x05", b"\x15\x03\x01\x00\x02"])
def test_any_other_protocol_needs_its_tls_passed(stage, start):
    client = stage.dial()
    client.send(start)
    assert b"--pass-tls api.test:" in client.response().body
    client.close()
    assert stage.accept().remainder() == b""


def test_tls_for_another_protocol_is_refused_at_once():
    with Stage(tls=True, opens_tls=True, alpn=["mqtt"]) as stage:
        with pytest.raises(OSError):
            stage.dial()
        assert denied_rules() == ["network.malformed"]


def outcome(grant, command, **sections):
    """A command's output, and the fix for each rule that denied something."""
    with Sandbox({"network": [grant], **sections}) as box:
        result = box.run(command, timeout=60)
    return result.text, {denial.rule: denial.fix for denial in result.denials}


def assert_needs_passing(grant, command, rule, **sections):
    text, fixes = outcome({**grant, "tls": "open"}, command, **sections)
    assert (text, list(fixes)) == ("", [rule])
    assert f"--pass-tls {HOST}:{grant['ports'][0]}" in fixes[rule]
    assert 'tls = "pass"' in fixes[rule]
    assert outcome({**grant, "tls": "pass"}, command, **sections) == ("hello\n", {})


NODE_WITH_ITS_OWN_AUTHORITY = """
require("https").get(process.argv[1], {ca: require("fs").readFileSync(process.argv[2])}, r => r.pipe(process.stdout))
"""


@pytest.mark.parametrize("client", ["curl-authority", "curl-pin", "node-authority"])
def test_a_client_that_trusts_only_its_own_choice_is_told_to_pass_tls(authority, tmp_path, client):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(issued := authority.issue(HOST))
    key = x509.load_pem_x509_certificate(Path(issued).read_bytes()).public_key()
    (tmp_path / "pin").write_bytes(key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo))
    with Http(tls=context) as server:
        command = {
            "curl-authority": ["curl", "-fs", "--cacert", authority.path, server.url(HOST)],
            "curl-pin": ["curl", "-fs", "--pinnedpubkey", f"{tmp_path}/pin", server.url(HOST)],
            "node-authority": [need("node"), "-e", NODE_WITH_ITS_OWN_AUTHORITY, server.url(HOST), authority.path],
        }[client]
        grant, files = server.grant(HOST, ca=authority.path), {"read": [str(tmp_path)]}
        assert_needs_passing(grant, command, "network.tls", files=files)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])
@pytest.mark.parametrize("demand", [ssl.CERT_REQUIRED, ssl.CERT_OPTIONAL], ids=["required", "optional"])
def test_a_client_that_shows_its_own_certificate_is_told_to_pass_tls(authority, tmp_path, version, demand):
    context = authority.context(HOST)
    context.verify_mode, context.maximum_version = demand, version
    context.load_verify_locations(authority.path)
    with Http(tls=context) as server:
        grant, files = server.grant(HOST, ca=authority.path), {"read": [str(tmp_path)]}
        if demand == ssl.CERT_OPTIONAL:
            assert outcome({**grant, "tls": "open"}, ["curl", "-fs", server.url(HOST)]) == ("hello\n", {})
        command = ["curl", "-fs", "--cert", authority.issue("client.test"), server.url(HOST)]
        assert_needs_passing(grant, command, "network.tls", files=files)


def test_a_server_that_immure_cannot_verify_is_not_reached_unasked(authority):
    with Http(tls=authority.context(HOST)) as server:
        assert_needs_passing(server.grant(HOST), ["curl", "-fsk", server.url(HOST)], "network.certificate")
        assert len(server.requests) == 1


def test_an_authority_that_the_policy_names_in_a_variable_vouches_only_for_a_plain_grant(authority):
    with Http(tls=authority.context(HOST)) as server:
        command, env = ["curl", "-fs", server.url(HOST)], {"set": {"NODE_EXTRA_CA_CERTS": authority.path}}
        assert outcome(server.grant(HOST, tls="open"), command, env=env) == ("hello\n", {})
        assert list(outcome(server.grant(HOST, allow=["GET /"]), command, env=env)[1]) == ["network.certificate"]


def test_a_spare_connection_is_not_taken_for_a_refusal():
    with Stage(tls=True, opens_tls=True) as stage:
        spare, _ = stage.dial(), stage.accept()
        client, _ = stage.begin(request())
        spare.close()
        client.reset()
        stage.settle()
        assert denied_rules() == []


@on_an_island
def test_a_host_that_a_person_approves_is_held_to_its_name_too(authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    address, questions = neighbour("192.0.3.7"), []

    def approve(question):
        questions.append(question)
        return True

    with (
        NameServer({HOST: address}),
        Http(tls=authority.context(HOST), address=address, port=443) as server,
        Task({"approvals": {"unlisted_hosts": "ask"}}, approver=approve) as task,
    ):
        script = f"curl -s https://{HOST}/ --next -fs -H 'Host: {OTHER}' https://{HOST}/"
        assert task.sandbox().run(script).text == "hello\n"
        assert (len(server.requests), len(questions), denied_rules()) == (1, 1, ["network.name"])
