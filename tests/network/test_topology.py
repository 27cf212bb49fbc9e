"""Which addresses, names and way out each service gets."""

import pytest

from immure import PolicyError
from immure.network.topology import MAX_SERVICES, Attachment, Member, Segment, Topology


def on(*networks, aliases=(), address=None, **more):
    return Member(networks={name: Attachment(aliases=aliases, address=address) for name in networks}, **more)


def test_a_fixed_address_is_kept_and_given_to_nobody_else():
    members = {"a": on("net"), "b": on("net", address="172.28.0.2"), "c": on("net")}
    topology = Topology({"net": Segment(subnet="172.28.0.0/16")}, members)
    assert topology.addresses == {"net": {"a": "172.28.0.3", "b": "172.28.0.2", "c": "172.28.0.4"}}


def test_a_chosen_subnet_avoids_the_fixed_ones():
    segments = {"chosen": Segment(), "fixed": Segment(subnet="10.213.0.0/23")}
    topology = Topology(segments, {name: on("chosen", "fixed") for name in "ab"})
    assert str(topology.subnets["chosen"]) == "10.213.2.0/24"


def test_an_alias_counts_only_on_its_network_and_may_be_shared():
    twin = Member(networks={"one": Attachment(aliases=["pool"]), "two": Attachment(aliases=["other"])})
    members = {"a": twin, "b": twin, "client": on("one")}
    place = Topology({"one": Segment(), "two": Segment()}, members).place("client")
    assert place.addresses["pool"] == ["10.213.0.2", "10.213.0.3"]
    assert place.hidden_names == {"other"}


def test_the_default_bridge_gives_only_linked_names():
    members = {"a": on("bridge", links={"database": "b", "far": "c"}), "b": on("bridge"), "c": Member()}
    place = Topology({"bridge": Segment(has_names=False)}, members).place("a")
    assert place.addresses == {"a": ["10.213.0.2"], "database": ["10.213.0.3"]}


def test_the_hosts_file_has_the_services_own_name_and_the_extra_ones():
    members = {"a": on("net", extra_hosts={"old.test": "192.0.2.1"}), "b": on("net", hostname="localhost")}
    topology = Topology({"net": Segment()}, members)
    assert topology.place("a").hosts_file.splitlines()[2:] == ["192.0.2.1 old.test", "10.213.0.2 a"]
    assert "10.213" not in topology.place("b").hosts_file


@pytest.mark.parametrize(
    ("subnet", "member", "problem"),
    [
        (None, on("missing"), "there is no network missing"),
        (None, on("net", links={"x": "missing"}), "which is no service"),
        (None, on("net", hostname="a\nb"), "is not a host name"),
        (None, on("net", hostname="a." * 40 + "b"), "is not a host name"),
        (None, on("net", extra_hosts={"a b": "192.0.2.1"}), "`extra_hosts`"),
        (None, on("net", extra_hosts={"a": "host-gateway"}), "`extra_hosts`"),
        (None, on("net", address="172.28.0.2"), "not a free address"),
        ("172.28.0.0/24", on("net", address="172.28.0.255"), "not a free address"),
        ("172.28.0.0/24", on("net", address="nonsense"), "not a free address"),
        ("172.28.0.0/30", on("net"), "too small"),
        ("172.28.0.0/32", on("net"), "too small"),
        ("172.28.0.1/24", on("net"), "is not an IPv4 subnet"),
        ("fd00::/64", on("net"), "is not an IPv4 subnet"),
        ("198.18.1.0/24", on("net"), "overlaps 198.18.0.0/15"),
        ("0.0.0.0/0", on("net"), "overlaps"),
    ],
)
def test_what_cannot_be_laid_out_is_refused_with_a_fix(subnet, member, problem):
    with pytest.raises(PolicyError, match=problem) as raised:
        Topology({"net": Segment(subnet=subnet)}, {"a": member, "b": on("net")})
    assert raised.value.fix


def test_two_services_cannot_have_one_address():
    with pytest.raises(PolicyError, match="not a free address"):
        Topology({"net": Segment()}, {name: on("net", address="10.213.0.9") for name in "ab"})


def test_too_many_services_are_refused():
    with pytest.raises(PolicyError, match="there may be"):
        Topology({}, {f"s{number}": Member() for number in range(MAX_SERVICES + 1)})
