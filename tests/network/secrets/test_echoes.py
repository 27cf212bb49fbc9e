"""Wherever a destination repeats its secret, the workload gets the placeholder."""

import base64
import gzip
import json
import random
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import h2.config
import h2.connection
import pytest
from h2 import events
from support import protocols
from support.protocols import HOST, Stage, chunk, request, response, with_test_packages
from support.servers import Authority, Http
from websockets.frames import Frame, Opcode

from immure import Sandbox, Task

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")

SECRET = b"dummy-token-4f9a1c7e2b8d6035aa17"
SECRETS = {"TOKEN": {"from": "env:TOKEN"}}
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n"


@pytest.fixture
def lend(monkeypatch):
    """Makes a stage whose server has a secret."""
    monkeypatch.setattr(protocols, "Task", lambda policy: Task({**policy, "secrets": SECRETS}))

    def make(secret=SECRET, **options):
        monkeypatch.setenv("TOKEN", secret.decode())
        stage = Stage(tls=True, secret="TOKEN", **options)
        stage.placeholder = stage.box.run('printf %s "$TOKEN"').stdout
        stage.request = lambda *headers, line="GET /": request(
            line, f"X-Api-Key: {stage.placeholder.decode()}", *headers
        )
        return stage

    return make


@pytest.fixture
def stage(lend):
    with lend() as stage:
        yield stage


def encoded(coding, body):
    return b"HTTP/1.1 200 OK\r\nContent-Encoding: %s\r\nContent-Length: %d\r\n\r\n%s" % (coding, len(body), body)


def test_an_echo_is_replaced_in_every_part_of_a_response(stage):
    client, server = stage.begin(stage.request())
    assert SECRET in server.first_head
    server.send(
        b"HTTP/1.1 103 @\r\nLink: </@>\r\n\r\n"
        b"HTTP/1.1 401 @\r\nX-@: @\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n".replace(b"@", SECRET)
        + chunk(SECRET)
        + b"0\r\nX-Trailer: %s\r\n\r\n" % SECRET
    )
    seen = client.remainder()
    assert (seen.count(SECRET), seen.count(stage.placeholder)) == (0, 7)


def test_an_echo_is_replaced_for_a_request_that_bore_no_credential(stage):
    client, server = stage.begin(request())
    server.send(response(SECRET))
    assert client.response().body == stage.placeholder


def test_a_basic_credential_comes_back_as_it_was_written(stage):
    written = base64.b64encode(b"me:" + stage.placeholder)
    client, server = stage.begin(request("GET /", f"Authorization: Basic {written.decode()}"))
    server.send(response(server.first_head))
    assert base64.b64encode(b"me:" + SECRET) in server.first_head
    assert b"Basic %s\r\n" % written in client.response().body


def test_an_echo_is_found_across_chunks(stage):
    client, server = stage.begin(stage.request())
    server.send(CHUNKED + b"\r\n" + chunk(b"key " + SECRET[:9]))
    answer = client.begin_response()
    assert answer.read1() == b"key "
    server.send(b"".join(chunk(bytes([byte])) for byte in SECRET[9:]) + chunk(b""))
    assert answer.read() == stage.placeholder


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_event_arrives_before_the_next_is_sent(stage, is_packed):
    client, server = stage.begin(stage.request())
    server.send(CHUNKED + b"Content-Type: text/event-stream\r\n" + b"Content-Encoding: gzip\r\n" * is_packed + b"\r\n")
    answer, packer, unpacker = client.begin_response(), zlib.compressobj(wbits=31), zlib.decompressobj(31)
    for event in (b"data: %s\n\n" % word for word in (b"one", SECRET[:9], SECRET)):
        server.send(chunk(packer.compress(event) + packer.flush(zlib.Z_SYNC_FLUSH) if is_packed else event))
        seen = answer.read1()
        assert (unpacker.decompress(seen) if is_packed else seen) == event.replace(SECRET, stage.placeholder)


@pytest.mark.parametrize(("secret", "keeps_length"), [(SECRET, True), (b"dummy-short", False), (SECRET + b"/", False)])
def test_a_content_length_is_right_or_absent_and_the_connection_goes_on(lend, secret, keeps_length):
    with lend(secret) as stage:
        client, server = stage.begin(stage.request() * 2)
        for _ in range(2):
            server.send(response(b"<%s>%s" % (secret, secret)))
            answer = client.response()
            assert answer.body == b"<%s>%s" % (stage.placeholder, stage.placeholder)
            assert answer.getheader("Content-Length") == (str(len(answer.body)) if keeps_length else None)
            client.send(stage.request())
            server.head()


def test_a_head_response_keeps_its_length(stage):
    client, server = stage.begin(stage.request(line="HEAD /"))
    server.send(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: 9\r\nETag: %s\r\n\r\n" % SECRET)
    answer = client.response("HEAD")
    assert (answer.getheader("Content-Length"), answer.getheader("ETag").encode()) == ("9", stage.placeholder)


@pytest.mark.parametrize(("coding", "module"), [(b"gzip", gzip), (b"identity, X-GZIP", gzip), (b"deflate", zlib)])
def test_an_echo_is_found_in_a_compressed_body(stage, coding, module):
    client, server = stage.begin(stage.request())
    server.send(encoded(coding, module.compress(SECRET * 50_000)))
    assert module.decompress(client.response().body) == stage.placeholder * 50_000


@pytest.mark.parametrize(("asked", "onward"), [("br, gzip;q=0.5, zstd, *", b"gzip;q=0.5"), ("br", b"identity")])
def test_only_encodings_that_can_be_searched_are_asked_for(stage, asked, onward):
    _, server = stage.begin(stage.request(f"Accept-Encoding: {asked}", "Grpc-Accept-Encoding: gzip"))
    assert [line for line in server.first_head.lower().splitlines() if b"encoding" in line] == [
        b"accept-encoding: " + onward
    ]


def test_a_checksum_is_dropped_where_an_echo_changes_a_compressed_body(stage):
    client, server = stage.begin(stage.request())
    server.send(encoded(b"gzip\r\nContent-MD5: sum", gzip.compress(SECRET)))
    assert client.response().getheader("Content-MD5") is None


def noise(size):
    return random.Random(size).randbytes(size).hex().encode()


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Has curl fetch a stored gzip object from a secret's destination. Gives the result and the response's head."""
    monkeypatch.setenv("TOKEN", "dummy/short")
    authority = Authority(tmp_path)

    def run(stored, options):
        def answer(request):
            headers = {"Content-Encoding": "gzip", "X-Amz-Checksum-Crc32": "sum"}
            if "range" not in request.headers:
                return 200, headers, stored
            first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
            return 206, {**headers, "Content-Range": f"bytes {first}-{last}/{len(stored)}"}, stored[first : last + 1]

        with Http(answer, tls=authority.context(HOST)) as server:
            grant = server.grant(HOST, ca=authority.path, secret="TOKEN")
            with Sandbox({"network": [grant], "secrets": SECRETS}) as box:
                return box.run(f"curl -fs -D head {options} {server.url(HOST)}"), box.files.read("head").decode()

    return run


@pytest.mark.parametrize("size", [100, 500_000])
@pytest.mark.parametrize("part", [slice(None), slice(0, 60), slice(60, 110)], ids=["whole", "start", "middle"])
def test_a_compressed_object_arrives_as_it_is_stored(fetch, size, part):
    stored = gzip.compress(noise(size))
    result, head = fetch(stored, f"-r {part.start}-{part.stop - 1}" if part.stop else "")
    assert (result.exit_code, result.stdout == stored[part]) == (0, True)
    assert f"Content-Length: {len(stored[part])}\r\n" in head
    assert "X-Amz-Checksum-Crc32: sum" in head


@pytest.mark.parametrize(("size", "options"), [(500_000, ""), (100, "-r 0-9999")], ids=["long", "range"])
def test_a_compressed_object_fails_where_its_secret_cannot_be_replaced(fetch, size, options):
    result, _ = fetch(gzip.compress(noise(size) + b"dummy/short"), options)
    assert (result.exit_code != 0, [denial.rule for denial in result.denials]) == (True, ["secret.echo"])
    assert b"dummy" not in zlib.decompressobj(31).decompress(result.stdout)


def test_a_placeholder_in_the_query_goes_out_as_the_secret_and_comes_back_as_itself(lend):
    with lend(b"dummy+token/4f9a1c7e2b8d6035aa17") as stage:
        client, server = stage.begin(request(f"GET /v1?key={stage.placeholder.decode()}"))
        assert server.first_head.startswith(b"GET /v1?key=dummy%2Btoken%2F4f9a1c7e2b8d6035aa17 ")
        server.send(response(server.first_head))
        assert client.response().body.startswith(b"GET /v1?key=%s " % stage.placeholder)


@pytest.mark.parametrize("coding", [b"br", b"zstd", b"gzip, gzip", b"gzip\r\nContent-Encoding: gzip"])
def test_a_body_that_cannot_be_searched_is_not_passed_on(stage, coding):
    client, server = stage.begin(stage.request())
    server.send(encoded(coding, gzip.compress(gzip.compress(SECRET))))
    answer = client.response()
    assert answer.status == 502
    assert b"encoding" in answer.body


def test_a_body_that_is_cut_short_does_not_give_up_the_start_of_a_secret(stage):
    client, server = stage.begin(stage.request())
    server.send(response(b"key " + SECRET)[:-1])
    client.head()
    assert client.read(4) == b"key "
    server.reset()
    assert client.remainder() == b""


def test_an_echo_is_found_across_websocket_fragments(stage):
    upgrade = ("Connection: Upgrade", "Upgrade: websocket")
    client, server = stage.begin(stage.request(*upgrade, "Sec-WebSocket-Extensions: permessage-deflate"))
    assert b"deflate" not in server.first_head
    fragments = Frame(Opcode.TEXT, SECRET[:9], fin=False), Frame(Opcode.CONT, SECRET[9:])
    server.send("\r\n".join(["HTTP/1.1 101 Go", *upgrade, "", ""]).encode())
    server.send(b"".join(frame.serialize(mask=False) for frame in fragments))
    assert client.head().startswith(b"HTTP/1.1 101")
    expected = Frame(Opcode.TEXT, b"", fin=False), Frame(Opcode.CONT, stage.placeholder)
    expected = b"".join(frame.serialize(mask=False) for frame in expected)
    assert client.read(len(expected)) == expected


class Peer(h2.connection.H2Connection):
    def __init__(self, end, *, is_client):
        super().__init__(h2.config.H2Configuration(is_client))
        self.end = end
        self.initiate_connection()

    def flush(self):
        self.end.send(self.data_to_send())

    def until_ended(self, count):
        heard = []
        while sum(isinstance(event, events.StreamEnded) for event in heard) < count:
            self.flush()
            data = self.end.socket.recv(1 << 16)
            assert data, "the connection ended"
            heard += self.receive_data(data)
        return heard


def test_http2_streams_are_searched_apart_and_one_that_cannot_be_fails_alone(lend):
    with lend(b"dummy-short", alpn=["h2"]) as stage:
        client = Peer(stage.dial(), is_client=True)
        start = [(":method", "GET"), (":scheme", "https"), (":authority", HOST), (":path", "/")]
        for stream in (1, 3, 5):
            client.send_headers(stream, [*start, ("x-api-key", stage.placeholder)], end_stream=True)
        client.flush()
        server = Peer(stage.accept(), is_client=False)
        server.until_ended(3)
        server.send_headers(5, [(":status", "200"), ("content-encoding", "br")])
        for stream in (1, 3):
            server.send_headers(stream, [(":status", "200"), ("content-length", "11"), ("x-key", "dummy-short")])
            server.send_data(stream, b"dummy-")
        for stream in (5, 1, 3):
            server.send_data(stream, b"short")
            server.send_headers(stream, [("x-last", "dummy-short")], end_stream=True)
        server.flush()
        heard = client.until_ended(3)

    def of(stream):
        own = [event for event in heard if getattr(event, "stream_id", 0) == stream]
        fields = dict(field for event in own for field in getattr(event, "headers", ()))
        return fields, b"".join(getattr(event, "data", b"") for event in own)

    whole = {b":status": b"200", b"x-key": stage.placeholder, b"x-last": stage.placeholder}, stage.placeholder
    assert (of(1), of(3), of(5)[0][b":status"]) == (whole, whole, b"502")


@pytest.mark.parametrize("text", [b"text", SECRET], ids=["clean", "echo"])
def test_a_compressed_body_over_http2_changes_only_for_an_echo(lend, text):
    with lend(alpn=["h2"]) as stage:
        client, packed = Peer(stage.dial(), is_client=True), gzip.compress(text)
        client.send_headers(1, [(":method", "GET"), (":scheme", "https"), (":authority", HOST), (":path", "/")], True)
        client.flush()
        server = Peer(stage.accept(), is_client=False)
        server.until_ended(1)
        server.send_headers(1, [(":status", "200"), ("content-encoding", "gzip"), ("content-length", str(len(packed)))])
        server.send_data(1, packed, end_stream=True)
        server.flush()
        heard = client.until_ended(1)
    body = b"".join(event.data for event in heard if isinstance(event, events.DataReceived))
    assert (gzip.decompress(body), body == packed) == (text.replace(SECRET, stage.placeholder), text != SECRET)


GRPC_CLIENT = """
import grpc, json, os, queue, sys
channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials(open(os.environ["SSL_CERT_FILE"], "rb").read()))
outbox, seen = queue.SimpleQueue(), []
chat = channel.stream_stream("/test/Chat")(iter(outbox.get, None), metadata=[("x-api-key", os.environ["TOKEN"])])
try:
    for word in (b"a" * 500, b"b", None):
        outbox.put(word)
        seen.append(next(chat).decode().lstrip("ab"))
except grpc.RpcError as error:
    seen += [error.details(), dict(error.trailing_metadata())["x-key"]] if seen else [error.code().name]
print(json.dumps([os.environ["TOKEN"], seen]))
"""


def chat_over_grpc(folder, compression):
    """The placeholder, and all that the client heard."""
    authority, keys = Authority(folder), []

    def chat(words, context):
        keys.append(dict(context.invocation_metadata())["x-api-key"])
        yield from (word + SECRET for word in words)
        context.set_trailing_metadata([("x-key", keys[0])])
        context.abort(grpc.StatusCode.UNAUTHENTICATED, keys[0])

    pem = Path(authority.issue(HOST)).read_bytes()
    with ThreadPoolExecutor(2) as pool:
        handler = grpc.method_handlers_generic_handler("test", {"Chat": grpc.stream_stream_rpc_method_handler(chat)})
        server = grpc.server(pool, [handler], compression=compression)
        port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
        server.start()
        command, files = with_test_packages(GRPC_CLIENT, f"{HOST}:{port}")
        grant = {"host": HOST, "ports": [port], "address": "127.0.0.1", "ca": authority.path, "secret": "TOKEN"}
        try:
            with Sandbox({"network": [grant], "secrets": SECRETS, "files": files}) as box:
                result = box.run(command, timeout=60)
        finally:
            server.stop(None).wait()
    assert result.exit_code == 0, result.stderr.decode()
    assert keys == [SECRET.decode()]
    return json.loads(result.stdout)


def test_an_echo_is_replaced_in_grpc_messages_and_their_status(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET.decode())
    placeholder, seen = chat_over_grpc(tmp_path, grpc.Compression.NoCompression)
    assert seen == [placeholder] * 4


def test_a_grpc_call_is_cancelled_if_the_server_compresses_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET.decode())
    assert chat_over_grpc(tmp_path, grpc.Compression.Gzip)[1] == ["CANCELLED"]
