"""Listening, limits, bad input and shutting down."""

import gzip
import os
import socket
import ssl
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as some
from support import eventually, immure
from support.island import on_an_island
from support.processes import Sleeper
from support.servers import Authority
from support.serving import KEY, OPERATOR_KEY, toml


def test_it_serves_tls(serve, tmp_path):
    authority = Authority(tmp_path)
    server = serve("--tls-cert", authority.issue("localhost"), tls=ssl.create_default_context(cafile=authority.path))
    assert server.url.startswith("https://")
    assert server.create().run("echo hello").output == "hello\n"


@on_an_island
def test_beyond_loopback_it_needs_tls_and_a_long_key(serve):
    def refusal(*options, key=KEY):
        return immure("serve", "--host", "0.0.0.0", *options, env=os.environ | {"IMMURE_API_KEY": key}).stderr

    assert "unencrypted" in refusal()
    assert "could be guessed" in refusal("--insecure-http", key="e2b_1")
    assert serve("--host", "0.0.0.0", "--insecure-http").ask("GET", "/health").json == {"status": "ok"}


def test_what_it_cannot_start_with_is_named(server, tmp_path):
    (tmp_path / "bad.toml").write_text("[limts]")
    for options, said in [
        (["--port", server.port], "cannot listen"),
        (["--templates", tmp_path], "did you mean `limits`"),
        (["--templates", tmp_path / "none"], "not a folder"),
        (["--tls-cert", tmp_path / "bad.toml"], "in PEM"),
    ]:
        done = immure("serve", *options)
        assert (done.returncode, said in done.stderr) == (1, True), done.stderr


def test_a_shutdown_ends_every_sandbox_and_seals_its_record(serve):
    server, sleeper, ended = serve(), Sleeper(), []
    box, paused = server.create(), server.create()
    server.api("POST", f"/sandboxes/{paused.id}/pause")
    (client := threading.Thread(target=lambda: ended.append(box.run(sleeper.command)))).start()
    sleeper.started()
    server.stop()
    client.join()
    assert (server.process.returncode, sleeper.pids(), ended[0].error["code"]) == (0, [], "unavailable")
    assert [immure("verify", each.id).returncode for each in (box, paused)] == [0, 0]


def test_a_shutdown_does_not_wait_for_a_start_that_waits_for_a_person(serve, tmp_path):
    (tmp_path / "ask.cedar").write_text('@ask forbid (principal, action == Action::"sandbox.start", resource);')
    server, answers = serve("-p", toml(tmp_path, "policy", more="rules = ['ask.cedar']\n[approvals]")), []
    (client := threading.Thread(target=lambda: answers.append(server.api("POST", "/sandboxes", {})))).start()
    eventually(lambda: server.operator("questions").json)
    server.stop()
    client.join()
    assert (server.process.returncode, answers[0].status, immure("verify", "last").returncode) == (0, 403, 0)


def test_a_listing_has_a_limit_in_bytes(server):
    box = server.create()
    box.run("n=$(printf '\\1%.0s' $(seq 250)); for i in $(seq 15); do mkdir $n; cd $n; done; seq 2000 | xargs touch")
    assert [box.call("/filesystem.Filesystem/ListDir", depth=depth).status for depth in (15, 16)] == [200, 413]


def test_nothing_outlives_a_killed_server(serve):
    server, sleeper = serve(), Sleeper()
    server.create().run(sleeper.daemon)
    sleeper.started()
    server.process.kill()
    eventually(lambda: not sleeper.pids())


def test_a_repeated_create_gives_the_same_sandbox(server):
    made = [server.api("POST", "/sandboxes", {}, idempotency_key=ticket).json["sandboxID"] for ticket in "aab"]
    assert made[0] == made[1] != made[2]


def test_an_upload_that_fails_leaves_the_file_as_it_was(server):
    box, large = server.create(), bytes(9 << 20)
    assert box.ask("POST", "/files?path=f", gzip.compress(b"first"), content_encoding="gzip").status == 200
    assert box.ask("POST", "/files?path=f", content_length=str(len(large))).status == 413
    assert box.ask("POST", "/files?path=f", gzip.compress(large), content_encoding="gzip").status == 413
    assert box.ask("POST", "/files?path=f", gzip.compress(b"cut short")[:-6], content_encoding="gzip").status == 400
    assert box.ask("POST", "/files", b"--x\r\nnonsense", content_type="multipart/form-data; boundary=x").status == 400
    with socket.create_connection(("127.0.0.1", server.port)) as line:
        head = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in box.headers.items())
        line.sendall(f"POST /files?path=f HTTP/1.1\r\nHost: localhost\r\n{head}Content-Length: 99\r\n\r\nhalf".encode())
    assert box.ask("GET", "/files?path=f").body == b"first"
    box.run("head -c 9M /dev/zero > large")
    assert box.ask("GET", "/files?path=large").status == 413


def test_a_download_is_never_a_page(server):
    box = server.create()
    box.run("echo '<script>1</script>' > page.html")
    headers = box.ask("GET", "/files?path=page.html").headers
    assert (headers["content-type"], headers["content-disposition"]) == ("application/octet-stream", "attachment")
    assert (headers["x-content-type-options"], "sandbox" in headers["content-security-policy"]) == ("nosniff", True)


def test_a_long_head_or_body_is_refused(server):
    assert server.api("POST", "/sandboxes", content_length=str(1 << 20)).status == 413
    with socket.create_connection(("127.0.0.1", server.port), timeout=20) as line:
        line.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nLong: " + b"x" * (65 << 10))
        assert line.recv(12) == b"HTTP/1.1 400"


def test_output_that_nobody_reads_does_not_pile_up_in_the_server(server):
    def peak():
        with open(f"/proc/{server.process.pid}/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))

    box, before = server.create(), peak()
    assert box.run("(head -c 300M /dev/zero; touch done) &").exit_code == 0
    eventually(lambda: box.call("/filesystem.Filesystem/Stat", path="done").status == 200)
    assert peak() - before < 100 << 20


def test_names_and_times_that_the_protocol_cannot_carry_do_not_break_a_listing(server):
    box = server.create()
    box.run("touch -d @99999999999999 \"$(printf 'a\\377')\"; ln -s nowhere link; mkfifo pipe")
    listed = box.call("/filesystem.Filesystem/ListDir", path="~").json["entries"]
    assert [(each["name"], each["type"][10:]) for each in listed] == [
        ("a?", "FILE"),
        ("link", "SYMLINK"),
        ("pipe", "UNSPECIFIED"),
    ]


_NAMES = "process cmd args envs cwd pty size rows pid tag input stdin signal path depth source destination code timeout"
_VALUES = some.recursive(
    some.none() | some.booleans() | some.integers() | some.text("a/.\0=~é", max_size=4),
    lambda inner: (
        some.lists(inner, max_size=2) | some.dictionaries(some.sampled_from(_NAMES.split()), inner, max_size=3)
    ),
    max_leaves=6,
)


def test_any_message_gets_an_answer_that_is_not_a_fault(server):
    from immure.services.e2b import code, filesystem, processes, watchers

    box = server.create()
    paths = [route.path for part in (code, filesystem, processes, watchers) for route in part.ROUTES]
    paths = [path for path in paths if not path.endswith("/WatchDir")]

    @given(
        some.sampled_from(paths), some.dictionaries(some.sampled_from(_NAMES.split()), _VALUES), some.binary(max_size=9)
    )
    def check(path, message, noise):
        for kind, body in (("json", message), ("json", noise), ("connect+json", noise)):
            assert box.ask("POST", path, body, content_type=f"application/{kind}").status != 500

    check()
    assert box.run("true").exit_code == 0


def test_metrics_need_a_key_and_count_sandboxes(serve):
    parser, server = pytest.importorskip("prometheus_client.parser"), serve()
    server.create()
    assert [server.ask("GET", "/metrics", authorization=f"Bearer {key}").status for key in ("", KEY)] == [401, 403]
    text = server.ask("GET", "/metrics", authorization=f"Bearer {OPERATOR_KEY}").body.decode()
    found = {
        (sample.name, *sample.labels.values()): sample.value
        for family in parser.text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert found["immure_sandboxes", "default", "running"] == found["immure_requests_total", "401"] == 1
    assert found["immure_sandbox_start_seconds_count",] == 1
