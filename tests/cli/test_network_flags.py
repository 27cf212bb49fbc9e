import json
import subprocess
import urllib.request

import pytest
from support import IMMURE, PYTHON, immure, record
from support.island import on_an_island
from support.servers import Http, free_port

from immure import Sandbox

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def policy(tmp_path, server):
    """Writes a policy with one grant that leads to the server, and returns its flag."""

    def write(host, rules='["GET /open"]'):
        path = tmp_path / "policy.toml"
        path.write_text(
            f'[[network]]\nhost = "{host}"\nports = [{server.port}]\naddress = "127.0.0.1"\nallow = {rules}\n'
        )
        return ["-p", path]

    return write


def test_allow_adds_to_the_policys_grants_and_may_be_repeated(server, policy):
    fetch = ["--", "curl", "-fs", server.url("api.test", "/open"), server.url("localhost")]
    assert immure("run", *policy("api.test"), *fetch).stdout == "hello\n"
    flags = ["--allow", f"localhost:{server.port}", "--allow", f"LocalHost.:{server.port}"]
    assert immure("run", *policy("api.test"), *flags, *fetch).stdout == "hello\n" * 2


@on_an_island
def test_allow_does_not_lift_the_policys_request_rules(server, policy):
    urls = [server.url("api.example.test", path) for path in ("/closed", "/open")]
    for filed, flagged in [
        ("api.example.test", "API.example.test."),
        ("api.example.test", "*.example.test"),
        ("*.example.test", "api.example.test"),
        ("*", "*.example.test"),
    ]:
        done = immure("run", *policy(filed), "--allow", f"{flagged}:{server.port}", "--", "curl", "-fs", *urls)
        assert "no `allow` rule matches" in done.stderr, (filed, flagged)
    assert [request.target for request in server.requests] == ["/open"] * 4


@pytest.mark.parametrize("is_moved", [False, True])
def test_publish_offers_a_port_under_its_own_number_or_another(is_moved):
    port = free_port()
    flag, inner = (f"{port}:3000", 3000) if is_moved else (str(port), port)
    serve = f"from http.server import *\nserver = HTTPServer(('127.0.0.1', {inner}), SimpleHTTPRequestHandler)\n"
    serve += "print(flush=True); server.handle_request()"
    command = [*IMMURE, "run", "--time", "60s", "--publish", flag, "--publish", flag, "--", PYTHON, "-c", serve]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/README", timeout=60) as response:
            assert response.read() == b"hello\n"
    assert [entry["resource"] for entry in record() if entry["operation"] == "network.accept"] == [f"localhost:{inner}"]


@pytest.mark.parametrize(
    ("flag", "value", "said"),
    [
        ("--allow", "", "not a host name"),
        ("--allow", "api.test:0", "from 1 to 65535"),
        ("--allow", "api.test:https", "from 1 to 65535"),
        ("--allow", "https://user:dummy@api.test/", "the host alone"),
        ("--allow", "user:dummy@api.test", ""),
        ("--allow", "localhost", "needs a port"),
        ("--publish", "web", ""),
        ("--publish", "70000", "65535"),
        ("--publish", "0.0.0.0:3000:3000", ""),
    ],
)
def test_a_bad_flag_is_refused_by_name(flag, value, said):
    done = immure("run", flag, value, "--", "echo", "started")
    assert (done.returncode, done.stdout) == (125, "")
    assert f"{flag}: " in done.stderr
    assert said in done.stderr
    assert "dummy" not in done.stderr


def test_the_summary_and_the_report_count_each_denial_and_give_its_fix(server, policy, tmp_path):
    urls = ["unlisted.test"] * 3 + ["api.test:81", server.url("api.test", "/closed")]
    script = "; ".join(f"curl -fs {url}" for url in urls)
    done = immure("run", *policy("api.test"), "--report", tmp_path / "report", "--", "sh", "-c", f"{script}; true")
    expected = [
        ("unlisted.test", 3, "--allow unlisted.test"),
        ("api.test:81", 1, "add 81 to `ports` in the [[network]] entry for api.test"),
        (f"GET api.test:{server.port}/closed", 1, 'add "GET /closed" to `allow` in the [[network]] entry for api.test'),
    ]
    denials = json.loads((tmp_path / "report").read_text())["denials"]
    assert [(each["resource"], each["count"], each["fix"]) for each in denials] == expected
    assert (done.returncode, done.stdout) == (0, "")
    assert "unlisted.test (3 times)" in done.stderr
    assert all(resource in done.stderr and fix in done.stderr for resource, _, fix in expected)


def test_the_summary_of_many_denials_is_short():
    done = immure("run", "--", "curl", "-s", "http://host-[1-25].test/")
    assert (done.stderr.count("denied host-"), "15 more denials" in done.stderr) == (10, True)


def test_a_result_has_only_its_own_commands_denials():
    with Sandbox() as box:
        found = [box.run(command).denials for command in ("curl a.test", "true", "curl a.test")]
    assert [[(each.resource, each.rule, each.count) for each in denials] for denials in found] == [
        [("a.test", "network.unlisted", 1)],
        [],
        [("a.test", "network.unlisted", 1)],
    ]


def test_the_record_has_each_decision_and_no_body_query_or_header_value(server, policy, project):
    (project / "options").write_text('header = "X-Note: private-header"\ndata = "private-body"\n')
    script = " ".join(server.url("api.test", f"{path}?private-$(echo query)") for path in ("/open", "/closed"))
    done = immure("run", *policy("api.test", '["POST /open"]'), "--", "sh", "-c", f"curl -s -K options {script}")
    (request,) = server.requests
    sent = request.target.partition("?")[2], request.headers["x-note"], request.body.decode()
    assert sent == ("private-query", "private-header", "private-body")
    assert not [each for each in sent if each in json.dumps(record()) + done.stderr]
    decisions = [(each["operation"], each["resource"], each["decision"]) for each in record() if "decision" in each]
    assert decisions[-3:] == [
        ("network.connect", f"api.test:{server.port}", "allow"),
        ("network.request", f"POST api.test:{server.port}/open", "allow"),
        ("network.request", f"POST api.test:{server.port}/closed", "deny"),
    ]


def test_a_bare_host_adds_no_port_beside_the_policys_request_rules(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('[[network]]\nhost = "api.example.test"\nports = [443]\nallow = ["GET /open"]\n')
    for flagged, ports in [("api.example.test", [[443]]), ("api.example.test:8443", [[443], [8443]])]:
        assert immure("run", "-p", path, "--workspace", "empty", "--allow", flagged, "--", "true").returncode == 0
        assert [grant["ports"] for grant in record()[0]["policy"]["network"]] == ports
