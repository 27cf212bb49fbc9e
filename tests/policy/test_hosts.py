import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.invariants import check_host

from immure.policy import hosts
from immure.policy.hosts import HostPattern

PIECES = [*"aZ09-_.:[]%*@/ \0\n", "0x", "xn--", "127", "::", "ffff", *"\u00df\u212a\u3002\uff11\u00ad\u200d\ud800"]
NAMES = st.lists(st.sampled_from(["a", "b", "ab", "a-b"]), min_size=1, max_size=4).map(".".join)


@pytest.mark.parametrize(
    ("text", "normal"),
    [
        ("API.Example.COM.", "api.example.com"),
        ("_srv.example.com", "_srv.example.com"),
        ("B\u00fccher.example", "xn--bcher-kva.example"),
        ("fa\u00df.example", "xn--fa-hia.example"),
        ("\uff41\u3002example", "a.example"),
        ("[2001:DB8:0::1]", "2001:db8::1"),
        ("::ffff:7f00:1", "127.0.0.1"),
    ],
)
def test_every_spelling_has_one_normal_form(text, normal):
    assert hosts.normalise(text) == normal


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..b", ".a", "a..", "-a.test", "a b", "a\n", "a\0.test", "a@b", "a/b", "a%2eb", "\ud800"),
        *("a" * 64, "a." * 127 + "a", "fe80::1%lo", "[127.0.0.1]"),
        *("2130706433", "0x7f.1", "127.1", "0177.0.0.1", "127.0.0.1.", "\uff11\uff12\uff17.0.0.1"),
    ],
)
def test_what_is_not_plainly_a_name_or_an_address_is_refused(text):
    with pytest.raises(ValueError):
        hosts.normalise(text)


@given(st.lists(st.sampled_from(PIECES), max_size=10).map("".join) | st.text() | st.ip_addresses().map(str))
def test_a_normal_form_is_stable_and_hides_no_address(text):
    check_host(text)


@given(st.lists(st.text("ab\u00e9\u00dc\u00f1", min_size=1, max_size=8), min_size=1, max_size=3).map(".".join))
def test_international_names_agree_with_the_standard_library(name):
    assert hosts.normalise(name) == name.encode("idna").decode().lower()


@given(st.ip_addresses(v=6))
def test_the_long_and_short_forms_of_an_address_are_one(address):
    long = ":".join(f"{int(address) >> shift & 0xFFFF:04X}" for shift in range(112, -1, -16))
    assert ipaddress.ip_address(hosts.normalise(f"[{long}]")) == (address.ipv4_mapped or address)


@given(NAMES, NAMES)
def test_a_wildcard_covers_whole_labels_beneath_its_name(parent, host):
    above, labels = parent.split("."), host.split(".")
    assert HostPattern.read(f"*.{parent}").covers(host) == (len(labels) > len(above) and labels[-len(above) :] == above)
    assert HostPattern.read(parent).covers(host) == (host == parent)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1", "127.9.9.9", "::1"])
def test_a_star_does_not_cover_loopback(host):
    assert not HostPattern.read("*").covers(host)


@pytest.mark.parametrize("text", ["a.*.test", "*a.test", "*.", "*.192.0.2.1", "a.test:443", "192.0.2.0/24", 7])
def test_a_malformed_pattern_is_refused(text):
    with pytest.raises(ValueError):
        HostPattern.read(text)


def test_a_url_is_refused_without_repeating_its_password():
    with pytest.raises(ValueError, match="host alone") as caught:
        HostPattern.read("https://user:dummy-password@a.test/")
    assert "dummy-password" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "parts"),
    [("a", ("a", None)), ("a:22", ("a", 22)), ("[::1]:65535", ("[::1]", 65535)), ("::1:80", ("::1:80", None))],
)
def test_a_port_is_split_from_its_host(text, parts):
    assert hosts.split_port(text) == parts


@pytest.mark.parametrize("port", ["", "0", "65536", "+80", "8 0", "80\n", "\uff18\uff10"])
def test_a_malformed_port_is_refused(port):
    with pytest.raises(ValueError, match="a port is"):
        hosts.split_port(f"a.test:{port}")
