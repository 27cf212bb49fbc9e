"""gRPC, WebSockets and HTTP/2 between implementations that share no code with immure."""

import contextlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
import websockets.sync.server
from support import need
from support.protocols import HOST, OPENED, PATIENCE, WAYS, with_test_packages
from support.servers import Authority

from immure import Sandbox
from immure.network import limits

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Way:
    def __init__(self, folder, tls=False, opens_tls=False, **grant):
        grant |= {"tls": "open"} if opens_tls else {}
        self.tls, self.grant, self.authority = tls, grant, Authority(folder)
        self.certificate = self.authority.issue(HOST)

    def run(self, port, command, files=None):
        grant = {"host": HOST, "ports": [port], "address": "127.0.0.1", "ca": self.authority.path, **self.grant}
        with Sandbox({"network": [grant], "files": files or {}}) as box:
            result = box.run(command, timeout=60)
        assert result.exit_code == 0, result.stderr.decode()
        return json.loads(result.stdout)


@pytest.fixture(params=WAYS)
def way(request, tmp_path):
    return Way(tmp_path, **WAYS[request.param])


GRPC_CLIENT = """
import grpc, json, os, queue, random, sys
target, options = sys.argv[1], [("grpc.max_receive_message_length", -1)]
if sys.argv[2] == "True":
    trusted = grpc.ssl_channel_credentials(open(os.environ["SSL_CERT_FILE"], "rb").read())
    channel = grpc.secure_channel(target, trusted, options)
else:
    channel = grpc.insecure_channel(target, options)
def unary(name):
    return channel.unary_unary("/test/" + name)
def status(call):
    try:
        return call().decode()
    except grpc.RpcError as error:
        return [error.code().name, error.details()]
seen = {"unary": unary("Echo")(b"hi").decode()}
"""

EVERY_KIND_OF_CALL = """
outbox = queue.SimpleQueue()
chat, seen["in turn"] = channel.stream_stream("/test/Chat")(iter(outbox.get, None)), []
for word in (b"a", b"b"):
    outbox.put(word)
    seen["in turn"].append(next(chat).decode())
outbox.put(None)
seen["trailers"] = [list(chat), dict(chat.trailing_metadata())]
seen["error"] = status(lambda: unary("Fail")(b""))
blocks = (bytes(1 << 16) for _ in range(999))
seen["error during an upload"] = status(lambda: channel.stream_unary("/test/Refuse")(blocks))
watch = channel.unary_stream("/test/Watch")(b"")
next(watch)
watch.cancel()
seen["cancelled"] = unary("WasCancelled")(b"").decode()
large = random.randbytes(12 << 20)
seen["large"] = unary("Echo")(large) == large
messages = [b"%d," % number * 5000 for number in range(250)]
seen["many"] = [call.result() for call in [unary("Echo").future(each) for each in messages]] == messages
print(json.dumps(seen))
"""


@contextlib.contextmanager
def grpc_server(way):
    cancelled = threading.Event()

    def chat(words, context):
        context.set_trailing_metadata([("x-sum", "2")])
        return (word.upper() for word in words)

    def watch(_, context):
        context.add_callback(cancelled.set)
        yield b"first"
        cancelled.wait(2 * PATIENCE)

    def fail(_, context):
        context.abort(grpc.StatusCode.NOT_FOUND, "no such thing")

    methods = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda message, _: message),
        "Chat": grpc.stream_stream_rpc_method_handler(chat),
        "Fail": grpc.unary_unary_rpc_method_handler(fail),
        "Refuse": grpc.stream_unary_rpc_method_handler(fail),
        "Watch": grpc.unary_stream_rpc_method_handler(watch),
        "WasCancelled": grpc.unary_unary_rpc_method_handler(lambda *_: b"%r" % cancelled.wait(PATIENCE)),
    }
    with ThreadPoolExecutor(4) as pool:
        handlers = [grpc.method_handlers_generic_handler("test", methods)]
        server = grpc.server(pool, handlers, options=[("grpc.max_receive_message_length", -1)])
        if way.tls:
            pem = Path(way.certificate).read_bytes()
            port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
        else:
            port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield port
        finally:
            server.stop(None).wait()


def call_grpc(way, program):
    with grpc_server(way) as port:
        return way.run(port, *with_test_packages(GRPC_CLIENT + program, f"{HOST}:{port}", way.tls))


def test_every_kind_of_grpc_call_works(way):
    assert call_grpc(way, EVERY_KIND_OF_CALL) == {
        "unary": "hi",
        "in turn": ["A", "B"],
        "trailers": [[], {"x-sum": "2"}],
        "error": ["NOT_FOUND", "no such thing"],
        "error during an upload": ["NOT_FOUND", "no such thing"],
        "cancelled": "True",
        "large": True,
        "many": True,
    }


def test_grpc_methods_are_judged_one_by_one(tmp_path):
    program = 'print(json.dumps([status(lambda: unary(name)(b"hi")) for name in ("Fail", "Echo")]))'
    denied, allowed = call_grpc(Way(tmp_path, tls=True, allow=["POST /test/Echo"]), program)
    assert (denied[0], allowed) == ("PERMISSION_DENIED", "hi")


WEBSOCKET_CLIENT = """
import json, random, sys, time
from websockets.sync.client import connect
with connect(sys.argv[1], subprotocols=["chat"], max_size=None) as line:
    seen = [line.subprotocol, line.recv()]
    time.sleep(1.2)
    for message in ("text", random.randbytes(3 << 20)):
        line.send(message)
        seen.append(line.recv() == message)
    seen.append(line.ping().wait(20))
print(json.dumps([*seen, line.close_code]))
"""


def test_a_websocket_outlasts_the_handshake_limit(way, monkeypatch):
    def converse(line):
        line.send("welcome")
        for message in line:
            line.send(message)

    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 1.0)
    context = way.authority.context(HOST) if way.tls else None
    with (
        ThreadPoolExecutor() as pool,
        websockets.sync.server.serve(
            converse, "127.0.0.1", 0, ssl=context, subprotocols=["chat"], max_size=None
        ) as server,
    ):
        port = server.socket.getsockname()[1]
        pool.submit(server.serve_forever)
        seen = way.run(port, *with_test_packages(WEBSOCKET_CLIENT, f"{'wss' if way.tls else 'ws'}://{HOST}:{port}/"))
    assert seen == ["chat", "welcome", True, True, True, 1000]


NODE_SERVER = """
const http2 = require("http2"), [pem, settings] = process.argv.slice(1);
const options = {settings: JSON.parse(settings), maxSessionMemory: 1000};
const key = pem && require("fs").readFileSync(pem);
const server = pem ? http2.createSecureServer({...options, key, cert: key}) : http2.createServer(options);
server.on("stream", (stream, headers) => {
  stream.on("error", () => {});
  if (headers[":path"] == "/reset") return stream.close(http2.constants.NGHTTP2_ENHANCE_YOUR_CALM);
  stream.respond({":status": 200});
  if (headers[":path"] == "/goodbye") stream.session.close();
  stream.pipe(stream);
});
server.listen(0, "127.0.0.1", () => console.log(server.address().port));
"""

NODE_CLIENT = """
const {once} = require("events"), session = require("http2").connect(process.argv[1], {maxSessionMemory: 1000});
const open = path => session.request({":method": "POST", ":path": path});
const echoes = async (stream, body) => Buffer.concat(await stream.end(body).toArray()).equals(body);
const noise = require("crypto").randomBytes;
(async () => { %s })().then(seen => { console.log(JSON.stringify(seen)); session.destroy(); });
"""


def call_node(way, program, **settings):
    command = [need("node"), "-e", NODE_SERVER, way.certificate if way.tls else "", json.dumps(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            url = f"{'https' if way.tls else 'http'}://{HOST}:{port}"
            return way.run(port, ["node", "-e", NODE_CLIENT % program, url])
        finally:
            server.kill()


def test_http2_carries_many_streams_a_reset_and_a_goodbye(way):
    program = """
        const many = await Promise.all(Array.from({length: 150}, () => echoes(open("/"), noise(70000))));
        const reset = open("/reset");
        await once(reset, "error");
        const last = open("/goodbye");
        await once(session, "goaway");
        return [many.every(Boolean), reset.rstCode, await echoes(last, noise(2 << 20))];
    """
    assert call_node(way, program) == [True, 11, True]


def test_a_client_learns_how_few_streams_its_server_takes(tmp_path):
    program = """
        await echoes(open("/"), noise(1));
        return Promise.all(Array.from({length: 20}, () => echoes(open("/"), noise(70000))));
    """
    assert call_node(Way(tmp_path, tls=True, **OPENED), program, maxConcurrentStreams=2) == [True] * 20
