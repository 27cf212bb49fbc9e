"""Names, addresses and ports, as users meet them."""

import base64
import json
import select
import socket
import urllib.request

import pytest
from support import IMMURE, PYTHON, eventually, immure, record
from support.filters import failing
from support.island import NameServer, is_an_island, neighbour, on_an_island, own_address
from support.processes import attempt, finish
from support.servers import Authority, Http, Tcp, free_port

from immure import HostUnsupported, Sandbox

NO_SUCH_HOST, CANNOT_CONNECT = 6, 7  # curl's statuses
#: An address that counts as public. It is only ever used on an island.
PUBLIC = "192.0.3.7"
WITHOUT_NF_TABLES = failing("socket", argument=2, equals=12)  # NETLINK_NETFILTER


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """What the supervisor's look-ups find. An island has a name server instead."""
    known, real = {"127.0.0.1": ["127.0.0.1"]}, socket.getaddrinfo

    def look_up(host, port, *arguments, **options):
        if (found := known.get(host.decode() if isinstance(host, bytes) else host)) is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [answer for each in found for answer in real(each, port, *arguments, **options)]

    if not is_an_island():
        monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return known


@pytest.fixture
def server():
    with Http() as server:
        yield server


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def curl(box, url, *options):
    return box.run(["curl", "-sS", *options, url], timeout=60)


def rules(result):
    return [denial.rule for denial in result.denials]


def serve_inside(box, address, port):
    box.files.write("index.html", b"inside\n")
    box.spawn([PYTHON, "-m", "http.server", "--bind", address, str(port)])
    eventually(lambda: f":{port:04X} " in box.run(["cat", "/proc/net/tcp", "/proc/net/tcp6"]).text)


@on_an_island
def test_an_unlisted_name_fails_unasked_and_the_flag_that_is_offered_allows_it(project):
    with NameServer({"docs.test": neighbour(PUBLIC)}) as resolver, Http(address=PUBLIC, port=80):
        command = ["--", "curl", "-sS", "http://docs.test/"]
        denied = immure("run", *command)
        assert (denied.returncode, resolver.asked) == (NO_SUCH_HOST, [])
        assert "--allow docs.test" in denied.stderr
        assert immure("run", "--allow", "docs.test", *command).stdout == "hello\n"
        assert set(resolver.asked) == {"docs.test"}


@pytest.mark.parametrize("granted", ["bücher.test", "XN--BCHER-KVA.Test."])
@pytest.mark.parametrize("more", [{}, {"allow": ["GET /"]}], ids=["unopened", "opened"])
def test_every_spelling_of_a_name_gets_one_verdict(authority, granted, more):
    spellings = ["bücher.test", "BÜCHER.TEST", "bücher.test.", "xn--bcher-kva.test", "XN--BCHER-KVA.TEST."]
    with Http(tls=authority.context("xn--bcher-kva.test")) as server:
        with Sandbox({"network": [server.grant(granted, ca=authority.path, **more)]}) as box:
            assert [curl(box, server.url(each)).text for each in spellings] == ["hello\n"] * len(spellings)
        with Sandbox({"network": [server.grant("bucher.test")]}) as box:
            denials = [curl(box, server.url(each)).denials for each in spellings]
        hosts = [[denial.fix.partition(":")[0] for denial in each] for each in denials]
        assert hosts == [["--allow xn--bcher-kva.test"]] * 5


@pytest.mark.parametrize("answer", ["127.0.0.1", "::ffff:127.0.0.1"])
@pytest.mark.parametrize("host", ["intranet.test", "*"])
def test_a_name_that_resolves_to_a_private_address_needs_the_grants_consent(names, server, host, answer):
    names["intranet.test"] = [answer]
    grant, url = {"host": host, "ports": [server.port]}, server.url("intranet.test")
    with Sandbox({"network": [grant]}) as box:
        denied = curl(box, url)
    assert (rules(denied), server.connections) == (["network.private"], 0)
    assert "set `address = " in denied.denials[0].fix
    for consent in ({"private_addresses": True}, {"address": "127.0.0.1"}):
        with Sandbox({"network": [grant | consent]}) as box:
            assert curl(box, url).text == "hello\n"


def test_a_granted_name_that_does_not_resolve_is_a_failure_and_no_denial():
    with Sandbox({"network": [{"host": "gone.test"}]}) as box:
        result = curl(box, "http://gone.test/", "-i")
    assert result.stdout.startswith(b"HTTP/1.1 502")
    assert (b"does not resolve" in result.stdout, result.denials) == (True, ())


@pytest.mark.parametrize("answers", [["::1"], ["127.0.0.1", "::1"]], ids=["alone", "after a dead IPv4 address"])
def test_a_host_is_reached_over_ipv6(names, answers):
    names["six.test"] = answers
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        with (
            Http(address="::1", port=dead.getsockname()[1]) as server,
            Sandbox({"network": [{"host": "six.test", "ports": [server.port], "private_addresses": True}]}) as box,
        ):
            assert curl(box, server.url("six.test")).text == "hello\n"


@on_an_island
def test_an_address_is_granted_like_a_name(authority):
    for granted, other in (("192.0.2.7", "192.0.2.8"), ("2001:db8::7", "2001:db8::8")):
        with (
            Http(address=own_address(granted), port=443, tls=authority.context(granted)) as server,
            Http(address=own_address(other), port=443) as bystander,
        ):
            for more in ({}, {"allow": ["GET /"]}):
                with Sandbox({"network": [{"host": granted, "ca": authority.path, **more}]}) as box:
                    urls = [server.url(f"[{each}]" if ":" in each else each) for each in (granted, other)]
                    assert curl(box, urls[0]).text == "hello\n"
                    assert curl(box, urls[1]).exit_code == CANNOT_CONNECT
            assert bystander.connections == 0


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_a_dev_server_is_published_on_the_hosts_loopback_alone(address):
    port = free_port()
    with Sandbox({"publish": [{"port": 3000, "host_port": port}]}) as box:
        serve_inside(box, address, 3000)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/", timeout=60) as response:
            assert response.read() == b"inside\n"
        assert [line.split()[3] for line in finish("ss", "-Hltn", f"sport = {port}").stdout.splitlines()] == [
            f"127.0.0.1:{port}"
        ]
    with socket.socket() as visitor, pytest.raises(ConnectionRefusedError):
        visitor.connect(("127.0.0.1", port))


def test_a_port_that_is_in_use_is_not_published(server):
    with pytest.raises(HostUnsupported, match="in use"):
        Sandbox({"publish": [server.port]})


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_one_granted_host_port_works_and_the_next_does_not(address):
    with (
        Http(address=address) as granted,
        Http(address=address) as other,
        Sandbox({"network": [{"host": "localhost", "ports": [granted.port]}]}) as box,
    ):
        for spelling in ("localhost", "127.0.0.1", "[::1]"):
            assert curl(box, granted.url(spelling)).text == "hello\n"
            assert curl(box, other.url(spelling)).exit_code == CANNOT_CONNECT
        assert other.connections == 0


@pytest.mark.parametrize("everywhere", ["0.0.0.0", "::"])
def test_the_workload_keeps_a_port_that_is_granted_on_another_host(server, everywhere):
    with Sandbox({"network": [server.grant("remote.test")]}) as box:
        serve_inside(box, everywhere, server.port)
        assert curl(box, server.url("remote.test")).text == "hello\n"
        for own in ("localhost", "127.0.0.1", "$(uname -n)", "0.0.0.0"):
            assert box.run(f"curl -sS {server.url(own)}", timeout=60).text == "inside\n"
        assert server.connections == 1


def test_without_nf_tables_grants_still_hold_and_their_ports_are_taken(server, project, tmp_path):
    policy = tmp_path / "policy.toml"
    policy.write_text(f'[[network]]\nhost = "remote.test"\nports = [{server.port}]\naddress = "127.0.0.1"\n')
    run = [*IMMURE, "run", "-p", policy]
    bind = attempt(f"socket.socket().bind(('0.0.0.0', {server.port}))")
    assert finish(*run, "--", *bind).stdout == "ok\n"
    assert finish(*WITHOUT_NF_TABLES, *run, "--", *bind).stdout == "EADDRINUSE\n"

    fetch = ["--", "curl", "-fsS", *map(server.url, ["remote.test", "localhost", "other.test"])]
    assert (finish(*WITHOUT_NF_TABLES, *run, *fetch).stdout, server.connections) == ("hello\n", 1)
    assert finish(*WITHOUT_NF_TABLES, *run, "--allow", f"localhost:{server.port}", *fetch).stdout == "hello\n" * 2


@pytest.mark.parametrize(("ports", "said"), [([53], "port 53"), (range(2000, 2300), "too many ports")])
def test_without_nf_tables_ports_that_cannot_be_served_stop_the_start(project, ports, said):
    run = [*IMMURE, "run", *(f"--allow=remote.test:{port}" for port in ports), "--", "echo", "started"]
    assert finish(*run).stdout == "started\n"
    done = finish(*WITHOUT_NF_TABLES, *run)
    assert (done.returncode, done.stdout) == (125, "")
    assert said in done.stderr


def test_without_nf_tables_doctor_names_the_clash(project):
    assert "cannot listen on a port that is granted" in " ".join(
        finish(*WITHOUT_NF_TABLES, *IMMURE, "doctor", "--json").stdout.split()
    )


class CompanyProxy(Tcp):
    """It wants a password, and leads every tunnel to one server."""

    PASSWORD, ESCAPED = "dummy p@ss/word", "dummy%20p%40ss%2Fword"
    CREDENTIALS = base64.b64encode(f"employee:{PASSWORD}".encode()).decode()

    def __init__(self, server):
        self.server, self.asked = server, []
        super().__init__(self._tunnel)

    def _tunnel(self, client):
        with client.makefile("rb", buffering=0) as stream:
            head = [line.decode().strip() for line in iter(lambda: stream.readline() or b"\r\n", b"\r\n")]
        self.asked.append(head[0])
        if f"Proxy-Authorization: Basic {self.CREDENTIALS}" not in head:
            client.sendall(f"HTTP/1.1 407 Not {head[-1]}\r\n\r\n".encode())
            return
        with socket.create_connection(("127.0.0.1", self.server.port)) as server:
            client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            while data := (ready := select.select([client, server], [], [])[0][0]).recv(65536):
                (client if ready is server else server).sendall(data)


@pytest.fixture
def proxy(tmp_path, names, monkeypatch):
    company = Authority(tmp_path, "Company authority")
    names["proxy.test"] = ["127.0.0.1"]
    with Http(tls=company.context("api.vendor.test")) as server, CompanyProxy(server) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", f"http://employee:{proxy.ESCAPED}@proxy.test:{proxy.port}")
        monkeypatch.setenv("SSL_CERT_FILE", company.path)
        yield proxy


@pytest.mark.parametrize("more", [{}, {"allow": ["GET /"]}], ids=["unopened", "opened"])
def test_a_company_proxy_is_chained_to_after_the_policy(proxy, more):
    with Sandbox({"network": [{"host": "api.vendor.test", **more}]}) as box:
        assert curl(box, "https://api.vendor.test/").text == "hello\n"
        assert rules(curl(box, "https://other.test/")) == ["network.unlisted"]
        assert rules(curl(box, "https://api.vendor.test:8443/")) == ["network.unlisted"]
    assert proxy.asked == ["CONNECT api.vendor.test:443 HTTP/1.1"]
    assert "proxy-authorization" not in proxy.server.requests[0].headers


def test_the_proxys_password_is_neither_inside_nor_in_the_record(proxy, monkeypatch):
    monkeypatch.setattr(proxy, "CREDENTIALS", "changed")
    with Sandbox({"network": [{"host": "api.vendor.test"}]}) as box:
        seen = box.run("curl -si http://api.vendor.test/; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline").text
    assert "status 407" in seen
    for form in (proxy.PASSWORD, proxy.ESCAPED, CompanyProxy.CREDENTIALS):
        assert form not in seen + json.dumps(record())


@pytest.mark.parametrize(
    ("exceptions", "is_direct"),
    [
        *((each, True) for each in ("api.vendor.test", "other.test, .Vendor.test", "*.vendor.test", "*")),
        *((each, False) for each in ("", "dor.test", "api.vendor.test:1", "10.0.0.0/8,<local>")),
    ],
)
def test_no_proxy_names_the_hosts_that_are_dialled_directly(proxy, names, monkeypatch, exceptions, is_direct):
    monkeypatch.setenv("NO_PROXY", exceptions)
    names["api.vendor.test"] = ["127.0.0.1"]
    with Sandbox(
        {"network": [{"host": "*.vendor.test", "ports": [proxy.server.port], "private_addresses": True}]}
    ) as box:
        assert curl(box, proxy.server.url("api.vendor.test")).text == "hello\n"
    assert proxy.connections == (0 if is_direct else 1)


@pytest.mark.parametrize("host", ["localhost", "remote.test"])
def test_localhost_and_a_grant_with_an_address_bypass_the_proxy(proxy, server, host):
    grant = {"host": host, "ports": [server.port]} if host == "localhost" else server.grant(host)
    with Sandbox({"network": [grant]}) as box:
        assert (curl(box, server.url(host)).text, proxy.connections) == ("hello\n", 0)


def test_the_proxy_is_no_way_to_a_private_address(proxy, names):
    names["api.vendor.test"] = ["127.0.0.1"]
    with Sandbox({"network": [{"host": "api.vendor.test"}]}) as box:
        assert (rules(curl(box, "https://api.vendor.test/")), proxy.connections) == (["network.private"], 0)


@pytest.mark.parametrize(
    "url",
    [
        "socks5://employee:dummy@proxy.test",
        "http://employee:dummy@proxy.test:port",
        "http://employee:123/dummy@proxy.test:3128",
        "http://employee:#dummy@proxy.test:3128",
    ],
)
def test_a_proxy_that_cannot_be_understood_stops_the_start_and_is_not_repeated(monkeypatch, url):
    monkeypatch.setenv("HTTPS_PROXY", url)
    with pytest.raises(HostUnsupported, match="HTTPS_PROXY") as caught:
        Sandbox({"network": [{"host": "api.vendor.test"}]})
    assert "dummy" not in str(caught.value)
