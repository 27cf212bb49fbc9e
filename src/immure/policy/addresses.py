"""Classify IP addresses as public or special.

The standard library's `is_global` is not enough: it accepts multicast, and private IPv4 addresses embedded in IPv6.
"""

import ipaddress

#: From the IANA registries of special-purpose addresses. The first match decides.
SPECIAL = {
    "0.0.0.0/8": "unspecified",
    "10.0.0.0/8": "private",
    "100.100.100.200/32": "cloud metadata",
    "100.64.0.0/10": "private",
    "127.0.0.0/8": "loopback",
    "168.63.129.16/32": "cloud metadata",
    "169.254.0.0/16": "link-local",
    "172.16.0.0/12": "private",
    "192.0.0.0/24": "reserved",
    "192.0.2.0/24": "documentation",
    "192.88.99.0/24": "reserved",
    "192.168.0.0/16": "private",
    "198.18.0.0/15": "reserved",
    "198.51.100.0/24": "documentation",
    "203.0.113.0/24": "documentation",
    "224.0.0.0/4": "multicast",
    "240.0.0.0/4": "reserved",
    "::/128": "unspecified",
    "::1/128": "loopback",
    "2001::/23": "reserved",
    "2001:db8::/32": "documentation",
    "3fff::/20": "documentation",
    "fd00:ec2::254/128": "cloud metadata",
    "fc00::/7": "private",
    "fe80::/10": "link-local",
    "ff00::/8": "multicast",
}
#: IPv6 blocks that embed an IPv4 address (mapped, NAT64 and 6to4), each with the right shift that extracts it.
EMBEDDING = {"::ffff:0:0/96": 0, "64:ff9b::/96": 0, "2002::/16": 80}

_SPECIAL = [(ipaddress.ip_network(block), kind) for block, kind in SPECIAL.items()]
_EMBEDDING = [(ipaddress.ip_network(block), shift) for block, shift in EMBEDDING.items()]
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")


def classify(text: str) -> str:
    """Return "public", or the kind of special address that `text` is."""
    address = ipaddress.ip_address(text.partition("%")[0])
    for block, shift in _EMBEDDING:
        if address in block:
            address = ipaddress.IPv4Address(int(address) >> shift & 0xFFFFFFFF)
    usual = "public" if address.version == 4 or address in _GLOBAL_UNICAST else "reserved"
    return next((kind for block, kind in _SPECIAL if address in block), usual)
