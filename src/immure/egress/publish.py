"""Offer a sandbox's port on the host's loopback, and nowhere else."""

import errno
import socket
from collections.abc import Callable

from immure.egress import limits, tunnel
from immure.egress.circuits import Circuit
from immure.egress.judge import Judge
from immure.errors import HostUnsupported
from immure.gate import Allow
from immure.policy.network import Published

_PUBLISHED = Allow("publish", "the port is published")


def listen(published: Published) -> socket.socket:
    port = published.host_port or published.port
    try:
        return socket.create_server(("127.0.0.1", port), backlog=512)
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else "this user may not listen on it"
        raise HostUnsupported(
            f"cannot publish on port {port} of this machine: {reason}",
            fix=f"choose another: `--publish HOST_PORT:{published.port}`",
        ) from None


def serve(
    judge: Judge, port: int, lend: Callable[[bool], socket.socket], circuit: Circuit, visitor: socket.socket
) -> None:
    """`lend` gives a socket in the sandbox's namespace: for IPv6 if it is asked with True."""
    judge.ask("network.accept", f"localhost:{port}", "localhost", lambda: _PUBLISHED)
    try:
        inside = _connected(circuit.own(lend(False)), "127.0.0.1", port)
    except ConnectionRefusedError:  # A server that listens on `localhost` may have only its IPv6 address.
        inside = _connected(circuit.own(lend(True)), "::1", port)
    with tunnel.flowing(circuit, inside, visitor):
        tunnel.carry(visitor, inside)


def _connected(line: socket.socket, address: str, port: int) -> socket.socket:
    line.settimeout(limits.DIAL_SECONDS)
    line.connect((address, port))
    line.setblocking(True)
    return line
