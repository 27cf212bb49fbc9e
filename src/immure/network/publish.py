"""Offer a sandbox's port on the host's loopback, and nowhere else."""

import errno
import socket
from collections.abc import Callable, Iterator

from immure.errors import HostUnsupported
from immure.gate import Allow, Ask, Denial, Layer, Scope, Verdict, flow, strictest
from immure.network import limits
from immure.network.decisions import NetworkGate
from immure.network.transport import tunnel
from immure.network.transport.connections import Connection
from immure.policy.hosts import LOCALHOST
from immure.policy.sections.network import Published
from immure.policy.values import Label

_PUBLISHED = Allow("publish", "the port is published")


def listen(published: Published) -> socket.socket:
    port = published.ports[1]
    try:
        return socket.create_server(("127.0.0.1", port), backlog=512)
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else "this user may not listen on it"
        raise HostUnsupported(
            f"cannot publish on port {port} of this machine: {reason}",
            fix=f"choose another: `--publish HOST_PORT:{published.port}`",
        ) from None


def serve(
    gate: NetworkGate,
    published: Published,
    open_socket: Callable[[bool, int], socket.socket],
    connection: Connection,
    client: socket.socket,
) -> None:
    """Relay a host connection to the sandbox's port. `open_socket(is_ipv6, port)` gives a socket inside it."""
    activity = gate.scope.tree.activity
    activity.begin()
    connection.at_close(activity.end)
    _admit(gate, published, connection, client)
    inside = dial(connection, open_socket, published.port)
    with tunnel.relaying(connection, inside, client):
        tunnel.relay(client, inside)


def dial(connection: Connection, open_socket: Callable[[bool, int], socket.socket], port: int) -> socket.socket:
    """Connect to a port inside a sandbox, with a socket that `connection` then owns. Raises OSError."""
    try:
        return _connected(connection.own(open_socket(False, port)), "127.0.0.1", port)
    except ConnectionRefusedError:  # A server that listens on `localhost` may have only its IPv6 address.
        return _connected(connection.own(open_socket(True, port)), "::1", port)


def _admit(gate: NetworkGate, published: Published, connection: Connection, client: socket.socket) -> None:
    resource = f"localhost:{published.port}"
    entries = _entries(gate.scope, published)
    gives = frozenset(label for _, each in entries or () for label in each.labels)

    def still_holds() -> bool:
        now = _entries(gate.scope, published)
        return entries is not None and now is not None and {each for _, each in now} == {each for _, each in entries}

    def leaks(labels: frozenset[Label]) -> Iterator[Ask | None]:
        above: set[Label] = set()
        for layer, each in entries or ():
            above.update(each.labels)
            yield flow.leak(labels | gives, each.accepts, above, layer.describe(f"the `publish` entry for {each.port}"))

    def verdict() -> Verdict:
        if not still_holds():
            return Denial(resource, "task.narrowed", "the task has given up this port")
        return strictest(_PUBLISHED, leaks(gate.labels))

    def begin(commit: bool) -> None:
        if commit:
            gate.watch(connection, resource, gives, still_holds, lambda: any(leaks(gate.labels)))

    request = gate.request(
        "network.accept", resource, "localhost", lambda: [{"host": LOCALHOST, "port": published.port}]
    )
    gate.require(request, verdict, begin, lambda: connection.is_abandoned(client))
    gate.label(gives, resource)


def _entries(scope: Scope, published: Published) -> list[tuple[Layer, Published]] | None:
    """Return the port's entry in each policy over the task, outermost first, or None if one of them lacks it."""
    layers = scope.layers[::-1]
    found = [(layer, each) for layer in layers for each in layer.policy.publish if each.ports == published.ports]
    return found if len(found) == len(layers) else None


def _connected(sock: socket.socket, address: str, port: int) -> socket.socket:
    sock.settimeout(limits.DIAL_SECONDS)
    if not sock.getsockname()[1]:  # A socket that has a local port was already connected by the sandbox's init.
        sock.connect((address, port))
    sock.setblocking(True)
    return sock
