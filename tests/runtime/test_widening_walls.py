"""`immure allow` and `immure publish` reach the processes that already run, behind each wall."""

import socket
import subprocess
import threading
import urllib.request

import pytest
from support import IMMURE, PYTHON, SLOW_PROCESS, SLOW_VM, eventually, immure, need, record, slow_elsewhere
from support.images import Image, busybox, file, layer
from support.island import NameServer, neighbour, on_an_island, own_address
from support.machines import behind
from support.servers import Authority, Http, free_port
from support.widening import Client, allow, publish, refusal

from immure import HostUnsupported, Task, state
from immure.inside.core import network
from immure.runtime.features.network import Network, SharedNetwork

pytestmark = pytest.mark.suite("system")

HOST = "late.test"
SERVER = [PYTHON, "-u", "-m", "http.server", "--bind", "127.0.0.1"]


@pytest.fixture(autouse=True)
def _away_from_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def serve(box, port):
    """Start a web server inside, and wait until it listens."""
    box.files.write("page", "inside\n")
    process = box.spawn([*SERVER, str(port)])
    next(process.stream())
    return process


def visit(port):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/page", timeout=30) as response:
        return response.read()


def test_a_running_process_reaches_a_service_once_it_is_allowed(wall):
    with Http() as server, Http() as other, Task(behind(wall)) as task:
        client = Client(task.sandbox())
        assert "refused" in client.get(server.url("localhost"))
        assert allow(task, f"localhost:{server.port}") == {"added": [f"localhost:{server.port}"], "advice": None}
        assert client.get(server.url("localhost")) == "hello"
        assert "refused" in client.get(other.url("localhost"))
        allow(task, f"localhost:{other.port}")
        assert [client.get(each.url("localhost")) for each in (server, other)] == ["hello", "hello"]


def test_a_403_advises_the_command_and_the_result_keeps_the_flag():
    with Http() as server, Task({"network": [server.grant("a.test")]}) as task:
        result = task.sandbox().run([need("curl"), "-s", "http://a.test/"])
    assert f"fix: immure allow {task.id} a.test:80\n" in result.text
    assert [each.fix for each in result.denials] == ["--allow a.test:80"]


@slow_elsewhere
@on_an_island
def test_a_task_with_no_network_gains_a_host_whose_tls_is_opened(wall, tmp_path, monkeypatch):
    authority, address = Authority(tmp_path), neighbour("192.0.3.7")
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    with (
        NameServer({HOST: address, "private.test": "127.0.0.1"}),
        Http(tls=authority.context(HOST), address=address, port=443) as server,
        Http(port=80) as private,
        Task(behind(wall)) as task,
    ):
        client = Client(box := task.sandbox())
        assert "Name or service not known" in client.get(f"https://{HOST}/")
        advice = allow(task, HOST)["advice"]
        assert client.get(f"https://{HOST}/") == "hello"

        fronted = box.run(f"{need('curl')} -s https://{HOST}/ --next -fs -H 'Host: other.test' https://{HOST}/")
        assert (fronted.text, [each.rule for each in fronted.denials]) == ("hello\n", ["network.name"])
        assert len(server.requests) == 2

        # New commands have the variables, and the advice gives them to a shell that lacks them.
        by_variable = f'curl -s --cacert "$NODE_EXTRA_CA_CERTS" https://{HOST}/'
        assert box.run(by_variable).text == "hello\n"
        assert box.run(f"unset NODE_EXTRA_CA_CERTS; {advice.split('`')[1]}; {by_variable}").text == "hello\n"
        assert box.run('echo forged >> "$SSL_CERT_FILE"').exit_code != 0

        assert allow(task, "private.test")["advice"] is None
        assert "403" in client.get("http://private.test/")
        assert not private.requests


@pytest.mark.slow
@on_an_island
def test_addresses_and_names_add_up_beside_a_grant_from_the_start(wall, tmp_path, monkeypatch):
    authority, address = Authority(tmp_path), neighbour("192.0.3.7")
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    with (
        NameServer({HOST: address}),
        Http() as first,
        Http(address=own_address("10.1.2.3")) as second,
        Http(address=own_address("fd00::7")) as third,
        Http(tls=authority.context(HOST), address=address, port=443),
        Task({**behind(wall), "network": [first.grant("first.test")]}) as task,
    ):
        client = Client(task.sandbox())
        urls = {f"10.1.2.3:{second.port}": second.url("10.1.2.3"), HOST: f"https://{HOST}/"}
        if wall != "process":  # It carries no IPv6 address.
            urls[f"[fd00::7]:{third.port}"] = third.url("[fd00::7]")
        for host, url in urls.items():
            assert client.get(url).startswith("failed")
            allow(task, host)
            assert client.get(url) == "hello"
        assert {client.get(url) for url in (first.url("first.test"), *urls.values())} == {"hello"}


@pytest.mark.slow
@on_an_island
def test_a_sandbox_that_expects_hosts_has_the_variables_from_its_start(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", authority.path)
    with Http(tls=authority.context("localhost"), port=443), Task({}) as task:
        task._runtime.feature(SharedNetwork).expect_hosts()
        script = 'cp "$NODE_EXTRA_CA_CERTS" read-once; echo; read go; curl -s --cacert read-once https://localhost/'
        shell = task.sandbox().spawn(script)
        next(shell.stream())
        assert allow(task, "localhost:443")["advice"] is None
        shell.write("go\n")
        assert shell.wait().text.strip() == "hello"


@pytest.mark.parametrize("wall", [pytest.param("container", marks=pytest.mark.slow), SLOW_VM])
@pytest.mark.parametrize("user", ["root", "app"])
def test_an_images_own_bundle_is_replaced(wall, user, tmp_path):
    bundle = "/etc/ssl/certs/ca-certificates.crt"
    image = Image(busybox(), layer(file(bundle[1:], "the image's\n"))).write(tmp_path / "layout")
    with Task({**behind(wall), "image": image, "user": user}) as task:
        box = task.sandbox()
        assert box.run(f"cat {bundle}").text == "the image's\n"
        allow(task, HOST)
        assert box.run(f'grep -q CERTIFICATE {bundle} && cmp {bundle} "$SSL_CERT_FILE"').exit_code == 0
        assert (box.run(f"rm {bundle}").exit_code == 0) == (user == "root")


@pytest.mark.parametrize("wall", ["container", SLOW_VM])
def test_links_that_a_workload_plants_lead_the_certificates_nowhere_else(wall, tmp_path):
    image = Image(busybox(), layer(file("usr/bundle", "old"), file("opt/other", "old"))).write(tmp_path / "layout")
    (granted := tmp_path / "granted").mkdir()
    (granted / "file").write_text("old")
    plant = f"""
        mkdir -p /etc/ssl/certs /etc/pki/tls/certs && cd /etc && ln -sf /usr/bundle ssl/certs/ca-certificates.crt &&
        ln -s {granted}/file ssl/cert.pem && ln -s /opt/other ssl/ca-bundle.pem && mkfifo pki/tls/certs/ca-bundle.crt
    """
    with Task({**behind(wall), "image": image, "user": "root", "files": {"write": [str(granted)]}}) as task:
        (box := task.sandbox()).run(plant, check=True)
        allow(task, HOST)
        assert box.run(f"grep -l CERTIFICATE /usr/bundle /opt/other {granted}/file").text == "/usr/bundle\n"
    assert [(each.is_symlink(), each.read_text()) for each in granted.iterdir()] == [(False, "old")]


@pytest.mark.slow
def test_a_fork_of_a_warm_parent_can_be_widened():
    with Http() as server, Task({"python": {"preload": ["json"]}}) as task:
        client = Client(box := task.sandbox())
        assert "refused" in client.get(server.url("localhost"))
        allow(task, f"localhost:{server.port}")
        allow(task, HOST)
        assert client.get(server.url("localhost")) == "hello"
        assert box.run('grep -q CERTIFICATE "$SSL_CERT_FILE"').exit_code == 0


@pytest.mark.slow
def test_a_workload_cannot_reach_the_socket_that_widens_its_task(wall):
    script = "import socket, sys; socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).connect(sys.argv[1])"
    with Task(behind(wall)) as task:
        connect = [PYTHON, "-c", script, f"{state.folder()}/{state.RUNNING}/{task.id}"]
        assert task.sandbox().run(connect).exit_code == 1
        assert subprocess.run(connect).returncode == 0


def test_a_running_server_is_published(wall):
    port, host_port = free_port(), free_port()
    with Task(behind(wall)) as task:
        serve(task.sandbox(), port)
        with socket.create_server(("127.0.0.1", host_port)):
            assert "it is in use" in refusal(publish, task, f"{host_port}:{port}").message
        with pytest.raises(OSError, match="refused"):
            visit(host_port)
        assert publish(task, f"{host_port}:{port}")["address"] == f"127.0.0.1:{host_port}"
        assert publish(task, f"{host_port}:{port}")["added"] == []
        assert visit(host_port) == b"inside\n"
    with pytest.raises(OSError, match="refused"):
        visit(host_port)


@pytest.mark.parametrize("wall", ["container", SLOW_PROCESS, SLOW_VM])
def test_a_port_that_one_sandbox_serves_is_taken_from_none(wall):
    with Http() as server, Task(behind(wall)) as task:
        idle, busy = task.sandbox(), task.sandbox()
        process = serve(busy, server.port)
        assert busy.run(f"{need('curl')} -s {server.url('localhost', '/page')}").text == "inside\n"
        error = refusal(allow, task, f"localhost:{server.port}")
        assert isinstance(error, HostUnsupported)
        assert f"cannot listen inside on port {server.port}" in error.message
        for each in (serve(idle, server.port), process):
            each.kill()
            each.wait()
        allow(task, f"localhost:{server.port}")
        assert [box.run(f"curl -s {server.url('localhost')}").text for box in (idle, busy)] == ["hello\n"] * 2


@slow_elsewhere
def test_both_outlast_a_rollback(wall):
    port = free_port()
    with Http() as server, Task(behind(wall)) as task:
        box = task.sandbox()
        checkpoint = box.checkpoint()
        allow(task, f"localhost:{server.port}")
        publish(task, port)
        box.rollback(checkpoint)
        assert box.run(f"{need('curl')} -s {server.url('localhost')}").text == "hello\n"
        serve(box, port)
        assert visit(port) == b"inside\n"


def test_a_sandbox_that_was_starting_catches_up(monkeypatch):
    port, attach = free_port(), Network.attach

    def widen_first(network):
        for widen, argument in ((allow, f"localhost:{server.port}"), (publish, port)):
            (thread := threading.Thread(target=widen, args=(task, argument))).start()
            thread.join()
        attach(network)

    monkeypatch.setattr(Network, "attach", widen_first)
    with Http() as server, Task({}) as task:
        box = task.sandbox()
        assert box.run(f"{need('curl')} -s {server.url('localhost')}").text == "hello\n"
        serve(box, port)
        assert visit(port) == b"inside\n"


@pytest.mark.slow
@on_an_island
def test_a_kernel_without_tproxy_gets_each_listener_once(monkeypatch):
    def lacking(families):
        raise OSError("no nf_tables")

    monkeypatch.setattr(network, "_divert", lacking)
    first = network.open_listeners({"routes": [], "ports": [443], "local": []})
    later = network.open_listeners({"routes": [], "ports": [443, 22], "local": [("127.0.0.1", 443)]}, first)
    assert (list(first), list(later)) == (["outbound-port-443-0.0.0.0"], ["outbound-port-22-0.0.0.0"])


def test_the_commands_widen_a_run_in_another_process():
    script = f'getent hosts {HOST} || echo refused; read go; getent hosts {HOST} >/dev/null && echo "resolved"'
    command, port = [*IMMURE, "run", "--workspace", "empty", "--", "sh", "-c", script], free_port()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        assert run.stdout.readline() == "refused\n"
        task = eventually(record)[0]["task"]
        assert f"#   immure allow {task} {HOST}\n" in immure("suggest", "last").stdout
        assert f"immure: allowed {HOST}:80, {HOST}:443\n" in immure("allow", "last", HOST).stderr
        assert immure("publish", "last", port).stdout == f"127.0.0.1:{port}\n"
        assert run.communicate("go\n")[0] == "resolved\n"
    late = immure("allow", "last", "other.test")
    assert (late.returncode, "has ended" in late.stderr) == (1, True)
    assert immure("verify", "last").returncode == 0
