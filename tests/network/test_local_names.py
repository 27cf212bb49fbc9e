"""Names that lead to this machine, and what the user is told of its services."""

import socket

import pytest
from support import SLOW_VM, need, on_the_hosts_kernel
from support.machines import behind
from support.processes import python
from support.servers import Authority, Http

from immure import Sandbox
from immure.network import local_names

FETCH = """
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[1], timeout=60).read().decode(), end="")
"""
every_wall = pytest.mark.parametrize("wall", ["container", "process", SLOW_VM])


@pytest.fixture
def server():
    with Http(lambda request: request.headers["host"].partition(":")[0].encode()) as running:
        yield running


def fetch(box, url):
    """Fetch with the C library's look-up, which unlike curl's knows nothing of `localhost`."""
    return box.run([*python(FETCH), url])


def services(box):
    return [str(notice) for notice in box.notices if notice.kind == "service"]


@every_wall
def test_local_names_lead_to_a_server_inside_and_to_a_granted_one(wall, server):
    program = f"""
        import socket
        own = socket.create_server(("0.0.0.0", 0))
        for name in ("app.localhost", "A.b.LOCALHOST.", "named.localhost", socket.gethostname()):
            socket.create_connection((name, own.getsockname()[1])).close()
        client = socket.create_connection(("app.localhost", {server.port}))
        client.sendall(b"GET / HTTP/1.0\\r\\nHost: app.localhost\\r\\n\\r\\n")
        print(client.makefile().read().split()[-1])
    """
    grants = [{"host": "localhost", "ports": [server.port]}, {"host": "named.localhost", "ports": [8000]}]
    with Sandbox({**behind(wall), "network": grants}) as box:
        result = box.run(python(program))
    assert (result.text, result.denials) == ("app.localhost\n", ()), result.stderr


@pytest.mark.parametrize("granted", [["a.localhost"], ["a.localhost", "b.localhost"], ["*.localhost"]])
def test_a_grant_of_such_a_name_reaches_the_host_under_that_name_alone(server, granted):
    with Sandbox({"network": [{"host": host, "ports": [server.port]} for host in granted]}) as box:
        assert fetch(box, server.url("a.localhost")).text == "a.localhost"
        assert box.run([need("curl"), "-sS", server.url("a.localhost")]).text == "a.localhost"
        other = "localhost" if granted == ["*.localhost"] else "c.localhost"
        assert box.run([need("curl"), "-fsS", server.url(other)]).denials
    assert len(server.requests) == 2


def test_another_site_on_the_port_is_no_way_round_rules(server):
    ports = {"ports": [server.port]}
    with Sandbox({"network": [{"host": "localhost", **ports, "allow": ["GET /"]}]}) as box:
        assert fetch(box, server.url("localhost")).text == "localhost"
        assert [each.rule for each in fetch(box, server.url("admin.localhost")).denials] == ["network.name"]
    with Sandbox(
        {"network": [{"host": "localhost", **ports}, {"host": "admin.localhost", **ports, "allow": []}]}
    ) as box:
        both = box.run(
            [need("curl"), server.url("localhost"), "-:", "-HHost: admin.localhost", server.url("localhost")]
        )
        assert [each.rule for each in both.denials] == ["network.name"]
        assert [each.rule for each in fetch(box, server.url("admin.localhost")).denials] == ["network.allow"]
    with Sandbox({"network": [{"host": "*", **ports, "private_addresses": True}]}) as box:
        assert fetch(box, server.url("admin.localhost")).exit_code
    assert [each.headers["host"] for each in server.requests] == [f"localhost:{server.port}"] * 2


def test_opened_tls_answers_as_the_name_that_was_asked_for(tmp_path):
    authority = Authority(tmp_path)
    with Http(tls=authority.context("app.localhost")) as server:
        grant = {"host": "localhost", "ports": [server.port], "tls": "open", "ca": authority.path}
        with Sandbox({"network": [grant]}) as box:
            assert box.run([need("curl"), "-sS", server.url("app.localhost")]).text == "hello\n"


@pytest.mark.parametrize(
    ("granted", "listed", "is_reached"),
    [
        ("db.test", "127.0.0.1 other DB.test # a comment", True),
        ("db.test", "127.0.0.1 mydb.test # db.test", False),
        ("db.test", "10.0.0.7 db.test", False),
        ("*.test", "127.0.0.1 db.test", False),
    ],
)
def test_a_granted_name_may_lead_where_the_hosts_file_says(server, tmp_path, monkeypatch, granted, listed, is_reached):
    (tmp_path / "hosts").write_text(f"{listed}\n")
    monkeypatch.setattr(local_names, "HOSTS_FILE", str(tmp_path / "hosts"))
    real = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *more, **options: real("127.0.0.1", *more, **options))
    with Sandbox({"network": [{"host": granted, "ports": [server.port]}]}) as box:
        result = fetch(box, server.url("db.test"))
    expected = ("db.test", []) if is_reached else ("", ["network.private"])
    assert (result.text, [each.rule for each in result.denials]) == expected


@every_wall
def test_the_user_is_told_of_a_hosts_port_and_the_workload_learns_nothing(wall, server, project):
    with socket.socket() as unused, Sandbox({**behind(wall), "workspace": {}}) as box:
        unused.bind(("127.0.0.1", 0))
        connect = python("import socket, sys; socket.create_connection(('localhost', int(sys.argv[1])))")
        closed, listening = (box.run([*connect, str(port)]) for port in (unused.getsockname()[1], server.port))
    assert (listening.stderr, listening.denials, server.connections) == (closed.stderr, (), 0)
    (said,) = services(box)
    assert said.endswith(f"add --allow localhost:{server.port}")


def test_a_sandbox_with_no_grant_at_all_is_told_too_and_at_once(server):
    with Sandbox() as box:
        assert box.run_code(f"import socket; socket.create_connection(('127.0.0.1', {server.port}))").error
        assert len(services(box)) == 1


@every_wall
def test_nothing_is_said_when_a_program_waits_for_its_own_server(wall, server, project):
    program = f"""
        import socket, sys
        address = ("127.0.0.1", {server.port})
        assert all(socket.socket().connect_ex(address) for _ in range(3))
        with socket.create_server(address):
            socket.create_connection(address).close()
        assert socket.socket().connect_ex(address)
        sys.exit(3)
    """
    with Sandbox({**behind(wall), "workspace": {}}) as box:
        assert box.run(python(program)).exit_code == 3
    assert services(box) == []


@on_the_hosts_kernel
def test_the_user_is_told_of_a_hosts_socket_unless_that_is_noise_or_unsafe(wall, project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "nscd").mkdir()
    names = (".s.PGSQL.5432", "docker.sock", "nscd/socket", "hidden")
    listeners = [socket.create_server(str(folder / name), family=socket.AF_UNIX) for name in names]
    program = f"""
        import socket
        own = socket.socket(socket.AF_UNIX)
        assert socket.socket(socket.AF_UNIX).connect_ex("own")
        own.bind("own")
        for name in {(*names, "absent")}:
            assert socket.socket(socket.AF_UNIX).connect_ex(f"{folder}/{{name}}")
    """
    with Sandbox({**behind(wall), "workspace": {}, "files": {"hide": [str(folder / "hidden")]}}) as box:
        result = box.run(python(program))
    for listener in listeners:
        listener.close()
    assert (result.exit_code, result.denials) == (0, ()), result.stderr
    database, docker = services(box)
    assert database.endswith(f"add --write {folder}/.s.PGSQL.5432")
    assert ("control of this machine" in docker, "--write" in docker) == (True, False)
