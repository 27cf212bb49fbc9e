"""Names that lead to this machine without DNS: those beneath `localhost` (RFC 6761), and those in /etc/hosts."""

import re
import socket
import time
from collections.abc import Iterable

from immure.network import limits
from immure.network.tls import client_hello
from immure.policy import hosts
from immure.policy.sections.network import NetworkGrant
from immure.steps import Wait, ready_now

HOSTS_FILE = "/etc/hosts"

#: Seconds to wait for a client's first bytes, which show the name that it wants when several share a port.
_NAMING_SECONDS = 2.0
_HOST_HEADER = re.compile(rb"\nhost:[ \t]*([!-~]+)", re.IGNORECASE)


def in_hosts_file(name: str) -> set[str]:
    """Return the addresses that this machine's administrator has given to a name."""
    try:
        with open(HOSTS_FILE, errors="replace") as file:
            entries = [line.partition("#")[0].lower().split() for line in file if name in line.lower()]
    except OSError:
        return set()
    return {address for words in entries if name in words[1:] and (address := hosts.as_address(words[0]))}


def meant_by(client: socket.socket, address: str, port: int, grants: Iterable[NetworkGrant]) -> str:
    """Return the granted name beneath `localhost` that a connection to loopback is for, or else its address.

    Those names all have one address, and curl and browsers do not even look them up. So where a port has several
    grants, the client's TLS server name or Host header selects one. Its later requests must use that name too.
    """
    local = [grant.host for grant in grants if port in grant.ports and hosts.is_local(grant.host)]
    named = [pattern for pattern in local if hosts.is_beneath_localhost(pattern)]
    if not named:
        return address
    if len(local) == 1 and not named[0].startswith("*"):
        return str(named[0])
    claimed = _claimed_name(client)
    return claimed if any(pattern.covers(claimed) for pattern in named) else address


def _claimed_name(client: socket.socket) -> str:
    """Return the TLS server name or the Host that a client opens with, without taking its bytes. It may be empty."""
    if not ready_now(Wait((client.fileno(),), until=time.monotonic() + _NAMING_SECONDS)):
        return ""
    data = client.recv(limits.HEAD_BYTES, socket.MSG_PEEK)
    try:
        if header := None if data.startswith(b"\x16") else _HOST_HEADER.search(data):
            return hosts.normalise(hosts.split_port(header[1].decode())[0])
        opening = client_hello.recognise(data)
        return hosts.normalise(opening.server_name) if opening and opening.server_name else ""
    except ValueError:
        return ""
