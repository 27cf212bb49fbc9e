"""Pure decisions: nothing here makes a socket."""

import ipaddress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.invariants import check_address

from immure.policy.addresses import EMBEDDING, SPECIAL, classify

EXAMPLES = {
    "public": "9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.32.0.0 2600::1 64:ff9b::b00:1 2002:b00:1::",
    "unspecified": "0.0.0.0 0.1.2.3 ::",
    "loopback": "127.0.0.1 127.255.255.254 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::",
    "private": "10.0.0.1 172.31.255.255 192.168.1.1 100.100.100.100 fd00::1",
    "link-local": "169.254.169.254 ::ffff:a9fe:a9fe fe80::1%eth0",
    "cloud metadata": "168.63.129.16 100.100.100.200 fd00:ec2::254",
    "multicast": "224.0.0.1 239.255.255.255 ff0e::1",
    "documentation": "192.0.2.1 198.51.100.1 203.0.113.1 2001:db8::1 3fff::1",
    "reserved": "255.255.255.255 198.18.1.1 192.0.0.192 ::127.0.0.1 ::ffff:0:a00:1 2001::1 64:ff9b:1::1 fec0::1",
}


@pytest.mark.parametrize(("address", "kind"), [(each, kind) for kind in EXAMPLES for each in EXAMPLES[kind].split()])
def test_an_address_has_its_kind(address, kind):
    assert classify(address) == kind


def test_each_special_block_is_special_to_its_edges():
    for text, kind in SPECIAL.items():
        block = ipaddress.ip_network(text)
        assert classify(str(block[0])) == classify(str(block[-1])) == kind
        for edge in (int(block[0]) - 1, int(block[-1]) + 1):
            check_address((edge % 2**block.max_prefixlen).to_bytes(block.max_prefixlen // 8))


@given(st.ip_addresses() | st.one_of(st.ip_addresses(network=block) for block in ("2000::/3", *EMBEDDING)))
def test_nothing_is_public_that_the_standard_library_knows_to_be_special(address):
    check_address(address.packed)
