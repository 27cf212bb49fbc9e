"""Real clients that hold only a placeholder authenticate to servers that check the real credential."""

import base64
import gzip
import hashlib
import json
import os
import subprocess
import threading
import zlib
from urllib.parse import unquote

import h2.config
import h2.connection
import h2.events
import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from support import git, immure, need
from support.protocols import HOST, PATIENCE, End, chunk, with_test_packages
from support.servers import Authority, Http, Request, Tcp

from immure import Sandbox

SECRET = "dummy-token-4f9a1c7e2b8d6035aa17"
AWS_KEY = ("AKIADUMMYDUMMYDUMMY7", "dummy/aws+secret/4f9a1c7e2b8d6035aa17Zz0")
AWS_SESSION = "dummy/session+token" * 12


class Http2(Tcp):
    """Like `Http`, for small answers."""

    def __init__(self, answer, **options):
        self.answer, self.requests = answer, []
        super().__init__(self._speak, **options)

    def _speak(self, line):
        peer, streams = h2.connection.H2Connection(h2.config.H2Configuration(False, header_encoding="ascii")), {}
        peer.initiate_connection()
        while data := line.recv(65536):
            for event in peer.receive_data(data):
                if isinstance(event, h2.events.RequestReceived):
                    streams[event.stream_id] = dict(event.headers), bytearray()
                elif isinstance(event, h2.events.DataReceived):
                    streams[event.stream_id][1].extend(event.data)
                    peer.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
                elif isinstance(event, h2.events.StreamEnded):
                    self._respond(peer, event.stream_id, *streams.pop(event.stream_id))
            line.sendall(peer.data_to_send())

    def _respond(self, peer, stream, headers, body):
        headers["host"] = headers[":authority"]
        self.requests.append(Request(headers[":method"], headers[":path"], headers, bytes(body)))
        status, _, body = self.answer(self.requests[-1])
        peer.send_headers(stream, [(":status", str(status))])
        peer.send_data(stream, body, end_stream=True)


@pytest.fixture(autouse=True)
def _the_callers_secrets(monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", AWS_KEY[0])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", AWS_KEY[1])


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def serving(authority, answer, version="1.1"):
    if version == "2":
        return Http2(answer, tls=authority.context(HOST, alpn=["h2"]))
    return Http(answer, tls=authority.context(HOST))


def origin(server):
    return f"https://{HOST}:{server.port}"


def lending(server, authority, name="TOKEN", secret=None, **sections):
    grant = server.grant(HOST, ca=authority.path, secret=name)
    return Sandbox({"network": [grant], "secrets": {name: {"from": f"env:{name}", **(secret or {})}}, **sections})


def output(box, command):
    result = box.run(command, timeout=100)
    assert (result.exit_code, result.denials) == (0, ()), result.stderr.decode()
    return result.stdout.decode()


def basic(user, password):
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def guarded(header, value, answer=lambda _: (200, {}, b"welcome")):
    refusal = 401, {"WWW-Authenticate": 'Basic realm="test"'}, b"who?"
    return lambda request: answer(request) if request.headers.get(header) == value else refusal


#: curl's options, the header that the server checks, what it wants there, and the secret's own settings.
CURL = {
    "bearer": ('--oauth2-bearer "$TOKEN"', "authorization", f"Bearer {SECRET}", {}),
    "basic-password": ('-u "robot:$TOKEN"', "authorization", basic("robot", SECRET), {}),
    "basic-user": ('-u "$TOKEN:"', "authorization", basic(SECRET, ""), {}),
    "api-key": ('-H "X-Api-Key: $TOKEN"', "x-api-key", SECRET, {}),
    "named": ('-H "X-Shop-Pass: $TOKEN"', "x-shop-pass", SECRET, {"header": "X-Shop-Pass"}),
}


@pytest.mark.parametrize("version", ["1.1", "2"])
@pytest.mark.parametrize("way", CURL)
def test_curl_authenticates(authority, way, version):
    options, header, value, secret = CURL[way]
    with (
        serving(authority, guarded(header, value), version) as server,
        lending(server, authority, secret=secret) as box,
    ):
        curl = f"{need('curl')} -sS -w ' %{{http_version}}' {origin(server)}"
        assert output(box, f"{curl} {options}") == f"welcome {version}"
        assert output(box, curl) == f"who? {version}"


def test_one_flag_lends_a_variable_to_a_local_service(project):
    with Http(guarded("authorization", f"Bearer {SECRET}")) as server:
        script = f'curl -sS --oauth2-bearer "$TOKEN" {server.url("localhost")}; echo " $TOKEN"'
        done = immure("run", "--secret", f"TOKEN=localhost:{server.port}", "--", "sh", "-c", script)
    assert done.stdout.startswith("welcome immure_"), done.stderr


@pytest.fixture
def forge(authority, project, tmp_path):
    """`git http-backend` behind a password, with a copy of the project as /origin.git."""

    def backend(request):
        path, _, query = request.target.partition("?")
        variables = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in request.headers.items()}
        variables.update(GIT_PROJECT_ROOT=str(tmp_path), GIT_HTTP_EXPORT_ALL="1", REMOTE_USER="robot", PATH_INFO=path)
        variables.update(REQUEST_METHOD=request.method, QUERY_STRING=query)
        variables.update(CONTENT_TYPE=request.headers.get("content-type", ""))
        reply = subprocess.check_output([need("git"), "http-backend"], input=request.body, env=os.environ | variables)
        head, _, body = reply.partition(b"\r\n\r\n")
        return 200, dict(line.split(": ", 1) for line in head.decode().splitlines()), body

    git(tmp_path, "clone", "-q", "--bare", project, "origin.git")
    with serving(authority, guarded("authorization", basic("x-access-token", SECRET), backend)) as server:
        yield server


# Without compression, the placeholder is plain to see in the pack. The random file makes git send it in chunks.
COMMIT_AND_PUSH = """
    echo "$TOKEN" > note && head -c 1500000 /dev/urandom > large && git add note large &&
    git -c user.name=Tester -c user.email=tester@example.com commit -qm Second &&
    git -c pack.compression=0 push -q origin main && cat note
"""


@pytest.mark.parametrize(
    "remote",
    ["https://{host}:{port}/", "https://x-access-token:$TOKEN@{host}:{port}/", "git@{host}:", "ssh://git@{host}/"],
)
def test_git_clones_and_pushes_with_no_set_up(forge, authority, tmp_path, remote):
    url = remote.format(host=HOST, port=forge.port) + "origin.git"
    with lending(forge, authority) as box:
        placeholder = output(box, f'git clone -q "{url}" clone && cd clone && {COMMIT_AND_PUSH}')
    assert placeholder.startswith("immure_")
    assert git(tmp_path / "origin.git", "show", "main:note") == placeholder
    assert placeholder.encode() in b"".join(request.body for request in forge.requests)


@pytest.mark.parametrize("remote", [f"deploy@{HOST}:origin.git", f"ssh://deploy@{HOST}:2222/origin.git"])
def test_git_pushes_to_a_workspaces_own_ssh_remote(forge, authority, project, tmp_path, remote):
    git(project, "remote", "add", "origin", remote)
    with lending(forge, authority, workspace={"path": str(project), "mode": "live"}) as box:
        output(box, COMMIT_AND_PUSH)
    assert git(tmp_path / "origin.git", "log", "-1", "--format=%s") == "Second\n"
    assert git(project, "remote", "get-url", "origin").strip() == remote
    assert "immure_" not in (project / ".git/config").read_text()


def test_git_is_refused_by_the_server_without_the_secret(forge, authority):
    with Sandbox({"network": [forge.grant(HOST, ca=authority.path)]}) as box:
        assert box.run(["git", "clone", f"{origin(forge)}/origin.git"], timeout=60).exit_code == 128
    assert [request.headers.get("authorization") for request in forge.requests] == [None]


OPENAI = """
import openai, sys
client = openai.OpenAI(base_url=sys.argv[1], max_retries=0)
for event in client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}], stream=True):
    print(event.choices[0].delta.content.replace(client.api_key, "PLACEHOLDER"))
    if event.id == "0":
        client.models.list()
"""


def test_the_openai_sdk_streams(authority, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    first_was_read = threading.Event()

    def serve(line):
        end = End(line)
        head = end.head()
        if f"authorization: bearer {SECRET}\r\n".encode() not in head.lower():
            end.send(b"HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n")
        elif head.startswith(b"GET /v1/models"):
            first_was_read.set()
            end.send(b'HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 11\r\n\r\n{"data":[]}')
        else:
            end.send(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")
            for number, text in enumerate(["one", f"your key is {SECRET}"]):
                event = {"id": str(number), "choices": [{"index": 0, "delta": {"content": text}}]}
                end.send(chunk(f"data: {json.dumps(event)}\n\n".encode()))
                if not first_was_read.wait(PATIENCE):
                    return
            end.send(chunk(b"data: [DONE]\n\n") + chunk(b""))
        end.remainder()

    with Tcp(serve, tls=authority.context(HOST)) as server:
        command, files = with_test_packages(OPENAI, f"{origin(server)}/v1")
        with lending(server, authority, "OPENAI_API_KEY", files=files) as box:
            assert output(box, command) == "one\nyour key is PLACEHOLDER\n"


class Aws:
    """Checks each signature with botocore's signer and the real key. S3 keeps objects; other services list a table."""

    def __init__(self, session=None):
        self.objects, self._session = {}, session

    def __call__(self, request):
        fields = dict(each.strip(",").split("=") for each in request.headers["authorization"].split()[1:])
        key_id, _, region, service, _ = fields["Credential"].split("/")
        signed = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
        if (key_id, signed.get("x-amz-security-token")) != (AWS_KEY[0], self._session):
            return 403, {}, b"unknown key"
        copy = AWSRequest(request.method, f"https://{signed['host']}{request.target}", signed, request.body)
        copy.context["timestamp"] = signed["x-amz-date"]
        signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(Credentials(*AWS_KEY), service, region)
        if signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy) != fields["Signature"]:
            return 403, {}, b"wrong signature"
        if service != "s3":
            return 200, {}, json.dumps({"TableNames": [hashlib.sha256(request.body).hexdigest()]}).encode()
        if request.method == "PUT":
            is_framed = "aws-chunked" in request.headers.get("content-encoding", "")
            self.objects[unquote(request.target)] = unframed(request.body) if is_framed else request.body
            return 200, {}, b""
        return 200, {}, b"<ListBucketResult/>" if "?" in request.target else self.objects[unquote(request.target)]


def unframed(body):
    size, _, rest = body.partition(b"\r\n")
    return rest[: int(size, 16)] + unframed(rest[int(size, 16) + 2 :]) if int(size, 16) else b""


BOTO3 = """
import boto3, botocore.config, json, os, sys
assert "dummy" not in repr(os.environ).lower()
def client(service, **options):
    config = botocore.config.Config(retries={"total_max_attempts": 1}, **options)
    return boto3.client(service, "eu-west-1", endpoint_url=sys.argv[1], config=config)
for s3 in (client("s3"), client("s3", request_checksum_calculation="when_required")):
    for key in sys.argv[2:]:
        s3.put_object(Bucket="bucket", Key=key, Body=key.encode() * 9000, Metadata={"note": "two  spaces"})
        answer = s3.get_object(Bucket="bucket", Key=key)
        assert answer["Body"].read() == key.encode() * 9000 and answer["ContentLength"]
        s3.list_objects_v2(Bucket="bucket", Prefix=key, Delimiter="/")
client("lambda").get_function(FunctionName="arn:aws:lambda:eu-west-1:1:function:a b", Qualifier="$LATEST")
print(*client("dynamodb").list_tables(ExclusiveStartTableName="first")["TableNames"])
"""
ODD_KEYS = ["plain", "a b+c&d=e", "a//b/../c/./", "100%25 ?#;:@~*'()", "naïve/日本語"]


@pytest.mark.parametrize("session", [None, AWS_SESSION], ids=["key", "session"])
def test_boto3_works_on_placeholder_keys(authority, monkeypatch, session):
    if session:
        monkeypatch.setenv("AWS_SESSION_TOKEN", session)
    with serving(authority, aws := Aws(session)) as server:
        command, files = with_test_packages(BOTO3, origin(server), *ODD_KEYS)
        with lending(server, authority, "AWS_SECRET_ACCESS_KEY", files=files) as box:
            assert output(box, command).strip() == hashlib.sha256(server.requests[-1].body).hexdigest()
    assert aws.objects == {f"/bucket/{key}": key.encode() * 9000 for key in ODD_KEYS}
    assert b"first" in server.requests[-1].body
    assert aws(server.requests[-1]._replace(body=b"{}")) == (403, {}, b"wrong signature")


GET_PACKED = """
import boto3, gzip, sys
answer = boto3.client("s3", "eu-west-1", endpoint_url=sys.argv[1]).get_object(Bucket="bucket", Key="log")
print(gzip.decompress(answer["Body"].read()).decode())
"""


def test_boto3_reads_an_object_that_is_stored_with_gzip(authority):
    packed = gzip.compress(b"a line")
    headers = {
        "Content-Encoding": "gzip",
        "x-amz-checksum-crc32": base64.b64encode(zlib.crc32(packed).to_bytes(4)).decode(),
    }
    with serving(authority, lambda _: (200, headers, packed)) as server:
        command, files = with_test_packages(GET_PACKED, origin(server))
        with lending(server, authority, "AWS_SECRET_ACCESS_KEY", files=files) as box:
            assert output(box, command) == "a line\n"


@pytest.mark.parametrize("version", ["1.1", "2"])
@pytest.mark.parametrize("size", [0, 1_200_000])
def test_curls_own_aws_signature_is_made_again(authority, monkeypatch, version, size):
    monkeypatch.setenv("AWS_SESSION_TOKEN", AWS_SESSION)
    body = b"x" * size
    with (
        serving(authority, Aws(AWS_SESSION), version) as server,
        lending(server, authority, "AWS_SECRET_ACCESS_KEY") as box,
    ):
        box.files.write("body", body)
        signing = '--aws-sigv4 aws:amz:eu-west-1:execute-api -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY"'
        answer = output(box, f"curl -sS {signing} {'--data-binary @body' * bool(size)} '{origin(server)}/a?b=2&a=1'")
    assert answer == json.dumps({"TableNames": [hashlib.sha256(body).hexdigest()]})


@pytest.mark.parametrize("version", ["1.1", "2"])
def test_a_body_that_cannot_be_signed_again_is_refused(authority, monkeypatch, version):
    monkeypatch.setattr("immure.network.limits.HELD_BODY", 1000)
    with serving(authority, Aws(None), version) as server, lending(server, authority, "AWS_SECRET_ACCESS_KEY") as box:
        box.files.write("fits", b"x" * 1000)
        box.files.write("long", b"x" * 1001)
        signing = '--aws-sigv4 aws:amz:eu-west-1:execute-api -u "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY"'
        by_chunk = "@fits -H 'x-amz-content-sha256: STREAMING-AWS4-HMAC-SHA256-PAYLOAD'"
        results = [box.run(f"curl -fs {signing} {origin(server)}/ -d {body}") for body in ("@long", by_chunk, "@fits")]
    assert [[denial.rule for denial in each.denials] for each in results] == [["network.limit"], ["secret.signing"], []]
    assert ([each.exit_code for each in results], len(server.requests)) == ([22, 22, 0], 1)
