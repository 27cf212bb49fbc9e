"""Offer a sandbox's port on the host's loopback, and nowhere else."""

import errno
import socket
from collections.abc import Callable, Iterator

from immure.egress import limits, tunnel
from immure.egress.circuits import Circuit
from immure.egress.judge import Judge
from immure.errors import HostUnsupported
from immure.gate import Allow, Ask, Denial, Layer, Scope, Verdict, flow, strictest
from immure.policy.hosts import LOCALHOST
from immure.policy.network import Published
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
    judge: Judge,
    published: Published,
    lend: Callable[[bool, int], socket.socket],
    circuit: Circuit,
    visitor: socket.socket,
) -> None:
    """`lend` gives a socket in the sandbox's namespace: for IPv6 if it is asked with True."""
    port = published.port
    _admit(judge, published, circuit, visitor)
    try:
        inside = _connected(circuit.own(lend(False, port)), "127.0.0.1", port)
    except ConnectionRefusedError:  # A server that listens on `localhost` may have only its IPv6 address.
        inside = _connected(circuit.own(lend(True, port)), "::1", port)
    with tunnel.flowing(circuit, inside, visitor):
        tunnel.carry(visitor, inside)


def _admit(judge: Judge, published: Published, circuit: Circuit, visitor: socket.socket) -> None:
    resource = f"localhost:{published.port}"
    entries = _entries(judge.scope, published)
    gives = frozenset(label for _, each in entries or () for label in each.labels)

    def stands() -> bool:
        now = _entries(judge.scope, published)
        return entries is not None and now is not None and {each for _, each in now} == {each for _, each in entries}

    def leaks(labels: frozenset[Label]) -> Iterator[Ask | None]:
        above: set[Label] = set()
        for layer, each in entries or ():
            above.update(each.labels)
            yield flow.leak(labels | gives, each.accepts, above, layer.describe(f"the `publish` entry for {each.port}"))

    def verdict() -> Verdict:
        if not stands():
            return Denial(resource, "task.narrowed", "the task has given up this port")
        return strictest(_PUBLISHED, leaks(judge.labels))

    def begin(takes: bool) -> None:
        if takes:
            judge.watch(circuit, resource, gives, stands, lambda: any(leaks(judge.labels)))

    request = judge.request(
        "network.accept", resource, "localhost", lambda: [{"host": LOCALHOST, "port": published.port}]
    )
    judge.require(request, verdict, begin, lambda: circuit.is_abandoned(visitor))
    judge.label(gives, resource)


def _entries(scope: Scope, published: Published) -> list[tuple[Layer, Published]] | None:
    """Each layer's entry for the port, from the outermost in. None if one of them lacks it."""
    layers = scope.layers[::-1]
    found = [(layer, each) for layer in layers for each in layer.policy.publish if each.ports == published.ports]
    return found if len(found) == len(layers) else None


def _connected(line: socket.socket, address: str, port: int) -> socket.socket:
    line.settimeout(limits.DIAL_SECONDS)
    if not line.getsockname()[1]:  # Otherwise init has connected it.
        line.connect((address, port))
    line.setblocking(True)
    return line
