"""A task's services reach each other on their own networks, and gain nothing else by it."""

import contextlib
import errno
import os
import socket
import struct
import subprocess
import urllib.request
from pathlib import Path

import pytest
from support import PYTHON, eventually, need, record
from support.images import Image, busybox
from support.island import neighbour, on_an_island
from support.servers import Http, Tcp, free_port
from support.widening import allow, publish

from immure import HostUnsupported, PolicyError, Sandbox, Task
from immure.network.topology import MAX_LINKS, MAX_SERVICES, Attachment, Member, Segment, Topology
from immure.policy.sections.image import ImageName
from immure.runtime.features.mesh import Mesh
from immure.runtime.features.registry import start_sandbox
from immure.runtime.operations import SandboxOperations
from immure.runtime.supervisor import Supervisor
from immure.runtime.variant import Variant
from immure.walls.limits import socket_buffers

SEGMENTS = {"front": Segment(), "back": Segment(internal=True)}


def on(*networks, aliases=(), **more):
    return Member(networks={name: Attachment(aliases=aliases) for name in networks}, **more)


class Services:
    """The services of one task, each started when it is first asked for. By default they have the host's programs."""

    def __init__(self, task, members, image=None, segments=SEGMENTS):
        self.task, self._image, self._boxes = task, image, {}
        self.mesh = Mesh(task._runtime, Topology(segments, members))

    def __getitem__(self, name):
        if name not in self._boxes:
            variant = Variant(image=self._image, service=name, features=lambda each: [self.mesh.member(name, each)])
            box = self._boxes[name] = Sandbox.__new__(Sandbox)
            box._attach(
                self.task, SandboxOperations(start_sandbox(self.task._runtime, variant=variant)), owns_task=False
            )
        return self._boxes[name]

    def address(self, name, network="front"):
        return self.mesh.topology.addresses[network][name]


@pytest.fixture
def services(tmp_path, monkeypatch):
    need("busybox")
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        yield lambda policy=None, image=None, **members: Services(stack.enter_context(Task(policy)), members, image)


def serve(box, text, at="8000"):
    """Start a web server, which is listening when this returns."""
    need("busybox")
    box.run(f"mkdir -p /tmp/{at}; echo {text} > /tmp/{at}/index.html; busybox httpd -p {at} -h /tmp/{at}", check=True)


def get(box, place, *options):
    return box.run(["busybox", "wget", "-qO-", *options, f"http://{place}/"], timeout=30)


def socket_in(box):
    """A TCP socket of the sandbox's network, with which a test can do what a workload could."""
    lent = box._operations._sandbox.init.lend_socket(False, 0)
    lent.settimeout(20)
    return lent


_MAKE_SOCKET = """
import ctypes, fcntl, socket, sys
namespace, channel, *kind = map(int, sys.argv[1:])
for each in (fcntl.ioctl(namespace, 0xB701), namespace):
    assert ctypes.CDLL(None).setns(each, 0) == 0
socket.send_fds(socket.socket(fileno=channel), [b"."], [socket.socket(*kind).detach()])
"""


def privileged_socket_in(box, *kind):
    """A socket of the sandbox's network, of a kind that no workload can make."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        given = [box._operations._sandbox.init.handles["net"], theirs.fileno()]
        numbers = [str(int(each)) for each in (*given, *kind)]
        subprocess.run([PYTHON, "-IS", "-c", _MAKE_SOCKET, *numbers], pass_fds=given, check=True)
        return socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])


def datagram(source, destination, text):
    """An IPv4 packet for UDP port 9000."""
    udp = struct.pack("!4H", 9000, 9000, 8 + len(text), 0) + text.encode()
    addresses = socket.inet_aton(source) + socket.inet_aton(destination)
    head = struct.pack("!BBH4xBB", 0x45, 0, 20 + len(udp), 64, socket.IPPROTO_UDP)
    checksum = -sum(struct.unpack("!9H", head + addresses)) % 0xFFFF
    return head + checksum.to_bytes(2) + addresses + udp


def rules(result):
    return [denial.rule for denial in result.denials]


def test_images_find_each_other_by_every_name_and_the_record_says_so(services, tmp_path):
    image = ImageName.read(Image(busybox(), compress=bytes).write(tmp_path / "layout"), "/")
    web = on("front", aliases=["www.example.com"], hostname="Shop", container_name="shop_1")
    net = services(image=image, web=web, client=on("front", links={"linked": "web"}))
    # The name is known before its service starts.
    assert net.address("web") in net["client"].run("nslookup -type=a web").text
    serve(net["web"], "hello")
    names = "web WEB shop shop_1 www.example.com linked"
    assert net["client"].run(f"for name in {names}; do wget -qO- $name:8000; done").text == "hello\n" * 6
    assert net["web"].run("hostname; hostname -i").text.split() == ["Shop", net.address("web")]
    assert "name = web" in net["client"].run(f"nslookup {net.address('web')}").text
    (created,) = (each for each in record(net.task.id) if each["operation"] == "network.create")
    assert (created["resource"], created["internal"]) == ("front", False)
    assert created["members"] == {name: net.address(name) for name in ("web", "client")}


_DATAGRAMS = """
import socket, sys
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("", 9000))
print(flush=True)
for _ in range(3):
    print(server.recv(100).decode())
"""
_SENDER = """
import socket
client = socket.socket(type=socket.SOCK_DGRAM)
client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
for host in ("a", "10.213.0.255", "255.255.255.255"):
    client.sendto(host.encode(), (host, 9000))
"""


def test_datagrams_and_broadcasts_pass(services):
    net = services(a=on("front"), b=on("front"))
    server = net["a"].spawn([PYTHON, "-IS", "-c", _DATAGRAMS], timeout=30)
    next(server.stream())
    net["b"].run([PYTHON, "-IS", "-c", _SENDER], check=True)
    assert sorted(server.wait().text.split()) == ["10.213.0.255", "255.255.255.255", "a"]


def test_a_scan_tells_open_from_closed_from_absent(services):
    net = services(a=on("front"), b=on("front"))
    serve(net["a"], "a")
    outcomes = {(net.address("a"), 8000): 0, (net.address("a"), 8001): errno.ECONNREFUSED}
    for place, outcome in {**outcomes, ("10.213.0.99", 8000): errno.EHOSTUNREACH}.items():
        with socket_in(net["b"]) as probe:
            assert probe.connect_ex(place) == outcome


def test_networks_are_separate_even_with_a_service_on_both(services):
    net = services(web=on("front"), proxy=on("front", "back"), db=on("back"))
    for name in ("db", "proxy"):
        serve(net[name], name)
    assert (get(net["proxy"], "db:8000").text, get(net["web"], "proxy:8000").text) == ("db\n", "proxy\n")
    assert rules(get(net["web"], "db:8000")) == ["network.separate"]
    for name in ("db", "proxy"):
        assert "unreachable" in get(net["web"], f"{net.address(name, 'back')}:8000").stderr.decode()
    assert net["proxy"].run("cat /proc/sys/net/ipv4/ip_forward").text == "0\n"


@pytest.mark.slow
@on_an_island
def test_a_host_that_forwards_makes_no_router_of_a_service(services):
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    net = services(web=on("front"), proxy=on("front", "back"), db=on("back"))
    assert net["proxy"].run("cat /proc/sys/net/ipv4/conf/eth?/forwarding").text == "0\n0\n"


def test_two_tasks_never_meet_and_the_host_gains_no_interface(services):
    before = socket.if_nameindex()
    one, other = (services(a=on("front"), b=on("front")) for _ in range(2))
    assert one.address("a") == other.address("a")
    serve(one["a"], "one")
    other["a"].run("true")
    assert get(one["b"], "a:8000").text == "one\n"
    assert "refused" in get(other["b"], "a:8000").stderr.decode()
    assert socket.if_nameindex() == before


def test_what_listens_on_loopback_stays_private(services):
    with Http() as host:
        net = services({"network": [{"host": "localhost", "ports": [host.port]}]}, a=on("front", "back"), b=on("back"))
        serve(net["a"], "private", "127.0.0.1:8000")
        assert [get(net["a"], f"127.0.0.1:{port}").text for port in (8000, host.port)] == ["private\n", "hello\n"]
        for place in ("a:8000", f"a:{host.port}", "a:53", "a:1", f"127.0.0.1:{host.port}"):
            assert "refused" in get(net["b"], place).stderr.decode()
        assert host.connections == 1


@pytest.mark.parametrize("is_late", [False, True])
def test_only_a_service_on_an_open_network_has_the_tasks_grants(services, is_late):
    with Http() as host:
        policy = {} if is_late else {"network": [{"host": "localhost", "ports": [host.port]}, host.grant("api.test")]}
        net = services(policy, open=on("front", "back"), closed=on("back"), none=Member())
        serve(net["open"], "open")
        boxes = [net["closed"], net["none"]]
        if is_late:
            allow(net.task, f"localhost:{host.port}")
            allow(net.task, "api.test:8000")
        assert get(net["open"], f"localhost:{host.port}").text == "hello\n"
        assert "198.18." in net["open"].run("busybox nslookup -type=a api.test").text
        for box in (*boxes, net["closed"].fork()):
            assert get(box, f"localhost:{host.port}").exit_code != 0
            assert rules(get(box, f"api.test:{host.port}")) == ["network.separate"]
        assert host.connections == 1
        # Connections to a service's own address are not steered out with those to granted hosts.
        assert [get(net[name], "open:8000").text for name in ("open", "closed")] == ["open\n"] * 2


def test_a_peer_cannot_send_to_anothers_stand_in(services):
    with Http() as host:
        net = services({"network": [host.grant("api.test")]}, open=on("front", "back"), closed=on("back"))
        serve(net["open"], "open")
        assert get(net["open"], f"api.test:{host.port}").text == "hello\n"
        stand_in = net["open"].run("getent ahostsv4 api.test").text.split()[0]
        with socket_in(net["closed"]) as forced, socket_in(net["closed"]) as control:
            # A socket that is bound to a link needs no route.
            for each in (forced, control):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
            forced.setblocking(False)
            assert forced.connect_ex((stand_in, host.port)) == errno.EINPROGRESS
            control.connect((net.address("open", "back"), 8000))
            neighbours = net["closed"].run("cat /proc/net/arp").text
            assert net.address("open", "back") in neighbours
            assert stand_in not in neighbours
            with pytest.raises(OSError, match="not connected"):
                forced.getpeername()
        assert host.connections == 1


def test_even_a_forged_frame_reaches_only_the_address_on_its_link(services):
    net = services({"network": [{"host": "api.test"}]}, a=on("front", "back"), b=on("back"), c=on("front"))
    own, source = net.address("a", "back"), net.address("b", "back")
    hardware = b"\x02\x00" + socket.inet_aton(own)
    with (
        privileged_socket_in(net["a"], socket.AF_INET, socket.SOCK_DGRAM, 0) as server,
        privileged_socket_in(net["b"], socket.AF_PACKET, socket.SOCK_DGRAM, 0) as forger,
    ):
        server.bind(("", 9000))
        server.settimeout(20)
        for destination in ("198.18.0.1", "198.18.1.1", "127.0.0.53", net.address("a"), own):
            forger.sendto(datagram(source, destination, destination), ("eth0", 0x0800, 0, 0, hardware))
        assert server.recv(100).decode() == own


@on_an_island
def test_an_address_of_the_tasks_networks_is_never_dialled_on_the_host(services):
    peer, hidden, outside = map(neighbour, ("10.213.0.2", "10.213.1.3", "10.99.0.1"))
    with Http(address="0.0.0.0", port=8000) as host:
        grants = [{"host": each, "ports": [8000], "private_addresses": True} for each in ("*", peer, hidden, outside)]
        net = services({"network": grants}, a=on("front", "back"), b=on("front"), c=on("back"))
        assert (net.address("a"), net.address("c", "back")) == (peer, hidden)
        serve(net["a"], "peer")
        assert [get(net["b"], f"{each}:8000").text for each in (peer, outside)] == ["peer\n", "hello\n"]
        assert rules(get(net["b"], f"{hidden}:8000")) == ["network.separate"]
        assert host.connections == 1


def test_an_alias_of_a_secrets_host_gets_only_the_placeholder(services, monkeypatch):
    monkeypatch.setenv("TOKEN", secret := "dummy-secret-0123456789abcdef")
    with Http() as host:
        policy = {"secrets": {"TOKEN": {"from": "env:TOKEN"}}, "network": [host.grant("api.test", secret="TOKEN")]}
        net = services(policy, mimic=on("back", aliases=["api.test"]), near=on("front", "back"), far=on("front"))
        fetch = f'busybox wget -qO- --header "Authorization: Bearer $TOKEN" http://api.test:{host.port}/'
        with socket_in(net["mimic"]) as listener:
            listener.bind(("", host.port))
            listener.listen()
            net["near"].spawn(fetch)
            with listener.accept()[0] as accepted, accepted.makefile() as lines:
                heard = "".join(iter(lambda: lines.readline().strip(), ""))
        assert f"Bearer {net['near'].run('echo $TOKEN').text.strip()}" in heard
        assert secret not in heard
        assert not host.requests
        assert net["far"].run(fetch).text == "hello\n"
        assert host.requests[0].headers["authorization"] == f"Bearer {secret}"


def test_a_published_port_leads_to_one_service(services):
    listed, other, closed = free_port(), free_port(), free_port()
    policy = {"publish": [{"port": 8000, "host_port": listed}, {"port": 8002, "host_port": closed}]}
    net = services(
        policy, web=on("front", ports=[8000]), main=on("front", is_default=True), db=on("back", ports=[8002])
    )
    for name, port in (("main", "8000"), ("main", "8001"), ("web", "8000"), ("web", "8001"), ("db", "8002")):
        serve(net[name], name, port)
    publish(net.task, f"{other}:8001")
    assert [urllib.request.urlopen(f"http://127.0.0.1:{each}").read() for each in (listed, other)] == [
        b"web\n",
        b"main\n",
    ]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", closed))


def test_a_rollback_keeps_the_address_and_a_fork_has_no_peers(services):
    net = services(a=on("front"), b=on("front"))
    serve(net["b"], "b")
    checkpoint = net["a"].checkpoint()
    for turn in range(2):
        serve(net["a"], turn)
        assert get(net["b"], "a:8000").text == f"{turn}\n"
        net["a"].rollback(checkpoint)
    assert rules(get(net["a"].fork(), "b:8000")) == ["network.separate"]
    assert get(net["a"], "b:8000").text == "b\n"


@pytest.mark.parametrize("cause", ["narrowing", "a peer's label"])
def test_what_cuts_the_way_out_leaves_the_peers(services, cause):
    with Tcp() as host, Http() as private:
        grants = [{"host": "localhost", "ports": [host.port]}, private.grant("private.test", labels=["private"])]
        net = services({"network": grants}, a=on("front"), b=on("front"))
        with socket_in(net["a"]) as listener, socket_in(net["b"]) as inward, socket_in(net["b"]) as outward:
            listener.bind(("", 8000))
            listener.listen()
            inward.connect((net.address("a"), 8000))
            outward.connect(("127.0.0.1", host.port))
            outward.sendall(b"out")
            assert outward.recv(3) == b"out"
            if cause == "narrowing":
                net.task.narrow({})
            else:
                assert get(net["a"], f"private.test:{private.port}").text == "hello\n"
            with contextlib.suppress(ConnectionResetError):
                assert outward.recv(1) == b""
            with listener.accept()[0] as accepted:
                inward.sendall(b"in")
                assert accepted.recv(2) == b"in"


def test_a_quarantine_ends_every_service_and_the_switch(services):
    net = services(a=on("front"), b=on("front"))
    serve(net["a"], "a")
    assert get(net["b"], "a:8000").text == "a\n"
    assert net.mesh._switch is not None
    Supervisor(net.task.id).stop(quarantine=True)
    eventually(lambda: net.mesh._switch is None)


def test_the_memory_watcher_counts_a_socket_between_services_as_the_workloads(services):
    net = services(a=on("front"), b=on("front"))
    serve(net["a"], "a")
    with socket_in(net["b"]) as client, privileged_socket_in(net["b"], socket.AF_NETLINK, socket.SOCK_RAW, 4) as lister:
        client.connect((net.address("a"), 8000))
        listed = {each.inode: each for each in socket_buffers.sockets(lister)}
        assert not listed[os.fstat(client.fileno()).st_ino].is_outward


def test_the_most_services_on_the_most_networks_can_be_linked():
    segments = {f"net{number}": Segment() for number in range(MAX_LINKS)}
    with Task() as task:
        net = Services(task, {f"s{number}": on(*segments) for number in range(MAX_SERVICES)}, segments=segments)
        serve(net["s63"], "last")
        assert get(net["s0"], f"{net.address('s63', 'net7')}:8000").text == "last\n"


def test_a_service_with_no_peer_needs_no_link(services):
    net = services(only=on("front", aliases=["self"]))
    serve(net["only"], "only")
    assert [get(net["only"], f"{name}:8000").text for name in ("only", "self")] == ["only\n"] * 2
    assert net.mesh._switch is None


@pytest.mark.parametrize("isolation", ["process", "microvm"])
def test_another_wall_refuses_to_link(services, isolation):
    with pytest.raises(PolicyError, match="only the container wall"):
        services({"isolation": isolation}, a=on("front"), b=on("front"))


def test_a_link_that_the_kernel_refuses_starts_nothing(services):
    net = services(a=on("front"), b=on("front"))
    net.mesh.topology.bridges["front"] = 1  # Loopback has this index.
    with pytest.raises(HostUnsupported, match="cannot link the task's services to each other: bridge: "):
        net["a"]
    assert "sandbox.failed" in [each["operation"] for each in record(net.task.id)]
